"""The commands that measure Hugging Face models: `score` and `checkpoints`."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from pydantic_core import to_json

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.working import working
from jaxattn.errors import InputError
from jaxattn.runtime.paths import local_path

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.pretrained import Prompt

_PLURAL_IN_JSON = ("token_id", "token", "block", "top_token_id", "top_token")

Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help="Names or folders.")]
Text = Annotated[str | None, typer.Option(help="One prompt of your own.")]
Prompts = Annotated[Path | None, typer.Option(help="A text, CSV, TSV, JSON, JSONL or YAML file.")]
Fields = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="text=NAME", help="The file's own name for a prompt's field."),
]
Facts = Annotated[int | None, typer.Option(help="In each built-in prompt: 16.")]
Count = Annotated[
    int | None, typer.Option(help="Of a file's first prompts, or of built-in ones (usually 4).")
]
Bos = Annotated[bool | None, typer.Option("--bos/--no-bos", help="Put BOS first.")]
Revisions = Annotated[str | None, typer.Option(metavar="A,B", help="Of one model.")]
Steps = Annotated[str | None, typer.Option(metavar="0,500", help="If names lack them.")]
Tokenizer = Annotated[str | None, typer.Option(help="If the model has none.")]
Verbatim = Annotated[bool, typer.Option("--verbatim", help="Add no space before an answer.")]
Weights = Annotated[
    str | None, typer.Option(metavar="FILE", help="Of several, such as pytorch_model.bin.")
]


def checkpoints(
    models: Models,
    probe: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="By default scores, accuracy, previous_token, induction."
        ),
    ] = None,
    text: Text = None,
    prompts: Prompts = None,
    fields: Fields = None,
    verbatim: Verbatim = False,
    facts: Facts = None,
    count: Count = None,
    bos: Bos = None,
    revisions: Revisions = None,
    steps: Steps = None,
    tokenizer: Tokenizer = None,
    allow_pickle: arg.AllowPickle = False,
    weights: Weights = None,
    out: Annotated[Path | None, typer.Option(help="By default, checkpoints/series/NAME.")] = None,
    report: arg.Report = True,
    as_json: arg.Json = False,
) -> None:
    """Replay a Hugging Face model's checkpoints. `replay` and `report` then take the folder OUT."""
    from jaxattn.cli.score_tables import print_series
    from jaxattn.runs.checkpoints.series import USUAL_PROBES

    # Several checkpoints are named after the folder that holds them.
    source = models[0] if len(models) == 1 else str(local_path(models[-1]).resolve().parent)
    page = None
    with _output_folder(out, "series", source) as folder, working():
        series = jaxattn.open_checkpoints(
            models if len(models) > 1 else models[0],
            _prompts(text, prompts, fields=fields, facts=facts, count=count, verbatim=verbatim),
            revisions=_names(revisions),
            steps=arg.read_numbers("--steps", steps),
            bos=bos,
            tokenizer=tokenizer,
            allow_pickle=allow_pickle,
            weights=weights,
            out=folder,
        )
        results = series.replay(probe or USUAL_PROBES, progress=True)
        if report:
            page = jaxattn.report.write_report(series, folder / "report.html")
    if as_json:
        print(_as_json(results, single_prompt=False))
        return
    print_series(results)
    print(f"Results: {folder / 'latest'}")
    if page:
        print(f"Report: {page.resolve()}")


