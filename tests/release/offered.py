"""What a release offers, observed through public names alone.

`record.py` stores these observations of a release, and the tests make them again.
"""

import dataclasses
import hashlib
import importlib
import inspect
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from io import StringIO
from itertools import chain
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pydantic
import typer
import yaml

import jaxattn
from jaxattn.cli import app, main

HERE = Path(__file__).parent
MODULES = ["", ".positions", ".tasks", ".probes", ".theory", ".pretrained", ".report"]
# Arguments that only take objects of a private class, which no outside program can make.
PRIVATE_ARGUMENTS = {
    "jaxattn.Run": {"folder", "policy"},
    "jaxattn.Model": {"kernels"},
    "jaxattn.Attention": {"kernels", "parent", "tap", "tokens"},
}
_MAY_RELAX = [("default", "required"), ("required", True), ("place", None)]

_MODEL = {"layers": 1, "width": 8, "heads": 2}
_TRAIN = {"steps": 12, "batch": 16, "learning_rate": 2e-2, "warmup_steps": 4, "group_size": 2}
_TRAIN |= {"schedule": "constant"}
_REST = {"train": _TRAIN, "evaluate": {"examples": 32}, "checkpoint": {"every": 6}}
RUNS = {
    "sparse": _REST
    | {
        "task": {"name": "index", "length": 4, "symbols": 4},
        "model": _MODEL,
        "sweep": {"model.position.base": [10, 1000]},
    },
    "own_code": _REST
    | {
        "task": "first_lab:Smallest",
        "model": _MODEL | {"position": "first_lab:Slope"},
        "evaluate": {"examples": 32, "probes": ["scores", "first_lab:FirstToken"]},
        "seed": 5,
    },
}
FORK_STEP, FORK = 8, {"train.learning_rate": 5e-3, "train.steps": 12}
STORED_STEPS, LONGER = 24, 30
# Runs on which the first release gave a wrong result.
_FEW = {"train.steps": 6, "train.batch": 16, "evaluate.examples": 32, "checkpoint.every": 6}
_SMALL_COPY = {"model.width": 8, "model.heads": 2, "model.mlp_width": 0, "task.test_scales": [2, 4]}
_COARSE = {"sweep": None, "model.width": 16, "model.position.base_angle": 1, "train.batch": 32}
_COARSE |= {"train.steps": 200, "train.schedule": "cosine", "checkpoint.every": 100}
CORRECTED = {
    "pairs_muon": (
        "pairs",
        _FEW | {"sweep": None, "train.optimizer": "muon", "train.learning_rate": 0.01},
    ),
    "padded": ("copy", _FEW | _SMALL_COPY | {"model.key_gain": 1, "evaluate.probes": ["scores"]}),
    "coarse": (RUNS["sparse"], _COARSE | {"evaluate.every": 100, "train.group_size": 1}),
}
COARSE = CORRECTED["coarse"][1]
OWN_DATA = {
    "task": {"name": "dataset", "path": "data.npz"},
    "model": _MODEL,
    "train": _TRAIN | {"steps": STORED_STEPS},
    "evaluate": {"examples": 32},
}
SHORT_FORK = {"train.steps": 110, "task.extra_tokens": 4}
TEXT = "Ana likes red. Bob likes green. Bob likes"


def repeat(name, folder, steps):
    """The command that made a stored run, with this many steps."""
    changes = {"train.steps": steps}
    if name == "fork":
        parent = jaxattn.open_run(folder / "sparse")
        return parent.fork(FORK_STEP, FORK | changes, out=folder / name, progress=False)
    return jaxattn.train(RUNS[name], changes, folder / name, progress=False)


def command(*arguments):
    """What a `jaxattn` command prints on standard output."""
    argv, printed = ["jaxattn", *map(str, arguments)], StringIO()
    with mock.patch.object(sys, "argv", argv), redirect_stdout(printed), suppress(SystemExit):
        main()
    return printed.getvalue()


def summary(params):
    """Two numbers for each array, which almost any change to it moves."""

    def weighted(array):
        values = np.ravel(array).astype(float)
        return [float(values @ np.cos(np.arange(values.size))), float(np.abs(values).sum())]

    return {
        jax.tree_util.keystr(path, simple=True, separator="."): weighted(array)
        for path, array in jax.tree.leaves_with_path(params)
    }


def exported():
    return {
        f"jaxattn{module}.{name}": getattr(loaded, name)
        for module in MODULES
        for loaded in [importlib.import_module(f"jaxattn{module}")]
        for name in loaded.__all__
    }


