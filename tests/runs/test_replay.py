import csv
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import xarray as xr
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file
from support import assert_same_bits, assert_same_run, digests, train, train_index

import jaxattn
from jaxattn import InputError, MismatchError
from jaxattn.runs.forking.branches import Branch
from jaxattn.runs.forking.plan import plan_fork
from jaxattn.settings.files import read_assignments
from jaxattn.store import RunFolder
from jaxattn.training.optimizers import AdamW


@pytest.fixture
def sparse(tmp_path):
    return train(tmp_path / "sparse", {"checkpoint.every": 50})


def test_every_step_has_its_own_parameters(run):
    norms = run.replay("weight_norms", range(301)).total_weight_norm
    assert (norms.diff("step") != 0).all()
    for step in (0, 1, 137, 256, 257, 300):
        total = np.sqrt(sum(np.sum(leaf**2) for leaf in jax.tree.leaves(run.params(step, 2))))
        assert norms.sel(member=2, step=step) == pytest.approx(total, rel=1e-6)


def test_a_replayed_probe_gives_what_training_recorded(run):
    replayed = jaxattn.open_run(run.path).replay(["accuracy", "scores"])
    xr.testing.assert_allclose(replayed, run.metrics, atol=1e-6)
    part = run.replay("scores", [30, 270], members=[1, 2])
    xr.testing.assert_allclose(part, run.metrics[list(part)].sel(step=[30, 270], member=[1, 2]))


def test_a_model_has_its_own_angles(run):
    examples = run.examples
    for member in range(3):
        logits = run.model(300, member)(examples.tokens).logits[:, -1]
        loss = -jax.nn.log_softmax(logits)[np.arange(256), examples.answer[:, 0]].mean()
        assert run.metrics.loss.sel(member=member, step=300) == pytest.approx(float(loss), rel=1e-4)


def test_weights_can_be_replayed_on_longer_examples_and_under_a_mask(run):
    changes = {"task.length": 9, "model.position.plane_mask": [0, 1], "evaluate.examples": 3}
    pattern = run.replay("patterns", [300], [2], overrides=changes).pattern
    assert (pattern.sizes["example"], pattern.sizes["key"]) == (3, 10)

    masked = run.model(300, 2, overrides={"model.position.plane_mask": [0, 1]})(run.examples.tokens)
    edit = jaxattn.Edit("layer_0.query", 0.0, np.array([True, False, True, False]))
    edited = run.model(300, 2)(run.examples.tokens, edits=[edit])
    np.testing.assert_allclose(masked.logits, edited.logits, atol=1e-4)
    replayed = run.replay("patterns", [300], [2], overrides={"model.position.plane_mask": [0, 1]})
    np.testing.assert_allclose(
        replayed.pattern[0, 0, :, 0], masked.activations["layer_0.pattern"][:4], atol=1e-5
    )

    for change, message in [({"model.width": 4}, "do not fit"), ({"seed": 1}, "cannot change")]:
        with pytest.raises(InputError, match=message):
            run.replay("accuracy", [0], overrides=change)


def test_each_boundary_is_a_step_where_the_rule_flips(run):
    timeline = run.phases()[2]
    at = timeline.transition_step
    before, after = run.replay("accuracy", [at - 1, at], [2]).hard_accuracy.values[0]
    assert before < 0.9 <= after
    earlier = run.phases(systematic=0.6)[2].transition_step
    before, after = run.replay("accuracy", [earlier - 1, earlier], [2]).hard_accuracy.values[0]
    assert before < 0.6 <= after and earlier < at
    assert run.aligned([0]).hard_accuracy.sel(member=2, offset=0) == pytest.approx(0.9, abs=0.1)


def test_a_member_still_on_its_shortcut_has_no_heuristic_end(tmp_path):
    early = train(tmp_path, {"train.steps": 40})
    stuck = early.phases(systematic=1, heuristic=1e-9, locate=False)[0]
    assert (stuck.outcome, stuck.heuristic_end) == ("heuristic", None)


@pytest.mark.bits
def test_missing_steps_are_recomputed_bit_for_bit(run, sparse):
    assert_same_run(sparse, run, steps=[1, 50, 137, 251, 299])
    assert sparse.replay("scores", range(45, 56)).identical(run.replay("scores", range(45, 56)))


