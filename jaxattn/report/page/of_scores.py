"""The page of a pretrained model, or of a trajectory of them."""

import numpy as np
import xarray as xr
import yaml

from jaxattn.errors import InputError
from jaxattn.report.page import contents
from jaxattn.store.manifest import library_versions

_NEEDED = (
    *("positional", "symbolic", "attention", "answer_probability", "checkpoint"),
    *("text", "token", "token_id", "top_token", "top_log_probability"),
)
_CURVES = {
    "answer_probability": "probability of the answer",
    "masked_answer_probability": "with the planes masked",
}


def page_of_scores(scores: xr.Dataset) -> contents.Page:
    given, scores = scores, _checked(scores)
    names = np.broadcast_to(scores.checkpoint.values, scores.sizes["step"]).tolist()
    member = {"label": contents.shortened(names[-1], 80), "outcome": "", "phases": []}
    member |= contents.course(answer_curves(scores), scores, contents.CURVE_VALUES)

    first = scores.isel(prompt=0)
    length = int((first.token_id.isel(step=0) >= 0).sum())
    keys = range(max(0, length - contents.MOST_KEYS), length)
    heads = scores.sizes["layer"] * scores.sizes["head"]
    # The heads' scores stay means over every prompt that was scored, whichever are selected.
    prompts = int(scores.attrs.get("prompt_count", scores.sizes["prompt"]))
    frame_values = heads * (3 * (scores.sizes.get("plane", 0) + 2) + len(keys) + 1)
    frames = contents.spread(scores.step.values.tolist(), contents.DETAIL_VALUES // frame_values)
    if frames:
        shown = first.sel(step=frames).isel(position=keys)
        answers = zip(
            *(shown[name].values for name in ("top_token", "top_log_probability")), strict=True
        )
        member["detail"] = {  # type: ignore[assignment]
            "steps": frames,
            "headAxes": contents.head_axes(scores),
            "text": contents.shortened(first.text.values.flat[0], 600),
            "tokens": [contents.shortened(one, 16) for one in shown.token.isel(step=0).values],
            "firstKey": keys[0],
            "basis": "one prompt" if prompts == 1 else f"{prompts} prompts",
            "attention": contents.by_head(shown.attention.expand_dims("query", axis=-2)),
            "answers": [f"{str(top[0])!r} ({np.exp(odds[0]):.0%} sure)" for top, odds in answers],
            "planes": contents.planes(shown),
        }
    notes = [] if frames else ["This model's attention does not fit in the page."]
    if "step" not in given.coords:
        notes.append("This model's training step is not known. It is drawn at 0.")
    options = {name: np.asarray(value).item() for name, value in scores.attrs.items()}
    checkpoints = dict(zip(scores.step.values.tolist(), names, strict=True))
    return contents.Page(
        title=contents.shortened(names[-1]),
        summary=f"Checkpoints: {len(names)}. Heads: {heads}. Prompts: {prompts}.",
        members=[member],
        settings=contents.shortened(yaml.safe_dump(options | {"checkpoints": checkpoints}), 50_000),
        versions=[library_versions()],
        notes=notes,
    )


def answer_curves(scores: xr.Dataset) -> dict[str, xr.DataArray]:
    labels = dict(_CURVES)
    if not np.all(scores.get("answer_is_given", True)):
        labels["answer_probability"] += ", or else of the model's own guess"
    return {label: scores[name].mean("prompt") for name, label in labels.items() if name in scores}


def _checked(scores: xr.Dataset) -> xr.Dataset:
    """With a step axis and no member axis. Any of the steps, prompts, heads and planes will do."""
    if not isinstance(scores, xr.Dataset) or "checkpoint" not in scores.variables:
        raise InputError("A report needs a run, or the results of `jaxattn score`.")
    if missing := [name for name in _NEEDED if name not in scores.variables]:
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
