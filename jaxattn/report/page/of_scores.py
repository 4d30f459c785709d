"""The page of a pretrained model, or of a trajectory of them."""

from typing import Any

import numpy as np
import xarray as xr

from jaxattn.errors import InputError
from jaxattn.report.page import contents
from jaxattn.report.page.about import of_heads
from jaxattn.store.manifest import library_versions

_NEEDED = (
    "positional",
    "symbolic",
    "attention",
    "answer_probability",
    "checkpoint",
    "text",
    "token",
    "token_id",
    "top_token",
    "top_log_probability",
    "answer",
    "answer_is_given",
)
_CURVES = {
    "answer_probability": "probability of the answer",
    "masked_answer_probability": "with the planes masked",
}
_MOST_PROMPTS = 8


def page_of_scores(results: xr.Dataset) -> contents.Page:
    """Show what `jaxattn.score` returns, or a selection of its steps, prompts, heads and planes."""
    scores = _checked(results)
    names = np.broadcast_to(scores.checkpoint.values, scores.sizes["step"]).tolist()
    # The heads' scores stay means over every prompt that was scored, whichever are selected.
    prompts = int(scores.attrs["prompt_count"])
    basis = "one prompt" if prompts == 1 else f"{prompts} prompts"
    settings = {name: np.asarray(value).item() for name, value in scores.attrs.items()}
    notes = []

    label = contents.shortened(names[-1], 80)
    member: dict[str, Any] = {"label": label, "outcome": "", "phases": []}
    member |= contents.course(answer_curves(scores), scores, contents.CURVE_VALUES)
    detail = _detail(scores, basis)
    if detail:
        member["detail"] = detail
    else:
        notes.append("This model's attention does not fit in the page.")
    if "step" in results.coords:
        for step, name in zip(scores.step.values, names, strict=True):
            settings[f"step {step}"] = name
    else:
        notes.append("This model's training step is not known.")

    series = f", at each of {len(names)} checkpoints" if len(names) > 1 else ""
    return contents.Page(
        title=contents.shortened(names[-1]),
        summary=of_heads(scores),
        about=[f"Every attention head was scored at the last token of {basis}{series}."],
        members=[member],
        settings=[{key: contents.shortened(value, 400) for key, value in settings.items()}],
        versions=[library_versions()],
        notes=notes,
    )


def _detail(scores: xr.Dataset, basis: str) -> dict[str, Any] | None:
    """The scores by plane and the attention on a few prompts, at as many steps as fit."""
    heads = scores.sizes["layer"] * scores.sizes["head"]
    # These count the numbers of one head at one step.
    for_planes = 3 * (scores.sizes.get("plane", 0) + 2)
    per_prompt = min(scores.sizes["position"], contents.MOST_KEYS) + 1
    for_prompts = contents.DETAIL_VALUES // (heads * scores.sizes["step"]) - for_planes
    prompts = max(1, min(_MOST_PROMPTS, scores.sizes["prompt"], for_prompts // per_prompt))
    most_frames = contents.DETAIL_VALUES // (heads * (for_planes + prompts * per_prompt))
    frames = contents.spread(scores.step.values.tolist(), most_frames)
    if not frames:
        return None
    shown = scores.sel(step=frames)
    return {
        "steps": frames,
        "headAxes": contents.head_axes(scores),
        "basis": basis,
        "planes": contents.planes(shown),
        "examples": [_example(shown.isel(prompt=index), index) for index in range(prompts)],
    }


def _example(prompt: xr.Dataset, index: int) -> dict[str, Any]:
    length = int((prompt.token_id.isel(step=0) >= 0).sum())
    keys = range(max(0, length - contents.MOST_KEYS), length)
    prompt = prompt.isel(position=keys)
    return {
        "name": f"prompt {index}",
        "heading": "the prompt",
        "text": contents.shortened(prompt.text.values.flat[0], 600),
        "tokens": [contents.shortened(token, 16) for token in prompt.token.isel(step=0).values],
        "firstKey": keys[0],
        "row": 0,
        "attention": contents.by_head(prompt.attention.expand_dims("query", axis=-2)),
        "answers": [_answer(prompt.isel(step=step)) for step in range(prompt.sizes["step"])],
    }


def _answer(frame: xr.Dataset) -> str:
    probabilities = np.exp(frame.top_log_probability.values)
    likeliest = zip(frame.top_token.values, probabilities, strict=True)
    text = ", ".join(f"{str(token)!r} {probability:.0%}" for token, probability in likeliest)
    if not frame.answer_is_given:
        return text
    answer = str(frame.answer.values)
    return f"{text}. The answer {answer!r} gets {float(frame.answer_probability):.1%}."


def answer_curves(scores: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the answer's probability through training, as the mean over the prompts."""
    labels = dict(_CURVES)
    if not scores.answer_is_given.any():
        labels["answer_probability"] = "probability of the model's own guess"
    elif not scores.answer_is_given.all():
        labels["answer_probability"] += ", or else of the model's own guess"
    return {label: scores[name].mean("prompt") for name, label in labels.items() if name in scores}


def _checked(scores: xr.Dataset) -> xr.Dataset:
    """Return the scores with a step axis and no member axis, if they can fill a page."""
    if not isinstance(scores, xr.Dataset) or "checkpoint" not in scores.variables:
        raise InputError("A report needs a run, or the results of `jaxattn score`.")
    missing = [name for name in _NEEDED if name not in scores.variables]
    if "prompt_count" not in scores.attrs:
        missing.append("the attribute prompt_count")
    if missing:
        raise InputError(f"These scores lack {', '.join(missing)}. Keep them for the report.")
    scores = scores.isel(member=0, drop=True, missing_dims="ignore")
    if "step" not in scores.coords:
        scores = scores.assign_coords(step=0)
    if "step" not in scores.dims:
        scores = scores.expand_dims("step")
    for dim in ("prompt", "layer", "head", "plane", "position", "rank"):
        is_needed = dim != "plane" or "plane_angle" in scores
        if is_needed and dim not in scores.dims:
            raise InputError(
                f"These scores have no {dim} axis. To keep it, select with a list: {dim}=[0]."
            )
    if scores.position.values.tolist() != list(range(scores.sizes["position"])):
        raise InputError("A report needs each prompt from its first position. Keep them all.")
    return scores
