"""A prompt's tokens and its answer's, and the blocks that head scores swap."""

import re
import warnings
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxattn.errors import InputError
from jaxattn.pretrained.language_model import LanguageModel
from jaxattn.pretrained.prompts import Prompt

MAX_TOKENS = 4096
MAX_BLOCKS = 1024
_SENTENCE_END = re.compile(r"[.!?][\"'”)]*(?:[ \t\r]*\n+|(?=\s))|\n+")

BlockRule = Literal["sentence"] | int


class Tokens(NamedTuple):
    """`ends` says where in the text each of the `ids` ends. Without an answer, that is empty."""

    ids: tuple[int, ...]
    ends: list[int]
    answer: tuple[int, ...]


@dataclass(frozen=True)
class Tokenised:
    """A prompt's tokens: a fixed prefix, then blocks that can be swapped, and last the query."""

    ids: tuple[int, ...]
    fixed_prefix: int
    block_sizes: tuple[int, ...]
    answer: tuple[int, ...]

    def block_of_each_token(self) -> list[int]:
        """Return the index of each token's block, or -1 for a token that never moves."""
        blocks = np.repeat(np.arange(len(self.block_sizes)), self.block_sizes).tolist()
        return [*[-1] * self.fixed_prefix, *blocks, -1]


def tokens_of(model: LanguageModel, text: str, answer: str | None, bos: bool) -> Tokens:
    """A text that begins with the BOS token gets no second one."""
    if bos and model.bos_token is None:
        raise InputError(f"{model.name} has no BOS token. Do without it (--no-bos).")
    limit = min(MAX_TOKENS, model.model.signature.token_shape[0])
    encoded = _encode(model, text[: 100 * limit])
    first: list[Any] = [model.bos_token] * (bos and encoded.ids[:1] != [model.bos_token])
    is_cut = len(text) + len(answer or "") > 100 * limit
    after = [] if answer is None or is_cut else _answer_tokens(model, text, answer, encoded.ids)
    if is_cut or len(first + encoded.ids + after[:-1]) > limit:
        raise InputError(
            f"The prompt {text[:40]!r} is over the limit of {limit:,} tokens. Shorten it."
        )
    ends = [0] * len(first) + [end for _, end in encoded.offsets]
    return Tokens((*first, *encoded.ids), ends, tuple(after))


def tokenise(
    model: LanguageModel, prompt: Prompt, blocks: BlockRule, fixed_prefix: int, bos: bool
) -> Tokenised:
    """Tokenise a prompt, and cut the tokens between its fixed prefix and its last into blocks."""
    subject = f"The prompt {prompt.text[:40]!r}"
    ids, token_ends, answer = tokens_of(model, prompt.text, prompt.answer, bos)
    query = len(ids) - 1
    if blocks == "sentence":
        ends = [match.end() for match in _SENTENCE_END.finditer(prompt.text)]
        sentences = np.searchsorted(ends, np.subtract(token_ends, 1), side="right")
        starts = (np.flatnonzero(np.diff(sentences)) + 1).tolist()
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
    return Tokenised(ids, fixed_prefix, tuple(np.diff(edges).tolist()), answer)


def _encode(model: LanguageModel, text: str) -> Any:
    try:
        encoded = model.tokenizer.encode(text, add_special_tokens=False)
    except TypeError:
        raise InputError(f"The prompt {text[:40]!r} is not valid Unicode. Use UTF-8.") from None
    if max(encoded.ids, default=0) >= model.model.signature.vocabulary_size:
        raise InputError(f"The tokenizer gives tokens that {model.name} lacks. Use its own.")
    return encoded


def _answer_tokens(model: LanguageModel, text: str, answer: str, ids: list[int]) -> list[int]:
    whole = _encode(model, text + answer).ids
    if whole[: len(ids)] != ids or len(whole) == len(ids):
        raise InputError(
            f"The answer {answer!r} does not begin a new token after its prompt. Start it with a "
            "space, and end the prompt without one."
        )
    if re.search(r"[\w.,:;=]$", text) and re.match(r"[A-Za-z]", answer):
        warnings.warn(
            "An answer has no space before it, and is scored as the rest of its prompt's last "
            'word. If it is a word of its own, write it as in " Paris".',
            stacklevel=1,
        )
    return whole[len(ids) :]
