"""Paired comparisons, on made-up timelines whose true effects are known."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from support import mostly_slow

from jaxattn import InputError, Timeline, report
from jaxattn.analysis.arms.decided import decided_share
from jaxattn.analysis.arms.differences import compare_results, compare_transitions
from jaxattn.analysis.seeds import summarise

END = 1000


def timelines(rows, **fields):
    """Each row is a member's swept settings and its transition step."""
    return [
        Timeline(
            member=member,
            settings=settings,
            outcome="systematic" if step <= END else "heuristic",
            transition_step=round(step) if step <= END else None,
            last_step=END,
            finished=True,
            **fields,
        )
        for member, (settings, step) in enumerate(rows)
    ]


def fork(control, **arms):
    return timelines(
        ({"parent": seed, "arm": arm, "seed": seed}, step)
        for arm, steps in ({"control": control} | arms).items()
        for seed, step in enumerate(steps)
    )


def treated(control, arm, **options):
    return compare_transitions(fork(control, a=arm), "control", **options).sel(arm="a")


def test_without_censoring_it_is_the_paired_t_interval():
    control, arm = [300, 650, 420, 800], [330, 660, 480, 815]
    found = treated(control, arm, confidence=0.9)
    expected = stats.ttest_rel(arm, control).confidence_interval(0.9)
    np.testing.assert_allclose([found.low, found.high], expected)
    assert (found.delay, found.pairs, found.censored, found.verdict) == (28.75, 4, 0, "later")


def simulated(seeds, effect, median, trials):
    """Seeds differ far more than arms. Each trial is a fork step, so one call compares them all."""
    random = np.random.default_rng(0)
    parents = median * random.lognormal(0, 0.25, (trials, seeds, 1))
    steps = parents + random.normal(0, 25, (trials, seeds, 2)) + np.array([0, effect])
    rows = (
        ({"parent": seed, "fork_step": trial, "arm": ("control", "a")[arm], "seed": seed}, step)
        for (trial, seed, arm), step in np.ndenumerate(steps)
    )
    return compare_transitions(timelines(rows), "control").sel(arm="a")


@pytest.mark.parametrize(
    ("seeds", "effect", "median"),
    mostly_slow([(6, 150, 800), (3, 40, 400), (6, 0, 400), (6, 0, 900), (12, -80, 900)]),
)
def test_intervals_cover_at_their_level_with_and_without_censoring(seeds, effect, median):
    found = simulated(seeds, effect, median, trials=2000)
    covered = ((found.low <= effect) & (effect <= found.high)).mean()
    assert covered >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / 2000)
    assert (found.censored.mean() > 1) == (median >= 800)
    if median == 400:
        assert covered < 0.98
    if effect == 150:  # An interval that is always open would cover too.
        assert (found.verdict == "later").mean() > 0.8


def test_an_arm_that_never_turns_has_a_least_delay_and_no_greatest():
    found = treated([300, 320, 340], [np.inf] * 3)
    assert (found.delay, found.censored, found.high, found.verdict) == (680, 3, np.inf, "later")
    assert 600 < found.low < 680
    one_never = treated([900, 910, 920, 930, 990], [100, 110, 120, 130, np.inf])
    assert one_never.verdict == "undecided"


def test_nothing_is_claimed_where_nothing_turns_unless_the_weights_are_equal():
    found = treated([np.inf] * 3, [np.inf] * 3)
    assert np.isnan(found.delay) and (found.low, found.high) == (-np.inf, np.inf)
    twins = treated([np.inf] * 3, [np.inf] * 3, checksums={n: n % 3 for n in range(6)})
    assert (twins.delay, twins.low, twins.high, twins.verdict) == (0, 0, 0, "same")


def test_steps_that_agree_by_rounding_prove_no_delay():
    members = [one.model_copy(update={"resolution": 50}) for one in fork([300, 400], a=[350, 450])]
    assert compare_transitions(members, "control").verdict.sel(arm="a") == "undecided"


def repeated(parents, repeats, key="seed"):
    random = np.random.default_rng(0)
    return timelines(
        ({"parent": parent, "arm": arm, "repeat": repeat, key: parent}, random.uniform(300, 400))
        for parent in range(parents)
        for arm in ("control", "a")
        for repeat in range(repeats)
    )


