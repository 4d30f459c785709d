"""Scoring a language model on each prompt, and joining the results."""

from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr

from jaxattn.pretrained.language_model import LanguageModel
from jaxattn.pretrained.layerwise import run_by_layer
from jaxattn.pretrained.tokenising import Tokenised
from jaxattn.probes import PlaneScores, Scores
from jaxattn.probes.head_scores.shuffles import against_shuffles
from jaxattn.runtime.progress import Reporter


def score_prompts(
    model: LanguageModel,
    prompts: Sequence[Tokenised],
    probes: Sequence[Scores | PlaneScores],
    masked_planes: Sequence[int],
    progress: bool,
) -> xr.Dataset:
    """Each prompt brings its own blocks and prefix, in place of the probes'."""
    masked = model.without_planes(masked_planes) if masked_planes else None
    layers = len(prompts) * model.architecture.layers
    with Reporter(progress).bar("Scoring layers", layers) as advance:
        each = [_score_prompt(model, masked, prompt, probes, advance) for prompt in prompts]
    return _over_prompts(each)


def _score_prompt(
    model: LanguageModel,
    masked: LanguageModel | None,
    prompt: Tokenised,
    probes: Sequence[Scores | PlaneScores],
    advance: Callable[[int], None],
) -> xr.Dataset:
    layout = {"fixed_prefix": prompt.fixed_prefix, "block_size": prompt.block_sizes}
    fitted = tuple(probe.model_copy(update=layout) for probe in probes)
    (log_probabilities,), found = run_by_layer(model.model, prompt.ids, fitted, advance)
    results = xr.Dataset(
        {
            name: xr.DataArray(got.values, [(dim, list(labels)) for dim, labels in got.axes])
            for name, got in found.items()
        }
    )
    if "prefix_attention" not in results:
        results["prefix_attention"] = xr.zeros_like(results.entropy)
    top = np.argsort(-log_probabilities)[:5]
    answer = prompt.answer or (int(top[0]),)

    def probability_under(one: LanguageModel) -> float:
        if one is model and len(answer) == 1:
            return np.exp(log_probabilities[answer[0]])
        rows, _ = run_by_layer(one.model, prompt.ids + answer[:-1], last=len(answer))
        return np.exp(rows[np.arange(len(answer)), answer].sum())

    results = results.assign(
        token_id=("position", list(prompt.ids)),
        token=("position", [_text(model, token) for token in prompt.ids]),
        block=("position", prompt.block_of_each_token()),
        top_token_id=("rank", top),
        top_token=("rank", [_text(model, int(token)) for token in top]),
        top_log_probability=("rank", log_probabilities[top]),
        answer=_text(model, *answer),
        answer_is_given=int(bool(prompt.answer)),
        answer_probability=probability_under(model),
        first_token_probability=np.exp(log_probabilities[answer[0]]),
    )
    if masked:
        results["masked_answer_probability"] = probability_under(masked)
    return results


def _text(model: LanguageModel, *tokens: int) -> str:
    # netCDF cannot hold a null character.
    return model.tokenizer.decode(tokens, skip_special_tokens=False).replace("\0", "\\0")


def _over_prompts(each: Sequence[xr.Dataset]) -> xr.Dataset:
    """Average the heads' results over the prompts. The rest stays by prompt, padded with -1."""
    longest = max(one.sizes["position"] for one in each)
    padded = [
        one.assign_coords(position=range(one.sizes["position"])).reindex(
            position=range(longest), fill_value={"token_id": -1, "block": -1, "token": ""}
        )
        for one in each
    ]
    joined = xr.concat(padded, "prompt", data_vars="all").assign_coords(prompt=range(len(each)))
    clearance = None
    if "shuffle" in joined.dims:
        compared = [name for name in joined if str(name).startswith(("positional", "symbolic"))]
        means = {str(name): joined[name].values.mean(axis=0) for name in compared}
        clearance = against_shuffles(means, np).get("clearance")
        joined = joined.assign(joined[compared].mean("shuffle", skipna=False)).drop_vars("shuffle")
    for name, values in list(joined.items()):
        if "layer" in values.dims and "position" not in values.dims:
            joined[name] = values.mean("prompt", skipna=False)
            joined[f"{name}_std"] = values.std("prompt", skipna=False)
    if clearance is not None:
        joined["clearance"] = ("layer", "head"), clearance
    if "plane_angle" in joined:
        joined["plane_angle"] = each[0].plane_angle
    return joined
