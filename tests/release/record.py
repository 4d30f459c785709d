"""Record what a release offers, and store runs with it. The recordings are never edited.

Run it in a checkout of that release. `first` holds version 0.1.0, and `second` version 0.2.0.

    PYTHONPATH=.:tests python tests/release/record.py tests/release/NAME
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import offered
from language_models import save_model

import jaxattn

CHECKOUT = Path(jaxattn.__file__).parent.parent
# Undocumented members, whose names the docs use for something else.
HOMONYMS = {"slot_logits", "setup", "parent", "blocks", "geometry"}


def store_runs(folder):
    for name in ("sparse", "own_code", "fork"):
        for steps in (12, offered.STORED_STEPS):  # In two blocks, so that one can be taken away.
            offered.repeat(name, folder, steps)
    jaxattn.open_run(folder / "sparse").store([3])
    jaxattn.train(offered.RUNS["sparse"], offered.COARSE, folder / "coarse", progress=False)

    with tempfile.TemporaryDirectory() as scratch:  # The run keeps a copy of its data.
        tokens = np.indices((3,) * 5).reshape(5, -1).T
        np.savez(Path(scratch, "data.npz"), tokens=tokens, answer=tokens[:, 0])
        os.chdir(scratch)
        jaxattn.train(offered.OWN_DATA, out=folder / "pruned", progress=False).prune(8)
        os.chdir(folder)

    save_model(folder / "model")
    offered.command("score", "model", "--text", offered.TEXT, "--bos", "--out", "scores")
    for derived in [*folder.glob("*/.locks"), *folder.glob("scores/scores.[ps]*")]:
        shutil.rmtree(derived) if derived.is_dir() else derived.unlink()


def observe(folder):
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md")]
    quoted = re.findall(r"```.*?```|`.*?`", "".join(map(Path.read_text, pages)), re.S)
    documented = set(re.findall(r"\w+", " ".join(quoted))) - HOMONYMS
    found = {
        "interface": offered.interface(documented.__contains__),
        "commands": offered.commands(),
        "presets": offered.presets(),
        "outputs": offered.outputs(jaxattn.open_run(folder / "sparse")),
        "json": offered.json_keys(folder),
        "batches": {name: offered.batches(name) for name in offered.TASKS},
        "weights": {name: offered.initial_weights(name) for name in offered.MODELS},
        "runs": {},
    }
    for name in ("sparse", "own_code", "fork", "pruned"):
        run = jaxattn.open_run(folder / name)
        child = run.fork(15, {"train.learning_rate": 1e-2}, out=folder / f"{name} forked")
        found["runs"][name] = {
            "members": run.members,
            "phases": [timeline.model_dump(mode="json") for timeline in run.phases()],
            "stored": offered.course(run, [run.steps[0], 11, 24]),
            "forked": offered.course(child, [24]),
        }
    for name in ("fork", "own_code", "sparse"):
        longer = offered.repeat(name, folder, offered.LONGER)
        found["runs"][name]["extended"] = offered.course(longer, [offered.LONGER])
    return found


target = Path(sys.argv[1]).resolve()
store_runs(target / "stored")
with tempfile.TemporaryDirectory() as scratch:
    recorded = observe(shutil.copytree(target / "stored", Path(scratch, "stored")))
for name, content in recorded.items():
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
