"""Whether a device gives right results. Beside each gap stands what a wrong result would give."""

import json
import os
import subprocess
import sys
from itertools import combinations
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxattn
from jaxattn.runtime.machine import SLURM_GPUS

STEPS = 48
UNSTORED = 21
SETTINGS = {
    "task": {"name": "binding", "lines": 4, "depth": 2},
    "model": {"layers": 2, "width": 16},
    "train": {"steps": STEPS, "batch": 32, "schedule": "constant", "warmup_steps": 0},
    "evaluate": {"examples": 128, "probes": [{"name": "scores", "shuffles": 0}], "locate": False},
    "checkpoint": {"every": 16},
    "sweep": {"seed": [0, 1]},
}
_ON_CPU = """
import json, sys, jaxattn
own = jaxattn.train(json.loads(sys.argv[1]), out=sys.argv[2], progress=False)
scores = jaxattn.open_run(sys.argv[3]).replay({"name": "scores", "shuffles": 0}, [own.steps[-1]])
print(json.dumps(scores.positional.values[:, 0].tolist()))
"""


def train(out: Path, steps: int = STEPS) -> jaxattn.Run:
    return jaxattn.train(SETTINGS, {"train.steps": steps}, out, progress=False)


def resume(whole: jaxattn.Run, out: Path) -> dict[str, Any]:
    """A run that stops and goes on has the same bits, and so does a step that is recomputed."""

    def bits(run: jaxattn.Run, step: int) -> bytes:
        return b"".join(map(np.ndarray.tobytes, jax.tree.leaves(run.params(step, 1, exact=False))))

    train(out, UNSTORED)
    resumed = train(out)
    same = {
        "resumed": bits(resumed, STEPS) == bits(whole, STEPS),
        "recomputed": bits(resumed, UNSTORED) == bits(whole, UNSTORED),
    }
    return same | {"passed": all(same.values())}


def agreement_with_cpu(run: jaxattn.Run, out: Path) -> dict[str, Any]:
    """The CPU trains the same sweep, and scores this run. The control is the other seed."""
    command = [sys.executable, "-c", _ON_CPU, json.dumps(SETTINGS), out, run.path]
    env = {key: value for key, value in os.environ.items() if key not in SLURM_GPUS}
    printed = subprocess.check_output(command, env=env | {"JAX_PLATFORMS": "cpu"})
    pairs = {
        "loss": [one.training_log.train_loss.values[:, 1:] for one in (run, jaxattn.open_run(out))],
        "score": [run.metrics.positional.values[:, -1], np.array(json.loads(printed))],
    }
    found = {}
    for name, (here, on_cpu) in pairs.items():
        found |= {f"{name}_gap": _gap(here, on_cpu), f"{name}_control": _gap(here, on_cpu[::-1])}
    return found | {"passed": found["loss_gap"] < 1e-3 and found["score_gap"] < 2e-3}


def scores(run: jaxattn.Run) -> dict[str, Any]:
    """The first layer's scores, against their definition: swap two tokens, and run the model."""
    model = run.model(STEPS, 0)
    tokens = run.examples.tokens
    last_row = jax.jit(lambda x: model(x).activations["layer_0.pattern"][:, :, -1])
    attention = np.float64(last_row(tokens))
    cosines = []
    gaps = []
    for pair in map(list, combinations(range(tokens.shape[1] - 1), 2)):
        swapped = tokens.copy()
        swapped[:, pair] = tokens[:, pair[::-1]]
        before = attention[..., pair]
        after = np.float64(last_row(swapped))[..., pair]
        sizes = np.linalg.norm(before, axis=-1) * np.linalg.norm(after, axis=-1)
        cosines.append([(after * one).sum(axis=-1) / sizes for one in (before, before[..., ::-1])])
        gaps.append(abs(before[..., 0] - before[..., 1]))
    weights = np.exp((gaps - np.max(gaps, axis=0)) / jaxattn.probes.Scores().temperature)
    literal = np.einsum("pkeh,peh->keh", cosines, weights / weights.sum(axis=0)).mean(axis=1)
    recorded = run.metrics.sel(member=0, step=STEPS, layer=0)
    ours = np.array([recorded.positional, recorded.symbolic])
    gap = _gap(ours, literal)
    return {"gap": gap, "control": _gap(ours, literal[:, ::-1]), "passed": gap < 1e-3}


def _gap(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).max())
