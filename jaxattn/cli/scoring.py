"""The `score` command."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from pydantic_core import to_json

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.errors import InputError
from jaxattn.paths import local_path

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.pretrained import Prompt


def score(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Names or folders.")],
    text: Annotated[str | None, typer.Option(help="One prompt of your own.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A file with a prompt on each line.")] = None,
    facts: Annotated[int | None, typer.Option(help="In each built-in prompt: 16.")] = None,
    count: Annotated[
        int | None, typer.Option(help="Of built-in prompts: 4, or 1 past 64 facts.")
    ] = None,
    blocks: Annotated[
        str | None, typer.Option(metavar="N|sentence", help="What is swapped.")
    ] = None,
    temperature: float = 1e-4,
    fixed_prefix: Annotated[int, typer.Option(help="Leading tokens that never move.")] = 1,
    bos: Annotated[bool | None, typer.Option("--bos/--no-bos", help="Put BOS first.")] = None,
    planes: Annotated[bool, typer.Option(help="Score each RoPE plane too.")] = True,
    mask_planes: Annotated[str | None, typer.Option(metavar="A:B", help="From A up to B.")] = None,
    revisions: Annotated[str | None, typer.Option(metavar="A,B", help="Of one model.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="0,500", help="If names lack them.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="If the model has none.")] = None,
    out: Annotated[Path | None, typer.Option(help="By default, checkpoints/scores/NAME.")] = None,
    shuffles: Annotated[int, typer.Option(help="Of queries and keys, as the control.")] = 8,
    as_json: arg.Json = False,
) -> None:
    """Score the heads of a Hugging Face model. Several models or revisions are a trajectory."""
    from jaxattn.report import plot_scores, save_figure

    listed = [name.strip() for name in revisions.split(",")] if revisions else None
    out = local_path(out or Path("checkpoints", "scores", local_path(models[-1]).resolve().name))
    results = jaxattn.score(
        models if len(models) > 1 else models[0],
        _prompts(text, prompts, facts, count),
        revisions=listed,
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


def _prompts(
    text: str | None, path: Path | None, facts: int | None, count: int | None
) -> "str | list[Prompt]":
    given = [text is not None, path is not None, facts is not None or count is not None]
    if sum(given) > 1:
        raise InputError("Give one of --text, --prompts, and the built-in --facts and --count.")
    if text is not None:
        return text
    if path is not None:
        return jaxattn.pretrained.read_prompts(path)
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
