"""The page of a pretrained model, or of a trajectory of them."""

import numpy as np
import xarray as xr
import yaml

from jaxattn.errors import InputError
from jaxattn.report.page import contents
from jaxattn.store.manifest import library_versions

_NEEDED = ("positional", "symbolic", "attention", "answer_probability", "checkpoint")
_CURVES = {
    "answer_probability": "probability of the answer",
    "masked_answer_probability": "with the planes masked",
}


def page_of_scores(scores: xr.Dataset) -> contents.Page:
    if not isinstance(scores, xr.Dataset) or not all(name in scores.variables for name in _NEEDED):
        raise InputError("A report needs a run, or the results of `jaxattn score`.")
    scores = scores.isel(member=0, drop=True, missing_dims="ignore")
    scores = scores if "step" in scores.dims else scores.expand_dims(step=[0])
    names = np.broadcast_to(scores.checkpoint.values, scores.sizes["step"]).tolist()
    curves = {
        label: scores[name].mean("prompt") for name, label in _CURVES.items() if name in scores
    }
    member = {"label": contents.shortened(names[-1], 80), "outcome": "", "phases": []}
    member |= contents.course(curves, scores, contents.CURVE_VALUES)

    first = scores.isel(prompt=0)
    length = int((first.token_id.isel(step=0) >= 0).sum())
    keys = range(max(0, length - contents.MOST_KEYS), length)
    heads, prompts = scores.sizes["layer"] * scores.sizes["head"], scores.sizes["prompt"]
    frame_values = heads * (3 * (scores.sizes.get("plane", 0) + 2) + len(keys) + 1)
    frames = contents.spread(scores.step.values.tolist(), contents.DETAIL_VALUES // frame_values)
    if frames:
        shown = first.sel(step=frames).isel(position=keys)
        answers = zip(
            *(shown[name].values for name in ("top_token", "top_log_probability")), strict=True
        )
        member["detail"] = {  # type: ignore[assignment]
            "steps": frames,
            "shape": [scores.sizes["layer"], scores.sizes["head"]],
            "text": contents.shortened(first.text.values.flat[0], 600),
            "tokens": [contents.shortened(one, 16) for one in shown.token.isel(step=0).values],
            "firstKey": keys[0],
            "basis": "one prompt" if prompts == 1 else f"{prompts} prompts",
            "attention": contents.by_head(shown.attention.expand_dims("query", axis=-2)),
            "answers": [f"{str(top[0])!r} ({np.exp(odds[0]):.0%} sure)" for top, odds in answers],
            "planes": contents.planes(shown),
        }
    options = {name: np.asarray(value).item() for name, value in scores.attrs.items()}
    checkpoints = dict(zip(scores.step.values.tolist(), names, strict=True))
    return contents.Page(
        title=contents.shortened(names[-1]),
        summary=f"Checkpoints: {len(names)}. Heads: {heads}. Prompts: {prompts}.",
        members=[member],
        settings=contents.shortened(yaml.safe_dump(options | {"checkpoints": checkpoints}), 50_000),
        versions=[library_versions()],
        notes=[] if frames else ["This model's attention does not fit in the page."],
    )
