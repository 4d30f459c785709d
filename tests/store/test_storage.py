import errno
import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL, assert_same_bits, assert_same_run, digests, python, start, train

import jaxattn
from jaxattn import InputError, StorageError
from jaxattn.runtime import files
from jaxattn.store import blocks
from jaxattn.store.checkpoints import write_checkpoint
from jaxattn.store.checksum import checksum
from jaxattn.store.locks import writing

LONG = {"train.steps": 2500}


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "moved [ü] #1 %20")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), LONG)


def test_a_run_can_be_moved_and_reading_it_writes_nothing(run, copy):
    before = digests(copy)
    moved = jaxattn.open_run(copy)
    assert_same_run(moved, run, [137])
    moved.replay("scores", [5]), moved.phases(hold=2)
    assert digests(copy) == before
    assert not any(str(run.path).encode() in path.read_bytes() for path in before)


def test_a_run_opens_on_one_device_without_the_users_code_or_jax(run, tmp_path):
    script = f"""
import sys, jaxattn
run = jaxattn.open_run({str(run.path)!r})
print(run.params(137, 2)["readout"]["kernel"][0, 0], run.phases()[2].outcome, run.examples[0])
assert run.metrics.accuracy.shape[0] == 3 and "jax" not in sys.modules
assert not run.phases(hold=2)[0].located
run.model(137, 2)
"""
    (tmp_path / "my_lab.py").write_text("print('imported unasked')")
    done = python("-c", script, own_code=False, cwd=tmp_path)
    value = run.params(137, 2)["readout"]["kernel"][0, 0]
    assert done.stdout == f"{value!s} {run.phases()[2].outcome} {run.examples[0]}\n"
    assert "trust_code=True" in done.stderr.splitlines()[-1]


def test_a_later_format_is_refused(copy):
    manifest = json.loads((copy / "run.json").read_text())
    assert {"jax", "orbax-checkpoint", "device"} <= manifest["environments"][0].keys()
    (copy / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade jaxattn"):
        jaxattn.open_run(copy)


def flip_bytes(path):
    content = bytearray(path.read_bytes())
    content[::97] = bytes(byte ^ 4 for byte in content[::97])
    path.write_bytes(content)


def weights(block):
    return max((block / "state").rglob("*"), key=lambda path: path.is_file() * path.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda block: flip_bytes(weights(block)),
        lambda block: weights(block).write_bytes(b"short"),
        lambda block: shutil.rmtree(block / "state"),
        lambda block: flip_bytes(block / "record.npz"),
    ],
    ids=["flipped", "truncated", "missing", "record"],
)
def test_a_damaged_block_is_named_and_can_be_rebuilt(run, copy, damage):
    block = copy / "groups" / "0" / "0000001-0000256"
    damage(block)
    opened = jaxattn.open_run(copy)
    with pytest.raises(StorageError, match=r"0000001-0000256 is damaged.*delete its folder"):
        opened.params(137, 0)
    assert_same_bits(opened.params(257, 0), run.params(257, 0))
    shutil.rmtree(block)
    with pytest.raises(StorageError, match="no block for step 1"):
        _ = opened.metrics
    assert_same_run(train(copy), run, [137])


@given(st.integers(0, 11), st.integers(0, 31))
def test_any_flipped_bit_changes_the_checksum(index, bit):
    words = np.arange(12, dtype=np.float32).view(np.uint32)
    flipped = words.copy()
    flipped[index] ^= np.uint32(1 << bit)
    assert checksum({"a": flipped}) != checksum({"a": words}) != checksum({"a": words[::-1].copy()})
    assert checksum({"a": jax.numpy.asarray(flipped)}) == checksum({"a": flipped})


