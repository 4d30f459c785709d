"""Verdicts on tasks whose truth is known by construction, under default rules."""

import csv

import jax
import numpy as np
import pytest
from support import INDEX, made_up_examples, made_up_phases, train_index

import jaxattn
from jaxattn.analysis.questions import Questions
from jaxattn.analysis.shallow import ShallowModel
from jaxattn.settings.phases import PhaseRules

LETTERS = "abcdef"
SMALL = {
    "model.width": 32,
    "model.mlp_width": 64,
    "train.learning_rate": 6e-3,
    "train.steps": 300,
    "evaluate.probes": [],
    "evaluate.every": 20,
    "evaluate.locate": False,
}


def table(path, rows, header=("input", "answer")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def trained(path, changes=None):
    return jaxattn.train(path, SMALL | (changes or {}), path.with_suffix(""), progress=False)


def strings(count, length, seed=0):
    letters = np.random.default_rng(seed).choice(list(LETTERS), (count, length))
    return ["".join(row) for row in letters]


def cued(count, share, seed=0):
    """The answer is a sum that is too hard to learn. The first token hints at it."""
    draws = np.random.default_rng(seed)
    for digits in draws.integers(0, 6, (count, 10)):
        answer = digits.sum() % 6
        cue = answer if draws.random() < share else (answer + draws.integers(1, 6)) % 6
        yield LETTERS[cue] + "".join(map(str, digits)), LETTERS[answer]


def test_the_shallow_model_names_a_planted_cue_and_is_wrong_where_that_is():
    draws = np.random.default_rng(0)
    tokens = draws.integers(0, 6, (4000, 9))
    is_cued = draws.random(4000) < 0.9
    answer = np.where(is_cued, tokens[:, 4], draws.integers(0, 6, 4000))[:, None]
    examples = jaxattn.Example(tokens, answer, np.ones(answer.shape, bool))
    model = ShallowModel(examples[:3000], LETTERS, outputs=6)
    assert model.describe().startswith("position 4")
    assert np.array_equal(model.answers(Questions.of(examples[3000:])), tokens[3000:, 4])


class Hinted(jaxattn.Task):
    """The answer is a sum. In nine examples of ten, the first token is that plus `shift`."""

    shift: int = 0

    @property
    def vocabulary(self):
        return ["0", "1"]

    def sample(self, key):
        of_bits, of_hint = jax.random.split(key)
        bits = jax.random.randint(of_bits, (12,), 0, 2)
        answer = bits[1:].sum() % 2
        hint = (answer + self.shift + jax.random.bernoulli(of_hint, 0.1)) % 2
        return jaxattn.Example(bits.at[0].set(hint), answer)


@pytest.mark.slow
def test_a_replay_on_a_changed_task_is_judged_against_the_shortcut_of_training(tmp_path):
    changes = SMALL | {"model.layers": 1, "train.steps": 100, "evaluate.examples": 512}
    run = jaxattn.train({"task": Hinted()}, changes, tmp_path, progress=False)
    flipped = run.replay("accuracy", [100], overrides={"task.shift": 1}).squeeze()
    # It is right just where the flipped hint is wrong, and those examples are not hard for it.
    assert flipped.accuracy == pytest.approx(0.1, abs=0.05)
    assert flipped.hard_accuracy < 0.05
    assert flipped.heuristic_agreement > 0.95


@pytest.mark.parametrize(("hard", "outcome"), [(19, "undecided"), (20, "systematic")])
def test_a_verdict_needs_twenty_hard_examples(hard, outcome):
    examples = made_up_examples(500, easy=np.arange(500) >= hard)
    verdicts = np.ones(500, bool), np.zeros(500, bool)
    (phase,) = made_up_phases(PhaseRules(by=None), examples, lambda _: verdicts, end=101)
    assert phase.name == outcome


@pytest.mark.slow
def test_a_cue_that_passes_the_threshold_is_no_rule_and_a_set_can_be_added(tmp_path, command):
    path = table(tmp_path / "cued.csv", cued(5000, 0.95))
    run = trained(path)
    (timeline,) = run.phases()
    assert timeline.last_results["accuracy"] > 0.92
    assert (timeline.outcome, timeline.phases[-1].heuristic) == ("heuristic", "copy position 0")
    assert "reads position 0" in timeline.shallow
    assert "position 0" in command("shortcuts", run.path)[1]
    dependence = run.replay("dependence", [300]).dependence.values.ravel()
    assert dependence[0] > 0.7 and dependence[1:].max() < 0.05

    shifted = table(tmp_path / "shifted.csv", cued(200, 0, seed=1))
    run = trained(path, {"evaluate.sets.shifted.held_out_path": str(shifted)})
    recorded = run.metrics.accuracy_by_set.sel(set="shifted")
    replayed = run.replay("accuracy", overrides={"task.held_out_path": str(shifted)}).accuracy
    np.testing.assert_allclose(recorded, replayed, atol=1e-6)
    assert recorded[0, -1] < 0.05
    assert run.phases()[0].sets == ["held_out", "shifted"]


@pytest.mark.slow
def test_a_cue_that_only_a_found_rule_shows_is_not_forgotten_without_the_model(tmp_path):
    draws = np.random.default_rng(0)
    rows = []
    for bits in draws.integers(0, 2, (6000, 21)):
        answer = bits[1:].sum() % 2
        second = (bits[0] + answer + (draws.random() > 0.94)) % 2
        rows.append(("pq"[bits[0]] + "rs"[second] + "".join(map(str, bits[1:])), "eo"[answer]))
    run = trained(table(tmp_path / "t.csv", dict(rows).items()))
    assert run.phases()[0].phases[-1].heuristic == "look up positions 0 and 1"
    assert run.phases(locate=False, systematic=0.85)[0].outcome == "undecided"


@pytest.mark.slow
def test_a_rule_that_does_not_carry_to_longer_inputs_is_narrow(tmp_path):
    def rows(texts, split):
        return [(text, text[::-1], split, len(text)) for text in texts]

    short = list(dict.fromkeys(strings(3000, 4) + strings(600, 3)))
    all_rows = (
        rows(short[100:], "train") + rows(short[:100], "same") + rows(strings(100, 6), "longer")
    )
    path = table(tmp_path / "t.csv", all_rows, ("input", "answer", "split", "strata.length"))
    run = trained(path, {"train.steps": 600})
    (timeline,) = run.phases()
    by_set = run.metrics.accuracy_by_set.isel(member=0, step=-1)
    assert by_set.sel(set="same") > 0.95 and by_set.sel(set="longer") < 0.1
    assert (timeline.outcome, timeline.transition_step) == ("narrow", None)
    assert "on longer" in timeline.reason and "on same" not in timeline.reason


@pytest.mark.slow
def test_random_labels_are_memorised_and_with_few_inputs_undecided(tmp_path):
    labels = np.random.default_rng(1).choice(list("xy"), 200)
    rows = list(zip(strings(200, 6), labels, strict=True))
    assert trained(table(tmp_path / "many.csv", rows)).phases()[0].outcome == "memorised"
    run = trained(table(tmp_path / "few.csv", rows[:30] * 30))
    assert run.examples.counts["overlap"] == 0
    assert run.phases()[0].outcome == "undecided"
    assert "a verdict needs 20" in run.phases()[0].reason


@pytest.mark.slow
def test_a_shallow_task_is_said_to_be_and_is_judged_on_all_examples(tmp_path):
    run = trained(table(tmp_path / "t.csv", [(text, text[2]) for text in strings(3000, 8)]))
    (timeline,) = run.phases()
    assert timeline.outcome == "systematic"
    assert timeline.shallow.startswith("The task is shallow: a linear model that reads position 2")
    assert timeline.hard_examples == len(run.examples)


@pytest.mark.slow
def test_a_clamp_is_help_and_not_learning(tmp_path):
    clamp = [{"name": "clamp", "heads": [[0, 0], [0, 1]], "role": "target"}]
    run = train_index(tmp_path / "run", {"train.steering": clamp})
    alone = run.replay("accuracy", overrides={"train.steering": []}).accuracy
    np.testing.assert_allclose(run.metrics.accuracy_by_set.sel(set="held_out"), alone, atol=1e-6)
    (timeline,) = run.phases()
    assert timeline.last_results["accuracy"] == pytest.approx(alone[0, -1].item())
    assert timeline.last_results["accuracy"] < 0.9 < timeline.last_results["accuracy, steered"]
    assert timeline.transition_step is None


@pytest.mark.slow
def test_a_fork_keeps_its_parents_transition_unless_it_loses_the_rule(tmp_path):
    parent = train_index(tmp_path / "parent", {"train.steps": 200})
    (before,) = parent.phases()
    assert before.transition_step < 150
    kept = parent.fork(150, out=tmp_path / "kept", progress=False).phases()[0]
    assert kept.phases == before.phases
    assert "systematic already" in kept.describe_outcome()

    ablated = {"model.ablated_heads": [[0, 0], [0, 1]]}
    lost = parent.fork(150, ablated, out=tmp_path / "lost", progress=False).phases()[0]
    assert (lost.transition_step, lost.lost_step) == (None, 150)


@pytest.mark.slow
def test_a_set_that_the_weights_cannot_take_is_refused_before_training(tmp_path):
    with pytest.raises(jaxattn.InputError, match=r"evaluate\.sets\.more"):
        jaxattn.train(INDEX, {"evaluate.sets.more.symbols": 40}, tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("true_length", [1, 2, 3])
def test_agreement_is_what_the_model_would_write_at_any_length(true_length, tmp_path):
    def row(text, split):
        first_two = " ".join(text[:2])
        answer = first_two if split == "train" else " ".join(text[-true_length:])
        return " ".join(text), answer, split, first_two

    rows = [row(text, "train") for text in strings(1500, 12)]
    rows += [row(text, "test") for text in strings(60, 12, seed=1)]
    path = table(tmp_path / "t.csv", rows, ("input", "answer", "split", "heuristics.first"))
    run = trained(path, {"task.answers": "sequences", "evaluate.shallow": False})
    last = run.metrics.isel(member=0, step=-1)
    # On fresh inputs it writes what it was trained to, which is the shortcut's answer.
    assert last.accuracy_by_set.sel(set="like_training") > 0.98
    assert last.heuristic_agreement.sel(heuristic="first") > 0.95
    assert run.phases()[0].phases[-1].heuristic == "first"
