"""The arguments that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxattn
from jaxattn.cli.startup import leave_room_for_training
from jaxattn.errors import InputError

if TYPE_CHECKING:
    from jaxattn.runs.checkpoints.series import Checkpoints
    from jaxattn.runs.run import Run

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Assignments = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
Results = Annotated[Path | None, typer.Option("--out", help="Write a .csv or .nc file.")]
Steps = Annotated[
    str | None, typer.Option(metavar="A:B:STRIDE", help="From A up to but not B, or one step.")
]
Members = Annotated[str | None, typer.Option(metavar="0,2", help="Member ids. By default, all.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Import the Python files that the run names.")
]
Inexact = Annotated[
    bool, typer.Option("--inexact", help="Accept recomputed steps that have drifted.")
]
Report = Annotated[bool, typer.Option(help="Write OUT/report.html at the end.")]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Log to OUT/tensorboard.")]
Wandb = Annotated[bool, typer.Option("--wandb", help="Log each member to Weights & Biases.")]
AllowPickle = Annotated[
    bool,
    typer.Option("--allow-pickle", help="Read pytorch_model.bin, through torch's safe loader."),
]


def exactness(inexact: bool) -> bool | None:
    """Return the library's `exact`. Without --inexact, only close copies are accepted."""
    return False if inexact else None


def read_settings(assignments: list[str] | None) -> dict[str, Any]:
    from jaxattn.settings.files import read_assignments

    return read_assignments(assignments or [])


def phase_rules(assignments: list[str] | None) -> dict[str, Any]:
    from jaxattn.settings.base import validate
    from jaxattn.settings.phases import PhaseRules

    written = read_settings(assignments)
    rules = {key.removeprefix("phases."): value for key, value in written.items()}
    return validate(PhaseRules, rules).model_dump(exclude_unset=True)


def steps_in(run: "Run | Checkpoints", text: str | None) -> range | None:
    """Read `A:B:STRIDE` as a slice. A step outside the run is not clipped, and is refused later."""
    if text is None:
        return None
    first = run.steps[0] if run.steps else 0
    last = run.steps[-1] if run.steps else -1
    try:
        parts = [int(part) if part.strip() else None for part in text.split(":")]
        start, stop, stride = parts + [None] * (3 - len(parts))
        if len(parts) == 1 and start is not None:
            return range(start, start + 1)
        if start is None:
            start = first
        if stop is None:
            stop = last + 1
        if stride is None:
            stride = 1
        return range(start, stop, stride)
    except ValueError:
        raise InputError(f"--steps needs A:B:STRIDE, as in 100:300:10, not '{text}'.") from None


def read_members(text: str | None) -> list[int] | None:
    return read_numbers("--members", text)


def read_numbers(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    require_no_thousands(option, text)
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} needs whole numbers, as in 0,2, not '{text}'.") from None


def require_no_thousands(option: str, text: str) -> None:
    if re.search(r",0\d", text):
        raise InputError(
            f"{option}: each comma in '{text}' starts a new number. Write 1,000 as 1000."
        )


def open_run(path: Path, trust_code: bool) -> "Run":
    """Open a run to read it, which may be while it trains."""
    leave_room_for_training(path)
    return jaxattn.open_run(path, trust_code=trust_code)


def is_series(path: Path) -> bool:
    from jaxattn.store.folder import SERIES_FILE

    return (path / SERIES_FILE).is_file()
