"""On another setup, a run replays, forks and resumes from copies that are measured to be close."""

import json
import shutil
import sys
from contextlib import nullcontext

import jax
import numpy as np
import pytest
from setups import another_processor
from support import INDEX, assert_same_bits, digests, train_index

import jaxattn
from jaxattn import MismatchError
from jaxattn.training import copies
from jaxattn.training.group import Group

SPARSE = {"checkpoint.every": 10}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train_index(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return train_index(tmp_path_factory.mktemp("sparse"), SPARSE)


def distance(copy, original):
    one = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(copy)])
    other = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(original)])
    return np.linalg.norm(one - other) / np.linalg.norm(other)


def test_a_replay_uses_close_copies_and_marks_them(dense, sparse, command):
    assert "copy_distance" not in sparse.replay("weight_norms", [9, 10]).coords
    with another_processor():
        there = jaxattn.open_run(sparse.path)
        with pytest.warns(UserWarning, match="close copies"):
            norms = there.replay("weight_norms", [9, 10]).total_weight_norm
        copy = there.params(9, exact=False)
        with pytest.warns(UserWarning, match="close copies"):
            _, said, _ = command("replay", sparse.path, "--probe", "weight_norms", "--steps", 9)
    true_distance = distance(copy, dense.params(9))
    assert 0 < true_distance < 1e-5
    # It is measured one step later.
    assert norms.copy_distance.values[0] == pytest.approx([true_distance, 0], rel=0.3)
    assert "Some steps are copies" in said


def test_a_copy_goes_back_to_the_stored_weights_on_its_way(dense, sparse):
    with another_processor():
        there = jaxattn.open_run(sparse.path)
        errors = [distance(there.params(at, exact=False), dense.params(at)) for at in (9, 11)]
    assert errors[1] < errors[0] / 2


def test_a_copy_that_is_not_close_is_refused_unless_drift_is_accepted(sparse):
    with another_processor(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies, "CLOSE", 1e-9)
        there = jaxattn.open_run(sparse.path)
        with pytest.raises(MismatchError, match=r"by step 20 the copy is off.*--inexact"):
            there.params(15)
        with pytest.warns(UserWarning, match="not close"):
            there.params(15, exact=False)


def test_a_fork_from_a_close_copy_says_so_and_resumes_without_its_parents_steps(dense, tmp_path):
    with another_processor(), pytest.warns(UserWarning, match="close copies"):
        fork = jaxattn.open_run(dense.path).fork(7, out=tmp_path, progress=False)
    assert_same_bits(fork.params(7), dense.params(7))
    assert distance(fork.params(20), dense.params(20)) < 1e-4
    origin = json.loads((tmp_path / "run.json").read_text())["members"][0]["origin"]
    assert 0 < origin["distance"] == fork.metrics.attrs["origin_distance"] < 1e-5

    trained = set()
    unroll = Group.unroll

    def noted(self, *arguments, **named):
        trained.add(self.folder.path)
        return unroll(self, *arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "unroll", noted)
        longer = dense.fork(7, {"train.steps": 25}, out=tmp_path, progress=False)
    assert trained == {longer.path / "groups" / "0"}
    assert longer.replay("weight_norms", [25]).attrs["origin_distance"] == origin["distance"]


def test_a_lost_block_is_rebuilt_elsewhere_only_if_it_leads_close_to_the_next(tmp_path):
    train_index(tmp_path, {"train.steps": 10})
    original = train_index(tmp_path).params(10)
    shutil.rmtree(tmp_path / "groups" / "0" / "0000001-0000010")
    with another_processor():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(copies, "CLOSE", 1e-9)
            with pytest.raises(MismatchError, match="do not lead to"):
                train_index(tmp_path)
        with pytest.warns(UserWarning, match="close copies"):
            assert 0 < distance(train_index(tmp_path).params(10), original) < 1e-5


OPTIMISER = """
import jaxattn, optax

class Mine(jaxattn.Optimizer):
    def build(self, learning_rate, weight_decay):
        return optax.adamw(learning_rate, b1=0.9, b2=0.99, eps=1e-8, weight_decay=1 * weight_decay)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "setup"),
    [
        ("eps=1e-8", "eps=2e-8", nullcontext),
        ("b1=0.9", "b1=0.8", another_processor),
        ("b2=0.99", "b2=0.9", another_processor),
        ("decay=1 *", "decay=10 *", another_processor),
    ],
)
def test_an_edited_optimiser_yields_no_copy_and_loses_no_step(
    tmp_path, monkeypatch, old, new, setup
):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    settings = shutil.copy(INDEX, tmp_path)
    name = f"optimiser_{old.partition('=')[0]}"
    source = tmp_path / f"{name}.py"
    source.write_text(OPTIMISER)
    # At so low a rate, the weights of any optimiser stay near the stored ones.
    changes = SPARSE | {"train.optimizer": f"{name}:Mine", "train.learning_rate": 1e-4}
    jaxattn.train(settings, changes, "run", progress=False)
    source.write_text(OPTIMISER.replace(old, new))
    del sys.modules[name]
    before = digests(tmp_path / "run" / "groups")
    with setup():
        run = jaxattn.open_run("run", trust_code=True)
        for exact in (None, False):
            with pytest.raises(MismatchError, match=r"[Yy]our own"):
                run.params(13, exact=exact)
            with pytest.raises(jaxattn.JaxattnError, match=r"[Yy]our own"):
                run.fork(13, out="fork", exact=exact, progress=False)
        assert run.prune(20).unproven == 1
    assert digests(tmp_path / "run" / "groups") == before