@pytest.mark.slow
def test_other_bits_are_refused_on_request_and_never_stored(run, sparse, monkeypatch):
    sparse.store(range(135, 140), members=[0])
    before = digests(sparse.path)
    sparse.store(range(135, 140), members=[0])
    assert digests(sparse.path) == before

    build = AdamW.build
    monkeypatch.setattr(
        AdamW, "build", lambda self, rate, decay: build(self, rate * 1.00001, decay)
    )
    elsewhere = jaxattn.open_run(sparse.path)
    assert_same_bits(elsewhere.params(137, 0), run.params(137, 0))
    with pytest.raises(MismatchError, match=r"Step 3 of member 1.*other bits"):
        elsewhere.params(3, 1, exact=True)
    with pytest.raises(MismatchError, match="other bits"):
        elsewhere.store([3])
    assert digests(sparse.path) == before
    with pytest.warns(UserWarning, match="close copies"):
        on_copies = elsewhere.phases(systematic=0.6)[2]
    original = run.phases(systematic=0.6)[2]
    assert on_copies.located
    assert [phase.start for phase in on_copies.phases] == [phase.start for phase in original.phases]
    assert original.copy_distance == 0 < on_copies.copy_distance < 1e-3


def test_a_longer_fork_must_choose_where_its_rate_decays(tmp_path):
    parent = train_index(tmp_path / "parent", {"train.schedule": "cosine"})
    out = tmp_path / "fork"
    with pytest.raises(InputError, match=r"train.decay_steps=20 keeps.*train.decay_steps=40 "):
        parent.fork(15, {"train.steps": 40}, out=out, progress=False)
    assert not out.exists()

    # This stores what a longer fork stored before the choice was asked for.
    parent.fork(15, {"train.steps": 40, "train.decay_steps": None}, out=out, progress=False)
    log = jaxattn.open_run(out).training_log
    assert log.learning_rate.sel(step=16) == pytest.approx(
        3e-2 * (1 + np.cos(np.pi * 11 / 36)) / 2, rel=1e-5
    )
    shutil.rmtree(out / "groups" / "0" / "0000016-0000040")
    changes = {"train.steps": 40, "train.decay_steps": 40}
    assert parent.fork(15, changes, out=out, progress=False).training_log.identical(log)


def test_a_stored_fork_that_did_not_inherit_is_told_how_to_resume(tmp_path):
    parent = train_index(tmp_path / "parent", {"train.schedule": "cosine"})
    out = tmp_path / "fork"
    changes = {"train.steps": 12, "task.extra_tokens": 2}
    own = {"train.decay_steps": None, "trained_lengths": None}
    log = parent.fork(10, changes | own, out=out, progress=False).training_log
    shutil.rmtree(out / "groups" / "0" / "0000011-0000012")
    with pytest.raises(InputError, match="add: ") as refusal:
        parent.fork(10, changes, out=out, progress=False)
    named = read_assignments(str(refusal.value).partition("add: ")[2].split())
    assert parent.fork(10, changes | named, out=out, progress=False).training_log.identical(log)


@pytest.mark.bits
def test_a_fork_with_no_change_reproduces_its_parent(run, sparse, tmp_path):
    fork = sparse.fork(137, out=tmp_path / "fork", progress=False)
    for member in range(3):
        for step in (137, 138, 300):
            assert_same_bits(fork.params(step, member), run.params(step, member))
    later = slice(140, None)
    assert (fork.metrics.loss.sel(step=later) == run.metrics.loss.sel(step=later)).all()
    with pytest.raises(InputError, match="forked from"):
        fork.params(136, 0)
    with pytest.raises(InputError, match="holds a fork"):
        train(fork.path)


@pytest.mark.bits
def test_a_fork_can_sweep_and_can_be_extended(run, tmp_path):
    changes = {"sweep.train.learning_rate": [0, 1e-2], "train.steps": 110}
    run.fork(100, changes, out=tmp_path, members=[1], progress=False)
    fork = run.fork(100, changes | {"train.steps": 320}, out=tmp_path, members=[1], progress=False)
    assert fork.members[0] == {"parent": 1, "model.position.base": 100, "train.learning_rate": 0}
    assert_same_bits(fork.params(320, 0), run.params(100, 1))
    assert_same_bits(fork.params(300, 1), run.params(300, 1))


