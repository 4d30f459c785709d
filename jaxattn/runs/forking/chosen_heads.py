"""Heads that a probe chooses for each parent, and placebos that match them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from pydantic import NonNegativeInt, PositiveInt

from jaxattn.errors import InputError, suggest
from jaxattn.probes import Probe
from jaxattn.runs.forking.points import step_of
from jaxattn.runs.measure import measure
from jaxattn.runs.run_history import RunHistory
from jaxattn.settings import Settings, validate

Heads = list[list[int]]


class HeadChoice(Settings):
    """A rule that stands in place of a list of heads.

    Attributes:
        probe: The probe that ranks the parent's heads.
        result: Its result over layer and head. By default its only one, or its `_effect`.
        step: Where it is measured. By default at the parent's last step.
        top: How many heads to take, from the highest result down.
        layer: The only layer to take them from. By default any.
        placebo: Whether to take, for each of those, the other head of its layer whose result is
            nearest to 0.
    """

    probe: Probe
    result: str | None = None
    step: Any = None
    top: PositiveInt = 1
    layer: NonNegativeInt | None = None
    placebo: bool = False

    def among(self, results: Float[np.ndarray, "layer head"]) -> Heads:
        """Return the heads that the rule picks, given each head's `results`."""
        ranked = [
            (layer, head)
            for layer, head in np.ndindex(results.shape)
            if self.layer in (None, layer) and np.isfinite(results[layer, head])
        ]
        if len(ranked) < self.top:
            raise InputError(
                f"top={self.top} needs as many heads with a result, and there are {len(ranked)}. "
                "Ask for fewer, or for another layer or step."
            )
        chosen = sorted(ranked, key=lambda head: -results[head])[: self.top]
        if not self.placebo:
            return sorted(map(list, chosen))

        others = sorted(set(ranked) - set(chosen), key=lambda head: (abs(results[head]), head))
        placebos = []
        for layer, head in chosen:
            match = next((other for other in others if other[0] == layer), None)
            if match is None:
                raise InputError(
                    f"layer {layer} has no head left to be the placebo of L{layer}H{head}. Lower "
                    "top, or list the placebo's heads."
                )
            others.remove(match)
            placebos.append(list(match))
        return sorted(placebos)


class HeadChooser:
    """Applies rules to a run's members. Each probe is measured once for a member and a step."""

    def __init__(self, parent: RunHistory) -> None:
        self._parent = parent
        self._measured: dict[tuple[Probe, int, int], xr.Dataset] = {}

    def filled_in(self, written: Any, member: int, key: str = "") -> Any:
        """The `written` settings, with a list of heads in place of each rule."""
        if isinstance(written, Mapping) and key.endswith("heads"):
            try:
                return self._choose(validate(HeadChoice, written), member)
            except InputError as error:
                raise InputError(f"{key} of member {member}: {error}") from None
        if isinstance(written, Mapping):
            return {name: self.filled_in(one, member, str(name)) for name, one in written.items()}
        if isinstance(written, list | tuple):
            return [self.filled_in(item, member, key) for item in written]
        return written

    def _choose(self, rule: HeadChoice, member: int) -> Heads:
        records = self._parent.records
        group, _ = records.manifest.place(member)
        point = records.reached([group]).stop - 1 if rule.step is None else rule.step
        step = step_of(self._parent, point, member)
        key = (rule.probe, member, step)
        if key not in self._measured:
            self._measured[key] = measure(self._parent, [rule.probe], [step], [member])
        results = self._measured[key].isel(member=0, step=0)
        by_head = results[_result_name(results, rule)].transpose("layer", "head")
        layers = range(int(by_head.layer.max()) + 1)
        return rule.among(by_head.reindex(layer=layers).values.astype(float))


def _result_name(results: xr.Dataset, rule: HeadChoice) -> str:
    names = [str(name) for name in results if set(results[name].dims) == {"layer", "head"}]
    if not names:
        raise InputError(f"the probe {rule.probe.name} has no result by layer and head. Try patch.")
    if rule.result in names:
        return str(rule.result)
    effects = [name for name in names if name.endswith("_effect")]
    usual = effects or [name for name in names if name == rule.probe.name] or names
    if rule.result is None and len(usual) == 1:
        return usual[0]
    raise InputError(f"say which result ranks the heads. {suggest(rule.result or '', names)}")
