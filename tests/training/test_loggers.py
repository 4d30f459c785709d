"""Each logger gets each member's whole history, and cannot stop training."""

import json
import os

import pytest
from support import INDEX, SMALL, python, train

import jaxattn
from jaxattn.runs.train import plan
from jaxattn.training.loggers import Logbook, TensorBoard, WeightsAndBiases


@pytest.mark.slow
def test_tensorboard_has_one_whole_series_per_member(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, {"train.steps": 20})
    run = train(tmp_path, {"train.steps": 40}, tensorboard=True)
    for member in range(3):
        events = EventAccumulator(str(tmp_path / "tensorboard" / f"member_{member}")).Reload()
        logged = {event.step: event.value for event in events.Scalars("symbolic/layer_0/head_1")}
        recorded = run.metrics.symbolic.sel(member=member, layer=0, head=1)
        assert logged == dict(zip(range(0, 41, 10), recorded.values.tolist(), strict=True))
        assert [event.step for event in events.Scalars("train_loss")][-40:] == list(range(1, 41))


def test_a_loggers_failure_is_a_warning_and_repeating_the_command_mends_it(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no route")

    with monkeypatch.context() as patched, pytest.warns(match=r"has stopped \(no route\)") as said:
        patched.setattr(TensorBoard, "log", fail)
        run = jaxattn.train(INDEX, None, tmp_path, progress=False, tensorboard=True)
    assert len(said) == 1 and run.phases()[0].finished
    logged = {}
    monkeypatch.setattr(TensorBoard, "log", lambda _, member, scalars: logged.update(scalars))
    jaxattn.train(INDEX, None, tmp_path, progress=False, tensorboard=True)
    assert list(logged) == list(run.steps)


@pytest.mark.slow
def test_weights_and_biases_has_a_run_for_each_member(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}

    def log_up_to(steps):
        options = f"train.steps={steps}", "--wandb", "--shard", "0/1", "--out", tmp_path / "run"
        done = python("-m", "jaxattn", "run", SMALL, "--json", *options, env=offline)
        assert done.returncode == 0 and json.loads(done.stdout) and "has stopped" not in done.stderr
        return sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))

    log_up_to(10)
    paths = log_up_to(20)
    assert log_up_to(20) == paths and len(paths) == 3
    for path in tmp_path.glob("run/wandb/**/*"):
        assert not path.is_symlink()
        assert path.is_dir() or os.fsencode(tmp_path) not in path.read_bytes()

    run = jaxattn.open_run(tmp_path / "run")
    members = set()
    for path in paths:
        records = list(map(Record.FromString, payloads(path.read_bytes())))
        (begun,) = (one.run for one in records if one.HasField("run"))
        config = {item.key: json.loads(item.value_json) for item in begun.config.update}
        rows = [
            {item.key or item.nested_key[0]: float(item.value_json) for item in one.history.item}
            for one in records
            if one.HasField("history")
        ]
        members.add(member := config["member"])
        assert begun.run_group == "run" and config["model"] == run.member_settings(member)["model"]
        assert [row["_step"] for row in rows] == [0, 10, 20]
        assert rows[-1]["train_loss"] == run.training_log.train_loss.sel(member=member, step=20)
        logged = [row["accuracy"] for row in rows if "accuracy" in row]
        assert logged == run.metrics.accuracy.sel(member=member).values.tolist()
    assert members == {0, 1, 2}


def test_weights_and_biases_gets_a_few_members_at_a_time_and_all_in_the_end(run, monkeypatch):
    begun = []
    open_counts = []
    logged = {member: {} for member in range(3)}

    def begin(_, member):
        begun.append(member)
        open_counts.append(len(begun))

    def log(_, member, scalars):
        assert member in begun and not scalars.keys() & logged[member].keys()
        logged[member] |= scalars

    monkeypatch.setattr(WeightsAndBiases, "__init__", lambda *_: None)
    monkeypatch.setattr(WeightsAndBiases, "most_live", 1)
    monkeypatch.setattr(WeightsAndBiases, "begin", begin)
    monkeypatch.setattr(WeightsAndBiases, "log", log)
    monkeypatch.setattr(WeightsAndBiases, "end", lambda _, member: begun.remove(member))
    logbook = Logbook(WeightsAndBiases(None))
    groups = plan(SMALL, None, run.path).groups
    for is_last in (False, True):
        for group in reversed(groups):
            logbook.follow(group, is_last)
    logbook.close(wait=True)

    assert open_counts == [1, 1, 1] and not begun
    for member, rows in logged.items():
        recorded = run.metrics.loss.sel(member=member).to_series().to_dict()
        assert {step: row["loss"] for step, row in rows.items()} == recorded


def payloads(log):
    """A .wandb file is a LevelDB log: records with a 7-byte header, in blocks of 32 KiB."""
    at, parts = 7, b""
    while at + 7 <= len(log):
        size, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        parts, at = parts + log[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield parts
            parts = b""