@pytest.mark.slow
def test_a_fork_under_another_optimiser_keeps_its_parents_apart(run, tmp_path):
    changes = {"train.optimizer": "sgd", "model.position.base": 7, "train.steps": 20}
    fork = run.fork(10, changes, out=tmp_path, progress=False)
    assert_same_bits(fork.params(10, 2), run.params(10, 2))
    assert fork.transitions()["parent.model.position.base"].values.tolist() == [1, 100, 10_000]

    reopened = jaxattn.open_run(tmp_path)._history()
    changes = {"train.optimizer": "muon", "train.steps": 30}
    (child,) = plan_fork(reopened, [Branch(0, 20, changes)], RunFolder(tmp_path / "new")).configs
    assert child.train.optimizer.momentum == 0.95  # Its own default, not SGD's 0.


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (10, {"model.width": 16}, "weights do not fit"),
        (300, {}, "needs more"),
        (301, {}, "0 to 300"),
    ],
)
def test_impossible_forks_leave_no_folder(run, tmp_path, step, changes, message):
    with pytest.raises(InputError, match=message):
        run.fork(step, changes, out=tmp_path / "fork", progress=False)
    assert not (tmp_path / "fork").exists()


@pytest.mark.parametrize(
    ("step", "member"), [(-1, 0), (301, 0), (1.5, 0), (True, 0), (0, 3), (0, -1), (0, None)]
)
def test_a_step_or_member_out_of_range_is_refused(run, step, member):
    with pytest.raises(InputError, match="must be from 0 to"):
        run.params(step, member)


def test_an_export_is_an_ordinary_orbax_checkpoint(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = run.export(137, 2, path="exported")
    assert_same_bits(ocp.PyTreeCheckpointer().restore(path), run.params(137, 2))
    with pytest.raises(InputError, match="exists"):
        run.export(138, 2, path="exported")


def test_an_export_has_the_format_that_its_name_says(run, tmp_path):
    expected = flatten_dict(run.params(137, 2), sep=".")
    assert_same_bits(load_file(run.export(137, 2, path=tmp_path / "m.safetensors")), expected)
    with np.load(run.export(137, 2, path=tmp_path / "m.NPZ")) as arrays:
        assert_same_bits(dict(arrays), expected)
    with pytest.raises(InputError, match=r"does not write \.pt"):
        run.export(137, 2, path=tmp_path / "m.pt")


def test_results_survive_netcdf_and_csv(run, tmp_path):
    jaxattn.save(run.metrics, tmp_path / "metrics.nc")
    assert xr.load_dataset(tmp_path / "metrics.nc", engine="h5netcdf").equals(run.metrics)

    jaxattn.save(run.metrics.assign_coords(heuristic=["=1+1", "shallow"]), tmp_path / "metrics.csv")
    jaxattn.save(run.metrics.loss, tmp_path / "loss.csv")
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert len(rows) == sum(array.size for array in run.metrics.values())
    assert {row["heuristic"] for row in rows} == {"", "'=1+1", "shallow"}
    wanted = {"variable": "symbolic", "member": "2", "step": "300", "layer": "0", "head": "1"}
    (row,) = (row for row in rows if wanted.items() <= row.items())
    assert float(row["model.position.base"]) == 10_000
    assert np.float32(row["value"]) == run.metrics.symbolic.sel(member=2, step=300, layer=0, head=1)


def test_each_member_of_a_fork_has_an_origin_of_its_own(run, tmp_path):
    steps = {0: 290, 1: 283, 2: 290}
    fork = run.fork(steps.get, out=tmp_path, progress=False)
    assert fork.steps == range(283, 301) and fork.is_fork_of(run)
    assert [member["parent"] for member in fork.members] == [0, 1, 2]
    for member, step in steps.items():
        assert fork.stored_steps(member)[0] == step
        assert_same_bits(fork.params(step, member), run.params(step, member))
        assert_same_bits(fork.params(300, member), run.params(300, member))
    loss = fork.replay("accuracy", [285, 295]).loss
    assert loss.notnull().values.tolist() == [[False, True], [True, True], [False, True]]
    with pytest.raises(InputError, match="step must be from 290 to 300"):
        fork.params(285, 0)

    assert run.fork(steps.get, out=tmp_path, progress=False).members == fork.members
    with pytest.raises(InputError, match="another origin"):
        run.fork(290, out=tmp_path, progress=False)
    with pytest.raises(InputError, match=r"parent\.step was 290, is now 283"):
        run.fork({0: 283, 1: 283, 2: 290}.get, out=tmp_path, progress=False)
