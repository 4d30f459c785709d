"""The phase tracker on made-up trajectories, whose true boundaries are known."""

import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support import made_up_examples, made_up_phases

from jaxattn.analysis.heads import pure_heads
from jaxattn.analysis.spans import segment
from jaxattn.settings.phases import PhaseRules

COUNT = 2000
HARD = np.arange(COUNT) >= COUNT // 2  # The shortcut is right on the first half.
DIFFICULTY = (
    np.random.default_rng(0).permuted(np.tile(np.arange(1000) / 1000, (2, 1)), axis=1).ravel()
)
EXAMPLES = made_up_examples(COUNT, easy=~HARD)
# Accuracy where the shortcut works, accuracy where it does not, and agreement with it there.
GUESSING, SHORTCUT, MIXED, SOLVED = (0.1, 0.1, 0.1), (1, 0.05, 0.9), (1, 0.6, 0.3), (1, 0.99, 0)


def track(behaviour, end=1001, examples=EXAMPLES, locate=True):
    def verdicts_at(step):
        easy, hard, agreement = behaviour(step)
        return np.where(HARD, hard, easy) > DIFFICULTY, 1 - agreement <= DIFFICULTY

    return made_up_phases(PhaseRules(by=None), examples, verdicts_at, end, locate)


def piecewise(*pieces):
    return lambda step: [level for start, level in pieces if start <= step][-1]


def outline(phases):
    assert all(a.end == b.start for a, b in itertools.pairwise(phases))
    return [(phase.name, phase.start) for phase in phases]


def test_boundaries_are_located_to_the_step():
    behaviour = piecewise((0, GUESSING), (41, SHORTCUT), (263, MIXED), (617, SOLVED))
    phases = track(behaviour)
    assert outline(phases) == [
        ("chance", 0),
        ("heuristic", 41),
        ("transition", 263),
        ("systematic", 617),
    ]
    assert (phases[1].heuristic, phases[-1].end) == ("first", 1001)
    assert [phase.start for phase in track(behaviour, locate=False)] == [0, 60, 280, 620]


@given(st.integers(1, 400), st.integers(60, 500))
def test_any_sharp_boundary_is_exact(first, length):
    phases = track(piecewise((0, GUESSING), (first, SHORTCUT), (first + length, SOLVED)))
    assert outline(phases) == [("chance", 0), ("heuristic", first), ("systematic", first + length)]


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_rise_makes_one_boundary(seed):
    noise = np.random.default_rng(seed).normal(0, 0.01, 1001)
    phases = track(lambda step: (1, 0.9 + (step - 500) / 2000 + noise[step], 0))
    assert [phase.name for phase in phases] == ["transition", "systematic"]
    assert abs(phases[1].start - 500) < 50


def test_the_interval_has_the_width_of_the_sampling_error():
    # The standard error of 0.9 over 1,000 examples is 0.0095, which is 19 steps of this rise.
    phases = track(lambda step: (1, 0.9 + (step - 500) / 2000, 0))
    low, high = phases[1].start_interval
    assert 440 <= low <= 475 and 525 <= high <= 560


def test_blips_make_no_phase():
    behaviour = piecewise((0, GUESSING), (90, SHORTCUT), (400, SOLVED), (440, SHORTCUT))
    assert outline(track(behaviour)) == [("chance", 0), ("heuristic", 90)]


def test_a_member_that_never_learns():
    assert outline(track(lambda step: GUESSING)) == [("chance", 0)]


def test_a_lucky_first_evaluation_does_not_erase_chance():
    phases = track(piecewise((0, MIXED), (1, GUESSING)))
    assert outline(phases) == [("transition", 0), ("chance", 1)]


def test_a_last_phase_with_too_few_evaluations_is_confirmed_from_the_steps_between():
    behaviour = piecewise((0, GUESSING), (90, SHORTCUT), (970, SOLVED))
    assert outline(track(behaviour))[-1] == ("systematic", 970)
    assert outline(track(behaviour, locate=False))[-1] == ("transition", 980)
    assert outline(track(piecewise((0, SHORTCUT), (999, SOLVED))))[-1] == ("transition", 999)


