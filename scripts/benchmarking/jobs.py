"""Handing our settings, weights and batches to the peers."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from flax.traverse_util import flatten_dict
from torch import Tensor

from benchmarking.peer_duties import Duties
from benchmarking.peer_model import Peer
from benchmarking.peer_training import Job
from jaxattn import Run
from jaxattn.probes import Patch
from jaxattn.probes.counterfactuals import counterfactuals_of
from jaxattn.training.config import Config
from jaxattn.training.group import Group
from jaxattn.training.sets.held_out import draw_batch
from jaxattn.training.step.batches import signature_of, training_batch


def angles_of(config: Config) -> np.ndarray:
    geometry = config.model.geometry(signature_of(config.task))
    return np.asarray(config.model.position.plane_angles(geometry))


def job_of(groups: Sequence[Group], steps: int) -> Job:
    """The first steps of a sweep whose members share their data."""
    members: list[Any] = []
    for group in groups:
        params = group.initial_state(jax.devices()[0]).params
        members += [
            ({name: array[index] for name, array in params.items()}, angles_of(config))
            for index, config in enumerate(group.configs)
        ]
    config = groups[0].config.filled()
    at = np.arange(1, steps + 1)
    batches = jax.device_get(jax.jit(jax.vmap(lambda one: training_batch(config, one)))(at))
    rates = config.train.rate(at).tolist()
    rows = zip(batches.tokens, batches.answer[..., 0], rates, strict=True)
    return Job(config.to_dict(), members, list(rows))


def duties_of(group: Group, folder: str) -> Duties:
    config = group.config
    examples = draw_batch(group.programs, jax.devices()[0], turn=0)
    return Duties(
        tokens=examples.tokens,
        answers=examples.answer[:, 0],
        evaluated=set(config.evaluate.steps(0, config.train.steps)),
        block_length=group.block_length(),
        folder=folder,
    )


def peer_of(run: Run, step: int, member: int) -> Peer:
    settings = run.member_settings(member)
    params = flatten_dict(run.params(step, member), sep=".")
    return Peer(settings["model"], params, angles_of(Config(**settings)))


def patching_inputs(run: Run, member: int) -> list[tuple[Tensor, Tensor]]:
    """The tokens and answers that the probe `patch` uses, and those of their counterfactuals."""
    examples = Patch().choose(run.member_examples(member).as_batch())
    changed = counterfactuals_of(run.member_task(member), examples, None)
    counted = np.asarray(changed.mask[:, 0])
    return [
        (as_tensor(one.tokens[counted]), as_tensor(one.answer[counted]))
        for one in (examples, changed)
    ]


def as_tensor(integers: Any) -> Tensor:
    return torch.tensor(np.asarray(integers)).long()
