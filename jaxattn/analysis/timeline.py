"""What the phase tracker finds for one member."""

from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from jaxattn.settings.phases import PhaseRules


class _Result(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class Phase(_Result):
    """The steps from `start` up to, but not including, `end`.

    `start_interval` is the 95% interval of `start` over resamplings of the evaluation examples.
    """

    name: Literal["chance", "heuristic", "transition", "systematic"]
    start: int
    end: int
    heuristic: str | None = None
    start_interval: tuple[int, int] | None = None


class PureHead(_Result):
    """A segment in which a head is pure, to the nearest evaluation.

    `lead` is how many steps before the member's transition it began; negative if it lags.
    """

    layer: int
    head: int
    kind: Literal["positional", "symbolic"]
    start: int
    end: int
    lead: int | None


class Timeline(_Result):
    """One member's phases.

    Attributes:
        settings: Its swept settings.
        outcome: Its last phase, `diverged`, or `pending` before its first step is saved.
        transition_step: The start of its final `systematic` phase. None if it ends in another.
        heuristic_end: The end of its last `heuristic` phase. None if it is still in it.
        last_step: The last step that was looked at.
        finished: Whether that is the end of its training.
        located: Whether boundaries are exact steps, or only the nearest later evaluation.
        learnt: For each stratum and value, the evaluation from which its accuracy stays at the
            `systematic` threshold or above.
    """

    member: int
    settings: dict[str, Any]
    outcome: str
    phases: list[Phase] = []
    transition_step: int | None = None
    heuristic_end: int | None = None
    diverged_step: int | None = None
    last_step: int | None = None
    finished: bool = False
    located: bool = False
    pure_heads: list[PureHead] = []
    learnt: dict[str, dict[int, int | None]] = {}
    rules: PhaseRules = PhaseRules()


def short_key(key: str) -> str:
    """`model.position.base` is `base`, and `model.position.name` is `position`."""
    prefix = "parent " if key.startswith("parent.") else ""
    return prefix + key.removesuffix(".name").rpartition(".")[2]


def describe_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"({describe_settings(value)})"
    if isinstance(value, list):
        return f"[{', '.join(map(describe_value, value))}]"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def describe_settings(settings: Mapping[str, Any], separator: str = ", ") -> str:
    """Swept settings in few words, as in `base 100, seed 2`."""
    short = [short_key(key) for key in settings]
    return separator.join(
        f"{name if short.count(name) == 1 else key} {describe_value(value)}"
        for name, (key, value) in zip(short, settings.items(), strict=True)
    )
