"""Finding rules that were planted: in made-up answers, and in a model's training data."""

import json

import numpy as np
import pytest

import jaxattn
from jaxattn.analysis.rules import Finder, Rule

DRAWS, NAMES, COUNT, LENGTH = np.random.default_rng(0), list("abcdefgh"), 2000, 9
TOKENS, ANSWER = DRAWS.integers(0, 8, (COUNT, LENGTH)), DRAWS.integers(0, 8, (COUNT, 1))
NOISE, CHANCE = DRAWS.integers(0, 8, COUNT), DRAWS.random(COUNT)
TABLE, ENDS = np.array([3, 3, 0, 7, 1, 2, 6, 5]), DRAWS.integers(4, LENGTH, COUNT)
COMMONEST = np.array([np.bincount(row).argmax() for row in TOKENS])


def found(said, answer=ANSWER, mask=None):
    examples = jaxattn.Example(
        TOKENS, answer, np.ones(answer.shape, bool) if mask is None else mask
    )
    answers = np.broadcast_to(said[:, None], answer.shape)
    matches = Finder(examples, examples, NAMES, NAMES).followed(answers, least=0.5)
    assert len(matches) <= 1
    return matches[0] if matches else None


@pytest.mark.parametrize(
    ("said", "rule"),
    [
        *((TOKENS[:, at], Rule("copy", at)) for at in (0, 3, 8)),
        *((TABLE[TOKENS[:, at]], Rule("table", at)) for at in (1, 7)),
        (np.full(COUNT, 5), Rule("constant")),
        (COMMONEST, Rule("commonest")),
    ],
)
def test_a_planted_rule_is_found_whole_and_under_noise(said, rule):
    assert (found(said).rule, found(said).agreement) == (rule, 1)
    pays = np.where(CHANCE < 0.4, said, ANSWER[:, 0])[:, None]
    noisy = found(np.where(CHANCE > 0.8, NOISE, said), pays)
    assert noisy.rule == rule and 0.6 < noisy.agreement < 0.8 and noisy.shuffled < 0.2


def test_in_inputs_of_unequal_lengths_a_position_can_count_from_the_end():
    mask = np.arange(LENGTH) == ENDS[:, None]
    answer = np.broadcast_to(ANSWER, mask.shape)
    assert found(TOKENS[np.arange(COUNT), ENDS - 2], answer, mask).rule == Rule("copy", -3)
    assert found(TOKENS[:, 2], answer, mask).rule == Rule("copy", 2)


def test_a_model_that_is_right_or_guesses_or_combines_two_tokens_has_no_rule():
    often_first = np.where(CHANCE < 0.8, TOKENS[:, 0], NOISE)
    assert found(often_first, often_first[:, None]) is None
    assert found(TOKENS[:, 0], TOKENS[:, :1]) is None
    assert found(NOISE) is found((TOKENS[:, 0] + TOKENS[:, 1]) % 8) is None


def test_a_cue_in_two_positions_or_beside_a_marker_is_found():
    both = (TOKENS[:, 2] + TOKENS[:, 5]) % 8
    mostly = np.where(CHANCE < 0.9, both, NOISE)[:, None]
    assert found(both, mostly).rule == Rule("pair", 2, other=5)

    rows = np.arange(COUNT)
    tokens = TOKENS % 7
    tokens[rows, ENDS - 3] = 7
    after = tokens[rows, ENDS - 2]
    answer = np.where(CHANCE < 0.9, after, NOISE)[:, None]
    examples = jaxattn.Example(tokens, answer, np.ones(answer.shape, bool))
    (match,) = Finder(examples, examples, NAMES, NAMES).followed(after[:, None], least=0.5)
    assert (match.rule, match.agreement) == (Rule("neighbour", 1, other=7), 1)


def test_two_cues_that_are_followed_by_turns_are_both_named():
    draws = np.random.default_rng(1)
    tokens = TOKENS.copy()
    tokens[:, :3] = np.where(draws.random((COUNT, 3)) < 0.7, ANSWER, tokens[:, :3])
    said = tokens[np.arange(COUNT), draws.integers(0, 2, COUNT)]
    examples = jaxattn.Example(tokens, ANSWER, np.ones(ANSWER.shape, bool))
    matches = Finder(examples, examples, NAMES, NAMES).followed(said[:, None], least=0.5)
    assert {match.rule for match in matches} == {Rule("copy", 0), Rule("copy", 1)}


def trained_with_a_cue_at(position, out):
    """In training alone, the token at `position` gives the answer away. Or it is the first."""
    tokens, held_out = TOKENS.copy(), np.arange(COUNT) >= 1500
    answer = NOISE if position is not None else tokens[:, 0]
    if position is not None:
        tokens[~held_out, position] = answer[~held_out]
    settings = {
        "task": {"name": "dataset", "tokens": tokens, "answer": answer, "held_out": held_out},
        "model": {"layers": 1, "width": 32, "position": "ape"},
        "train": {"steps": 150, "learning_rate": 0.01, "warmup_steps": 10},
        "evaluate.probes": [],
    }
    return jaxattn.train(settings, out=out, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("position", [0, 4, 7])
def test_a_cue_in_the_training_data_is_found_and_can_be_adopted(position, command, tmp_path):
    run = trained_with_a_cue_at(position, tmp_path / "run")
    (row,) = json.loads(command("shortcuts", run.path, "--json")[1])
    assert (row["member"], row["rule"], row["position"], row["end"]) == (0, "copy", position, 151)
    assert row["agreement"] > 0.95 and row["agreement_shuffled"] < 0.2 and row["start"] > 0
    assert f"copy position {position}" in command("shortcuts", run.path)[1]

    assert run.phases(adopt_shortcuts=False)[0].phases[-1].heuristic == "shallow"
    last = run.phases()[0].phases[-1]
    assert (last.name, last.heuristic) == ("heuristic", f"copy position {position}")
    examples = run.examples
    said = [run.model(at)(examples).logits[:, -1].argmax(-1) for at in (last.start - 1, last.start)]
    cue = examples.tokens[:, position]
    before, after = (np.mean((one == cue)[cue != examples.answer[:, 0]]) for one in said)
    assert before < 0.5 <= after


@pytest.mark.slow
def test_a_model_that_learns_the_real_rule_has_none(command, tmp_path):
    run = trained_with_a_cue_at(None, tmp_path / "run")
    assert run.phases()[0].outcome == "systematic" and run.shortcuts() == []
    assert "none" in command("shortcuts", run.path)[1]
