"""Ways to train a sweep in PyTorch. Batches and learning rates are handed over ready-made."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarking.peer_duties import Duties, after_each_step
from benchmarking.peer_model import Peer, loss_of


class Job(NamedTuple):
    """The members of a sweep, which share their settings but for the angles, and their batches."""

    settings: dict[str, Any]
    members: Sequence[tuple[dict[str, Any], Any]]  # Weights and angles.
    batches: Sequence[tuple[Any, Any, float]]  # Tokens, answers and the learning rate.
    peer: type[Peer] = Peer
    duties: Duties | None = None

    def models(self) -> list[Peer]:
        return [self.peer(self.settings["model"], *member) for member in self.members]


def _loop(
    job: Job,
    params: list[Tensor],
    set_gradients: Callable,
    after_step: Callable[[int], None] | None = None,
) -> Callable[[], None]:
    train = job.settings["train"]
    adam = job.settings["train"]["optimizer"]
    decays = {"betas": (adam["beta1"], adam["beta2"]), "weight_decay": train["weight_decay"]}
    optimizer = torch.optim.AdamW(params, eps=adam["epsilon"], fused=True, **decays)
    batches = [(torch.tensor(x).long(), torch.tensor(y).long(), rate) for x, y, rate in job.batches]

    def run() -> None:
        for step, (tokens, answer, rate) in enumerate(batches, start=1):
            optimizer.zero_grad()
            set_gradients(tokens, answer)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            if after_step:
                after_step(step)

    return run


def in_turn(job: Job, compiled: bool) -> Callable[[], list[dict[str, Tensor]]]:
    """One member after another."""
    loss = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def set_gradients(model: Peer, params: list[Tensor], tokens: Tensor, answer: Tensor) -> None:
        loss(model, tokens, answer).backward()
        torch.nn.utils.clip_grad_norm_(params, job.settings["train"]["clip_norm"], foreach=True)

    models = job.models()
    each = [list(model.parameters()) for model in models]
    loops = [_loop(job, p, partial(set_gradients, m, p)) for m, p in zip(models, each, strict=True)]

    def run() -> list[dict[str, Tensor]]:
        for loop in loops:
            loop()
        return [model.state_dict() for model in models]

    return run


def as_ensemble(job: Job, compiled: bool) -> Callable[[], list[dict[str, Tensor]]]:
    """All members at once, under `torch.func.vmap`. It also evaluates and saves, if asked to."""
    models = job.models()
    most = job.settings["train"]["clip_norm"]
    params, buffers = torch.func.stack_module_state(models)

    def clipped_gradients(params: dict, buffers: dict, tokens: Tensor, answer: Tensor) -> dict:
        def loss(params: dict) -> Tensor:
            model = partial(torch.func.functional_call, models[0], (params, buffers))
            return loss_of(model, tokens, answer)

        gradients = torch.func.grad(loss)(params)
        norm = torch.stack([one.square().sum() for one in gradients.values()]).sum().sqrt()
        return {name: one * (most / norm).clamp(max=1) for name, one in gradients.items()}

    of_all = torch.func.vmap(clipped_gradients, in_dims=(0, 0, None, None))
    of_all = torch.compile(of_all, dynamic=False) if compiled else of_all
    params = {name: stacked.detach() for name, stacked in params.items()}

    def set_gradients(tokens: Tensor, answer: Tensor) -> None:
        for name, gradient in of_all(params, buffers, tokens, answer).items():
            params[name].grad = gradient.contiguous()

    def logits(params: dict, buffers: dict, tokens: Tensor) -> Tensor:
        return torch.func.functional_call(models[0], (params, buffers), tokens)

    after_step = None
    if job.duties:
        forward = torch.func.vmap(logits, in_dims=(0, 0, None))
        forward = torch.compile(forward, dynamic=False) if compiled else forward
        after_step = after_each_step(job.duties, params, partial(forward, params, buffers))
    loop = _loop(job, list(params.values()), set_gradients, after_step)

    def run() -> list[dict[str, Tensor]]:
        loop()
        return [{name: params[name][member] for name in params} for member in range(len(models))]

    return run


def _serve(pipe: Any, way: Callable, job: Job, compiled: bool) -> None:
    torch.set_num_threads(1)
    run = way(job, compiled)
    with suppress(EOFError, BrokenPipeError):  # The benchmark is over.
        torch.compile(torch.sin)(torch.ones(3))  # What its compiler does once is not counted.
        pipe.send("ready")
        while pipe.recv():
            run()
            pipe.send("done")


@contextmanager
def on_each_core(way: Callable, job: Job, compiled: bool, cores: int) -> Iterator[Callable]:
    """A process for each core, with one thread and its share of the members."""
    context = multiprocessing.get_context("spawn")
    pipes = []
    processes = []
    for core in range(min(cores, len(job.members))):
        ours, theirs = context.Pipe()
        share = job._replace(members=job.members[core::cores])
        processes.append(context.Process(target=_serve, args=(theirs, way, share, compiled)))
        processes[-1].start()
        theirs.close()  # So that a process that dies ends the wait for it.
        pipes.append(ours)

    def run() -> None:
        for pipe in pipes:
            pipe.send(True)
        for pipe in pipes:
            pipe.recv()

    try:
        for pipe in pipes:
            pipe.recv()
        yield run
    finally:
        for pipe, process in zip(pipes, processes, strict=True):
            pipe.close()
            process.join()
