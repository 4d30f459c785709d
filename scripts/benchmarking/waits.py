"""Whole commands, from start to finish, beside the first release on the same machine."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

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


def waits(_: int) -> dict[str, float]:
    """Each command is timed once, since together they take minutes. It needs the git history."""
    with tempfile.TemporaryDirectory() as scratch:
        first = Path(scratch, "first")
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "jaxattn"], cwd=_ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(first, filter="data")
        sources, ratios = {"now": _ROOT, "then": first}, {}
        for source in sources.values():
            subprocess.run(
                [sys.executable, "-m", "compileall", "-q", source / "jaxattn"], check=True
            )
        print(f"\n{'waiting: seconds':<44}{'now':>10}{'0.1.0':>10}")
        for name, command in _COMMANDS.items():
            now, then = (
                seconds(partial(_run, command, source, Path(scratch, folder)))
                for folder, source in sources.items()
            )
            print(f"  {name:<42}{now:>10.1f}{then:>10.1f}", flush=True)
            ratios[name] = now / then
            for folder in sources:
                shutil.rmtree(Path(scratch, folder, "out"), ignore_errors=True)
    return {name: ratio for name, ratio in ratios.items() if name.endswith("_wait")}


def _run(command: str, source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    env = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    env |= {"PYTHONPATH": str(source), "XDG_CACHE_HOME": str(folder / "cache")}
    env["MPLCONFIGDIR"] = str(Path.home() / ".cache" / "matplotlib")  # Its fonts are listed once.
    arguments = [sys.executable, "-m", "jaxattn", *command.split()]
    subprocess.run(arguments, cwd=folder, env=env, check=True, capture_output=True)
