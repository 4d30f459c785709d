"""Prompts: the built-in ones, those in a file, and their tokens and blocks."""

import json
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxattn.errors import InputError
from jaxattn.paths import local_path
from jaxattn.pretrained.language_model import LanguageModel
from jaxattn.settings.files import read_text

MAX_FACTS = 256
MAX_PROMPTS = 1000
MAX_TOKENS = 4096
MAX_BLOCKS = 1024
_MAX_FILE_BYTES = 4_000_000
COLOURS = ("red", "green", "blue", "yellow", "black", "white", "pink", "purple", "brown", "orange")
_SENTENCE_END = re.compile(r"[.!?][\"'”)]*(?:[ \t\r]*\n+|(?=\s))|\n+")

BlockRule = Literal["sentence"] | int


@dataclass(frozen=True)
class Prompt:
    """A text on which to score a language model, and optionally what should follow it.

    Attributes:
        text: The input. Heads are scored at its last token.
        answer: The text that should come next, usually with a leading space, as in `" green"`. Only
            the probability of its first token is measured. If it is None, the model's likeliest
            token takes its place.
    """

    text: str
    answer: str | None = None


class BuiltInPrompt(Prompt):
    """A prompt of ours, which by default is swapped by sentence and gets the model's usual BOS."""


def first_names() -> list[str]:
    return Path(__file__).with_name("names.txt").read_text(encoding="utf-8").split()


def name_colour_prompts(facts: int = 16, count: int = 4, seed: int = 0) -> list[Prompt]:
    """Make prompts that say which colour each of several people likes, and then ask for one.

    An example is `Ana likes red. Bob likes green. Bob likes`, whose answer is ` green`. These are
    the prompts that `jaxattn.score` uses by default.

    Args:
        facts: The number of people in each prompt, from 2 to 256.
        count: The number of prompts, from 1 to 1,000.
        seed: The seed from which names, colours and questions are drawn.

    Returns:
        The prompts, each with its answer.

    Example:
        >>> from jaxattn.pretrained import name_colour_prompts
        >>> (prompt,) = name_colour_prompts(facts=2, count=1)
        >>> prompt.text, prompt.answer
        ('Marco likes red. Michael likes black. Michael likes', ' black')
    """
    if facts not in range(2, MAX_FACTS + 1) or count not in range(1, MAX_PROMPTS + 1):
        raise InputError(
            f"Built-in prompts take 2 to {MAX_FACTS} facts and a count of 1 to {MAX_PROMPTS:,}, "
            f"not {facts} and {count}."
        )
    names, generator, prompts = first_names(), random.Random(seed), list[Prompt]()
    for _ in range(count):
        colour_of = {name: generator.choice(COLOURS) for name in generator.sample(names, facts)}
        # The first name is never asked for, since it may be in the fixed prefix.
        query_name = generator.choice(list(colour_of)[1:])
        sentences = " ".join(f"{name} likes {colour}." for name, colour in colour_of.items())
        prompts.append(
            BuiltInPrompt(f"{sentences} {query_name} likes", f" {colour_of[query_name]}")
        )
    return prompts


def read_prompts(path: str | os.PathLike) -> list[Prompt]:
    """Read prompts for `jaxattn.score` from a file.

    Args:
        path: A text file with one prompt on each line, a `.json` file with a list of prompts, or a
            `.jsonl` file with one on each line. In JSON, a prompt is a string, or an object with
            `text` and optionally `answer`.

    Returns:
        The prompts, in the order of the file. Blank lines are skipped.

    Raises:
        InputError: If the file cannot be read, is over 4 MB, or does not hold 1 to 1,000 prompts.
    """
    path = local_path(path)
    text, kind = read_text(path, _MAX_FILE_BYTES), path.suffix.lower()
    if kind in (".csv", ".tsv", ".xlsx") or "\0" in text:
        raise InputError(f"{path} is not a list of prompts. Save it as text, one on each line.")
    lines = [line.strip() for line in re.split(r"[\r\n]+", text) if line.strip()]
    try:
        entries = json.loads(text) if kind == ".json" else lines
        entries = list(map(json.loads, lines)) if kind == ".jsonl" else entries
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Mend it, or name it .txt.") from None
    if not isinstance(entries, list) or not 1 <= len(entries) <= MAX_PROMPTS:
        raise InputError(f"{path} must hold a list of 1 to {MAX_PROMPTS:,} prompts.")
    return [_prompt_from_entry(entry, f"{path}, prompt {n}") for n, entry in enumerate(entries, 1)]


