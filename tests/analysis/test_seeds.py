import numpy as np
import pytest
import xarray as xr

from jaxattn.analysis.seeds import align, median_transitions, summarise
from jaxattn.analysis.timeline import Timeline


def members(steps, last_step=1000, **settings):
    return [
        Timeline(
            member=seed,
            settings=settings | {"seed": seed},
            outcome="transition" if step is None else "systematic",
            transition_step=step,
            last_step=last_step,
            finished=last_step == 1000,
        )
        for seed, step in enumerate(steps)
    ]


def test_censored_members_move_the_median():
    table = median_transitions(
        members([100, 200, 300, None, None], base=1.0) + members([100, None, None], base=2.0)
    )
    assert table["base"].values.tolist() == [1, 2]
    assert table["median"].values.tolist() == [300, np.inf]
    assert table.censored.values.tolist() == [2, 2]
    assert table.coverage.values == pytest.approx([1 - 2 / 2**5, 1 - 2 / 2**3])


def test_the_interval_covers_the_true_median_as_often_as_it_says():
    draws = np.random.default_rng(0).exponential(500 / np.log(2), (1500, 16)).astype(int)
    found = [summarise(members([s if s <= 1000 else None for s in row])) for row in draws.tolist()]
    covered = np.mean([one["low"] <= 500 <= one["high"] for one in found])
    assert found[0]["coverage"] >= 0.95
    assert covered == pytest.approx(found[0]["coverage"], abs=0.012)


def test_a_member_that_is_still_early_leaves_the_median_unknown():
    assert np.isnan(summarise(members([100, 300]) + members([None], last_step=150))["median"])


def test_unfinished_members_are_not_censored():
    found = summarise(members([500] * 8) + members([None] * 8, last_step=None))
    assert np.isnan(found["median"]) and (found["censored"], found["unfinished"]) == (0, 8)


def test_the_seeds_of_a_fork_of_a_fork_are_pooled():
    forks = [members([5], **{"parent": n, "parent.parent": n, "parent.seed": n})[0] for n in (0, 1)]
    assert median_transitions(forks).members.values.tolist() == [2]


def test_curves_are_aligned_on_each_origin():
    steps = np.array([0, 10, 30, 70])
    curves = xr.Dataset(
        {"y": (("member", "step"), np.array([steps, 2.0 * steps, steps]))},
        {"member": [0, 1, 2], "step": steps},
    )
    aligned = align(curves, [20, 5, None], [-10, 0, 25])
    np.testing.assert_allclose(aligned.y, [[10, 20, 45], [np.nan, 10, 60], [np.nan] * 3])
    assert aligned.censored.values.tolist() == [False, False, True]
