"""Cutting text into tokens: by characters, by words, or with a Hugging Face tokenizer."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from jaxattn.errors import InputError, extra
from jaxattn.hub import ModelFiles
from jaxattn.settings.files import read_text

CHARACTERS, WORDS = "characters", "words"
_MOST_TOKENIZER_BYTES = 100_000_000


class Tokenizer:
    """`definition` is `characters`, `words`, or the contents of a `tokenizer.json`."""

    def __init__(self, definition: str) -> None:
        self.definition = definition

    @classmethod
    def named(cls, name: str, path: Path) -> Self:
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
        tokenizers, text = extra("tokenizers", "text"), read_text(path, _MOST_TOKENIZER_BYTES)
        try:
            tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise InputError(f"{path} is no tokenizer ({error}). Save or fetch it again.") from None
        return cls(text)

    @property
    def unit(self) -> str:
        return self.definition if self.definition in (CHARACTERS, WORDS) else "a tokenizer's tokens"

    def split(self, texts: Sequence[str]) -> Sequence[Sequence[str]]:
        if self.definition in (CHARACTERS, WORDS):
            return texts if self.definition == CHARACTERS else [text.split() for text in texts]
        found = self._pretrained.encode_batch(list(texts), add_special_tokens=False)
        return [encoding.tokens for encoding in found]

    def join(self, tokens: Sequence[str]) -> str:
        """The text of these tokens, on one line."""
        if self.definition not in (CHARACTERS, WORDS) and self._pretrained.decoder:
            text = self._pretrained.decoder.decode(list(tokens))
        else:
            text = ("" if self.definition == CHARACTERS else " ").join(tokens)
        return text.replace("\n", "\\n")

    def ids(self, text: str, vocabulary: Sequence[str]) -> list[int]:
        """The place of each of a typed text's tokens in a task's vocabulary."""
        places, (tokens,) = {token: at for at, token in enumerate(vocabulary)}, self.split([text])
        for token in (token for token in tokens if token not in places):
            raise InputError(f"The token {token!r} is not in this run's data. Type other text.")
        if not tokens:
            raise InputError("Type at least one token, as in the run's examples.")
        return [places[token] for token in tokens]

    @cached_property
    def _pretrained(self) -> Any:
        tokenizer = extra("tokenizers", "text").Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def in_order(tokens: Iterable[str]) -> list[str]:
    """The distinct tokens: whole numbers by their value, and then the rest."""

    def place(token: str) -> tuple[bool, int, str]:
        is_number = bool(re.fullmatch(r"-?[0-9]{1,18}", token))
        return not is_number, int(token) if is_number else 0, token

    return sorted(set(tokens), key=place)