def test_repeats_are_the_pairs_only_if_there_is_one_seed():
    several = compare_transitions(repeated(3, 4), "control")
    alone = compare_transitions(repeated(1, 4), "control")
    by_base = compare_transitions(repeated(3, 4, key="base"), "control")
    assert [one.pairs.values.tolist() for one in (several, alone, by_base)] == [
        [3, 3],
        [4, 4],
        [4, 4],
    ]
    assert "that one model" in alone.about and "share one seed" in by_base.about
    assert summarise([one for one in repeated(3, 4) if one.settings["arm"] == "a"])["members"] == 3
    single = treated([300], [400])
    assert (single.delay, single.low, single.verdict) == (100, -np.inf, "undecided")


def test_a_sweep_is_paired_by_seed_and_keeps_treatment_apart_from_placebo():
    effects = {(1, 0): 0, (1, 4): -100, (2, 4): 5}
    members = timelines(
        ({"offset": offset, "dose": dose, "seed": seed}, 300 + 200 * seed + effect)
        for (offset, dose), effect in effects.items()
        for seed in (2, 0, 1)
    )
    delays = compare_transitions(members, {"dose": "0"}).delay.to_series().to_dict()
    assert delays == {"offset 1, dose 0": 0, "offset 1, dose 4": -100, "offset 2, dose 4": 5}
    for control, message in (("control", "no arms"), ({"dose": 3}, "No member has dose=3")):
        with pytest.raises(InputError, match=message):
            compare_transitions(members, control)
    with pytest.raises(InputError, match="no control with its parent or seed"):
        compare_transitions(members[1:], {"dose": 0})


def test_results_keep_their_axes_and_a_diverged_member_is_not_dropped():
    values = np.array([[1, 5], [2, 6], [3, 7], [2, 5], [3.5, 6], [4, np.nan]])
    result = xr.DataArray(values, {"member": range(6), "depth": [1, 2]})
    found = compare_results(result, fork([1] * 3, a=[1] * 3), "control").sel(arm="a")
    expected = stats.ttest_rel(values[3:, 0], values[:3, 0]).confidence_interval()
    np.testing.assert_allclose([found.low[0], found.high[0]], expected)
    assert np.isnan(found.difference[1]) and found.censored.values.tolist() == [0, 1]
    assert found.verdict.values.tolist() == ["higher", "undecided"]


@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_the_decided_share_is_covered_and_is_near_0_for_identical_parents(share):
    random = np.random.default_rng(0)
    draws = random.normal(0, share**0.5, (400, 6, 1))
    draws = draws + random.normal(0, (1 - share) ** 0.5, (400, 6, 3))
    found, low, high = np.array([decided_share(list(draw)) for draw in draws]).T
    assert 0.92 < np.mean((low <= share) & (share <= high)) <= 0.99
    assert abs(np.median(found) - share) < 0.06


def test_outcomes_have_exact_binomial_intervals():
    steps = {0: [300, 310, np.inf, 320], 1: [np.inf] * 4}
    members = timelines(
        ({"parent": parent, "fork_step": at, "arm": "control", "repeat": n, "seed": parent}, step)
        for at in (0, 100)
        for parent in steps
        for n, step in enumerate(steps[parent])
    )
    table = compare_transitions(members, "control")
    own = table.sel(arm="control", fork_step=100, parent=0, outcome="systematic")
    np.testing.assert_allclose(
        [own.outcome_low, own.outcome_high], stats.binomtest(3, 4).proportion_ci()
    )
    _, right = report.plot_experiment(table).axes
    assert [list(line.get_ydata()) for line in right.lines] == [[0.75, 0.75], [0, 0]]


def test_the_figure_joins_each_seed_across_the_arms():
    comparison = compare_transitions(fork([300, 500], a=[350, np.inf]), "control")
    left, right = report.plot_comparison(comparison).axes
    assert [list(line.get_ydata()) for line in left.lines[:2]] == [[300, 350], [500, END]]
    assert [list(line.get_ydata()) for line in right.lines if line.get_marker() == "s"] == [[275]]
    with pytest.raises(InputError, match="repeats at several steps"):
        report.plot_decided(comparison)
