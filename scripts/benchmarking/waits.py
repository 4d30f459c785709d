"""Whole commands, from start to finish, alone or beside a git revision on the same machine."""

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

_ROOT = Path(__file__).parents[2]
_FORK = "fork run --step 500 train.steps=540 train.learning_rate=1e-3 --out out"
_STEPS_ALONE = (
    "evaluate.probes=[] evaluate.examples=64 evaluate.every=10000 evaluate.growth=0 "
    "evaluate.locate=false checkpoint.every=1000 --no-report --out out"
)
# Each command finds the cache that those before it have left.
_COMMANDS = {
    "demo_first_wait": "run binding --out run",
    "demo_cached_wait": "run binding --out out",
    "a first fork": _FORK,
    "fork_wait": _FORK,
}
# A preset's steps are timed as the difference between a long run and a run of one step.
_STEPS = {"binding_steps_wait": ("binding", 5000), "index_steps_wait": ("index", 20_000)}
WAITS = [name for name in _COMMANDS | _STEPS if name.endswith("_wait")]


def waits(repeats: int, revision: str | None) -> dict[str, float]:
    """Each wait in seconds, and as NAME_ratio over that of `revision`. A repeat takes minutes."""
    with tempfile.TemporaryDirectory() as scratch:
        titles = ["now"]
        sources = [_ROOT]
        if revision:
            titles.append(revision)
            sources.append(_check_out(revision, Path(scratch)))
        for source in sources:
            subprocess.run(
                [sys.executable, "-m", "compileall", "-q", source / "jaxattn"], check=True
            )
        turns = [_turn(sources) for _ in range(repeats)]

    print()
    _print_row("waiting: seconds, median (least-most)", titles)
    found = {}
    for name in _COMMANDS | _STEPS:
        by_source = list(zip(*(turn[name] for turn in turns), strict=True))
        cells = [f"{median(each):.1f} ({min(each):.1f}-{max(each):.1f})" for each in by_source]
        _print_row(f"  {name}", cells)
        if name in WAITS:
            found[name] = median(by_source[0])
            if revision:
                found[f"{name}_ratio"] = found[name] / median(by_source[1])
    return found


def is_revision(name: str) -> bool:
    command = ["git", "rev-parse", "--verify", "--end-of-options", f"{name}:jaxattn"]
    return subprocess.run(command, cwd=_ROOT, capture_output=True).returncode == 0


def _check_out(revision: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", revision, "jaxattn"], cwd=_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def _print_row(title: str, cells: Sequence[str]) -> None:
    print(f"{title:<40}" + "".join(f"{cell:>20}" for cell in cells))


def _turn(sources: Sequence[Path]) -> dict[str, list[float]]:
    """The seconds of each command, by each of the sources in turn. It begins without a cache."""
    taken = {}
    with tempfile.TemporaryDirectory() as scratch:

        def by_each(command: str) -> list[float]:
            times = []
            for at, source in enumerate(sources):
                folder = Path(scratch, str(at))
                times.append(seconds(partial(_run, command, source, folder)))
                shutil.rmtree(folder / "out", ignore_errors=True)
            return times

        for name, command in _COMMANDS.items():
            taken[name] = by_each(command)
        for name, (preset, steps) in _STEPS.items():
            command = f"run {preset} {_STEPS_ALONE} train.steps="
            by_each(f"{command}1")  # This one compiles.
            without = by_each(f"{command}1")
            with_steps = by_each(f"{command}{1 + steps}")
            taken[name] = [long - short for long, short in zip(with_steps, without, strict=True)]
    return taken


def _run(command: str, source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    env = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    env |= {"PYTHONPATH": str(source), "XDG_CACHE_HOME": str(folder / "cache")}
    env["MPLCONFIGDIR"] = str(Path.home() / ".cache" / "matplotlib")  # Its fonts are listed once.
    arguments = [sys.executable, "-m", "jaxattn", *command.split()]
    subprocess.run(arguments, cwd=folder, env=env, check=True, capture_output=True)
