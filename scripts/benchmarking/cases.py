"""Each case times jaxattn and its peers, and gives its ratios."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch

import jaxattn
from benchmarking import jobs, peer_probes
from benchmarking.peer_batch_last import BatchLastPeer
from benchmarking.peer_model import Peer
from benchmarking.peer_training import as_ensemble, in_turn, on_each_core
from benchmarking.timing import medians, timings
from jaxattn.probes import Edges, Scores
from jaxattn.runs import execute
from jaxattn.runs.attribution.attribute import Attribution
from jaxattn.runs.train import plan
from jaxattn.runtime.compiling import Memo
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.training.config import Config
from jaxattn.training.plans.plan import Plan
from jaxattn.training.recomputing import state_at

Ratios = dict[str, float]
CORES = len(worker_devices())


@contextmanager
def planned(preset: str, overrides: Mapping[str, Any]) -> Iterator[Plan]:
    with tempfile.TemporaryDirectory() as out:
        yield plan(preset, overrides, out)


def stepping(sweep: Plan, steps: int) -> Callable[[], Any]:
    """Ours also draws its batches, checksums every step, and hands back those that are stored."""
    states = [group.initial_state(worker_devices()[0]) for group in sweep.groups]

    def train(job: tuple, device: Any) -> None:
        group, state = job
        every = group.config.checkpoint.every
        list(group.unroll(device, state, 0, steps, lambda at: at % every == 0))

    return partial(in_parallel, train, list(zip(sweep.groups, states, strict=True)))


def training(preset: str, repeats: int, steps: int) -> Ratios:
    """The tuned peers are compiled, with a process for each core. A sweep counts compiling too."""
    with planned(preset, {}) as sweep, ExitStack() as processes:
        job = jobs.job_of(sweep.groups, steps)

        def per_core(way: Callable, peer: type[Peer]) -> Callable:
            return processes.enter_context(on_each_core(way, job._replace(peer=peer), True, CORES))

        tuned = {
            "vmapped": per_core(as_ensemble, Peer),
            "batch last": per_core(in_turn, BatchLastPeer),
            "batch last, vmapped": per_core(as_ensemble, BatchLastPeer),
        }
        ways = {"jaxattn": stepping(sweep, steps), "eager": in_turn(job, compiled=False)} | tuned
        taken = timings(f"{preset}: ms per member-step", ways, repeats, steps * len(job.members))
    each = {name: one.each for name, one in taken.items()}
    length = sum(config.train.steps for config in sweep.configs)
    whole = {name: one.compiling + length * one.each for name, one in taken.items()}
    return {
        f"{preset}_vs_eager": each["eager"] / each["jaxattn"],
        f"{preset}_vs_tuned": min(each[name] for name in tuned) / each["jaxattn"],
        f"{preset}_sweep_vs_eager": whole["eager"] / whole["jaxattn"],
        f"{preset}_sweep_vs_tuned": min(whole[name] for name in tuned) / whole["jaxattn"],
    }


def whole_job(preset: str, peer: type[Peer], repeats: int) -> Ratios:
    """Both sides train the sweep, measure its loss and accuracy, and save every step."""
    changes = {"checkpoint.every": 1, "evaluate": {"probes": [], "hard_examples": 0}}
    memo = Memo()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:

        def ours() -> None:
            out = tempfile.mkdtemp(dir=scratch)
            execute.execute(plan(preset, changes, out, memo=memo), progress=False)

        sweep = stack.enter_context(planned(preset, changes))
        job = jobs.job_of(sweep.groups, sweep.configs[0].train.steps)
        job = job._replace(peer=peer, duties=jobs.duties_of(sweep.groups[0], scratch))
        theirs = stack.enter_context(on_each_core(as_ensemble, job, True, CORES))
        stack.enter_context(
            mock.patch.object(execute, "store_timelines")
        )  # The peer has no phases.
        ways = {"jaxattn": ours, "tuned": theirs}
        mine, peers = timings(f"{preset}: ms for the whole job", ways, repeats, 1).values()
    return {
        f"{preset}_job_vs_tuned": peers.each / mine.each,
        f"{preset}_first_job_vs_tuned": sum(peers) / sum(mine),
    }


def attribution_cost(repeats: int, start: int = 200, stop: int = 300) -> Ratios:
    """The reverse pass of one member of the demo, beside training that member alone."""
    with short_run("binding", stop) as run:
        attribution = Attribution(run._history(), 0, None, {})
        window = attribution.window(start, stop)
        group = run._history().group(0)
        device = worker_devices()[0]
        state = state_at(group, device, start)
        ways = {
            "influence": partial(window.influence, attribution.target),
            "training": lambda: list(group.unroll(device, state, start, stop)),
        }
        reverse, forward = medians("attribution: ms per window", ways, repeats, 1).values()
    return {"attribution_cost": reverse / forward}


def useful_flops(config: Config, length: int) -> tuple[int, int]:
    """In the products of one step of a model without MLPs: the model's own, and Muon's."""
    width = config.model.width
    layers = config.model.layers
    queries = (layers - 1) * length + 1  # The last layer needs one.
    projections = 2 * (queries + layers * length) * width**2
    attention = 2 * ((layers - 1) * length * (length + 1) // 2 + length) * width  # Causal.
    forward = 2 * config.train.batch * (projections + attention + width * len(config.task.outputs))
    iterations = 5
    products = 3
    matrices = 4 * layers
    return 3 * forward, matrices * iterations * products * 2 * width**3


def matmul_share(repeats: int, steps: int = 48, size: int = 2048) -> Ratios:
    square = np.random.default_rng(0).normal(size=(size, size)).astype(np.float32)
    ours = jax.numpy.asarray(square)
    theirs = torch.tensor(square)
    with planned("binding-deep", {"sweep.seed": range(CORES), "train.group_size": 1}) as sweep:
        group = sweep.groups[0]
        model, muon = useful_flops(group.config, group.programs.signature.token_shape[0])
        products = {
            f"{size} x {size} in JAX": lambda: jax.block_until_ready(
                [ours @ ours for _ in range(4)]
            ),
            f"{size} x {size} in PyTorch": lambda: [theirs @ theirs for _ in range(4)],
        }
        ways = {"binding-deep, a member per core": stepping(sweep, steps)} | products
        training, *others = medians("matmul: ms per call", ways, repeats, 1).values()
    rate = CORES * steps * (model + muon) / training
    peak = 4 * 2 * size**3 / min(others)
    print(f"  {rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s; {muon / (model + muon):.0%} is Muon's")
    return {"matmul_share": rate / peak}


def checkpoint_overhead(repeats: int) -> Ratios:
    memo = Memo()
    scratch = tempfile.TemporaryDirectory()  # Deleting a run is not timed.

    def train(changes: Mapping[str, Any]) -> None:
        out = tempfile.mkdtemp(dir=scratch.name)
        execute.execute(plan("binding", changes, out, memo=memo), progress=False)

    with planned("binding", {}) as sweep:
        ends = {"checkpoint.every": sweep.configs[0].train.steps}
    ways = {"every step": partial(train, {}), "only the ends": partial(train, ends)}
    # Locating phases recomputes steps if none are saved, which would flatter saving them.
    with scratch, mock.patch.object(execute, "store_timelines"):
        saved, unsaved = medians("binding: ms per run", ways, repeats, 1).values()
    return {"checkpoint_overhead": saved / unsaved - 1}


@contextmanager
def short_run(preset: str, steps: int) -> Iterator[jaxattn.Run]:
    changes = {"sweep": None, "train.steps": steps, "checkpoint.every": 1, "evaluate.probes": []}
    with tempfile.TemporaryDirectory() as out:
        yield jaxattn.train(preset, changes, Path(out), progress=False)


def score_vs_literal(repeats: int, checkpoints: int = 10) -> Ratios:
    with short_run("binding-deep", 40) as run:
        probe = Scores(shuffles=0)
        steps = run.steps[-checkpoints:]
        peers = [jobs.peer_of(run, step, 0) for step in steps]
        tokens = jobs.as_tensor(run.examples.tokens[: probe.examples])
        ways = {
            "jaxattn": lambda: run.replay(probe, steps).positional.values[0],
            "layer reruns": lambda: [
                peer_probes.scores(p, tokens, probe.temperature)[0] for p in peers
            ],
        }
        ours, literal = medians("scores: ms per checkpoint", ways, repeats, checkpoints).values()
        np.testing.assert_allclose(*(np.asarray(way()) for way in ways.values()), atol=2e-3)
    return {"score_vs_literal": literal / ours}


def patch_vs_loop(repeats: int, checkpoints: int = 100) -> Ratios:
    with short_run("binding", 200) as run:
        steps = run.steps[-checkpoints:]
        inputs = jobs.patching_inputs(run, 0)
        peers = [jobs.peer_of(run, step, 0) for step in steps]
        ways = {
            "jaxattn": lambda: run.replay("patch", steps).patch_effect.values[0],
            "a loop with hooks": lambda: [peer_probes.patch_map(peer, *inputs) for peer in peers],
        }
        ours, loop = medians("patching: ms per checkpoint", ways, repeats, checkpoints).values()
        np.testing.assert_allclose(*(np.asarray(way()) for way in ways.values()), atol=1e-4)
    return {"patch_vs_loop": loop / ours}


def edges_vs_loop(repeats: int, checkpoints: int = 50) -> Ratios:
    """Attribution is an estimate, so its correlation with the loop's exact effects is shown too."""
    with short_run("binding", 200) as run:
        steps = run.steps[-checkpoints:]
        inputs = jobs.patching_inputs(run, 0)
        peers = [jobs.peer_of(run, step, 0) for step in steps]
        ways = {
            "jaxattn": lambda: run.replay("edges", steps).edge_effect.values[0],
            "jaxattn, exact": lambda: run.replay(Edges(method="exact"), steps).edge_effect[0],
            "a loop with hooks": lambda: [peer_probes.edge_map(peer, *inputs) for peer in peers],
        }
        ours, _, loop = medians("edges: ms per checkpoint", ways, repeats, checkpoints).values()
        estimated, exact, looped = (np.asarray(way()) for way in ways.values())
    np.testing.assert_allclose(exact, looped, atol=1e-4)
    is_edge = np.isfinite(looped)
    print(f"  correlation {np.corrcoef(estimated[is_edge], looped[is_edge])[0, 1]:.3f}")
    return {"edges_vs_loop": loop / ours}


_binding = partial(training, "binding", steps=128)
_index = partial(training, "index", steps=512)
_RATIOS = ("vs_eager", "vs_tuned", "sweep_vs_eager", "sweep_vs_tuned")
CASES: dict[str, Callable[[int], Ratios]] = {
    **{f"binding_{ratio}": _binding for ratio in _RATIOS},
    **{f"index_{ratio}": _index for ratio in _RATIOS},
    **dict.fromkeys(
        ["binding_job_vs_tuned", "binding_first_job_vs_tuned"],
        partial(whole_job, "binding", BatchLastPeer),
    ),
    **dict.fromkeys(
        ["index_job_vs_tuned", "index_first_job_vs_tuned"], partial(whole_job, "index", Peer)
    ),
    "attribution_cost": attribution_cost,
    "matmul_share": matmul_share,
    "checkpoint_overhead": checkpoint_overhead,
    "score_vs_literal": score_vs_literal,
    "patch_vs_loop": patch_vs_loop,
    "edges_vs_loop": edges_vs_loop,
}
