import hashlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray as xr
from my_lab import Recency

import jaxattn
from jaxattn.analysis.evidence import Evidence
from jaxattn.analysis.phases import PhaseFinder
from jaxattn.model import Signature, Transformer
from jaxattn.positions import APE, IPE, LBPE, RPE, T5, ALiBi, NoEncoding, Relation, RoPE, Sinusoidal
from jaxattn.store import EvaluationSet

ROOT = Path(__file__).parent.parent
OWN_CODE = ROOT / "scripts" / "examples" / "own_code"
SMALL = Path(__file__).parent / "data" / "small.yaml"
INDEX = Path(__file__).parent / "data" / "index.yaml"
ENCODINGS = [
    RoPE(base=50),
    RoPE(base=7, pairing="interleaved", planes=3),
    RoPE(angles=(0.9, 0.1), plane_mask=((1, 0), (1, 1))),
    APE(),
    RPE(),
    IPE(),
    Sinusoidal(base=30),
    LBPE(),
    ALiBi(),
    T5(buckets=4, max_distance=6),
    NoEncoding(),
    Recency(slope=0.7),
]


class Averaging(jaxattn.Optimizer):
    """Its state holds copies of the weights."""

    def build(self, learning_rate, weight_decay):
        return optax.contrib.schedule_free_adamw(learning_rate, weight_decay=weight_decay)


def mostly_slow(cases, quick=(0,)):
    """Each case compiles a model of its own, so all but a few are left to CI."""
    rows = (case if isinstance(case, tuple) else [case] for case in cases)
    return [
        pytest.param(*row, marks=[pytest.mark.slow] * (at not in quick))
        for at, row in enumerate(rows)
    ]


def train(out, overrides=None, **options):
    return jaxattn.train(SMALL, overrides, out, progress=False, **options)


def train_index(out, overrides=None):
    """One member on a built-in task, which it solves within 100 steps."""
    return jaxattn.train(INDEX, overrides, out, progress=False)


def start(*arguments, own_code=True, cwd=None, env=None):
    paths = {"PYTHONPATH": str(OWN_CODE)} if own_code else {}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | paths | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def python(*arguments, **options):
    with start(*arguments, **options) as process:
        out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def made_up_examples(count, easy=None, **strata):
    """The answer is 0. The heuristic `first` is right on the `easy` examples alone."""
    answer = np.zeros((count, 1), int)
    heuristics = {} if easy is None else {"first": np.where(easy, 0, 1)[:, None]}
    arrays = {"tokens": np.arange(count)[:, None], "answer": answer, "mask": answer == 0}
    return EvaluationSet([""] * count, 0.1, strata=strata, heuristics=heuristics, **arrays)


def made_up_phases(rules, examples, verdicts_at, end, locate=True):
    """Of a member that is evaluated every 20 steps. `verdicts_at` gives correct and agrees."""

    def results(steps):
        correct, agrees = zip(*map(verdicts_at, steps), strict=True)
        found = xr.Dataset({"correct": (("step", "example"), np.array(correct))}, {"step": steps})
        found["accuracy"] = found.correct.mean("example")
        if examples.heuristics:
            found["agrees"] = ("step", "heuristic", "example"), np.array(agrees)[:, None]
            found.coords["heuristic"] = ["first"]
        return {"held_out": found}

    finder = PhaseFinder(Evidence(rules, [examples]), results(list(range(0, end, 20))))
    while locate and (wanted := finder.wanted_steps()):
        finder.add(results(sorted(wanted)))
    return finder.phases(end, locate)


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def assert_same_run(first, second, steps):
    assert first.metrics.identical(second.metrics)
    assert first.training_log.identical(second.training_log)
    assert first.phases() == second.phases()
    for member in range(len(first.members)):
        for step in steps:
            assert_same_bits(first.params(step, member), second.params(step, member))


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def random_model(length=7, seed=0, **settings):
    relation = Relation(lambda query, key: (query + 2 * key) % 3, count=3)
    architecture = Transformer(**{"layers": 2, "width": 16, "heads": 2} | settings)
    signature, key = Signature(11, 5, (length,), relation), jax.random.key(seed)
    model = jaxattn.Model.init(architecture, signature, key)
    if architecture.position.name == "t5":  # Its tables start at zero, which would test nothing.
        for layer in range(architecture.layers):
            position = model.params[f"layer_{layer}"]["attention"]["position"]
            position["table"] = jax.random.normal(key, position["table"].shape)
    return model


def random_tokens(batch=3, length=7, seed=1):
    return jax.numpy.asarray(np.random.default_rng(seed).integers(0, 11, (batch, length)))
