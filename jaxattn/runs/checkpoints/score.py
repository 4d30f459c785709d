"""`score`: the positional and symbolic scores of pretrained models, alone or as a trajectory."""

import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Literal

import xarray as xr

from jaxattn.errors import InputError
from jaxattn.pretrained import Prompt
from jaxattn.pretrained.prompts import listed_prompts
from jaxattn.pretrained.series import ModelSource, Series
from jaxattn.probes import PlaneScores, Scores
from jaxattn.runs.checkpoints.history import CheckpointHistory, without_blank_commits
from jaxattn.runs.measure import measure
from jaxattn.runtime.paths import local_path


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

    Example:
        Any Hugging Face folder will do. This one is an export of a tiny run.

        >>> import jaxattn
        >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
        >>> changes = {"train.steps": 20, "evaluate.examples": 32}
        >>> run = jaxattn.train(settings, changes, "checkpoints/scored", progress=False)
        >>> folder = run.export(20, path="exported", format="transformers")
        >>> jaxattn.score(folder, planes=False, progress=False).positional.sizes
        Frozen({'layer': 1, 'head': 2})
    """
    out = local_path(out) if out else None  # Refused now, and not after a download.
    if blocks not in (None, "sentence") and not (isinstance(blocks, Integral) and blocks > 0):
        raise InputError(f"blocks must be sentence or a number from 1 up, not {blocks!r:.40}.")
    if not isinstance(masked_planes, Iterable):
        raise InputError(f"masked_planes must be a list of planes, not {masked_planes!r:.40}.")
    kind = PlaneScores if planes else Scores
    probe = kind(
        examples=None, temperature=temperature, fixed_prefix=fixed_prefix, shuffles=shuffles
    )
    series = Series.of(model, revisions, steps, tokenizer, allow_pickle, weights)
    history = CheckpointHistory(
        series=series,
        prompts=series.usual_prompts() if prompts is None else listed_prompts(prompts),
        bos=bos,
        out=out,
        blocks=blocks,
        masked_planes=tuple(masked_planes),
        shows_layers=progress,
    )
    results = without_blank_commits(measure(history, [probe], steps=None, members=None))
    if revisions is None and isinstance(model, ModelSource):
        return results.isel(member=0, step=0).drop_vars(["member", "step"])
    return results
