"""A member as a folder that `transformers` loads, with a tokenizer for its task."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxattn.errors import InputError, extra
from jaxattn.model import Model
from jaxattn.pretrained.export.answers_only import with_answers_only
from jaxattn.pretrained.export.standard import standardise
from jaxattn.pretrained.exported import export_entries
from jaxattn.pretrained.steps import TRAINER_STATE
from jaxattn.pretrained.weights import as_tensors
from jaxattn.store.task_data import TaskData
from jaxattn.tasks import Task
from jaxattn.tasks.data.tokenizing import CHARACTERS, WORDS, Tokenizer, build_tokenizer

_MOST_JOINED_TOKENS = 200_000
_NO_SPECIAL_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])


def transformers_files(model: Model, task: Task, step: int | None) -> dict[str, bytes]:
    """Return the contents of each file, by its name."""
    words = list(task.vocabulary)
    # A position of several parts becomes one token, as in `a=,3`, with their vectors' sum.
    combinations = _combinations_of_parts(task, model.signature.token_shape)
    joined_words = [",".join(words[part] for part in parts) for parts in combinations]
    settings, spellings = _tokenizer_settings(task, joined_words)
    # Written by hand, since `transformers` cannot read what `tokenizers` 1.x would save.
    definition = json.dumps(settings)
    tokenizer = build_tokenizer(definition, source="The export's tokenizer")

    def ids_of(texts: Sequence[str]) -> list[int]:
        return [tokenizer.token_to_id(spellings.get(text, text)) for text in texts]

    size = tokenizer.get_vocab_size()
    standard = standardise(model, size)
    table = standard.params["tokens.embedding"]
    embedding = np.zeros((size, table.shape[1]))
    embedding[ids_of(words)] = table
    embedding[ids_of(joined_words)] = table[combinations].sum(axis=1)
    standard.params["tokens.embedding"] = embedding
    output_ids = ids_of(task.outputs)
    standard = with_answers_only(standard, output_ids)

    config = standard.config | _NO_SPECIAL_TOKENS | export_entries(task, output_ids)
    if "n_embd" in config:  # These families have dropout by default.
        config |= {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    if config.get("attn_logit_softcapping"):
        config["attn_implementation"] = "eager"  # The default kernel leaves the cap out.
    texts = {
        "config.json": json.dumps(config, indent=1),
        "tokenizer.json": definition,
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }
    if step is not None:
        texts[TRAINER_STATE] = json.dumps({"global_step": int(step)})

    files = {name: text.encode() for name, text in texts.items()}
    tensors = dict(as_tensors(standard.description, standard.params))
    safetensors = extra("safetensors.numpy")
    files["model.safetensors"] = safetensors.save(tensors, metadata={"format": "pt"})
    return files


def _combinations_of_parts(
    task: Task, token_shape: Sequence[int]
) -> Int[np.ndarray, "combination part"]:
    """List every way to fill a position of several parts. There are none if it has only one."""
    parts = token_shape[1] if len(token_shape) > 1 else 1
    if parts == 1:
        return np.zeros((0, 1), int)
    size = len(task.vocabulary)
    if size**parts > _MOST_JOINED_TOKENS:
        raise InputError(
            f"Each position of the task {task.name} has {parts} parts, which would make over "
            f"{_MOST_JOINED_TOKENS:,} tokens. Export it as safetensors."
        )
    combinations = itertools.product(range(size), repeat=parts)
    return np.array(list(combinations), int)


def _tokenizer_settings(
    task: Task, joined_words: Sequence[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the contents of tokenizer.json, and its spelling of each word that it renames."""
    words = [*task.vocabulary, *task.outputs]
    data = getattr(task, "data", None)
    definition = None
    if isinstance(data, TaskData):
        definition = data.encoded.index.get("tokenizer")
    pattern = Tokenizer(definition).pattern if definition else None
    if definition and definition not in (CHARACTERS, WORDS) and not pattern:
        return _extended(definition, words)
    settings = _word_level([*words, *joined_words], by_character=definition == CHARACTERS)
    if pattern:
        settings["pre_tokenizer"] = _split_into(pattern, keep_the_rest=False)
    return settings, {}


def _word_level(words: Sequence[str], by_character: bool) -> dict[str, Any]:
    """Define a tokenizer in which the task's tokens keep their ids. Other text is an error."""
    ids = {word: index for index, word in enumerate(dict.fromkeys(words))}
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
        settings["pre_tokenizer"] = _split_into(r"[\s\S]", keep_the_rest=True)
        settings["decoder"] = {"type": "Fuse"}
    return settings


def _split_into(pattern: str, keep_the_rest: bool) -> dict[str, Any]:
    """Define a pre-tokenizer whose pieces are the task's markers and the pattern's matches."""
    return {
        "type": "Split",
        "pattern": {"Regex": rf"⟨\w+⟩|{pattern}"},
        "behavior": "Isolated" if keep_the_rest else "Removed",
        "invert": not keep_the_rest,
    }


def _extended(definition: str, words: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Add the words that the task's own tokenizer lacks, bracketed so no text splits on them."""
    tokenizer = build_tokenizer(definition, source="The run's tokenizer")
    lacking = [word for word in words if tokenizer.token_to_id(word) is None]
    spellings = {word: f"⟨{word.strip('⟨⟩')}⟩" for word in lacking}
    new_tokens = dict.fromkeys(spellings.values())

    settings = json.loads(definition)
    added = list(settings.get("added_tokens") or [])
    for token_id, content in enumerate(new_tokens, start=tokenizer.get_vocab_size()):
        added.append(
            {
                "id": token_id,
                "content": content,
                "special": True,
                "single_word": False,
                "lstrip": False,
                "rstrip": False,
                "normalized": False,
            }
        )
    settings.update(truncation=None, padding=None, post_processor=None, added_tokens=added)
    return settings, spellings
