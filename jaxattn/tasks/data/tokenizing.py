"""Cutting text into tokens: by characters, by words, or with a Hugging Face tokenizer."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, extra
from jaxattn.runtime.hub import ModelFiles
from jaxattn.runtime.paths import read_text

CHARACTERS = "characters"
WORDS = "words"
_MOST_TOKENIZER_BYTES = 100_000_000


class Tokenizer:
    """`definition` is `characters`, `words`, or the contents of a `tokenizer.json`."""

    def __init__(self, definition: str) -> None:
        self.definition = definition

    @classmethod
    def named(cls, name: str, path: Path) -> "Tokenizer":
        """`path` is where `name` leads if it names a local file or folder."""
        if name.lower() in (CHARACTERS, WORDS):
            return cls(name.lower())
        if not path.is_file():
            try:
                files = ModelFiles(path if path.is_dir() else name)
                path = files.require("tokenizer.json", "Save a fast tokenizer there.")
            except InputError as error:
                raise InputError(
                    f"tokenizer needs to be characters, words or a Hugging Face tokenizer. {error}"
                ) from None
        text = read_text(path, _MOST_TOKENIZER_BYTES)
        build_tokenizer(text, source=str(path))
        return cls(text)

    @property
    def unit(self) -> str:
        return self.definition if self.definition in (CHARACTERS, WORDS) else "a tokenizer's tokens"

    def split(self, texts: Sequence[str]) -> Sequence[Sequence[str]]:
        if self.definition in (CHARACTERS, WORDS):
            return texts if self.definition == CHARACTERS else [text.split() for text in texts]
        tokenizer = self._pretrained
        return [list(map(tokenizer.id_to_token, ids)) for ids in encode_all(tokenizer, texts)]

    def join(self, tokens: Sequence[str]) -> str:
        """The text of these tokens, on one line."""
        text = ("" if self.definition == CHARACTERS else " ").join(tokens)
        if self.definition not in (CHARACTERS, WORDS):
            ids = [self._pretrained.token_to_id(token) for token in tokens]
            if None not in ids:  # A table's label need not be one of the tokenizer's tokens.
                text = self._pretrained.decode(ids, skip_special_tokens=False)
        return text.replace("\n", "\\n")

    def ids(self, text: str, vocabulary: Sequence[str]) -> list[int]:
        """The place of each of a typed text's tokens in a task's vocabulary."""
        places = {token: at for at, token in enumerate(vocabulary)}
        (tokens,) = self.split([text])
        for token in (token for token in tokens if token not in places):
            raise InputError(f"The token {token!r} is not in this run's data. Type other text.")
        if not tokens:
            raise InputError("Type at least one token, as in the run's examples.")
        return [places[token] for token in tokens]

    @cached_property
    def _pretrained(self) -> Any:
        return build_tokenizer(self.definition, source="The run's tokenizer")


def read_tokenizer(path: Path) -> Any:
    return build_tokenizer(read_text(path, _MOST_TOKENIZER_BYTES), source=str(path))


def build_tokenizer(definition: str, source: str) -> Any:
    """A tokenizer that neither truncates nor pads, from the contents of a `tokenizer.json`.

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
    if hasattr(tokenizer, "added_tokens"):
        return list(tokenizer.added_tokens)
    return list(tokenizer.get_added_tokens_decoder())


def encode_all(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """The ids of each text, without the special tokens that the tokenizer would add."""
    try:
        encodings = tokenizer.encode_batch(list(texts), add_special_tokens=False)
    except Exception:  # One at a time, the error names the text.
        return [encode(tokenizer, text) for text in texts]
    return [encoding.ids for encoding in encodings]


def encode(tokenizer: Any, text: str) -> list[int]:
    """The ids of a text, without the special tokens that the tokenizer would add."""
    try:
        return tokenizer.encode(text, add_special_tokens=False).ids
    except TypeError:
        raise InputError(f"The text {text[:40]!r} is not valid Unicode. Use UTF-8.") from None
    except Exception:  # A tokenizer that has no token for the unknown raises a bare Exception.
        pieces = (piece for piece in (*text.split(), *text) if not can_encode(tokenizer, piece))
        unknown = next(pieces, text)
    size = tokenizer.get_vocab_size()
    some_tokens = [tokenizer.id_to_token(at) for at in range(0, size, 1 + size // 8)]
    raise InputError(
        f"The tokenizer has no token for {unknown[:40]!r}, in {text[:40]!r}. Write the text in "
        f"its {size:,} tokens, such as {some_tokens!r:.200}."
    )


def can_encode(tokenizer: Any, text: str) -> bool:
    try:
        tokenizer.encode(text, add_special_tokens=False)
    except Exception:
        return False
    return True


def in_order(tokens: Iterable[str]) -> list[str]:
    """The distinct tokens: whole numbers by their value, and then the rest."""

    def place(token: str) -> tuple[bool, int, str]:
        is_number = bool(re.fullmatch(r"-?[0-9]{1,18}", token))
        return not is_number, int(token) if is_number else 0, token

    return sorted(set(tokens), key=place)
