"""A text file as one long sequence of tokens."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxattn.errors import InputError
from jaxattn.runtime.paths import read_text
from jaxattn.store.task_data import Encoded, narrowed
from jaxattn.tasks.data.tokenizing import Tokenizer, in_order

MOST_BYTES = 1_000_000_000
_PIECE = 2**16
_PIECES_AT_ONCE = 8  # A tokenizer needs a hundred times its input's memory.
_END_OF_WORD = re.compile(r"(?<=\S)\s")


def read_corpus(texts: Mapping[str, Path | Encoded], tokenizer: Tokenizer) -> Encoded:
    """Make an array of tokens for each named text, under one vocabulary of the tokens that occur.

    A text is a file, or else the array of that name in a corpus that was read before.
    """
    # Until all are known and can be sorted, tokens are numbered in the order that they are seen.
    seen: dict[str, int] = defaultdict(itertools.count().__next__)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in texts}
    for name, text in texts.items():
        if isinstance(text, Encoded):
            pieces = _stored_tokens(text, name)
        else:
            pieces = _file_tokens(text, tokenizer)
        for tokens in pieces:
            ids = np.fromiter(map(seen.__getitem__, tokens), dtype=np.uint32, count=len(tokens))
            parts[name].append(narrowed(ids))

    vocabulary = in_order(seen)
    renumbered = narrowed(np.argsort([seen[token] for token in vocabulary]))
    arrays = {}
    for name in texts:
        arrays[name] = np.concatenate([renumbered[ids] for ids in parts[name]])
    index = {"vocabulary": vocabulary, "tokenizer": tokenizer.definition}
    return Encoded(arrays=arrays, index=index)


def _stored_tokens(corpus: Encoded, name: str) -> Iterator[Sequence[str]]:
    vocabulary = corpus.index["vocabulary"]
    ids = corpus.arrays[name]
    for start in range(0, len(ids), _PIECE):
        yield [vocabulary[token] for token in ids[start : start + _PIECE].tolist()]


def _file_tokens(path: Path, tokenizer: Tokenizer) -> Iterator[Sequence[str]]:
    pieces = _pieces(path)
    while True:
        batch = list(itertools.islice(pieces, _PIECES_AT_ONCE))
        if not batch:
            return
        yield from tokenizer.split(batch)


def _pieces(path: Path) -> Iterator[str]:
    """Cut where a word ends, so that a tokenizer sees whole words."""
    text = read_text(path, MOST_BYTES)
    text = text.replace("\r\n", "\n")
    text = text.replace("\r", "\n")
    if "\0" in text or not text or text.isspace():
        raise InputError(f"{path} is empty, or is not text. Give a plain text file.")
    start = 0
    while start < len(text):
        latest_end = start + 2 * _PIECE
        word_end = _END_OF_WORD.search(text, start + _PIECE, latest_end)
        end = word_end.start() if word_end else latest_end
        yield unicodedata.normalize("NFC", text[start:end])
        start = end
