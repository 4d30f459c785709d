"""A stored result is never served once what it was derived from has changed."""

import gc
import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_run, digests, train, train_index

import jaxattn
from jaxattn import InputError, StorageError
from jaxattn.store.tables import Table

LAB = """
import jax, jax.numpy as jnp, jaxattn

class Ends(jaxattn.Task):
    vocabulary = property(lambda self: "012?")
    chance = property(lambda self: 0.25)
    def sample_held_out(self, key):
        digits = jax.random.randint(key, (3,), 0, 3)
        return jaxattn.Example(jnp.append(digits, 3), digits[0])
    def sample(self, key):
        return self.sample_held_out(key)
    def loss(self, logits, answer):
        return 1 * super().loss(logits, answer)

class Near(jaxattn.Encoding):
    def rotate(self, vectors, positions, geometry):
        return vectors
    def bias(self, params, queries, pairs, geometry):
        return -0.5 * (pairs.query - pairs.key)[:, None]

class Top(jaxattn.Probe):
    def measure(self, model, task, examples):
        return {"top": model(examples).logits.max()}
"""
SETTINGS = {
    "task": "edited_lab:Ends",
    "model": {"layers": 1, "width": 8, "position": "edited_lab:Near"},
    "train": {"steps": 10, "batch": 8, "schedule": "constant", "warmup_steps": 0},
    "evaluate": {"examples": 16, "probes": ["edited_lab:Top"]},
    "checkpoint": {"every": 5},
}