def test_a_collapse_at_the_end_is_not_hidden():
    phases = track(piecewise((0, SOLVED), (995, GUESSING)))
    assert outline(phases) == [("systematic", 0), ("transition", 995)]


def test_a_short_transition_is_not_given_to_the_phase_before_and_narrows_no_interval():
    def rise(gap):
        def behaviour(step):
            agreement = 0.9 if step < 500 - gap else 0
            return (1, 0.9 + (step - 500) / 2000, agreement)

        return track(behaviour)

    sudden, (_, between, solved) = rise(0), rise(5)
    assert (between.name, between.start) == ("transition", 495)
    assert solved.start_interval == sudden[-1].start_interval


LEVELS = {"chance": GUESSING, "heuristic": SHORTCUT, "systematic": SOLVED, "transition": MIXED}


@given(st.dictionaries(st.integers(1, 300), st.sampled_from(list(LEVELS)), max_size=5))
def test_no_phase_begins_or_ends_where_its_rule_is_false(changes):
    name_at = piecewise((0, "chance"), *sorted(changes.items()))
    for phase in track(lambda step: LEVELS[name_at(step)], end=301):
        if phase.name != "transition":
            assert name_at(phase.start) == name_at(phase.end - 1) == phase.name


def test_a_relapse_is_shown_and_is_never_chance():
    behaviour = piecewise(
        (0, GUESSING), (95, SOLVED), (333, GUESSING), (500, SHORTCUT), (777, SOLVED)
    )
    assert outline(track(behaviour)) == [
        ("chance", 0),
        ("systematic", 95),
        ("transition", 333),
        ("heuristic", 500),
        ("systematic", 777),
    ]


def test_flicker_after_a_phase_does_not_prolong_it():
    def behaviour(step):
        return SHORTCUT if step < 205 else SOLVED if step // 20 % 2 else MIXED

    assert outline(track(behaviour)) == [("heuristic", 0), ("transition", 205)]


def test_phases_end_where_a_member_diverges():
    phases = track(piecewise((0, GUESSING), (41, SOLVED)), end=333)
    assert (phases[-1].name, phases[-1].end) == ("systematic", 333)


def test_a_task_without_heuristics_has_the_other_three_phases():
    examples = made_up_examples(COUNT)
    phases = track(piecewise((0, GUESSING), (41, SHORTCUT), (617, SOLVED)), examples=examples)
    assert outline(phases) == [("chance", 0), ("transition", 41), ("systematic", 617)]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 4))
def test_every_later_span_has_held(labels, hold):
    spans = [span[:2] for span in segment(labels, hold, between=1, opening=0)]
    for (old, _), (new, index) in itertools.pairwise(spans):
        assert new != old and (old == 1 or labels[index - 1] == old != labels[index])
        assert new in (0, 1) or labels[index : index + hold] == [new] * hold
    assert all(label != 0 for label, _ in spans[2:])


def test_a_head_is_pure_only_while_it_attends_to_what_is_swapped():
    steps = np.arange(0, 200, 10)
    shape = (len(steps), 1, 1, 3)
    scores = {"positional": np.full(shape, 0.5), "symbolic": np.full(shape, 0.05)}
    scores["swappable_attention"] = np.full(shape, [0.8, 0.01, 0.8])
    scores["positional"][7:15, ..., :2] = scores["positional"][3:5, ..., 2] = 0.95
    dims = "step", "layer", "head"
    results = xr.Dataset({name: (dims, x[:, 0]) for name, x in scores.items()}, {"step": steps})
    (head,) = pure_heads(results, PhaseRules(), end=191, transition=100)
    assert (head.head, head.kind, head.start, head.end, head.lead) == (0, "positional", 70, 150, 30)
