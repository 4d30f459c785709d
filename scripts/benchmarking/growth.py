"""How a command's time and memory grow, when its job is ten times as large."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

_SMALL = ["index", "task.length=8", "evaluate.examples=512"]
_FACTOR = 10
# A process's peak begins at its parent's, so a small process starts the command.
_PEAK_OF = """
import resource, subprocess, sys
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
if done.returncode:
    sys.exit(done.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _steps(folder: Path, size: int) -> list[str]:
    return ["run", *_SMALL, f"train.steps={3000 * size}", "checkpoint.every=1"]


def _members(folder: Path, size: int) -> list[str]:
    seeds = json.dumps(list(range(2 * size)))  # For each of the preset's eight angles.
    return ["run", *_SMALL, "train.steps=400", f"sweep.seed={seeds}"]


def _rows(folder: Path, size: int) -> list[str]:
    digits = np.random.default_rng(0).integers(0, 10, (100_000 * size, 8))
    rows = np.column_stack([digits, digits.max(axis=1)])
    np.savetxt(folder / "rows.csv", rows, "%d " * 7 + "%d,%d", header="input,answer", comments="")
    return ["run", "rows.csv", "train.steps=100", "model.width=16", "model.layers=1"]


def _arms(folder: Path, size: int) -> list[str]:
    if not (folder / "parent").exists():
        _measure(
            folder, ["run", *_SMALL, "train.steps=400", "sweep={seed: [0, 1, 2, 3]}"], "parent"
        )
    arms = {f"rate {n}": {"train.learning_rate": 1e-3 * n} for n in range(1, 4 * size)}
    (folder / "arms.json").write_text(json.dumps(arms))
    return ["fork", "parent", "--step", "10", "--arms", "arms.json"]


_JOBS: dict[str, Callable[[Path, int], list[str]]] = {
    "steps": _steps,
    "members": _members,
    "rows": _rows,
    "arms": _arms,
}
GROWTH = [f"{job}_{cost}_growth" for job in _JOBS for cost in ("time", "memory")]


def growth(repeats: int) -> dict[str, float]:
    """Each job is timed once, after a first turn that compiles. Its figures and report count."""
    found = {}
    print(f"\n{'growth':<12}{'seconds':>20}{'MB of memory':>20}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for job, command in _JOBS.items():
            _measure(folder, command(folder, 1), f"{job}-first")
            usual = _measure(folder, command(folder, 1), f"{job}-usual")
            large = _measure(folder, command(folder, _FACTOR), f"{job}-large")
            cells = [f"{one:.0f} to {other:.0f}" for one, other in zip(usual, large, strict=True)]
            print(f"  {job:<10}{cells[0]:>20}{cells[1]:>20}", flush=True)
            found[f"{job}_time_growth"] = large[0] / usual[0]
            found[f"{job}_memory_growth"] = large[1] / usual[1]
    return found


def _measure(folder: Path, arguments: list[str], out: str) -> tuple[float, float]:
    """The command's seconds, and its peak memory in megabytes."""
    env = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    env["JAX_COMPILATION_CACHE_DIR"] = str(folder / "cache")
    command = [sys.executable, "-m", "jaxattn", *arguments, "--out", out]
    began = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, "-c", _PEAK_OF, *command], cwd=folder, env=env
    )
    peak = int(printed) * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - began, peak / 1e6