@pytest.fixture
def edit(command, tmp_path, monkeypatch):
    """Trains a run from a file of own code, and then edits the file as a user would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own.json").write_text(json.dumps(SETTINGS))

    def write(old="", new=""):
        assert old in LAB
        (tmp_path / "edited_lab.py").write_text(LAB.replace(old, new))
        sys.modules.pop("edited_lab", None)

    write()
    jaxattn.train("own.json", out="run", progress=False)
    yield write
    sys.modules.pop("edited_lab", None)


REPEAT, EXTEND = "run own.json --out run --no-report", "run own.json train.steps=15 --out run"
FORK = "fork run --step 0 --out fork --no-report --trust-code"
LATE_FORK = "fork run --step 10 train.steps=12 --out fork --no-report --trust-code"
READING = [
    "replay run --probe weight_norms --trust-code",
    "replay run --probe accuracy evaluate.seed=1 --trust-code",
    "ask run 0 --trust-code",
    "phases run hold=2 --trust-code",
    "transitions run hold=2 --trust-code",
    "report run --trust-code",
    "store run --steps 3 --trust-code",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "commands", "message"),
    [
        ("digits[0]", "digits[1]", [REPEAT, f"{REPEAT} --dry-run", FORK, *READING], "longer draws"),
        ("0.25", "0.5", [REPEAT], "no longer draws"),
        ("-0.5", "0.5", [EXTEND, FORK, READING[0]], "Your own code has changed"),
        ("1 * super", "2 * super", [REPEAT, READING[0]], "Your own code has changed"),
        ("held_out(key)", "held_out(jax.random.split(key)[0])", [REPEAT, FORK], "no longer trains"),
        ("return vectors", "return jax.lax.stop_gradient(vectors)", [LATE_FORK], "longer trains"),
        ('"top"', '"peak"', [EXTEND], "no longer measured"),
        ("logits.max", "logits.min", [EXTEND], "'top' is no longer measured"),
    ],
)
def test_an_edit_to_own_code_is_refused_before_anything_is_written(
    edit, command, tmp_path, old, new, commands, message
):
    edit(old, new)
    before = digests(tmp_path)
    for line in commands:
        status, _, errors = command(*line.split())
        assert (line, status, message in errors) == (line, 2, True), errors
    assert digests(tmp_path) == before
    assert command("phases", "run")[0] == command("metrics", "run")[0] == 0


@pytest.mark.slow
def test_an_edit_that_changes_nothing_passes(edit):
    edit("-0.5", "-1 / 2 ")
    assert jaxattn.train("own.json", {"train.steps": 15}, "run", progress=False).steps[-1] == 15


class Sloped(jaxattn.Encoding):
    """Its slope starts at zero, so untrained weights cannot show the sign of the bias."""

    strength: jaxattn.Traced[float] = 1.0
    sign: ClassVar[int] = 1

    def init_bias(self, key, geometry):
        return {"slope": jnp.zeros(())}

    def bias(self, params, queries, pairs, geometry):
        return self.sign * self.strength * params["slope"] * pairs.key[:, None]


@pytest.mark.slow
def test_neither_a_control_nor_a_lack_of_evaluated_checkpoints_hides_an_edit(tmp_path, monkeypatch):
    changes = {"model.position": Sloped(), "sweep.model.position.strength": [3, 0]}
    changes |= {"checkpoint.every": 257, "train.steps": 520}
    train_index(tmp_path, changes)
    for last in tmp_path.glob("groups/*/0000515-*"):
        shutil.rmtree(last)
    monkeypatch.setattr(Sloped, "sign", -1)
    run = jaxattn.open_run(tmp_path)
    assert run.steps[-1] == 514 and run.model(514, member=1)
    with pytest.raises(InputError, match="Your own code has changed"):
        run.model(514, member=0)
    with pytest.raises(InputError, match="Your own code has changed"):
        train_index(tmp_path, changes)


def test_threads_can_read_blocks_while_garbage_is_collected(run):
    """Before Python 3.11.8, a thread switch inside `ast` made a sound block look damaged."""
    block = run._records.folder.group(0).blocks()[0]

    def read(depth):
        return read(depth - 1) if depth else block.table("log").steps.tolist()

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(1e-5))
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read, range(20))) == [[0]] * 20
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_blocks_with_other_results_are_joined_with_gaps():
    first, second = (Table(np.array([n]), {name: np.ones((1, 1))}) for n, name in enumerate("ab"))
    joined = Table.join([first, second]).values
    np.testing.assert_equal([joined["a"].ravel(), joined["b"].ravel()], [[1, np.nan], [np.nan, 1]])


def test_a_member_that_takes_a_deleted_ones_place_gets_its_own_phases(tmp_path):
    opened = train_index(tmp_path, {"sweep.train.learning_rate": [3e-2, 1e30]})
    assert opened.phases()[1].outcome == "diverged" and opened.metrics.loss[1, -1].isnull()
    (tmp_path / "report.html").write_text("diverged")
    old = (tmp_path / "phases" / "1.json").read_text()
    shutil.rmtree(tmp_path / "groups" / "1")
    assert opened.phases(locate=False)[1].outcome == "pending"

    own = train_index(tmp_path, {"sweep.train.learning_rate": [3e-2, 1e-2]}).phases()[1]
    assert own.diverged_step is None and not (tmp_path / "report.html").exists()
    for stale in (old, json.dumps({k: v for k, v in json.loads(old).items() if k != "source"})):
        (tmp_path / "phases" / "1.json").write_text(stale)
        assert opened.phases()[1] == own and opened.metrics.loss[1, -1].notnull()


@pytest.mark.slow
def test_kept_steps_and_evaluation_sets_of_other_settings_are_not_served(tmp_path):
    first = train_index(tmp_path / "first", {"checkpoint.every": 10})
    second = train_index(
        tmp_path / "second", {"checkpoint.every": 10, "seed": 1, "evaluate.seed": 1}
    )
    own = second.params(3)
    first.store([3])
    (kept,) = first.path.glob("groups/0/*kept*")
    shutil.copytree(kept, second.path / "groups" / "0" / kept.name)
    np.testing.assert_equal(second.params(3), own)
    second.store([3])
    np.testing.assert_equal(second.params(3), own)

    shutil.copy(first.path / "examples" / "0.npz", second.path / "examples")
    with pytest.raises(StorageError, match="drawn under other settings"):
        _ = second.examples


def test_a_decay_that_ends_at_step_0_is_not_an_unset_one(tmp_path):
    cosine = {"train.schedule": "cosine", "train.final_rate_ratio": 0.1}
    train_index(tmp_path, cosine | {"train.decay_steps": 0})
    with pytest.raises(InputError, match="decay_steps was 0, is now 20"):
        train_index(tmp_path, cosine)


def test_an_extension_that_was_killed_before_its_first_block_is_taken_back(tmp_path, monkeypatch):
    first = train_index(tmp_path, {"train.steps": 17}).phases()
    with monkeypatch.context() as patch:
        patch.setattr("jaxattn.runs.execute._train", lambda plan, prepared, stop, *_: stop.set())
        with pytest.raises(jaxattn.Interrupted):
            train_index(tmp_path, {"train.steps": 5000})
    again = train_index(tmp_path, {"train.steps": 17})
    assert (again.settings["train"]["steps"], again.phases()) == (17, first)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_a_lost_manifest_is_mended_by_repeating_the_command(tmp_path, damage):
    train_index(tmp_path, {"sweep.seed": [1]})
    train_index(tmp_path, {"sweep.seed": [0, 1]})  # So the members are not in the sweep's order.
    before = digests(tmp_path)
    damage(tmp_path / "run.json")
    with pytest.raises(jaxattn.JaxattnError, match="Repeat the command"):
        jaxattn.open_run(tmp_path)
    with pytest.raises(InputError, match="other settings"):
        train_index(tmp_path, {"sweep.seed": [0, 2]})
    train_index(tmp_path, {"sweep.seed": [0, 1]})
    assert digests(tmp_path) == before


@pytest.mark.slow
def test_without_a_spare_manifest_the_blocks_must_bear_the_command_out(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("*run.json"))
    before = digests(copy)
    for other in [
        {"seed": 1},
        {"train.weight_decay": 0.02},
        {"train.steps": 200},
        {"sweep.model.position.base": [1, 100]},
        {"evaluate.seed": 1},
        {"evaluate.every": 7},
    ]:
        with pytest.raises(InputError, match=r"no run\.json"):
            train(copy, other)
    assert digests(copy) == before
    misjudged = json.loads((copy / "phases" / "0.json").read_text()) | {"outcome": "diverged"}
    (copy / "phases" / "0.json").write_text(json.dumps(misjudged))
    assert_same_run(train(copy), run, [137])


def picking(place):
    class Picked(jaxattn.Task):
        vocabulary = property(lambda self: "012")

        def sample(self, key):
            digits = jax.random.randint(key, (3,), 0, 3)
            return jaxattn.Example(digits, jnp.asarray(digits[place]))

    return Picked


First, Last = picking(0), picking(2)
TINY = {"model": {"layers": 1, "width": 8}, "train.steps": 1, "evaluate.probes": []}


@pytest.mark.slow
@pytest.mark.parametrize(
    "tasks",
    [lambda: [picking(0)(), picking(2)()], lambda: [f"{__name__}:First", f"{__name__}:Last"]],
    ids=["instances", "names"],
)
def test_classes_from_one_factory_are_different_members(tasks, tmp_path):
    for _ in range(2):  # The second time resumes.
        jaxattn.train(TINY, {"sweep.task": tasks()}, tmp_path, progress=False)
    run = jaxattn.open_run(tmp_path)
    for member, place in enumerate([0, 2]):
        examples = run.member_examples(member)
        assert (examples.answer[:, 0] == examples.tokens[:, place]).all()
    np.testing.assert_allclose(run.replay("accuracy").loss, run.metrics.loss, rtol=1e-5)


@pytest.mark.slow
def test_sparse_evaluations_give_no_phase_whose_rule_is_false(tmp_path):
    run = train_index(tmp_path, {"train.steps": 200, "evaluate.every": 100})
    (timeline,) = run.phases()
    assert timeline.outcome == "systematic" and timeline.transition_step < 100
    accuracy = run.replay("accuracy", range(201)).accuracy[0]
    for phase in timeline.phases:
        ends = accuracy[[phase.start, phase.end - 1]]
        assert phase.name != "chance" or (ends <= 1 / 3 + 0.1).all()
        assert phase.name != "systematic" or (ends >= 0.9).all()
