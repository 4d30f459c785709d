"""A member as a folder that `transformers` loads, with a tokenizer for its task."""

import itertools
import json
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxattn.data import TaskData
from jaxattn.data.tokenizing import CHARACTERS, WORDS
from jaxattn.errors import InputError, extra
from jaxattn.model import Model
from jaxattn.pretrained.standard import standardise
from jaxattn.pretrained.weights import as_tensors
from jaxattn.tasks import Task

_MOST_JOINED_TOKENS = 200_000
_NO_SPECIAL_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])


class _Vocabulary(NamedTuple):
    """The tokenizer's ids of the task's tokens, its outputs, and each combination of `parts`."""

    tokenizer: Any
    tokens: list[int]
    outputs: list[int]
    joined: list[int]
    parts: np.ndarray


def transformers_files(model: Model, task: Task) -> dict[str, bytes]:
    """Each file's contents, by its name."""
    vocabulary = _vocabulary(task, model.signature.token_shape[1:])
    size, outputs = vocabulary.tokenizer.get_vocab_size(), vocabulary.outputs
    config, description, params = standardise(model, size)

    table = params["tokens.embedding"]
    params["tokens.embedding"] = embedding = np.zeros((size, table.shape[1]))
    embedding[vocabulary.tokens], embedding[vocabulary.joined] = (
        table,
        table[vocabulary.parts].sum(1),
    )
    for name in params.keys() & {"readout.kernel", "readout.bias"}:
        # A token that is no answer gets the answers' mean logit, which is never the highest.
        own = params[name] if params[name].shape[-1] == len(outputs) else np.zeros(len(outputs))
        params[name] = np.repeat(own.mean(axis=-1, keepdims=True), size, axis=-1)
        params[name][..., outputs] = own

    config |= _NO_SPECIAL_TOKENS | {"output_token_ids": outputs}
    config |= {f"{site}_pdrop": 0.0 for site in ("embd", "attn", "resid") if "n_embd" in config}
    if config.get("attn_logit_softcapping"):
        config["attn_implementation"] = "eager"  # The default kernel leaves the cap out.
    if len(outputs) < size:
        warnings.warn(
            f"Only {len(outputs):,} of the {size:,} exported tokens are the task's answers. "
            "Take logits[..., model.config.output_token_ids] before a softmax or a loss.",
            stacklevel=3,
        )
    tensors = dict(as_tensors(description, params))
    texts = {
        "config.json": json.dumps(config, indent=1),
        "tokenizer.json": vocabulary.tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }
    weights = extra("safetensors.numpy").save(tensors, {"format": "pt"})
    return {name: text.encode() for name, text in texts.items()} | {"model.safetensors": weights}


def _vocabulary(task: Task, part_shape: Sequence[int]) -> _Vocabulary:
    """A position of several parts becomes one token, as in `a=,3`, with their vectors' sum."""
    words, outputs = list(task.vocabulary), list(task.outputs)
    count = part_shape[0] if part_shape else 1
    if count > 1 and len(words) ** count > _MOST_JOINED_TOKENS:
        raise InputError(
            f"Each position of the task {task.name} has {count} parts, which would make over "
            f"{_MOST_JOINED_TOKENS:,} tokens. Export it as safetensors."
        )
    parts = np.array(list(itertools.product(range(len(words)), repeat=count)) * (count > 1), int)
    joined = [",".join(words[at] for at in row) for row in parts]
    data = getattr(task, "data", None)
    definition = isinstance(data, TaskData) and data.encoded.index.get("tokenizer")
    if definition and definition not in (CHARACTERS, WORDS):
        tokenizer, names = _extended(definition, [*words, *outputs])
    else:
        tokenizer, names = _word_level([*words, *outputs, *joined], definition == CHARACTERS), {}

    def ids(own: list[str]) -> list[int]:
        return [tokenizer.token_to_id(names.get(word, word)) for word in own]

    return _Vocabulary(tokenizer, ids(words), ids(outputs), ids(joined), parts.reshape(-1, count))


def _word_level(words: Sequence[str], by_character: bool) -> Any:
    """The task's tokens keep their numbers. Any other text is an error."""
    library = extra("tokenizers")
    ids = {word: at for at, word in enumerate(dict.fromkeys(words))}
    tokenizer = library.Tokenizer(library.models.WordLevel(ids))
    tokenizer.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    if by_character:
        each = library.Regex(r"⟨\w+⟩|[\s\S]")
        tokenizer.pre_tokenizer = library.pre_tokenizers.Split(each, "isolated")
        tokenizer.decoder = library.decoders.Fuse()
    return tokenizer


def _extended(definition: str, words: Sequence[str]) -> tuple[Any, dict[str, str]]:
    """The task's own tokenizer. Labels are bracketed, so that no text splits on them."""
    tokenizer = extra("tokenizers").Tokenizer.from_str(definition)
    lacking = [word for word in words if tokenizer.token_to_id(word) is None]
    names = {word: f"⟨{word.strip('⟨⟩')}⟩" for word in lacking}
    tokenizer.add_special_tokens(list(names.values()))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = extra("tokenizers").processors.TemplateProcessing("$A")
    return tokenizer, names
