"""A text file as one long sequence of tokens."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxattn.data.encoded import Encoded, narrowed
from jaxattn.data.tokenizing import Tokenizer, in_order
from jaxattn.errors import InputError
from jaxattn.settings.files import read_text

MOST_BYTES = 1_000_000_000
_PIECE, _PIECES_AT_ONCE = 2**16, 8  # A tokenizer needs a hundred times its input's memory.
_END_OF_WORD = re.compile(r"(?<=\S)\s")


def read_corpus(paths: dict[str, Path], tokenizer: Tokenizer) -> Encoded:
    """An array of tokens for each named file, under one vocabulary of the tokens that occur."""
    first_seen: dict[str, int] = defaultdict(itertools.count().__next__)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in paths}
    for name, path in paths.items():
        pieces = _pieces(path)
        while some := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            for tokens in tokenizer.split(some):
                ids = np.fromiter(map(first_seen.__getitem__, tokens), np.uint32, len(tokens))
                parts[name].append(narrowed(ids))
    vocabulary = in_order(first_seen)
    places = narrowed(np.argsort([first_seen[token] for token in vocabulary]))
    arrays = {name: np.concatenate([places[ids] for ids in parts[name]]) for name in paths}
    return Encoded(arrays, {"vocabulary": vocabulary, "tokenizer": tokenizer.definition})


def _pieces(path: Path) -> Iterator[str]:
    """Cut where a word ends, so that a tokenizer sees whole words."""
    text, start = read_text(path, MOST_BYTES).replace("\r\n", "\n").replace("\r", "\n"), 0
    if "\0" in text or not text or text.isspace():
        raise InputError(f"{path} is empty, or is not text. Give a plain text file.")
    while start < len(text):
        found = _END_OF_WORD.search(text, start + _PIECE, start + 2 * _PIECE)
        end = found.start() if found else start + 2 * _PIECE
        yield unicodedata.normalize("NFC", text[start:end])
        start = end
