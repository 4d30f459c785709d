"""Whether early layers are the more positional, in a model and on prompts of the paper's size."""

import xarray as xr

import jaxattn
from jaxattn import pretrained, report
from jaxattn.pretrained.prompts import COLOURS
from jaxattn.studies.findings import Finding
from jaxattn.studies.pretrained import and_shuffled
from jaxattn.studies.study import Study

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FACTS = 256
PROMPTS = 8


def conduct(study: Study) -> None:
    study = study.on(Finding.EARLY_LAYERS)
    prompts = map(as_question, pretrained.name_colour_prompts(FACTS, PROMPTS, study.seed))
    scores = jaxattn.score(
        MODEL,
        list(prompts),
        blocks="sentence",
        planes=False,
        shuffles=1,
        out=study.folder,
        progress=study.progress,
    )
    accuracy = (scores.top_token.isel(rank=0) == scores.answer).mean()
    guess = {"guessing a colour": 1 / len(COLOURS)}
    study.check("1. Accuracy on the prompts", accuracy, ">=", 0.5, guess, role="premise")
    study.report("1. The answer's probability", {"mean": scores.answer_probability.mean()}, guess)

    gap, control = and_shuffled(early_minus_late, scores)
    claim = "2. Median positional score, first - second half of the layers"
    study.check(claim, gap, ">=", 0.1, control)
    study.report(
        "2. Median positional score, and shuffled",
        by_half(scores.positional),
        by_half(scores.positional_shuffled),
    )
    curves = {"trained": scores.positional, "shuffled": scores.positional_shuffled}
    figure, ax = report.panels(1, 1)
    report.plot_curves(curves, "layer", ax)
    ax.set(title=MODEL.rpartition("/")[2], ylabel="positional score")
    study.draw("layers", figure)


def as_question(prompt: pretrained.Prompt) -> pretrained.Prompt:
    """Put a built-in prompt in the form of a chat, on which the model was tuned."""
    facts, _, start_of_answer = prompt.text.rpartition(". ")
    name = start_of_answer.removesuffix(" likes")
    asked = f"<|im_start|>user\n{facts}. Which colour does {name} like?<|im_end|>\n"
    return pretrained.Prompt(f"{asked}<|im_start|>assistant\n{start_of_answer}", prompt.answer)


def by_half(scores: xr.DataArray) -> dict[str, xr.DataArray]:
    half = scores.sizes["layer"] // 2
    return {"early": scores.head(layer=half).median(), "late": scores.tail(layer=half).median()}


def early_minus_late(scores: xr.Dataset) -> xr.DataArray:
    medians = by_half(scores.positional)
    return medians["early"] - medians["late"]
