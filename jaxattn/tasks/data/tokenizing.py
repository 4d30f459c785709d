"""Cutting text into tokens: by characters, words, a pattern, or a Hugging Face tokenizer."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, extra
from jaxattn.runtime.hub import ModelFiles
from jaxattn.runtime.paths import read_text

CHARACTERS = "characters"
WORDS = "words"
PATTERN = "pattern:"  # Before a regular expression for one token.
_TAG = r"<[^<>\s]+>"
_MOST_TOKENIZER_BYTES = 100_000_000


class Tokenizer:
    """Cuts text into tokens, and joins them again.

    Attributes:
        definition: `characters`, `words`, a `PATTERN`, or the contents of a `tokenizer.json`.
    """

    def __init__(self, definition: str) -> None:
        self.definition = definition

    @classmethod
    def named(cls, name: str, locate: Callable[[str], Path]) -> "Tokenizer":
        """Find a tokenizer by its `name`. `locate` gives the path, if it is a file or a folder."""
        if name.lower() in (CHARACTERS, WORDS):
            return cls(name.lower())
        path = locate(name)
        if not path.exists() and re.search(r"[][\\|()+*?<>]", name):
            return cls._of_pattern(name)
        if not path.is_file():
            try:
                files = ModelFiles(path if path.is_dir() else name)
                path = files.require("tokenizer.json", "Save a fast tokenizer there.")
            except InputError as error:
                raise InputError(
                    "tokenizer needs to be characters, words, a regular expression or a Hugging "
                    f"Face tokenizer. {error}"
                ) from None
        text = read_text(path, _MOST_TOKENIZER_BYTES)
        build_tokenizer(text, source=str(path))
        return cls(text)

    @classmethod
    def _of_pattern(cls, pattern: str) -> "Tokenizer":
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"tokenizer is no file and no regular expression: {error}.") from None
        return cls(PATTERN + pattern)

    @classmethod
    def usual_for(cls, texts: Iterable[str]) -> "Tokenizer":
        """Return words if most texts have spaces, tags if all are made of such, else characters."""
        counts: Counter[str] = Counter()
        are_tags = True
        for text in texts:
            counts[WORDS if " " in text else CHARACTERS] += 1
            are_tags = are_tags and bool(re.fullmatch(f"({_TAG})*", text))
        if are_tags:
            return cls(rf"{PATTERN}{_TAG}|\S")
        return cls(WORDS if counts[WORDS] >= counts[CHARACTERS] else CHARACTERS)

    @property
    def pattern(self) -> str | None:
        """The regular expression for one token, if there is one."""
        return (
            self.definition.removeprefix(PATTERN) if self.definition.startswith(PATTERN) else None
        )

    @property
    def unit(self) -> str:
        """What the tokens are, in words."""
        if self.definition in (CHARACTERS, WORDS):
            return self.definition
        return f"matches of {self.pattern}" if self.pattern else "a tokenizer's tokens"

    def split(self, texts: Sequence[str]) -> Sequence[Sequence[str]]:
        """Cut each of the texts into tokens."""
        if self.definition == CHARACTERS:
            return texts
        if self.definition == WORDS:
            return [text.split() for text in texts]
        if self.pattern:
            return [_matches(self.pattern, text) for text in texts]
        tokenizer = self._pretrained
        return [list(map(tokenizer.id_to_token, ids)) for ids in encode_all(tokenizer, texts)]

    def join(self, tokens: Sequence[str]) -> str:
        """Return the text of these tokens, on one line."""
        separator = "" if self.definition == CHARACTERS else " "
        text = separator.join(tokens)
        if self.pattern:
            glued = "".join(tokens)
            if [match[0] for match in re.finditer(self.pattern, glued)] == list(tokens):
                text = glued
        elif self.definition not in (CHARACTERS, WORDS):
            ids = [self._pretrained.token_to_id(token) for token in tokens]
            if None not in ids:  # A table's label need not be one of the tokenizer's tokens.
                text = self._pretrained.decode(ids, skip_special_tokens=False)
        return text.replace("\n", "\\n")

    def ids(self, text: str, vocabulary: Sequence[str]) -> list[int]:
        """Return the index of each of a typed text's tokens in a task's vocabulary."""
        token_ids = {token: index for index, token in enumerate(vocabulary)}
        (tokens,) = self.split([text])
        for token in tokens:
            if token not in token_ids:
                raise InputError(f"The token {token!r} is not in this run's data. Type other text.")
        return [token_ids[token] for token in tokens]

    @cached_property
    def _pretrained(self) -> Any:
        return build_tokenizer(self.definition, source="The run's tokenizer")


def _matches(pattern: str, text: str) -> list[str]:
    """Only spaces may lie between the tokens."""
    rest = re.sub(pattern, " ", text).split()
    if rest:
        wider = shlex.quote(rf"task.tokenizer={pattern}|\S")
        raise InputError(
            f"The tokenizer's pattern leaves out {rest[0][:40]!r}, in {text[:40]!r}. To make a "
            f"token of each other character, give {wider}."
        )
    return [match[0] for match in re.finditer(pattern, text) if match[0]]


def read_tokenizer(path: Path) -> Any:
    """Build a Hugging Face tokenizer from a `tokenizer.json` file."""
    return build_tokenizer(read_text(path, _MOST_TOKENIZER_BYTES), source=str(path))


def build_tokenizer(definition: str, source: str) -> Any:
    """Build a tokenizer that neither truncates nor pads, from the contents of a `tokenizer.json`.

    Use only what both series of `tokenizers` offer: `transformers` needs 0.x, and in 1.x an
    encoding has `ids` but no tokens or offsets.
    """
    library = extra("tokenizers", "text")
    try:
        settings = json.loads(definition) | {"truncation": None, "padding": None}
        tokenizer = library.Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(
            f"{source} is no tokenizer that tokenizers {library.__version__} can read ({error}). "
            "Save or fetch it again."
        ) from None


def added_token_ids(tokenizer: Any) -> list[int]:
    """Return the ids of the tokens that were added to a tokenizer, such as its special ones."""
    if hasattr(tokenizer, "added_tokens"):
        return list(tokenizer.added_tokens)
    return list(tokenizer.get_added_tokens_decoder())


def encode_all(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Return the ids of each text, without the special tokens that the tokenizer would add."""
    try:
        encodings = tokenizer.encode_batch(list(texts), add_special_tokens=False)
    except Exception:  # One at a time, the error names the text.
        return [encode(tokenizer, text) for text in texts]
    return [encoding.ids for encoding in encodings]