def is_settings(thing):
    return inspect.isclass(thing) and issubclass(thing, pydantic.BaseModel)


def arguments(function, owner=""):
    """By name: the place at which it can be given, if any, and its default."""
    found, has_place = {}, True
    with suppress(ValueError):  # A built-in exception has no signature.
        for place, one in enumerate(inspect.signature(function).parameters.values()):
            if one.name in PRIVATE_ARGUMENTS.get(owner, ()):
                has_place = False  # No program can give what follows by its place.
                continue
            found[one.name] = {
                "place": place if has_place and one.kind <= one.POSITIONAL_OR_KEYWORD else None,
                "default": "required" if one.default is one.empty else repr(one.default),
            }
    return found


def settings_of(kind):
    """Each setting's default, and the choices that it allows."""

    def plain(value):
        if isinstance(value, pydantic.BaseModel):
            return getattr(type(value), "name", "section")
        return list(map(plain, value)) if isinstance(value, tuple) else value

    found = {}
    for name, field in kind.model_fields.items():
        choices = re.findall(r"'(\w+)'", "".join(re.findall(r"Literal\[.*?\]", repr(field))))
        default = "required" if field.is_required() else plain(field.default)
        found[name] = {"default": default, "choices": dict.fromkeys(choices, True)}
        if isinstance(field.default, pydantic.BaseModel):
            found[name]["settings"] = settings_of(type(field.default))
    return found


def interface(is_documented=lambda name: True):
    """Every exported name, with its arguments or settings, and its members."""
    found = {}
    for name, thing in exported().items():
        entry = found[name] = {}
        if is_settings(thing):
            entry |= {"name": getattr(thing, "name", None), "settings": settings_of(thing)}
        elif inspect.isclass(thing) or inspect.isfunction(thing):
            entry["arguments"] = arguments(thing, name)
        if inspect.isclass(thing):
            bases = [base for base in thing.__mro__ if base.__module__.startswith("jaxattn")]
            own = {key for base in bases for key in vars(base) if not key.startswith("_")}
            entry["members"] = {
                key: arguments(member, name) if inspect.isfunction(member) else {}
                for key in sorted(own | ({"__call__"} & set(vars(thing))))
                if key == "__call__" or is_documented(key)
                for member in [inspect.getattr_static(thing, key)]
            }
            entry["is_a"] = {
                base.__name__: True
                for base in thing.__mro__
                if base.__module__ == "builtins" or base in exported().values()
            }
    for name in ("adamw", "muon", "sgd", "lbfgs"):
        train = {"optimizer": name, "fixed_batch": True, "clip_norm": None, "weight_decay": 0}
        optimizer = jaxattn.Config(task="index", train=train).train.optimizer
        found[f"optimizer {name}"] = settings_of(type(optimizer))
    return found


def commands():
    def described(group):
        return {
            flag if flag.startswith("-") else f"argument {place}": {
                "required": option.required,
                "default": str(option.default),
            }
            for place, option in enumerate(group.params)
            for flag in (*option.opts, *option.secondary_opts)
        }

    root = typer.main.get_command(app)
    return {"": described(root)} | {name: described(one) for name, one in root.commands.items()}


def presets():
    """What each preset trains. A settings file reads numbers by their declared types."""
    names = [line.split()[0] for line in command("presets").splitlines()]
    found = {}
    for name in names:
        written = yaml.safe_load(command("presets", name))
        found[name] = {"sweep": json.dumps(written.pop("sweep", None))}
        found[name] |= jaxattn.Config(**written).to_dict()
    return found


def keys_of(value):
    """The keys of a JSON value, at any depth."""
    if isinstance(value, list):
        return {key: inner for item in value for key, inner in keys_of(item).items()}
    return {k: keys_of(inner) for k, inner in value.items()} if isinstance(value, dict) else {}


def json_keys(folder):
    """Of each command that has `--json`, given a copy of the stored folders."""
    settings, run = folder / "sparse.json", folder / "sparse"
    settings.write_text(json.dumps(RUNS["sparse"]))
    train = "run", settings, f"train.steps={STORED_STEPS}", "--out", run
    calls = {
        "run": (*train, "--no-report"),
        "dry run": (*train, "--dry-run"),
        "shard": (*train, "--shard", "0/2"),
        "fork": ("fork", run, "--step", 12, "--no-report", "--out", folder / "new"),
        "phases": ("phases", folder / "coarse"),
        "score": ("score", folder / "model", "--text", TEXT, "--bos", "--out", folder / "scores"),
    }
    found = {name: keys_of(json.loads(command(*call, "--json"))) for name, call in calls.items()}

    def conduct(study):
        study.check("a claim", 1, ">=", 0)

    with mock.patch("jaxattn.studies.pairs.conduct", conduct):
        found["reproduce"] = keys_of(
            json.loads(command("reproduce", "pairs", "--out", folder, "--json"))
        )
    queued = inspect.signature(jaxattn.submit, eval_str=True).return_annotation
    return found | {"slurm": {field.name: {} for field in dataclasses.fields(queued)}}


