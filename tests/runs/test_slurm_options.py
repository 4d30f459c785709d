"""What reaches sbatch, by way of a stand-in that keeps the script."""

import os
import shlex
import signal
from functools import partial

import pytest
from support import INDEX, SMALL

import jaxattn
from jaxattn import InputError
from jaxattn.cli.training import _slurm_options
from jaxattn.runs.submit import _Job
from jaxattn.runs.train import plan
from jaxattn.store import WHOLE, GroupFolder
from jaxattn.store.locks import writers
from jaxattn.training.plans.slurm_options import read_slurm_options


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Submit with these options, and return the options of the script."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("sbatch", "srun"):
        script = f'#!/bin/sh\ncp "$1" "{folder}/script"\necho "Submitted batch job 7"\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")

    def submit(slurm, overrides=None):
        jaxattn.submit(SMALL, overrides, out=tmp_path / "run", slurm=slurm)
        lines = (folder / "script").read_text().splitlines()
        words = [shlex.split(line)[1:] for line in lines if line.startswith("#SBATCH")]
        pairs = [word.removeprefix("--").partition("=") for (word,) in words]
        options = {name: value if equals else True for name, equals, value in pairs}
        assert len(options) == len(pairs), "an option is written twice"
        return options

    return submit


def test_the_defaults(written):
    options = written(None)
    assert (options["job-name"], options["time"], options["requeue"]) == ("jaxattn", "60", True)


def test_a_sweep_of_256_tiny_members_is_one_gpu_job(written):
    changes = {"sweep": [{"seed": range(256)}], "train.group_size": None, "train.steps": 1}
    assert "array" not in written({"gres": "gpu:1"}, changes)


@pytest.mark.parametrize(
    ("group_size", "slurm", "array"),
    [
        (None, {}, "0-4%5"),
        (None, {"gpus": 1}, "0-2%3"),
        (1, {"gres": "gpu"}, "0-2%3"),
        (None, {"gres": "gpu:a100:2"}, "0-1%2"),
        (None, {"gpus": 1, "jobs": 16}, "0-9%10"),
        (5, {"gpus": 1, "jobs": 16}, "0-1%2"),
    ],
)
def test_gpu_jobs_are_counted_by_what_a_gpu_holds(written, group_size, slurm, array, monkeypatch):
    monkeypatch.setattr("jaxattn.runs.submit.MOST_WIDTH", 4)
    changes = {"sweep": [{"seed": range(10)}], "train.group_size": group_size}
    assert written(slurm, changes)["array"] == array


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_owner_can_reach_the_pickles(written, exists, tmp_path):
    folder = tmp_path / "run-slurm"
    if exists:
        folder.mkdir()
        folder.chmod(0o777)
    written(None)
    assert list(folder.glob("*.pkl")) and folder.stat().st_mode & 0o777 == 0o700


def test_another_users_folder_gets_no_pickle(written, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(InputError, match="belongs to another user"):
        written(None)
    assert not list(tmp_path.rglob("*.pkl"))


@pytest.mark.slow
def test_a_job_that_is_out_of_time_saves_before_it_requeues(tmp_path, monkeypatch):
    write = GroupFolder.write
    seen = []

    def write_and_give_notice(folder, contents):
        write(folder, contents)
        if len(folder.blocks()) == 1:
            os.kill(os.getpid(), signal.SIGUSR2)

    def requeue(*_):
        seen.append((writers(tmp_path), jaxattn.open_run(tmp_path).steps[-1]))
        raise SystemExit

    monkeypatch.setattr(GroupFolder, "write", write_and_give_notice)
    job = _Job(partial(plan, INDEX, {"train.steps": 100_000}, tmp_path), WHOLE, tensorboard=False)
    as_submitit_sets = {signal.SIGUSR2: requeue, signal.SIGTERM: lambda *_: None}
    previous = {number: signal.signal(number, one) for number, one in as_submitit_sets.items()}
    try:
        with pytest.raises(SystemExit):
            job()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    last_saved = jaxattn.open_run(tmp_path).steps[-1]
    assert seen == [([], last_saved)] and last_saved < 100_000


@pytest.mark.parametrize("jobs", [1, 2])  # submitit writes a lone job and an array apart.
def test_the_users_options_win_and_are_written_once(written, jobs):
    text = "job-name='my sweep' time=5-0:00:00 exclusive=false hold=TRUE no-requeue wckey=lab"
    options = written(_slurm_options(f'{text} comment="it\'s two words" jobs={jobs}'))
    expected = {"job-name": "my sweep", "time": "7200", "hold": True, "no-requeue": True}
    assert options.items() >= (expected | {"wckey": "lab", "comment": "it's two words"}).items()
    assert not {"exclusive", "requeue", "jobs"} & set(options)


@pytest.mark.parametrize(
    ("time", "minutes"),
    [
        (None, 60),
        (3, 3),
        (30.0, 30),
        ("90", 90),
        ("10:00", 10),
        ("10:01", 11),
        ("1:30:00", 90),
        ("2-3", 3060),
        ("2-3:04", 3064),
        ("2-3:04:05", 3065),
    ],
)
def test_time_takes_every_form_of_sbatch(time, minutes):
    assert read_slurm_options({"time": time}).minutes == minutes


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        *(({"exclusive": on}, {"exclusive": True, "requeue": True}) for on in (True, "True")),
        *(({"exclusive": off}, {"requeue": True}) for off in (False, None, "FALSE")),
        ({"--exclusive": "user", "nice": 0}, {"exclusive": "user", "nice": "0", "requeue": True}),
        ({"comment": "false", "partition": None}, {"comment": "false", "requeue": True}),
        ({"requeue": "false"}, {"no-requeue": True}),
        ({"no_requeue": False}, {"requeue": True}),
    ],
)
def test_true_and_false_turn_a_flag_on_or_leave_it_out(given, flags):
    assert read_slurm_options(given).flags == flags


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *(({"time": t}, "time is in minutes") for t in (1, "0", "1:30", "2h", "1:2:3:4", True)),
        ("partition=gpu", "must be a mapping"),
        (["exclusive"], "must be a mapping"),
        ({"partition": ["gpu", "spare"]}, "partition=gpu,spare"),
        ({"job-name": True}, "needs a value"),
        ({"job": 2}, "would read job as job-name"),
        ({"parsable": True}, "Drop it"),
        ({"requeue": "no"}, "true or false"),
        ({"requeue": True, "no-requeue": True}, "contradict"),
    ],
)
def test_bad_options_are_refused_without_sbatch(given, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=message):
        jaxattn.submit(SMALL, slurm=given)
