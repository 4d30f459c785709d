"""Whole commands, from start to finish, beside the first release on the same machine."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from benchmarking.timing import seconds

FIRST_RELEASE = "869a979"
_ROOT = Path(__file__).parents[2]
_FORK = "fork run --step 500 train.steps=540 train.learning_rate=1e-3 --out out"
# Each command finds the cache that those before it have left.
_COMMANDS = {
    "demo_first_wait": "run binding --out run",
    "demo_cached_wait": "run binding --out out",
    "a first fork": _FORK,
    "fork_wait": _FORK,
}


def waits(repeats: int) -> dict[str, float]:
    """Each repeat takes minutes, and begins without a cache. It needs the git history."""
    with tempfile.TemporaryDirectory() as first:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "jaxattn"], cwd=_ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(first, filter="data")
        sources = _ROOT, Path(first)
        for source in sources:
            subprocess.run(
                [sys.executable, "-m", "compileall", "-q", source / "jaxattn"], check=True
            )
        turns = [_turn(sources) for _ in range(repeats)]
    print(f"\n{'waiting: seconds, median (least-most)':<40}{'now':>20}{'0.1.0':>20}")
    ratios = {}
    for name in _COMMANDS:
        now, then = zip(*(turn[name] for turn in turns), strict=True)
        cells = (f"{median(each):.1f} ({min(each):.1f}-{max(each):.1f})" for each in (now, then))
        print(f"  {name:<38}" + "".join(f"{cell:>20}" for cell in cells))
        ratios[name] = median(now) / median(then)
    return {name: ratio for name, ratio in ratios.items() if name.endswith("_wait")}


def _turn(sources: Sequence[Path]) -> dict[str, list[float]]:
    """The seconds of each command, by each of the sources in turn."""
    taken: dict[str, list[float]] = {name: [] for name in _COMMANDS}
    with tempfile.TemporaryDirectory() as scratch:
        for name, command in _COMMANDS.items():
            for at, source in enumerate(sources):
                folder = Path(scratch, str(at))
                taken[name].append(seconds(partial(_run, command, source, folder)))
                shutil.rmtree(folder / "out", ignore_errors=True)
    return taken


def _run(command: str, source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    env = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    env |= {"PYTHONPATH": str(source), "XDG_CACHE_HOME": str(folder / "cache")}
    env["MPLCONFIGDIR"] = str(Path.home() / ".cache" / "matplotlib")  # Its fonts are listed once.
    arguments = [sys.executable, "-m", "jaxattn", *command.split()]
    subprocess.run(arguments, cwd=folder, env=env, check=True, capture_output=True)
