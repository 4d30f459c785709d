"""A graft: some weights of a fork's first state come from another step, or another member."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import pydantic
from pydantic import NonNegativeInt

from jaxattn.errors import InputError, suggest
from jaxattn.model import Model
from jaxattn.model.heads import HeadList, entries_of_heads, heads_among, require_heads
from jaxattn.runs.forking.points import step_of
from jaxattn.runs.run_history import RunHistory
from jaxattn.runtime.compiling import shapes_of
from jaxattn.settings import Settings, nest, validate
from jaxattn.store import Arrays, State
from jaxattn.training.programs import Programs


class Graft(Settings):
    """The weights that a fork takes from elsewhere in its parent's run.

    Attributes:
        heads: Heads whose query, key, value and output weights are taken.
        weights: Parameters that are taken whole, each by its name or that of its module.
        step: The step that they come from. By default the fork's own.
        member: The member that they come from. By default the parent itself.
    """

    heads: HeadList = ()
    weights: tuple[str, ...] = ()
    step: Any = None
    member: NonNegativeInt | None = None

    @pydantic.model_validator(mode="after")
    def _has_parts_and_a_donor(self) -> Self:
        if not self.heads and not self.weights:
            raise ValueError("name the heads or the weights to take, as in {heads: [[0, 1]]}.")
        if self.step is None and self.member is None:
            raise ValueError("name the step or the member that the weights come from.")
        return self


def read_graft(parent: RunHistory, written: Any, member: int, step: int) -> Graft:
    """The graft for one parent that is forked at `step`, with its donor spelt out."""
    try:
        graft = validate(Graft, written)
        donor = parent.records.member(member if graft.member is None else graft.member)
        donor_step = step_of(parent, step if graft.step is None else graft.step, donor)
        programs = Programs.of(parent.config(member), parent.memo)
        programs.require_weights_of(Programs.of(parent.config(donor), parent.memo))
        _entries(graft, programs)
    except ValueError as error:
        raise InputError(f"graft: {error}") from None
    return graft.model_copy(update={"member": donor, "step": donor_step})


def grafted(own: State, donor: State, graft: Graft, programs: Programs) -> State:
    """What the optimiser keeps for each weight goes with it, since that may be a copy of it."""
    entries = _entries(graft, programs)

    def mixed(ours: Arrays, theirs: Arrays) -> Arrays:
        arrays = dict(ours)
        for name, is_taken in entries.items():
            for key in ours.keys() & theirs.keys():
                if f".{key}".endswith(f".{name}") and ours[key].shape == is_taken.shape:
                    arrays[key] = np.where(is_taken, theirs[key], ours[key])
        return arrays

    return State(mixed(own.params, donor.params), mixed(own.opt_state, donor.opt_state))


def _entries(graft: Graft, programs: Programs) -> dict[str, np.ndarray]:
    """Which entries of each parameter are taken."""
    shapes = programs.param_shapes
    entries = _entries_of_heads(graft.heads, programs) if graft.heads else {}
    for part in graft.weights:
        names = [name for name in shapes if f"{name}.".startswith(f"{part}.")]
        if not names:
            modules = {name.rpartition(".")[0] for name in shapes} - {""}
            raise InputError(f"the model has no '{part}'. {suggest(part, sorted(modules))}")
        entries |= {name: np.ones(shapes[name].shape, bool) for name in names}
    return entries


def _entries_of_heads(heads: HeadList, programs: Programs) -> dict[str, np.ndarray]:
    def list_layers() -> list[Any]:
        layers: list[Any] = []

        def note(params: Mapping[str, Any]) -> None:
            model = Model(programs.config.model, programs.signature, nest(dict(params)))
            for one in model.attention_layers():
                layers.append((one.name, one.geometry.heads, one.key_heads))

        shapes_of(note, programs.param_shapes)
        return layers

    layers = programs.once("attention layers", list_layers)
    if not layers:
        raise InputError(f"{programs.config.model.name} has no heads. Name its weights.")
    require_heads(heads, [count for _, count, _ in layers])
    entries = {}
    for layer, (module, count, key_heads) in enumerate(layers):
        chosen = heads_among(heads, layer, count)
        for name, shape in programs.param_shapes.items():
            if name.startswith(f"{module}."):
                path = name.removeprefix(f"{module}.").split(".")
                entries[name] = entries_of_heads(path, shape.shape, chosen, key_heads)
    return {name: jax.device_get(one) for name, one in entries.items() if one is not None}