def encode(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a text, without the special tokens that the tokenizer would add."""
    try:
        return tokenizer.encode(text, add_special_tokens=False).ids
    except TypeError:
        raise InputError(f"The text {text[:40]!r} is not valid Unicode. Use UTF-8.") from None
    except Exception:  # A tokenizer that has no token for the unknown raises a bare Exception.
        unknown = _unknown_piece(tokenizer, text)
    size = tokenizer.get_vocab_size()
    some_tokens = [tokenizer.id_to_token(token) for token in range(0, size, 1 + size // 8)]
    raise InputError(
        f"The tokenizer has no token for {unknown[:40]!r}, in {text[:40]!r}. Write the text in "
        f"its {size:,} tokens, such as {some_tokens!r:.200}."
    )


def _unknown_piece(tokenizer: Any, text: str) -> str:
    """Return the first word, or else the first character, that cannot be encoded."""
    for piece in text.split() + list(text):
        if not can_encode(tokenizer, piece):
            return piece
    return text


def can_encode(tokenizer: Any, text: str) -> bool:
    """Return whether the tokenizer has tokens for all of the text."""
    try:
        tokenizer.encode(text, add_special_tokens=False)
    except Exception:
        return False
    return True


def in_order(tokens: Iterable[str]) -> list[str]:
    """Sort the distinct tokens: whole numbers by their value, and then the rest."""
    distinct = set(tokens)
    numbers = {token for token in distinct if re.fullmatch(r"-?[0-9]{1,18}", token)}
    by_value = sorted(numbers, key=lambda number: (int(number), number))
    return by_value + sorted(distinct - numbers)