def _prompt_from_entry(entry: object, where: str) -> Prompt:
    match {"text": entry} if isinstance(entry, str) else entry:
        case {"text": str(text), **rest} if rest.keys() <= {"answer"}:
            if isinstance(answer := rest.get("answer"), str | None):
                return Prompt(text, answer)
    raise InputError(f'{where}: must be a string, or {{"text": "...", "answer": "..."}}.')


@dataclass(frozen=True)
class Tokenised:
    """A prompt's tokens: a fixed prefix, then blocks that can be swapped, and last the query."""

    ids: tuple[int, ...]
    fixed_prefix: int
    block_sizes: tuple[int, ...]
    answer: int | None

    def block_of_each_token(self) -> list[int]:
        """Return the index of each token's block, or -1 for a token that never moves."""
        blocks = np.repeat(np.arange(len(self.block_sizes)), self.block_sizes).tolist()
        return [*[-1] * self.fixed_prefix, *blocks, -1]


def tokenise(
    model: LanguageModel, prompt: Prompt, blocks: BlockRule, fixed_prefix: int, bos: bool
) -> Tokenised:
    """Tokenise a prompt, and cut the tokens between its fixed prefix and its last into blocks."""
    subject = f"The prompt {prompt.text[:40]!r}"
    if bos and model.bos_token is None:
        raise InputError(f"{model.name} has no bos_token_id. Score it without BOS (--no-bos).")
    max_tokens = min(MAX_TOKENS, model.model.signature.token_shape[0])
    encoded = _encode(model, prompt.text[: 100 * max_tokens])
    ids: list[Any] = [model.bos_token, *encoded.ids] if bos else encoded.ids
    if len(ids) > max_tokens or len(prompt.text) > 100 * max_tokens:
        raise InputError(f"{subject} is over the limit of {max_tokens:,} tokens. Shorten it.")

    query = len(ids) - 1
    if blocks == "sentence":
        ends = [match.end() for match in _SENTENCE_END.finditer(prompt.text)]
        sentences = np.searchsorted(ends, [end - 1 for _, end in encoded.offsets], side="right")
        starts = (np.flatnonzero(np.diff(sentences)) + 1 + bos).tolist()
    else:
        starts = list(range(fixed_prefix, query, blocks))
    edges = [fixed_prefix, *(start for start in starts if fixed_prefix < start < query), query]
    if len(edges) < 3:
        raise InputError(
            f"{subject} is too short: its {len(ids)} tokens leave fewer than two blocks to swap "
            f"between the fixed prefix ({fixed_prefix}) and the last. Lengthen it, or use "
            "smaller blocks."
        )
    if len(edges) - 1 > MAX_BLOCKS:
        raise InputError(
            f"{subject} has {len(edges) - 1:,} slots to swap, and the limit is {MAX_BLOCKS:,}. "
            "Use larger blocks, as with --blocks sentence."
        )
    answer = _first_token_of_answer(model, prompt, encoded.ids)
    return Tokenised(tuple(ids), fixed_prefix, tuple(np.diff(edges).tolist()), answer)


def _encode(model: LanguageModel, text: str) -> Any:
    try:
        encoded = model.tokenizer.encode(text, add_special_tokens=False)
    except TypeError:
        raise InputError(f"The prompt {text[:40]!r} is not valid Unicode. Use UTF-8.") from None
    if max(encoded.ids, default=0) >= model.model.signature.vocabulary_size:
        raise InputError(f"The tokenizer gives tokens that {model.name} lacks. Use its own.")
    return encoded


def _first_token_of_answer(model: LanguageModel, prompt: Prompt, ids: list[int]) -> int | None:
    if prompt.answer is None:
        return None
    whole = _encode(model, prompt.text + prompt.answer).ids
    if whole[: len(ids)] != ids or len(whole) == len(ids):
        raise InputError(
            f"The answer {prompt.answer!r} does not begin a new token after its prompt. "
            "Start it with a space."
        )
    return whole[len(ids)]
