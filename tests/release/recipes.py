"""The commands that made the stored runs, and the figures that are recorded of them.

`record.py` runs these under one release, and the tests run them again under today's code.
"""

import dataclasses
import hashlib
import itertools
import json
from pathlib import Path

import jax
import numpy as np

import jaxattn

HERE = Path(__file__).parent
STORED_STEPS = 24
LONGER = 30

_MODEL = {"layers": 1, "width": 8, "heads": 2}
_TRAIN = {
    "steps": 12,
    "batch": 16,
    "learning_rate": 2e-2,
    "warmup_steps": 4,
    "group_size": 2,
    "schedule": "constant",
}
_COMMON = {
    "model": _MODEL,
    "train": _TRAIN,
    "evaluate": {"examples": 32},
    "checkpoint": {"every": 6},
}
_INDEX = {"name": "index", "length": 4, "symbols": 4}
_INTERVENTIONS = {
    "steering": [
        {"name": "bias", "heads": [[0, 0]], "offset": 1, "start": 4, "stop": 18},
        {"name": "freeze", "heads": [[0, 1]], "start": 8, "stop": 20},
    ],
    "penalties": [{"name": "entropy", "weight": 0.1}],
}
RUNS = {
    "sparse": _COMMON | {"task": _INDEX, "sweep": {"model.position.base": [10, 1000]}},
    "own_code": _COMMON
    | {
        "task": "first_lab:Smallest",
        "model": _MODEL | {"position": "first_lab:Slope"},
        "evaluate": {"examples": 32, "probes": ["scores", "first_lab:FirstToken"]},
        "seed": 5,
    },
    "pruned": _COMMON | {"task": {"name": "dataset", "path": "data.npz"}, "checkpoint": {}},
    "table": _COMMON | {"task": {"name": "dataset", "path": "table.csv"}},
    "steered": _COMMON
    | {
        "task": _INDEX,
        "train": _TRAIN | _INTERVENTIONS,
        "sweep": {"train.steering.0.strength": [2, 0]},
    },
    "sets": _COMMON
    | {
        "task": {"name": "binding", "lines": 4, "variables": 6, "depth": 2},
        "evaluate": {"examples": 32, "shallow": True, "sets": {"longer": {"lines": 6}}},
    },
}


def write_data_files(folder):
    tokens = np.indices((3,) * 5).reshape(5, -1).T
    np.savez(folder / "data.npz", tokens=tokens, answer=tokens[:, 0])

    rows = ["input,answer,strata.length,heuristics.copy"]
    for length in (2, 3, 4):
        for letters in itertools.product("abc", repeat=length):
            word = "".join(letters)
            rows.append(f"{word},{word[::-1]},{length},{word}")
    (folder / "table.csv").write_text("\n".join(rows) + "\n")


def repeat(name, folder, steps):
    """The command that made a stored run, with this many steps. Data files are read from here."""
    changes = {"train.steps": steps}
    if name == "fork":
        changes["train.learning_rate"] = 5e-3
        parent = jaxattn.open_run(folder / "sparse")
        return parent.fork(8, changes, out=folder / name, progress=False)
    if name == "arms":
        arms = {"slower": {"train.learning_rate": 5e-3}}
        parent = jaxattn.open_run(folder / "sparse")
        return parent.fork({0: 6, 1: 8}, changes, arms=arms, out=folder / name, progress=False)
    return jaxattn.train(RUNS[name], changes, folder / name, progress=False)


def fork(run, out):
    """A fork from a step that is not stored."""
    return run.fork(15, {"train.learning_rate": 1e-2}, out=out, progress=False)


def summary(params):
    """Two numbers for each array, which almost any change to it moves."""
    found = {}
    for path, array in jax.tree.leaves_with_path(params):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        values = np.ravel(array).astype(float)
        found[name] = [float(values @ np.cos(np.arange(values.size))), float(np.abs(values).sum())]
    return found


def course(run, steps):
    """The losses of a run, and its first member's weights at some steps."""
    found = {"losses": run.training_log.train_loss.isel(step=slice(1, None)).values.tolist()}
    for step in steps:
        found[f"step {step}"] = summary(run.params(step, 0))
    return found


_PLAIN_TASKS = """addition binding copy division index letter markov multiplication number pairs
parity parity_control partial_induction recall retrieval reverse select_first select_last
select_middle shift window_sum"""
TASKS = {name: {"name": name} for name in _PLAIN_TASKS.split()} | {
    "binding by characters": {"name": "binding", "tokens": "char", "pairs": "seen"},
    "aligned addition": {"name": "addition", "form": "aligned"},
}
_ENCODINGS = ("rope", "ape", "sinusoidal", "rpe", "ipe", "lbpe", "alibi", "t5", "none")
MODELS = {name: {"layers": 2, "width": 8, "position": name} for name in _ENCODINGS} | {
    "every part": {
        "layers": 1,
        "width": 8,
        "mlp_width": 4,
        "mlp_gate": True,
        "norm": "layer",
        "key_heads": 1,
        "convolution": 2,
        "output_norms": True,
        "attention_bias": True,
    },
    "pair_block": {"name": "pair_block"},
}


def batches(name):
    """A digest of the examples that a task draws from a key, for training and held out."""
    task = jaxattn.Config(task=TASKS[name]).task
    both = jax.jit(lambda key: [task.batch(key, 8, held_out=out) for out in (False, True)])
    drawn = [[one.tokens, one.answer, one.mask] for one in both(jax.random.key(3))]
    return hashlib.sha256(repr(jax.tree.map(lambda x: x.tolist(), drawn)).encode()).hexdigest()


def initial_weights(name):
    task = jaxattn.tasks.CategoryPairs()
    signature = jaxattn.theory.pair_solution(task, "mlp").signature
    relation = jaxattn.Relation(lambda query, key: query - key == 1, 2)
    architecture = jaxattn.Config(task=task, model=MODELS[name]).model
    signature = dataclasses.replace(signature, relation=relation)
    init = jax.jit(lambda key: jaxattn.Model.init(architecture, signature, key).params)
    return summary(init(jax.random.key(3)))


def recorded(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())
