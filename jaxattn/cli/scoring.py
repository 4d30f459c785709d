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
    from jaxattn.cli.printing import print_series
    from jaxattn.runs.checkpoints.series import USUAL_PROBES

    above = models[0] if len(models) == 1 else str(local_path(models[-1]).resolve().parent)
    with _folder(out, "series", above) as out, working():
        series = jaxattn.open_checkpoints(
            models if len(models) > 1 else models[0],
            _prompts(text, prompts, fields, facts, count, verbatim),
            revisions=_names(revisions),
            steps=arg.read_numbers("--steps", steps),
            bos=bos,
            tokenizer=tokenizer,
            allow_pickle=allow_pickle,
            weights=weights,
            out=out,
        )
        results = series.replay(probe or USUAL_PROBES, progress=True)
        page = jaxattn.report.write_report(series, out / "report.html") if report else None
    if as_json:
        print(to_json(_as_json(results, single_prompt=False), inf_nan_mode="null").decode())
    else:
        print_series(results)
        print(f"Results: {out / 'latest'}" + (f"\nReport: {page.resolve()}" if page else ""))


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
    from jaxattn.report import plot_scores, save_figure

    with _folder(out, "scores", models[-1]) as out:
        results = jaxattn.score(
            models if len(models) > 1 else models[0],
            _prompts(text, prompts, fields, facts, count, verbatim),
            revisions=_names(revisions),
            steps=arg.read_numbers("--steps", steps),
            blocks=cast(Any, blocks),  # The library converts it.
            temperature=temperature,
            fixed_prefix=fixed_prefix,
            bos=bos,
            planes=planes,
            masked_planes=_planes(mask_planes),
            tokenizer=tokenizer,
            out=out,
            shuffles=shuffles,
            allow_pickle=allow_pickle,
            weights=weights,
        )
    if results.sizes.get("step") == 1:
        results = results.isel(member=0, step=0, drop=True)
    jaxattn.save(results, out / "scores.nc")
    figure, *_ = save_figure(plot_scores(results), out / "scores")
    if as_json:
        print(
            to_json(_as_json(results, single_prompt=text is not None), inf_nan_mode="null").decode()
        )
    else:
        _print(results)
        print(f"Results: {out / 'scores.nc'}\nFigure: {figure} (and .svg, .pdf)")


def _names(text: str | None) -> list[str] | None:
    return [name.strip() for name in text.split(",")] if text else None


@contextmanager
def _folder(out: Path | None, kind: str, source: str) -> Iterator[Path]:
    """By default `checkpoints/KIND/NAME`, or `NAME-2` if another model of that name has that."""
    from jaxattn.runtime.files import atomically

    if out:
        yield local_path(out)
        return
    path = local_path(source)
    whole = os.fsencode(path.resolve() if path.exists() else source)
    for suffix in itertools.chain([""], (f"-{n}" for n in itertools.count(2))):
        folder = Path("checkpoints", kind, path.resolve().name + suffix)
        marker = folder / "source.txt"
        if not marker.is_file() or marker.read_bytes() == whole:
            break
    try:
        yield folder
    finally:
        if folder.is_dir():
            with atomically(marker) as scratch:
                scratch.write_bytes(whole)


def _prompts(
    text: str | None,
    path: Path | None,
    fields: list[str] | None,
    facts: int | None,
    count: int | None,
    verbatim: bool,
) -> "str | list[Prompt] | None":
    if verbatim and path is None:
        raise InputError("--verbatim goes with --prompts, whose answers it takes as written.")
    if fields and (path is None or not all("=" in one for one in fields)):
        raise InputError("--field goes with --prompts, as in --field text=story.")
    is_built_in = facts is not None or (count is not None and path is None)
    given = [text is not None, path is not None, is_built_in]
    if sum(given) > 1:
        raise InputError("Give one of --text, --prompts, and the built-in --facts and --count.")
    if text is not None:
        return text
    if path is not None:
        named = {key: name for key, _, name in (one.partition("=") for one in fields or ())}
        prompts = jaxattn.pretrained.read_prompts(path, fields=named, count=count)
        return [replace(prompt, verbatim=verbatim) for prompt in prompts]
    if not is_built_in:
        return None
    facts = 16 if facts is None else facts
    usual_count = 1 if facts > 64 else 4
    return jaxattn.pretrained.name_colour_prompts(facts, usual_count if count is None else count)


def _planes(text: str | None) -> range:
    match = re.fullmatch(r"(\d{1,4}):(\d{1,4})", text or "0:0")
    if not match or (text and int(match[1]) >= int(match[2])):
        raise InputError(f"--mask-planes needs A:B with A below B, as in 0:8, not '{text}'.")
    return range(int(match[1]), int(match[2]))


def _as_json(results: "xr.Dataset", single_prompt: bool) -> dict[str, Any]:
    import numpy as np

    results = results.isel(member=0, drop=True, missing_dims="ignore")
    if single_prompt:
        results = results.isel(prompt=0, drop=True)
    plural = {
        name: f"{name}s" for name in ("token_id", "token", "block", "top_token_id", "top_token")
    }
    arrays = {
        plural.get(str(name), str(name)): array.values
        for name, array in results.variables.items()
        if name not in results.dims or name == "step"
    }
    plain = {name: array.tolist() for name, array in arrays.items()}
    return plain | {"settings": {k: np.asarray(v).item() for k, v in results.attrs.items()}}


def _print(results: "xr.Dataset") -> None:
    from jaxattn.cli.printing import print_clear_heads, print_table

    along = "checkpoint" if "step" in results.dims else "layer"
    scores = ["positional", "positional_shuffled", "symbolic", "symbolic_shuffled"]
    names = [name for name in (*scores, "entropy", "prefix_attention") if name in results]
    means = results[names].groupby(along).mean(...).to_dataframe()[names]
    if along == "checkpoint":
        means = means.loc[list(dict.fromkeys(results.checkpoint.values))]
    rows = [[label, *(f"{value:.3f}" for value in row)] for label, *row in means.itertuples()]
    titles = ["shuffled" if "_shuffled" in n else f"mean {n.replace('_', ' ')}" for n in names]
    print_table([along, *titles], rows)

    last = results.isel(member=0, step=-1, missing_dims="ignore")
    if "clearance" in last:
        print_clear_heads(last.clearance)
    lengths = (last.token_id >= 0).sum("position")
    print(
        f"Prompts: {last.sizes['prompt']}, of up to {int(lengths.max())} tokens in "
        f"{int(last.block.max()) + 1} blocks."
    )
    what = "answer" if last.answer_is_given.all() else "answer, or else the likeliest token"
    answers = f"Mean probability of the {what}: {float(last.answer_probability.mean()):.3g}"
    if "masked_answer_probability" in last:
        answers += (
            f", and {float(last.masked_answer_probability.mean()):.3g} with the planes masked"
        )
    print(f"{answers}.")
