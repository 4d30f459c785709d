"""Store runs with one release, and record their figures. What is there already stays as it is.

Run it in a checkout of that release. `first`, `second` and `third` hold formats 1 to 3. Name the
runs of recipes.py to store, with `sparse` before `fork` or `arms`, which continue it.

    PYTHONPATH=. python tests/release/record.py tests/release/FOLDER RUN [RUN ...]
"""

import contextlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import first_lab  # noqa: F401 (a stored run names its classes)
import recipes

import jaxattn


def store(name, folder):
    # In two blocks, so that one can be taken away.
    recipes.repeat(name, folder, 12)
    run = recipes.repeat(name, folder, recipes.STORED_STEPS)
    if name == "sparse":
        run.store([3])
    if name == "pruned":
        run.prune(8)
    shutil.rmtree(run.path / ".locks")


def observe(name, stored):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(stored, Path(scratch, "stored"))
        run = jaxattn.open_run(folder / name)
        return {
            "members": run.members,
            "phases": [timeline.model_dump(mode="json") for timeline in run.phases()],
            "stored": recipes.course(run, [run.steps[0], 11, 24]),
            "forked": recipes.course(recipes.fork(run, folder / "child"), [24]),
            "extended": recipes.course(
                recipes.repeat(name, folder, recipes.LONGER), [recipes.LONGER]
            ),
        }


def complete(path, names, measure):
    """Add the figures that a recording lacks."""
    content = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        measured = measure(name)
        if isinstance(measured, dict):
            content[name] = measured | content.get(name, {})
        else:
            content.setdefault(name, measured)
    lines = [f"{json.dumps(name)}: {json.dumps(figures)}" for name, figures in content.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(target, names):
    stored = target / "stored"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        recipes.write_data_files(Path(scratch))
        for name in names:
            if not (stored / name).exists():
                store(name, stored)
        complete(target / "runs.json", names, partial(observe, stored=stored))
    complete(target / "batches.json", recipes.TASKS, recipes.batches)
    complete(target / "weights.json", recipes.MODELS, recipes.initial_weights)


main(Path(sys.argv[1]).resolve(), sys.argv[2:])