def outputs(run):
    """The axes of what each probe gives, and the shape of each activation site."""
    probes, index = jaxattn.probes, run.member_task(0)
    pairs, model = jaxattn.tasks.CategoryPairs(), run.model(12, 0)
    under_rpe = jaxattn.Transformer(layers=1, mlp_width=4, position="rpe")
    with_mlp = jaxattn.Model.init(under_rpe, model.signature, jax.random.key(0))
    special = {
        probes.Labels: (with_mlp, index),
        probes.PairSolution: (jaxattn.theory.pair_solution(pairs, "mlp"), pairs),
    }
    options = {probes.Answer: {"text": "s0 s1 s2 s3 @0"}, probes.Subspace: {"rank": 2}}
    options |= {probes.Accuracy: {"per_example": True}, probes.Scores: {"fixed_prefix": 1}}
    found = {}
    for name in RELEASED_PROBES:
        kind = getattr(probes, name)
        network, task = special.get(kind, (model, index))
        probe = kind(**options.get(kind, {}))
        results = jax.eval_shape(
            lambda key, p=probe, m=network, t=task: p(m, t, t.batch(key, 8)), jax.random.key(0)
        )
        found[name] = {key: [dim for dim, _ in got.axes] for key, got in results.items()}
    sites = jax.eval_shape(with_mlp, run.examples.tokens[:3]).activations
    found["sites"] = {site: list(array.shape) for site, array in sites.items()}
    datasets = {"metrics": run.metrics, "log": run.training_log, "transitions": run.transitions()}
    return found | {
        name: {str(key): list(array.dims) for key, array in dataset.variables.items()}
        for name, dataset in datasets.items()
    }


RELEASED_PROBES = """Ablate Accuracy Answer Discrepancy Induction Labels LinearProbe PairSolution
Patch Patterns PlaneScores PreviousToken QueriesAndKeys Scores Subspace WeightNorms""".split()  # noqa: SIM905
TASKS = {
    name: {"name": name}
    for name in """addition binding copy division index letter multiplication number pairs parity
    parity_control partial_induction retrieval reverse select_first select_last select_middle
    shift""".split()  # noqa: SIM905
} | {
    "binding by characters": {"name": "binding", "tokens": "char", "pairs": "seen"},
    "aligned addition": {"name": "addition", "form": "aligned"},
}
MODELS = {
    name: {"layers": 2, "width": 8, "position": name}
    for name in ("rope", "ape", "sinusoidal", "rpe", "ipe", "lbpe", "alibi", "t5", "none")
} | {
    "every part": {"layers": 1, "width": 8, "mlp_width": 4, "mlp_gate": True, "norm": "layer"}
    | {"key_heads": 1, "convolution": 2, "output_norms": True, "attention_bias": True},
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


def course(run, steps):
    """The losses of a run, and its first member's weights at some steps."""
    losses = run.training_log.train_loss.isel(step=slice(1, None)).values.tolist()
    return {"losses": losses} | {f"step {step}": summary(run.params(step, 0)) for step in steps}


def recorded(name, release="first"):
    return json.loads((HERE / release / f"{name}.json").read_text())


def breaks(old, new, tolerance=0.0, path=""):
    """What `old` has and `new` lacks or has otherwise. An addition is no break."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old.keys() - new.keys()]
        inner = (breaks(old[k], new[k], tolerance, f"{path}/{k}") for k in old.keys() & new.keys())
        return [*gone, *chain(*inner)]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [*chain(*(breaks(*pair, tolerance, path) for pair in zip(old, new, strict=True)))]
    if isinstance(old, float) and isinstance(new, float):
        is_kept = np.isclose(new, old, tolerance, tolerance)
    else:  # An argument may gain a default, or a place.
        is_kept = old == new or (path.rpartition("/")[2], old) in _MAY_RELAX
    return [] if is_kept else [f"{path} was {old}, is {new}"]