def score(
    models: Models,
    text: Text = None,
    prompts: Prompts = None,
    fields: Fields = None,
    verbatim: Verbatim = False,
    facts: Facts = None,
    count: Count = None,
    blocks: Annotated[
        str | None, typer.Option(metavar="N|sentence", help="What is swapped.")
    ] = None,
    temperature: float = 1e-4,
    fixed_prefix: Annotated[int, typer.Option(help="Leading tokens that never move.")] = 1,
    bos: Bos = None,
    planes: Annotated[bool, typer.Option(help="Score each RoPE plane too.")] = True,
    mask_planes: Annotated[str | None, typer.Option(metavar="A:B", help="From A up to B.")] = None,
    revisions: Revisions = None,
    steps: Steps = None,
    tokenizer: Tokenizer = None,
    allow_pickle: arg.AllowPickle = False,
    weights: Weights = None,
    out: Annotated[Path | None, typer.Option(help="By default, checkpoints/scores/NAME.")] = None,
    shuffles: Annotated[int, typer.Option(help="Of queries and keys, as the control.")] = 8,
    as_json: arg.Json = False,
) -> None:
    """Score the heads of a Hugging Face model. Several models or revisions are a trajectory."""
    from jaxattn.cli.score_tables import print_scores
    from jaxattn.report import plot_scores, save_figure

    with _output_folder(out, "scores", models[-1]) as folder:
        results = jaxattn.score(
            models if len(models) > 1 else models[0],
            _prompts(text, prompts, fields=fields, facts=facts, count=count, verbatim=verbatim),
            revisions=_names(revisions),
            steps=arg.read_numbers("--steps", steps),
            blocks=cast(Any, blocks),  # The library converts it.
            temperature=temperature,
            fixed_prefix=fixed_prefix,
            bos=bos,
            planes=planes,
            masked_planes=_planes(mask_planes),
            tokenizer=tokenizer,
            out=folder,
            shuffles=shuffles,
            allow_pickle=allow_pickle,
            weights=weights,
        )
    if results.sizes.get("step") == 1:
        results = results.isel(member=0, step=0, drop=True)
    jaxattn.save(results, folder / "scores.nc")
    figures = save_figure(plot_scores(results), folder / "scores")
    if as_json:
        print(_as_json(results, single_prompt=text is not None))
        return
    print_scores(results)
    print(f"Results: {folder / 'scores.nc'}")
    print(f"Figure: {figures[0]} (and .svg, .pdf)")


def _names(text: str | None) -> list[str] | None:
    return [name.strip() for name in text.split(",")] if text else None


@contextmanager
def _output_folder(out: Path | None, kind: str, source: str) -> Iterator[Path]:
    """By default `checkpoints/KIND/NAME`, or `NAME-2` if another model of that name has that."""
    from jaxattn.runtime.files import atomically

    if out:
        yield local_path(out)
        return
    path = local_path(source)
    full_name = os.fsencode(path.resolve() if path.exists() else source)
    for number in itertools.count(1):
        suffix = "" if number == 1 else f"-{number}"
        folder = Path("checkpoints", kind, path.resolve().name + suffix)
        marker = folder / "source.txt"
        if not marker.is_file() or marker.read_bytes() == full_name:
            break
    try:
        yield folder
    finally:
        if folder.is_dir():
            with atomically(marker) as scratch:
                scratch.write_bytes(full_name)


def _prompts(
    text: str | None,
    path: Path | None,
    *,
    fields: list[str] | None,
    facts: int | None,
    count: int | None,
    verbatim: bool,
) -> "str | list[Prompt] | None":
    if verbatim and path is None:
        raise InputError("--verbatim goes with --prompts, whose answers it takes as written.")
    if fields and (path is None or not all("=" in field for field in fields)):
        raise InputError("--field goes with --prompts, as in --field text=story.")
    is_built_in = facts is not None or (count is not None and path is None)
    given = [text is not None, path is not None, is_built_in]
    if sum(given) > 1:
        raise InputError("Give one of --text, --prompts, and the built-in --facts and --count.")
    if text is not None:
        return text
    if path is not None:
        field_names = dict(field.split("=", 1) for field in fields or ())
        from jaxattn.pretrained.prompt_files import read_prompts_and_columns
        from jaxattn.runtime.progress import Reporter

        prompts, columns = read_prompts_and_columns(path, field_names, count)
        Reporter(enabled=bool(columns)).say(columns)
        return [replace(prompt, verbatim=verbatim) for prompt in prompts]
    if not is_built_in:
        return None
    if facts is None:
        facts = 16
    if count is None:
        count = 1 if facts > 64 else 4
    return jaxattn.pretrained.name_colour_prompts(facts, count)


def _planes(text: str | None) -> range:
    if not text:
        return range(0)
    match = re.fullmatch(r"(\d{1,4}):(\d{1,4})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--mask-planes needs A:B with A below B, as in 0:8, not '{text}'.")
    return range(int(match[1]), int(match[2]))


def _as_json(results: "xr.Dataset", single_prompt: bool) -> str:
    import numpy as np

    results = results.isel(member=0, drop=True, missing_dims="ignore")
    if single_prompt:
        results = results.isel(prompt=0, drop=True)
    plain = {}
    for name, array in results.variables.items():
        if name not in results.dims or name == "step":
            key = f"{name}s" if name in _PLURAL_IN_JSON else str(name)
            plain[key] = array.values.tolist()
    plain["settings"] = {name: np.asarray(value).item() for name, value in results.attrs.items()}
    return to_json(plain, inf_nan_mode="null").decode()
