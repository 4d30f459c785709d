"""What can be counted in a long sequence of tokens: n-gram baselines, and repeated windows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Integer, UInt64

if TYPE_CHECKING:
    from scipy import sparse

_CHUNK = 2**22
_DISCOUNT = 0.75
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = 26


def _chunks(tokens: np.ndarray, overlap: int) -> Iterator[np.ndarray]:
    for start in range(0, len(tokens) - overlap, _CHUNK):
        yield tokens[start : start + _CHUNK + overlap]


def count_pairs(tokens: Integer[np.ndarray, " token"], size: int) -> "sparse.csr_array":
    """Count how often each token of a vocabulary of this `size` is followed by each other."""
    from scipy import sparse  # It is slow to import, and only text needs it.

    counts = sparse.csr_array((size, size), dtype=np.int64)
    for chunk in _chunks(tokens, overlap=1):
        pair_ids = chunk[:-1] * np.int64(size) + chunk[1:]
        pairs, times = np.unique(pair_ids, return_counts=True)
        before, after = np.divmod(pairs, size)
        counts += sparse.csr_array((times, (before, after)), shape=(size, size))
    return counts


def ngram_baselines(
    counts: "sparse.csr_array",
    before: Integer[np.ndarray, "*axes"],
    after: Integer[np.ndarray, "*axes"],
) -> dict[str, dict[str, float]]:
    """Return the loss and accuracy of two models of the `counts` on the pairs `before`, `after`.

    The unigram model adds one to each count. The bigram model is interpolated Kneser-Ney.
    """
    before = before.ravel()
    after = after.ravel()
    size = counts.shape[0]
    unigram = (counts.sum(axis=0) + 1) / (counts.sum() + size)
    is_seen = counts > 0
    continuation = (is_seen.sum(axis=0) + 1) / (is_seen.sum() + size)
    totals = counts.sum(axis=1)[before]
    followers = is_seen.sum(axis=1)[before]
    discounted = np.maximum(counts[before, after] - _DISCOUNT, 0)
    spare = np.where(totals, _DISCOUNT * followers, 1)
    bigram = (discounted + spare * continuation[after]) / np.maximum(totals, 1)
    likeliest = np.where(totals, counts.argmax(axis=1)[before], unigram.argmax())
    return {
        "loss": {
            "unigram": float(-np.log(unigram[after]).mean()),
            "bigram": float(-np.log(bigram).mean()),
        },
        "token_accuracy": {
            "unigram": float(np.mean(after == unigram.argmax())),
            "bigram": float(np.mean(after == likeliest)),
        },
    }


def occur_in(
    windows: Integer[np.ndarray, "window length"], tokens: Integer[np.ndarray, " token"]
) -> Bool[np.ndarray, " window"]:
    """Return whether each window occurs anywhere in `tokens`, going by 64-bit hashes."""
    length = windows.shape[1]
    parts = np.array_split(windows, 1 + windows.size // _CHUNK)
    wanted = np.concatenate([_hashes(part.ravel(), length)[::length] for part in parts])

    # A table of the wanted hashes' top bits rules out most of the text before the slow search.
    shift = np.uint64(64 - _FILTER_BITS)
    may_match = np.zeros(2**_FILTER_BITS, bool)
    may_match[wanted >> shift] = True

    found = np.zeros(len(wanted), bool)
    for chunk in _chunks(tokens, overlap=length - 1):
        hashes = _hashes(chunk, length)
        candidates = hashes[may_match[hashes >> shift]]
        found |= np.isin(wanted, candidates)
    return found


def _hashes(tokens: Integer[np.ndarray, " token"], length: int) -> UInt64[np.ndarray, " start"]:
    """Sum token k times m ** k over the window at each start. Products wrap at 2 ** 64."""
    powers = np.full(len(tokens), _MULTIPLIER).cumprod()
    terms = powers * tokens.astype(np.uint64)
    sums = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
    window_sums = sums[length:] - sums[:-length]
    inverse = np.uint64(pow(int(_MULTIPLIER), -1, 2**64))
    inverse_powers = np.full(len(window_sums), inverse).cumprod()
    return window_sums * inverse_powers * _MULTIPLIER
