"""What reaches sbatch, by way of a stand-in that keeps the script."""

import shlex

import pytest
from support import SMALL

import jaxattn
from jaxattn import InputError
from jaxattn.api.cluster import read_slurm_options
from jaxattn.cli.training import _slurm_options


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Submit with these options, and return the options of the script."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("sbatch", "srun"):
        script = f'#!/bin/sh\ncp "$1" "{folder}/script"\necho "Submitted batch job 7"\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")

    def submit(slurm):
        jaxattn.submit(SMALL, out=tmp_path / "run", slurm=slurm)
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