@pytest.mark.slow
def test_a_full_disk_loses_nothing(run, tmp_path, monkeypatch):
    write = blocks.write_arrays

    def write_until_full(path, index, arrays):
        if index["stored_steps"][-1] > 256:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, index, arrays)

    with monkeypatch.context() as patch:
        patch.setattr(blocks, "write_arrays", write_until_full)
        with pytest.raises(StorageError, match="the disk is full"):
            train(tmp_path)
    assert not list(tmp_path.rglob(".partial*"))
    assert jaxattn.open_run(tmp_path).steps == range(257)
    assert_same_run(train(tmp_path), run, [300])


def test_a_second_writer_is_refused(copy):
    with writing(copy), pytest.raises(StorageError, match="Another process"):
        train(copy)


def start_until_it_saves(out):
    saved = len(list(out.glob("groups/*/0*")))
    process = start("-m", "jaxattn", "run", SMALL, "train.steps=2500", "--out", out)
    while len(list(out.glob("groups/*/0*"))) < saved + 3 and process.poll() is None:
        time.sleep(0.01)
    return process


@pytest.mark.bits
@pytest.mark.slow
def test_killed_runs_resume_to_the_same_bits(uninterrupted, tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 0.2, 2):
        with start_until_it_saves(tmp_path) as process:
            time.sleep(delay)
            process.send_signal(signal.SIGSTOP)
            in_progress = jaxattn.open_run(tmp_path)
            assert (
                in_progress.metrics.step.size and not in_progress.phases(locate=False)[0].finished
            )
            with pytest.raises(StorageError, match="Another process"):
                train(tmp_path, LONG)
            process.kill()
    assert_same_run(train(tmp_path, LONG), uninterrupted, range(0, 2501, 250))
    assert not list(tmp_path.rglob(".partial*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_and_says_how_to_resume(uninterrupted, tmp_path, number):
    with start_until_it_saves(tmp_path) as process:
        process.send_signal(number)
        _, message = process.communicate()
    assert process.returncode == 1
    assert "Repeat the command to resume" in message and "Traceback" not in message
    assert 0 < jaxattn.open_run(tmp_path).steps[-1] < 2500
    assert_same_run(train(tmp_path, LONG), uninterrupted, range(0, 2501, 250))


@pytest.mark.bits
@pytest.mark.skipif("not config.getoption('--optimised')", reason="It is about XLA's fusions.")
def test_a_deep_model_resumes_recomputes_and_forks_to_the_same_bits(tmp_path):
    changes = {"sweep.model.position.base": [10, 100], "model.frozen_heads": [[0, 0]]}
    changes |= {"train.optimizer": "muon", "model.dropout": 0.1, "train.schedule": "constant"}
    changes |= {"train.warmup_steps": 0, "train.group_size": 2, "evaluate.examples": 64}
    changes |= {"evaluate.probes": [], "checkpoint.every": 20}
    for name, steps in [("whole", 40), ("resumed", 13), ("resumed", 40)]:
        run = jaxattn.train("binding", changes | {"train.steps": steps}, tmp_path / name)
    assert_same_run(run, jaxattn.open_run(tmp_path / "whole"), [7, 13, 14, 33, 40])
    assert_same_bits(run.fork(27, out=tmp_path / "fork").params(40, 1), run.params(40, 1))


def test_a_rename_is_flushed_after_what_it_renames(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(files, "flush", lambda path: flushed.append((path.name, target.exists())))
    with files.atomically(target := tmp_path / "block") as scratch:
        scratch.mkdir()
        (scratch / "weights").write_text("")
    assert flushed == [("weights", False), (scratch.name, False), (tmp_path.name, True)]


def test_saves_from_several_threads_do_not_overlap(tmp_path, monkeypatch):
    save, spans = ocp.Checkpointer.save, []

    def timed(*arguments, **options):
        spans.append("begin")
        time.sleep(0.05)
        save(*arguments, **options)
        spans.append("end")

    monkeypatch.setattr(ocp.Checkpointer, "save", timed)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: write_checkpoint(tmp_path / name, {"a": np.ones(2)}), "abc"))
    assert spans == ["begin", "end"] * 3
