"""Time, peak memory, disk and read speed of a run, beside its dry run's estimates.

The dry run leaves the compilation in the cache, and the report is left out.

python scripts/tables/footprint.py binding train.steps=300
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jaxattn


def measure(*arguments: str) -> tuple[str, str]:
    """A command's output, and its wall time and peak memory."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "jaxattn", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, f"{time.perf_counter() - began:.0f} s, {peak / 1e6:.0f} MB of memory"


with tempfile.TemporaryDirectory() as out:
    dry = json.loads(measure("run", *sys.argv[1:], "--out", out, "--dry-run", "--json")[0])
    print(
        f"estimate: {dry['memory_bytes'] / 1e6:.0f} MB of memory, "
        f"{dry['disk_bytes'] / 1e6:.1f} MB of disk"
    )
    _, cost = measure("run", *sys.argv[1:], "--out", out, "--no-report")
    disk = sum(path.stat().st_size for path in Path(out).rglob("*") if path.is_file())
    print(f"training: {cost}, {disk / 1e6:.1f} MB of disk")
    _, cost = measure("replay", out, "--probe", "weight_norms", "--steps", ":", "--trust-code")
    print(f"replay of every step: {cost}")

    run = jaxattn.open_run(out)
    seconds = []
    every = run.member_settings(0)["checkpoint"]["every"]
    for _ in range(201):
        step = random.choice(run.steps[::every])
        member = random.randrange(len(run.members))
        began = time.perf_counter()
        run.params(step, member)
        seconds.append(time.perf_counter() - began)
    first, *later = (1000 * taken for taken in seconds)
    print(
        f"one stored step: first {first:.0f} ms, "
        f"then median {statistics.median(later):.0f} ms, most {max(later):.0f} ms"
    )
