"""On a real Slurm, which scripts/checks/slurm starts."""

import json
import subprocess
import time

import pytest
from support import SMALL, assert_same_run, digests, python, train

import jaxattn

pytestmark = pytest.mark.slurm
STEPS = 12_000


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def wait_until(holds, logs):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline, [log.read_text() for log in logs.glob("*.out")]
        time.sleep(0.1)


def test_jobs_that_are_preempted_or_out_of_time_requeue_and_lose_nothing(tmp_path):
    out, logs = tmp_path / "my run", tmp_path / "my run-slurm"
    command = "-m", "jaxattn", "run", SMALL, f"train.steps={STEPS}", "--out", out, "--json"
    submitted = python(*command, "--slurm", "partition=spare time=5")
    assert submitted.returncode == 0, submitted.stderr
    queued = json.loads(submitted.stdout)
    assert queued["jobs"] == 2
    first = f"{queued['job']}_0"

    def blocks():
        return sorted(out.glob("groups/0/0*"))

    def restarts():
        return int(slurm("scontrol", "show", "job", first).partition("Restarts=")[2].split()[0])

    # A job in the urgent partition takes both processors.
    wait_until(lambda: len(blocks()) > 2, logs)
    slurm("sbatch", "-p", "urgent", "-c", "2", "-o", "/dev/null", "--wait", "--wrap", "true")
    saved = {block: digests(block) for block in blocks()}
    assert restarts() == 1 and int(blocks()[-1].name[-7:]) < STEPS

    # Slurm sends this signal shortly before a job's time is up.
    wait_until(lambda: len(blocks()) > len(saved), logs)
    slurm("scancel", "--signal", "USR2", first)
    wait_until(lambda: not slurm("squeue", "--noheader"), logs)
    assert restarts() == 2 and "JobState=COMPLETED" in slurm("scontrol", "show", "job", first)
    (log,) = logs.glob(f"{first}_*.out")
    second_attempt = log.read_text().split("Starting with")[2]
    assert second_attempt.index("Stopped and saved.") < second_attempt.index("Requeued job")

    assert all(digests(block) == before for block, before in saved.items())
    uninterrupted = train(tmp_path / "whole", {"train.steps": STEPS})
    assert_same_run(jaxattn.open_run(out), uninterrupted, range(0, STEPS + 1, 500))
    assert not list(out.rglob("*.pkl"))


def test_a_fork_in_arms_trains_as_an_array_job(run, tmp_path):
    arms = {"frozen": lambda _: {"train.steering": [{"name": "freeze", "heads": [[0, 0]]}]}}
    queued = run.submit_fork(200, arms=arms, out=tmp_path / "fork", slurm={"jobs": 2})
    assert (queued.jobs, queued.members) == (2, 6)
    wait_until(lambda: not slurm("squeue", "--noheader"), queued.logs)
    here = run.fork(200, arms=arms, out=tmp_path / "here", progress=False)
    assert_same_run(jaxattn.open_run(queued.out), here, [200, 300])
