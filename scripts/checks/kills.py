"""Kill a run 20 times at random moments, and compare it with one that was never interrupted."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxattn

KILLS = 20
STEPS = 9000
SETTINGS = Path(__file__).parents[1] / "examples" / "own_code" / "my_sweep.yaml"


def start(out: Path) -> subprocess.Popen:
    command = [
        sys.executable,
        "-m",
        "jaxattn",
        "run",
        SETTINGS,
        f"train.steps={STEPS}",
        "--out",
        out,
    ]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def blocks(out: Path) -> set[Path]:
    return set(out.glob("groups/*/0*"))


with tempfile.TemporaryDirectory() as scratch:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/cache"  # Restarts need not compile.
    whole = Path(scratch, "whole")
    killed = Path(scratch, "killed")
    assert start(whole).wait() == 0

    for kill in range(KILLS):
        before = blocks(killed)
        process = start(killed)
        if kill % 4 == 0:  # Some kills land in start-up, and the rest among the writes.
            time.sleep(random.uniform(0, 8))
        else:
            while blocks(killed) == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.4))
        assert process.poll() is None, "The run ended before it was killed."
        process.kill()
        process.wait()
        assert blocks(killed) >= before
        half_written = len(list(killed.rglob(".partial-*")))
        print(f"kill {kill + 1}: {len(blocks(killed))} blocks, {half_written} half written")
    assert start(killed).wait() == 0

    first = jaxattn.open_run(whole)
    second = jaxattn.open_run(killed)
    assert first.metrics.identical(second.metrics) and first.phases() == second.phases()
    assert first.training_log.identical(second.training_log)
    for member in range(len(first.members)):
        for step in range(0, STEPS + 1, 100):
            np.testing.assert_equal(first.params(step, member), second.params(step, member))
    print(f"After {KILLS} kills, metrics, logs, phases and weights are identical.")
