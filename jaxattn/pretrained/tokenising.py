"""A prompt's tokens and its answer's, and the blocks that head scores swap."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from jaxattn.errors import InputError
from jaxattn.pretrained.language_model import LanguageModel
from jaxattn.pretrained.prompts import Prompt
from jaxattn.tasks.data.tokenizing import encode

MAX_TOKENS = 4096
MAX_BLOCKS = 1024
_SENTENCE_END = re.compile(r"[.!?][\"'”)]*(?:[ \t\r]*\n+|(?=\s))|\n+")
# A word and its punctuation, or an operator that stands alone.
_BEFORE_A_SPACE = re.compile(r"([^\W_]|\S[.,:;?!)\]]|[.,?!][\"”]|\s[-+*/=<>→|.,:;?!]+)\Z")
_UNFINISHED_NUMBER = re.compile(r"\d[.,:]?\Z")
_SCRIPTS_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")

BlockRule = Literal["sentence"] | int


class Tokens(NamedTuple):
    """A prompt's tokens and its answer's, which are empty if it has none."""

    text: str
    ids: tuple[int, ...]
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


def tokens_of(model: LanguageModel, prompt: Prompt, bos: bool) -> Tokens:
    """A text that begins with the BOS token gets no second one."""
    limit = min(MAX_TOKENS, model.model.signature.token_shape[0])
    too_long = f"The prompt {prompt.text[:40]!r} is over the limit of {limit:,} tokens. Shorten it."
    if len(prompt.text) + len(str(prompt.answer)) > 100 * limit:
        raise InputError(too_long)
    if model.exported:
        prompt = model.exported.respell(prompt)
    ids = _encode(model, prompt.text)
    answer = _answer_tokens(model, prompt, ids)
    ids = with_bos(model, ids) if bos else ids
    if len(ids + answer[:-1]) > limit:
        raise InputError(too_long)
    return Tokens(text=prompt.text, ids=tuple(ids), answer=tuple(answer))


def with_bos(model: LanguageModel, ids: list[int]) -> list[int]:
    if model.bos_token is None:
        raise InputError(f"{model.name} has no BOS token. Do without it (--no-bos).")
    return ids if ids[:1] == [model.bos_token] else [model.bos_token, *ids]


def tokenise(
    model: LanguageModel, prompt: Prompt, blocks: BlockRule, fixed_prefix: int, bos: bool
) -> Tokenised:
    """Tokenise a prompt, and cut the tokens between its fixed prefix and its last into blocks."""
    subject = f"The prompt {prompt.text[:40]!r}"
    text, ids, answer = tokens_of(model, prompt, bos)
    query = len(ids) - 1
    if blocks == "sentence":
        own = _encode(model, text)
        added = len(ids) - len(own)
        beginnings = (text[: match.end()] for match in _SENTENCE_END.finditer(text))
        starts = sorted({added + _count_within(model, one, own) for one in beginnings})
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


def _encode(model: LanguageModel, text: str) -> list[int]:
    ids = encode(model.tokenizer, text)
    if max(ids, default=0) >= model.model.signature.vocabulary_size:
        raise InputError(f"The tokenizer gives tokens that {model.name} lacks. Use its own.")
    return ids


def _count_within(model: LanguageModel, beginning: str, ids: Sequence[int]) -> int:
    """How many of a text's tokens lie wholly within its `beginning`."""
    own = _encode(model, beginning)
    shared = 0
    while shared < min(len(own), len(ids)) and own[shared] == ids[shared]:
        shared += 1
    # Line breaks may merge at the end of a text, and stay apart before a word.
    rest = model.tokenizer.decode(own[shared:])
    count = shared
    while rest and count < len(ids):
        if not rest.startswith(model.tokenizer.decode(ids[shared : count + 1])):
            break
        count += 1
    return count


def _answer_tokens(model: LanguageModel, prompt: Prompt, ids: list[int]) -> list[int]:
    answer = prompt.answer
    if answer is None:
        return []
    if isinstance(answer, int):
        if answer not in range(model.model.signature.vocabulary_size):
            raise InputError(f"{model.name} has no token {answer}. Give the answer as text.")
        return [answer]
    # A model of characters has its spaces spelt out, like any other character.
    is_by_character = len(ids) == len(prompt.text)
    if not prompt.verbatim and not is_by_character and _lacks_its_space(prompt.text, answer):
        answer = f" {answer}"
    whole = _encode(model, prompt.text + answer)
    if whole[: len(ids)] != ids or len(whole) == len(ids):
        raise InputError(
            f"The answer {answer!r} does not begin a new token after its prompt. Start it with a "
            "space, and end the prompt without one."
        )
    tokens = whole[len(ids) :]
    if model.exported and not set(tokens) <= set(model.exported.outputs):
        raise InputError(
            f"{model.name} never answers {answer.strip()!r}. Give one of its task's answers."
        )
    return tokens


def _lacks_its_space(text: str, answer: str) -> bool:
    """Whether running text would have a space between the two."""
    if not answer[:1].isalnum() or not _BEFORE_A_SPACE.search(text[-8:]):
        return False
    if not re.search(r"\s", text) and not text.endswith(":"):  # A formula, or a sequence.
        return False
    if answer[0].isdigit() and _UNFINISHED_NUMBER.search(text[-2:]):
        return False
    if unicodedata.name(answer[0], "").startswith(_SCRIPTS_WITHOUT_SPACES):
        return False
    if re.search(r"\S\.\Z", text[-2:]) and answer[0].islower():
        raise InputError(
            f"After {text[-20:]!r}, the answer {answer[:20]!r} may be a new word or not. Start it "
            "with a space, or take it as written with verbatim=True (--verbatim)."
        )
    return True
