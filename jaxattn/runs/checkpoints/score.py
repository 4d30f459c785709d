"""`score`: the positional and symbolic scores of pretrained models, alone or as a trajectory."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import xarray as xr

from jaxattn.analysis import datasets
from jaxattn.pretrained import LanguageModel, Prompt
from jaxattn.pretrained.prompt_scores import ScoringOptions, over_prompts, score_prompt
from jaxattn.pretrained.prompts import listed_prompts, usual_blocks
from jaxattn.pretrained.series import ModelSource, Series
from jaxattn.pretrained.tokenising import tokenise
from jaxattn.pretrained.trajectories import trajectory
from jaxattn.runtime.paths import local_path
from jaxattn.runtime.progress import Reporter
from jaxattn.settings.base import validate


def score(
    model: ModelSource | Sequence[ModelSource],
    prompts: str | Prompt | Sequence[str | Prompt] | None = None,
    *,
    revisions: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    blocks: int | Literal["sentence"] | None = None,
    temperature: float = 1e-4,
    fixed_prefix: int = 1,
    bos: bool | None = None,
    planes: bool = True,
    masked_planes: Iterable[int] = (),
    tokenizer: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    progress: bool = True,
    shuffles: int = 8,
    allow_pickle: bool = False,
    weights: str | None = None,
) -> xr.Dataset:
    """Measure how positional and how symbolic each head of a pretrained language model is.

    Parts of a prompt are swapped in pairs, and the attention of its last token is compared before
    and after. A positional head keeps looking at the same place, and a symbolic head follows the
    tokens that moved. The scores are those of Urrutia et al. (arXiv 2511.11579). This needs the
    `pretrained` extra.

    Args:
        model: A name on the Hugging Face Hub, a folder, or a `LanguageModel`. A list of them is
            taken as checkpoints of one training run, which are loaded one at a time.
        prompts: One text or `Prompt`, or a list of them. By default, `name_colour_prompts()`,
            or for an export of a built-in task, examples of that task.
        revisions: Branches, tags or commits of the one named model, to score as its checkpoints.
        steps: The training step of each checkpoint. By default it is read from a folder's
            `trainer_state.json`, or else from a name such as `step1000` or `checkpoint-5k`.
        blocks: What is swapped: whole sentences, or this many tokens at a time. The default is
            `"sentence"` for the built-in prompts, and 1 for yours.
        temperature: That of the softmax which weighs each pair of blocks by the difference in their
            attention. A small one puts all the weight on the most unequal pair.
        fixed_prefix: The number of leading tokens that are never swapped. The first token is
            usually an attention sink.
        bos: Whether to put the beginning-of-sequence token first. By default the tokenizer decides.
        planes: Whether to score each RoPE plane too, which takes most of the time.
        masked_planes: RoPE planes to mask in every head, for a second pass that gives
            `masked_answer_probability`. Plane 0 is the fastest.
        tokenizer: A name or folder to take the tokenizer from, for checkpoints that were saved
            without theirs.
        out: A folder that keeps each model's results as they finish, so that repeating the call
            resumes. By default nothing is kept.
        progress: Whether to show a progress bar.
        shuffles: How many times each head is scored again with its query and key weights shuffled,
            for `positional_shuffled`, `symbolic_shuffled` and `clearance`. Planes get one shuffle.
        allow_pickle: Whether to read `pytorch_model.bin`, as in `pretrained.load`.
        weights: Which file of weights to read, as in `pretrained.load`.

    Returns:
        A dataset. `positional`, `symbolic` and the other results by layer and head are means over
        the prompts, and their standard deviations have the suffix `_std`. The tokens, the last
        token's `attention` and the whole answer's `answer_probability` are given for each prompt.
        With a list of models or revisions, it also has `member` and `step` axes, like a run's.
    """
    out = local_path(out) if out else None  # Refused now, and not after a download.
    series = Series.of(model, revisions, steps, tokenizer, allow_pickle, weights)
    texts = series.usual_prompts() if prompts is None else listed_prompts(prompts)
    written = {
        "blocks": usual_blocks(texts) if blocks is None else blocks,
        "temperature": temperature,
        "fixed_prefix": fixed_prefix,
        "bos": bos,
        "planes": planes,
        "masked_planes": masked_planes,
        "shuffles": shuffles,
    }
    options = validate(ScoringOptions, written)
    (results,) = series.measure(
        lambda one: [kept_scores(one, texts, options, out, Reporter(progress))], None
    )
    is_single = revisions is None and isinstance(model, ModelSource)
    return results.popitem()[1] if is_single else trajectory(results)


def kept_scores(
    model: LanguageModel,
    prompts: list[Prompt],
    options: ScoringOptions,
    out: Path | None,
    reporter: Reporter,
) -> xr.Dataset:
    bos = model.adds_bos if options.bos is None else options.bos
    tokenised = [tokenise(model, one, options.blocks, options.fixed_prefix, bos) for one in prompts]

    def measure() -> xr.Dataset:
        masked = model.without_planes(options.masked_planes) if options.masked_planes else None
        with reporter.bar("Scoring layers", len(prompts) * model.architecture.layers) as advance:
            each = [score_prompt(model, masked, one, options, advance) for one in tokenised]
        results = over_prompts(each).assign_coords(text=("prompt", [one.text for one in prompts]))
        results.attrs = {
            "prompt_count": len(prompts),
            "blocks": str(options.blocks),
            "temperature": options.temperature,
            "fixed_prefix": options.fixed_prefix,
            "bos": int(bos),
            "masked_planes": ",".join(map(str, options.masked_planes)),
            "shuffles": options.shuffles,
        }
        return results

    return datasets.kept(out, repr((model.digest(), tokenised, prompts, options)), measure)
