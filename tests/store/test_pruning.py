"""Pruning frees disk, keeps every metric and step, and may be killed at any moment."""

import json
import shutil
from pathlib import Path

import pytest
from support import assert_same_bits, assert_same_run, digests, train

import jaxattn
from jaxattn.store import blocks, writing
from jaxattn.training import group


@pytest.fixture
def copy(run, tmp_path):
    return jaxattn.open_run(shutil.copytree(run.path, tmp_path / "copy"))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_pruning_frees_what_it_says_and_loses_nothing(run, copy, command):
    before, files = size_of(copy.path), digests(copy.path)
    status, said, _ = command("prune", copy.path, "--every", 100, "--dry-run")
    assert (status, digests(copy.path)) == (0, files)
    assert "in up to 255 steps of training" in said and f"jaxattn {jaxattn.__version__}" in said
    pruned = json.loads(command("prune", copy.path, "--every", 100, "--json")[1])
    assert (pruned["kept"], pruned["dropped"]) == (3 * 5, 3 * 296)  # 0, 100, 200, 256 and 300.
    assert before - size_of(copy.path) == pytest.approx(pruned["freed_bytes"], rel=0.1)
    assert size_of(copy.path) < before / 5 and copy.prune(100).dropped == 0
    assert_same_run(copy, run, [0, 100, 137, 256, 299])
    assert_same_run(train(copy.path), run, [300])


def test_blocks_of_one_step_are_pruned_too_and_still_fork_and_rebuild(run, tmp_path):
    with pytest.MonkeyPatch.context() as patch:  # As for a large model.
        patch.setattr(group, "block_length", lambda *_: 1)
        short = train(tmp_path / "run", {"train.steps": 7, "sweep.model.position.base": [1, 10]})
    weights = [short.params(step, 1) for step in short.steps]
    pruned = short.prune(5)
    assert (pruned.kept, pruned.dropped, pruned.most_steps) == (2 * 3, 2 * 5, 4)
    assert_same_bits([short.params(step, 1) for step in short.steps], weights)
    fork = short.fork(3, out=tmp_path / "fork", progress=False)
    assert_same_bits(fork.params(7, 1), weights[7])
    shutil.rmtree(short.path / "groups" / "0" / "0000004-0000004")
    train(short.path, {"train.steps": 7, "sweep.model.position.base": [1, 10]})
    assert_same_bits(short.params(4, 1), weights[4])


@pytest.mark.parametrize("renames", range(3))
def test_a_run_is_whole_wherever_pruning_is_killed(run, copy, renames):
    replace, done = Path.replace, []

    def dying(scratch, target):
        if "groups" in scratch.parts and not done.append(target) and len(done) > min(renames, 1):
            if renames == 2:
                replace(scratch, target)
            raise KeyboardInterrupt
        return replace(scratch, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        patch.setattr("jaxattn.store.files.remove", lambda _: None)  # A kill cleans nothing up.
        copy.prune(100)
    assert_same_run(copy, run, [100, 256])
    copy.prune(100)
    names = {path.name for path in copy.path.glob("groups/*/*/*")}
    assert (
        names == {"record.npz", "state", "state-1"} and size_of(copy.path) < size_of(run.path) / 5
    )


def test_pruning_refuses_bad_input_and_a_run_that_is_training(copy):
    for every in (0, 1.5, True, "10"):
        with pytest.raises(jaxattn.InputError, match="whole number from 1"):
            copy.prune(every)
    with writing(copy.path), pytest.raises(jaxattn.StorageError, match="Another process"):
        copy.prune(10)


def test_finding_steps_lists_the_folder_once(tmp_path, monkeypatch):
    for first in range(0, 3000, 3):
        (tmp_path / f"{first:07d}-{first + 2:07d}").mkdir()
    listings, list_folder = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or list_folder(path))
    found = list(blocks.GroupFolder(tmp_path).blocks_at(range(1, 3000, 2)))
    assert len(listings) == 1 and [steps for _, steps in found[:3]] == [[1], [3, 5], [7]]
