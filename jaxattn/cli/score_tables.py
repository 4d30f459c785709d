"""The tables that commands print of a pretrained model and of its checkpoints."""

import numpy as np
import xarray as xr

from jaxattn.analysis.heads import clear_as
from jaxattn.analysis.highlights import highlights
from jaxattn.cli.tables import MOST_COLUMNS, MOST_HEADS, WHAT_IS_CLEAR, print_table

_MEAN_TITLES = {
    "positional": "mean positional",
    "positional_shuffled": "shuffled",
    "symbolic": "mean symbolic",
    "symbolic_shuffled": "shuffled",
    "entropy": "mean entropy",
    "prefix_attention": "mean prefix attention",
}


def print_series(results: xr.Dataset) -> None:
    """Print each result at a few checkpoints. One with axes shows the entry that ends strongest."""
    results = results.isel(member=0)
    last = results.sizes["step"] - 1
    shown = np.unique(np.linspace(0, last, MOST_COLUMNS).round().astype(int))
    rows = []
    for name, lines in highlights(results, most=1).items():
        for label, line in lines.items():
            figures = [f"{value:.3g}" for value in line.values[shown]]
            rows.append([name.replace("_", " "), "" if label == name else label, *figures])
    steps = [f"step {step}" for step in results.step.values[shown]]
    print_table(["result", "of", *steps], rows)


def print_scores(results: xr.Dataset) -> None:
    """Print the means of what `jaxattn.score` returns, and a summary of its last checkpoint."""
    _print_mean_scores(results)
    last = results.isel(member=0, step=-1, missing_dims="ignore")
    if "clearance" in last:
        _print_clear_heads(last.clearance)

    longest = int((last.token_id >= 0).sum("position").max())
    blocks = int(last.block.max()) + 1
    print(f"Prompts: {last.sizes['prompt']}, of up to {longest} tokens in {blocks} blocks.")

    answer = "answer" if last.answer_is_given.all() else "answer, or else the likeliest token"
    sentence = f"Mean probability of the {answer}: {float(last.answer_probability.mean()):.3g}"
    if "masked_answer_probability" in last:
        masked = float(last.masked_answer_probability.mean())
        sentence += f", and {masked:.3g} with the planes masked"
    print(f"{sentence}.")


def _print_mean_scores(results: xr.Dataset) -> None:
    along = "checkpoint" if "step" in results.dims else "layer"
    names = [name for name in _MEAN_TITLES if name in results]
    means = results[names].groupby(along).mean(...)
    table = means.to_dataframe()[names]
    if along == "checkpoint":  # Grouping sorts them by name.
        in_order = list(dict.fromkeys(results.checkpoint.values))
        table = table.loc[in_order]
    rows = []
    for label, *values in table.itertuples():
        rows.append([label, *(f"{value:.3f}" for value in values)])
    print_table([along, *(_MEAN_TITLES[name] for name in names)], rows)


def _print_clear_heads(clearance: xr.DataArray) -> None:
    """Name the heads that stand furthest clear of their shuffled control, of each kind."""
    heads = clearance.transpose("layer", "head").to_series()
    heads = heads.sort_values(key=abs, ascending=False)
    for kind in ("positional", "symbolic"):
        names = [
            f"L{layer}H{head}" for (layer, head), value in heads.items() if clear_as(value) == kind
        ]
        listed = ", ".join(names[:MOST_HEADS])
        if len(names) > MOST_HEADS:
            listed += ", ..."
        print(f"Clear as {kind}: {len(names)} of {len(heads)} heads. {listed}".strip())
    print(WHAT_IS_CLEAR)
