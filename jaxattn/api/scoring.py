"""`score`: the positional and symbolic scores of pretrained models, alone or as a trajectory."""

import hashlib
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import xarray as xr

from jaxattn.analysis import datasets
from jaxattn.errors import InputError
from jaxattn.paths import local_path
from jaxattn.pretrained import LanguageModel, Prompt, load, name_colour_prompts
from jaxattn.pretrained.measuring import ScoringOptions, over_prompts, score_prompt
from jaxattn.pretrained.prompts import MAX_PROMPTS, BuiltInPrompt, tokenise
from jaxattn.pretrained.trajectories import steps_of, trajectory
from jaxattn.settings.base import validate
from jaxattn.training.progress import Reporter

ModelSource = str | os.PathLike | LanguageModel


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
) -> xr.Dataset:
    """Measure how positional and how symbolic each head of a pretrained language model is.

    Parts of a prompt are swapped in pairs, and the attention of its last token is compared before
    and after. A positional head keeps looking at the same place, and a symbolic head follows the
    tokens that moved. The scores are those of Urrutia et al. (arXiv 2511.11579). This needs the
    `pretrained` extra.

    Args:
        model: A name on the Hugging Face Hub, a folder, or a `LanguageModel`. A list of them is
            taken as checkpoints of one training run, which are loaded one at a time.
        prompts: One text or `Prompt`, or a list of them. By default, `name_colour_prompts()`.
        revisions: Branches, tags or commits of the one named model, to score as its checkpoints.
        steps: The training step of each checkpoint. By default the steps are read from names such
            as `step1000` or `checkpoint-5k`.
        blocks: What is swapped: whole sentences, or this many tokens at a time. The default is
            `"sentence"` for the built-in prompts, and 1 for yours.
        temperature: That of the softmax which weighs each pair of blocks by the difference in their
            attention. A small one puts all the weight on the most unequal pair.
        fixed_prefix: The number of leading tokens that are never swapped. The first token is
            usually an attention sink.
        bos: Whether to put the beginning-of-sequence token first. By default, built-in prompts get
            it if the model's tokenizer would add it, and yours do not.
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

    Returns:
        A dataset. `positional`, `symbolic` and the other results by layer and head are means over
        the prompts, and their standard deviations have the suffix `_std`. The tokens, the last
        token's `attention` and the `answer_probability` are given for each prompt. With a list of
        models or revisions, it also has `member` and `step` axes, like the metrics of a run.
    """
    out = local_path(out) if out else None  # Refused now, and not after a download.
    texts, sources = _listed(prompts), _sources(model, revisions)
    written = {
        "blocks": ("sentence" if _are_built_in(texts) else 1) if blocks is None else blocks,
        "temperature": temperature,
        "fixed_prefix": fixed_prefix,
        "bos": bos,
        "planes": planes,
        "masked_planes": masked_planes,
        "shuffles": shuffles,
    }
    options = validate(ScoringOptions, written)
    steps = steps_of([revision or _name(source) for source, revision in sources], steps)
    results: list[xr.Dataset] = []
    names_by_digest: dict[str, str] = {}
    for source, revision in sources:
        loaded = (
            source
            if isinstance(source, LanguageModel)
            else load(source, revision, tokenizer=tokenizer)
        )
        digest = loaded.digest()
        if digest in names_by_digest:
            earlier = names_by_digest[digest]
            warnings.warn(f"{loaded.name} has the same weights as {earlier}.", stacklevel=2)
        names_by_digest.setdefault(digest, loaded.name)
        found = _kept_or_measured(loaded, digest, texts, options, out, Reporter(progress))
        results.append(found.assign_coords(checkpoint=loaded.name, digest=digest))
        del loaded  # Before the next one is loaded.
    is_single = revisions is None and isinstance(model, str | os.PathLike | LanguageModel)
    return results[0] if is_single else trajectory(results, steps)


def _name(source: ModelSource) -> str:
    return source.name if isinstance(source, LanguageModel) else str(source)


def _are_built_in(prompts: Sequence[Prompt]) -> bool:
    return all(isinstance(prompt, BuiltInPrompt) for prompt in prompts)


def _listed(prompts: str | Prompt | Sequence[str | Prompt] | None) -> list[Prompt]:
    if prompts is None:
        return name_colour_prompts()
    given = [prompts] if isinstance(prompts, str | Prompt) else prompts
    is_list = isinstance(given, Sequence) and 1 <= len(given) <= MAX_PROMPTS
    if not is_list or not all(isinstance(one, str | Prompt) for one in given):
        raise InputError(
            f"prompts must be text or a list of 1 to {MAX_PROMPTS:,} texts. For a file, use "
            "jaxattn.pretrained.read_prompts."
        )
    return [Prompt(one) if isinstance(one, str) else one for one in given]


def _sources(model: Any, revisions: Sequence[str] | None) -> list[tuple[ModelSource, str | None]]:
    models = list(model) if isinstance(model, Iterable) and not isinstance(model, str) else [model]
    listed = [revisions] if isinstance(revisions, str) else revisions
    if not models or (listed is not None and not listed):
        raise InputError("There is nothing to score. Give at least one model or revision.")
    if listed and (len(models) > 1 or isinstance(models[0], LanguageModel)):
        raise InputError("Revisions go with one model's name. Give either those or several models.")
    return [(models[0], one) for one in listed] if listed else [(one, None) for one in models]


def _kept_or_measured(
    model: LanguageModel,
    digest: str,
    prompts: list[Prompt],
    options: ScoringOptions,
    out: Path | None,
    reporter: Reporter,
) -> xr.Dataset:
    bos = _usual_bos(model, prompts) if options.bos is None else options.bos
    tokenised = [tokenise(model, one, options.blocks, options.fixed_prefix, bos) for one in prompts]
    request = repr((digest, [tuple(vars(one).values()) for one in tokenised], prompts, options))
    name = f"{hashlib.sha256(request.encode()).hexdigest()[:24]}.nc"
    path = out / "finished" / name if out else None
    if path and path.is_file():
        return datasets.load(path, "Delete it: it is recomputed when it is missing.")

    masked = model.without_planes(options.masked_planes) if options.masked_planes else None
    layers = len(prompts) * model.architecture.layers * (2 if masked else 1)
    with reporter.bar("Scoring layers", layers) as advance:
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
    if path:
        datasets.save(results, path)
    return results


def _usual_bos(model: LanguageModel, prompts: Sequence[Prompt]) -> bool:
    is_expected = model.tokenizer.encode("").ids[:1] == [model.bos_token]
    if is_expected and not _are_built_in(prompts):
        warnings.warn(
            "This model expects a BOS token, and your prompts get none. Choose with bos= "
            "(--bos or --no-bos).",
            stacklevel=4,
        )
    return is_expected and _are_built_in(prompts)
