"""The page of a pretrained model, or of a trajectory of them."""

from typing import Any

import numpy as np
import xarray as xr

from jaxattn.errors import InputError
from jaxattn.report.page import contents
from jaxattn.report.page.answer import of_heads
from jaxattn.store.manifest import library_versions

_NEEDED = (
    *("positional", "symbolic", "attention", "answer_probability", "checkpoint"),
    *("text", "token", "token_id", "top_token", "top_log_probability"),
    *("answer", "answer_is_given"),
)
_CURVES = {
    "answer_probability": "probability of the answer",
    "masked_answer_probability": "with the planes masked",
}
_MOST_PROMPTS = 8


def page_of_scores(scores: xr.Dataset) -> contents.Page:
    given = scores
    scores = _checked(scores)
    names = np.broadcast_to(scores.checkpoint.values, scores.sizes["step"]).tolist()
    member = {"label": contents.shortened(names[-1], 80), "outcome": "", "phases": []}
    member |= contents.course(answer_curves(scores), scores, contents.CURVE_VALUES)

    heads = scores.sizes["layer"] * scores.sizes["head"]
    # The heads' scores stay means over every prompt that was scored, whichever are selected.
    prompts = int(scores.attrs["prompt_count"])
    basis = "one prompt" if prompts == 1 else f"{prompts} prompts"
    of_planes = 3 * (scores.sizes.get("plane", 0) + 2)
    of_prompt = min(scores.sizes["position"], contents.MOST_KEYS) + 1
    affordable = contents.DETAIL_VALUES // (heads * scores.sizes["step"]) - of_planes
    count = max(1, min(_MOST_PROMPTS, scores.sizes["prompt"], affordable // of_prompt))
    most = contents.DETAIL_VALUES // (heads * (of_planes + count * of_prompt))
    frames = contents.spread(scores.step.values.tolist(), most)
    if frames:
        shown = scores.sel(step=frames)
        member["detail"] = {  # type: ignore[assignment]
            "steps": frames,
            "headAxes": contents.head_axes(scores),
            "basis": basis,
            "planes": contents.planes(shown),
            "examples": [_example(shown.isel(prompt=at), at) for at in range(count)],
        }
    notes = [] if frames else ["This model's attention does not fit in the page."]
    if "step" not in given.coords:
        notes.append("This model's training step is not known.")
    settings = {name: np.asarray(value).item() for name, value in scores.attrs.items()}
    if "step" in given.coords:
        settings |= {f"step {at}": name for at, name in zip(scores.step.values, names, strict=True)}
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


def _example(own: xr.Dataset, index: int) -> dict[str, Any]:
    def said(at: xr.Dataset) -> str:
        top = zip(at.top_token.values, np.exp(at.top_log_probability.values), strict=True)
        text = ", ".join(f"{str(token)!r} {probability:.0%}" for token, probability in top)
        if not at.answer_is_given:
            return text
        return (
            f"{text}. The answer {str(at.answer.values)!r} gets {float(at.answer_probability):.1%}."
        )

    length = int((own.token_id.isel(step=0) >= 0).sum())
    keys = range(max(0, length - contents.MOST_KEYS), length)
    own = own.isel(position=keys)
    return {
        "name": f"prompt {index}",
        "heading": "the prompt",
        "text": contents.shortened(own.text.values.flat[0], 600),
        "tokens": [contents.shortened(one, 16) for one in own.token.isel(step=0).values],
        "firstKey": keys[0],
        "row": 0,
        "attention": contents.by_head(own.attention.expand_dims("query", axis=-2)),
        "answers": [said(own.isel(step=at)) for at in range(own.sizes["step"])],
    }


def answer_curves(scores: xr.Dataset) -> dict[str, xr.DataArray]:
    labels = dict(_CURVES)
    if not scores.answer_is_given.any():
        labels["answer_probability"] = "probability of the model's own guess"
    elif not scores.answer_is_given.all():
        labels["answer_probability"] += ", or else of the model's own guess"
    return {label: scores[name].mean("prompt") for name, label in labels.items() if name in scores}


def _checked(scores: xr.Dataset) -> xr.Dataset:
    """With a step axis and no member axis. Any of the steps, prompts, heads and planes will do."""
    if not isinstance(scores, xr.Dataset) or "checkpoint" not in scores.variables:
        raise InputError("A report needs a run, or the results of `jaxattn score`.")
    missing = [name for name in _NEEDED if name not in scores.variables]
    if "prompt_count" not in scores.attrs:
        missing.append("the attribute prompt_count")
    if missing:
        raise InputError(f"These scores lack {', '.join(missing)}. Keep them for the report.")
    scores = scores.isel(member=0, drop=True, missing_dims="ignore")
    scores = scores if "step" in scores.coords else scores.assign_coords(step=0)
    scores = scores if "step" in scores.dims else scores.expand_dims("step")
    for dim in ("prompt", "layer", "head", "plane", "position", "rank"):
        if dim not in scores.dims and (dim != "plane" or "plane_angle" in scores):
            raise InputError(
                f"These scores have no {dim} axis. To keep it, select with a list: {dim}=[0]."
            )
    if scores.position.values.tolist() != list(range(scores.sizes["position"])):
        raise InputError("A report needs each prompt from its first position. Keep them all.")
    return scores
