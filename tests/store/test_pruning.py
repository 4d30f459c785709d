"""Pruning frees disk, keeps every metric and step, and may be killed at any moment."""

import errno
import json
import random
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from flax.traverse_util import flatten_dict
from setups import another_processor
from support import assert_same_bits, assert_same_run, digests, mostly_slow, train, train_index

import jaxattn
from jaxattn.errors import DiskFullError
from jaxattn.runtime import files
from jaxattn.store import GroupFolder, blocks, writing
from jaxattn.store.checksum import checksum
from jaxattn.training import group


@pytest.fixture
def copy(run, tmp_path):
    return jaxattn.open_run(shutil.copytree(run.path, tmp_path / "copy"))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_pruning_frees_what_it_says_and_loses_nothing(run, copy, command):
    before, files = size_of(copy.path), digests(copy.path)
    status, said, notice = command("prune", copy.path, "--every", 100, "--dry-run")
    assert (status, digests(copy.path)) == (0, files)
    assert "in up to 255 steps of training" in said
    assert f"this setup: jaxattn {jaxattn.__version__}" in notice and "processor" in notice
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
        patch.setattr("jaxattn.runtime.files.remove", lambda _: None)  # A kill cleans nothing up.
        copy.prune(100)
    assert_same_run(copy, run, [100, 256])
    copy.prune(100)
    names = {path.name for path in copy.path.glob("groups/*/*/*")}
    assert (
        names == {"record.npz", "state", "state-1"} and size_of(copy.path) < size_of(run.path) / 5
    )


@pytest.fixture
def short_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "block_length", lambda _, every, steps: 10 // every * every)
        yield


def checksums(run, steps):
    return [checksum(flatten_dict(run.params(step, 0, exact=True), sep=".")) for step in steps]


def test_each_setup_prunes_only_what_it_trained(tmp_path, short_blocks):
    train_index(tmp_path)
    with another_processor():
        run = train_index(tmp_path, {"train.steps": 40})
    assert len(run.environments) == 2
    original = checksums(run, range(41))

    pruned = jaxattn.open_run(tmp_path).prune(25)
    assert run.stored_steps() == [0, *range(20, 41)]
    assert (pruned.dropped, pruned.unproven) == (19, 18)  # 20 to 39, but for 25 and 30.
    assert "bit for bit here: 18." in pruned.describe()
    with another_processor():
        there = jaxattn.open_run(tmp_path)
        there.prune(25)
        assert run.stored_steps() == [0, 20, 25, 30, 40]
        assert checksums(there, range(20, 41)) == original[20:]
    assert checksums(jaxattn.open_run(tmp_path), range(21)) == original[:21]


def test_steps_after_a_missing_block_are_kept(tmp_path, short_blocks):
    run = train_index(tmp_path, {"train.steps": 40})
    shutil.rmtree(tmp_path / "groups" / "0" / "0000011-0000020")
    run.prune(1000)
    assert run.stored_steps() == [0, 10, *range(21, 31), 40]


def test_what_store_was_asked_for_stays(tmp_path):
    run = train_index(tmp_path, {"checkpoint.every": 2})
    run.store([3, 4])
    assert run.prune(10).kept == 5
    assert run.stored_steps() == [0, 3, 4, 10, 20]


def test_one_replay_or_store_trains_through_a_pruned_run_once(tmp_path, short_blocks):
    run = train_index(tmp_path, {"train.steps": 60})
    whole = run.replay("weight_norms", range(61))
    run.prune(1000)
    trained = []
    unroll = group.Group.unroll

    def counted(self, device, state, start, end, *others, **named):
        trained.append(end - start)
        return unroll(self, device, state, start, end, *others, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group.Group, "unroll", counted)
        assert run.replay("weight_norms", range(61)).identical(whole)
        run.store([5, 25, 55])
    assert trained == [59, 55]
    assert run.stored_steps() == [0, 5, 25, 55, 60]


@contextmanager
def full_disk(folder):
    """A write fails if the folder would then be larger than it is now."""
    limit = size_of(folder)
    flush = files.flush

    def flush_if_there_is_room(path):
        if size_of(folder) > limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "flush", flush_if_there_is_room)
        yield


class Killed(BaseException):
    pass


@contextmanager
def killed_after(renames):
    """Every change to a run is a rename. After so many, nothing more is renamed or deleted."""
    replace = Path.replace
    done = []

    def dying(source, target):
        if len(done) >= renames:
            patch.setattr(files, "remove", lambda _: None)
            patch.setattr(blocks, "remove", lambda _: None)
            raise Killed
        done.append(target)
        return replace(source, target)

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(Path, "replace", dying)
        yield


@pytest.mark.parametrize("renames", [0, 1, 2, 100])
def test_pruning_needs_no_free_space_and_may_be_killed_without_any(tmp_path, renames):
    run = train_index(tmp_path)
    original = checksums(run, [7, 10, 20])
    with full_disk(tmp_path), killed_after(renames):
        run.prune(10)
    assert run.stored_steps() == {0: list(range(21)), 1: [0], 2: [0], 100: [0, 10, 20]}[renames]
    assert checksums(run, [7, 10, 20]) == original
    run.prune(10)
    assert run.stored_steps() == [0, 10, 20]
    assert checksums(run, [7, 10, 20]) == original


def test_a_full_disk_never_puts_a_pinned_step_at_risk(tmp_path):
    run = train_index(tmp_path)
    run.store([3])
    with full_disk(tmp_path), pytest.raises(jaxattn.StorageError, match="disk is full"):
        run.prune(10)
    assert run.stored_steps() == list(range(21))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = train_index(tmp_path_factory.mktemp("undisturbed"), {"train.steps": 50})
    return checksums(run, range(51))


@pytest.mark.bits
@pytest.mark.parametrize("seed", mostly_slow(range(6)))
def test_no_order_of_pruning_storing_kills_and_resuming_loses_a_step(
    tmp_path, short_blocks, undisturbed, seed
):
    chance = random.Random(seed)
    settings = {"checkpoint.every": chance.choice([1, 2]), "train.steps": 14}
    run = train_index(tmp_path, settings)
    promised = set()

    def resume():
        settings["train.steps"] = min(50, settings["train.steps"] + chance.randrange(13))
        train_index(tmp_path, settings)

    def store():
        steps = chance.sample(run.steps, 2)
        run.store(steps)
        promised.update(steps)

    def prune():
        run.prune(chance.choice([3, 7, 20, 1000]))

    def prune_on_a_full_disk():
        with full_disk(tmp_path), suppress(DiskFullError):
            prune()

    actions = 3 * [resume, store, prune, prune_on_a_full_disk]
    chance.shuffle(actions)
    for action in actions:
        reached = run.steps[-1]
        with killed_after(chance.choice([0, 1, 2, 3, 4, 1000, 1000, 1000])):
            action()
        assert run.steps[-1] >= reached
        assert promised <= set(run.stored_steps())
        step = chance.choice(run.steps)
        assert checksums(run, [step]) == [undisturbed[step]]
    train_index(tmp_path, settings | {"train.steps": 50})
    assert checksums(jaxattn.open_run(tmp_path), range(51)) == undisturbed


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
    found = list(GroupFolder(tmp_path).blocks_at(range(1, 3000, 2)))
    assert len(listings) == 1 and [steps for _, steps in found[:3]] == [[1], [3, 5], [7]]
