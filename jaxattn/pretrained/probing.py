"""Applying one probe to each language model of a series, under one compilation."""

import hashlib
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.pretrained.examples import PromptSet
from jaxattn.probes import Accuracy, Induction, PreviousToken, Probe
from jaxattn.probes.attention import after_earlier_copies
from jaxattn.runtime.compiling import Compiled
from jaxattn.runtime.workers import worker_devices


class Prober:
    """A probe on some examples, for any weights of one shape.

    Attributes:
        request: A digest of all that it computes, so that a changed probe or prompt is noticed.
    """

    def __init__(self, probe: Probe, model: Model, task: PromptSet) -> None:
        blank = replace(model, params={})
        self._examples = task.held
        self._baselines = _baselines(probe, task)
        self._device = worker_devices()[0]

        def measure(params: Any, examples: Example) -> dict:
            return probe(blank.with_params(params), task, examples)

        self._compiled = Compiled(measure, model.params, task.held, effort="large")
        traced = self._compiled.traced(self._device)
        parts = (
            traced.lower().as_text(),
            traced.out_tree,
            jax.tree.map(np.ndarray.tolist, task.held),
        )
        self.request = hashlib.sha256(repr(parts).encode()).hexdigest()

    def __call__(self, model: Model) -> xr.Dataset:
        found = self._compiled(self._device, model.params, self._examples)
        return xr.Dataset({name: one.to_xarray() for name, one in found.items()} | self._baselines)


def _baselines(probe: Probe, task: PromptSet) -> dict[str, Any]:
    """What a uniform guess gets, or a head that spreads its attention evenly."""
    if isinstance(probe, Accuracy):
        return {"loss_uniform": np.log(task.answer_count)}
    if not isinstance(probe, Induction | PreviousToken):
        return {}
    examples = probe.choose(task.held)
    positions = np.arange(examples.tokens.shape[1])
    is_induction = isinstance(probe, Induction)
    targets = after_earlier_copies(examples).sum(axis=-1) if is_induction else positions[None] > 0
    shares = np.asarray(targets) / (positions + 1)
    counts = (shares > 0) & (positions <= np.asarray(examples.query_positions())[:, None])
    name = "induction_uniform" if is_induction else "previous_token_uniform"
    return {name: np.broadcast_to(shares, counts.shape)[counts].mean() if counts.any() else np.nan}
