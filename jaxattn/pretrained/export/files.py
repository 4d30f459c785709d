"""A member as a folder that `transformers` loads, with a tokenizer for its task."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxattn.errors import InputError, extra
from jaxattn.model import Model
from jaxattn.pretrained.export.answers_only import with_answers_only
from jaxattn.pretrained.export.standard import standardise
from jaxattn.pretrained.exported import export_entries
from jaxattn.pretrained.steps import TRAINER_STATE
from jaxattn.pretrained.weights import as_tensors
from jaxattn.store.task_data import TaskData
from jaxattn.tasks import Task
from jaxattn.tasks.data.tokenizing import CHARACTERS, WORDS, build_tokenizer

_MOST_JOINED_TOKENS = 200_000
_NO_SPECIAL_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])


class _Vocabulary(NamedTuple):
    """The tokenizer's ids of the task's tokens, its outputs, and each combination of `parts`."""

    definition: str
    size: int
    tokens: list[int]
    outputs: list[int]
    joined: list[int]
    parts: np.ndarray


def transformers_files(model: Model, task: Task, step: int | None) -> dict[str, bytes]:
    """Each file's contents, by its name."""
    vocabulary = _vocabulary(task, model.signature.token_shape[1:])
    standard = standardise(model, vocabulary.size)

    table = standard.params["tokens.embedding"]
    embedding = np.zeros((vocabulary.size, table.shape[1]))
    embedding[vocabulary.tokens] = table
    embedding[vocabulary.joined] = table[vocabulary.parts].sum(axis=1)
    standard.params["tokens.embedding"] = embedding
    config, description, params = with_answers_only(standard, vocabulary.outputs)

    config |= _NO_SPECIAL_TOKENS | export_entries(task, vocabulary.outputs)
    config |= {f"{site}_pdrop": 0.0 for site in ("embd", "attn", "resid") if "n_embd" in config}
    if config.get("attn_logit_softcapping"):
        config["attn_implementation"] = "eager"  # The default kernel leaves the cap out.
    texts = {
        "config.json": json.dumps(config, indent=1),
        "tokenizer.json": vocabulary.definition,
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }
    if step is not None:
        texts[TRAINER_STATE] = json.dumps({"global_step": int(step)})
    tensors = dict(as_tensors(description, params))
    weights = extra("safetensors.numpy").save(tensors, {"format": "pt"})
    return {name: text.encode() for name, text in texts.items()} | {"model.safetensors": weights}


def _vocabulary(task: Task, part_shape: Sequence[int]) -> _Vocabulary:
    """A position of several parts becomes one token, as in `a=,3`, with their vectors' sum."""
    words = list(task.vocabulary)
    outputs = list(task.outputs)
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
    names: dict[str, str] = {}
    if definition and definition not in (CHARACTERS, WORDS):
        settings, names = _extended(definition, [*words, *outputs])
    else:
        settings = _word_level([*words, *outputs, *joined], definition == CHARACTERS)
    # Written by hand, since `transformers` cannot read what `tokenizers` 1.x would save.
    written = json.dumps(settings)
    tokenizer = build_tokenizer(written, source="The export's tokenizer")

    def ids(own: list[str]) -> list[int]:
        return [tokenizer.token_to_id(names.get(word, word)) for word in own]

    return _Vocabulary(
        definition=written,
        size=tokenizer.get_vocab_size(),
        tokens=ids(words),
        outputs=ids(outputs),
        joined=ids(joined),
        parts=parts.reshape(-1, count),
    )


def _word_level(words: Sequence[str], by_character: bool) -> dict[str, Any]:
    """The task's tokens keep their numbers. Any other text is an error."""
    ids = {word: at for at, word in enumerate(dict.fromkeys(words))}
    settings: dict[str, Any] = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": None,
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "⟨unknown to the task⟩"},
    }
    if by_character:
        settings["pre_tokenizer"] = {
            "type": "Split",
            "pattern": {"Regex": r"⟨\w+⟩|[\s\S]"},
            "behavior": "Isolated",
            "invert": False,
        }
        settings["decoder"] = {"type": "Fuse"}
    return settings


def _extended(definition: str, words: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The task's own tokenizer. Labels are bracketed, so that no text splits on them."""
    tokenizer = build_tokenizer(definition, source="The run's tokenizer")
    lacking = [word for word in words if tokenizer.token_to_id(word) is None]
    names = {word: f"⟨{word.strip('⟨⟩')}⟩" for word in lacking}
    settings = json.loads(definition)
    added = list(settings.get("added_tokens") or [])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    for at, name in enumerate(dict.fromkeys(names.values()), tokenizer.get_vocab_size()):
        added.append({"id": at, "content": name, "special": True} | flags)
    settings |= dict.fromkeys(["truncation", "padding", "post_processor"])
    return settings | {"added_tokens": added}, names
