"""Examples that come as arrays, from Python or from an .npz file."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.errors import InputError, suggest
from jaxattn.store.task_data import Encoded, narrowed

NAMES = ("tokens", "answer", "mask", "held_out", "strata", "heuristics", "vocabulary", "outputs")
MOST_CELLS = 100_000_000  # Examples times positions.
_PLAIN = [name for name in NAMES if name not in ("strata", "heuristics")]
MOST_IDS = 1_000_000


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays of an .npz file, unless they are pickled or too large."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            entries = arrays.zip.infolist() if arrays.zip else []
            if sum(entry.file_size for entry in entries) > 16 * MOST_CELLS:
                raise InputError(f"its arrays are over {16 * MOST_CELLS:,} bytes")
            return dict(arrays)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save plain arrays of one length with numpy.savez. "
            "Pickled objects are never loaded."
        ) from None


def encode_arrays(given: Mapping[str, Any]) -> Encoded:
    """Check the arrays, and give `answer`, `mask` and each heuristic one shape with two axes."""
    arrays = {name.lower(): _as_array(name, array) for name, array in given.items()}
    _check_names(arrays)
    vocabulary = _pop_names(arrays, "vocabulary")
    outputs = _pop_names(arrays, "outputs")
    if outputs is None:
        outputs = vocabulary
    _check_shapes(arrays)
    tokens = arrays["tokens"]
    mask = _mask(arrays)

    def masked(answers: np.ndarray) -> np.ndarray:
        return np.where(mask, answers.reshape(len(tokens), -1), 0)

    answer = masked(arrays["answer"])
    _check_ids("tokens", tokens, vocabulary)
    _check_ids("answer", answer, outputs)

    encoded = {"tokens": narrowed(tokens), "answer": narrowed(answer), "mask": mask}
    for name, array in arrays.items():
        if name.startswith("heuristics."):
            encoded[name] = masked(array).astype(np.int32)
        elif name.startswith("strata."):
            encoded[name] = array.astype(np.int32)
        elif name == "held_out":
            encoded[name] = array.astype(bool)
    index = {
        "vocabulary": vocabulary or _numerals(tokens),
        "outputs": outputs or _numerals(answer),
        "padding": _padding(tokens, mask),
    }
    return Encoded(arrays=encoded, index=index)


def _as_array(name: str, given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except ValueError:
        raise InputError(
            f"the rows of `{name}` differ in length. Pad them on the right, and give a `mask` that "
            "is true for the real tokens."
        ) from None


def _check_names(arrays: Mapping[str, np.ndarray]) -> None:
    for name in arrays:
        if name not in _PLAIN and not re.fullmatch(r"(strata|heuristics)\.\w+", name):
            known = [*_PLAIN, "strata.NAME", "heuristics.NAME"]
            raise InputError(f"the array '{name}' has no meaning here. {suggest(name, known)}")
    for name in ("answer", "tokens"):
        if name not in arrays:
            raise InputError(f"the array `{name}` is missing. Give integer `tokens` and `answer`.")


def _pop_names(arrays: dict[str, np.ndarray], key: str) -> list[str] | None:
    if key not in arrays:
        return None
    array = arrays.pop(key)
    names = [str(name) for name in array.ravel()]
    if array.ndim != 1 or len(set(names)) < len(names):
        raise InputError(f"`{key}` must list a different name for each id.")
    return names


def _check_shapes(arrays: Mapping[str, np.ndarray]) -> None:
    tokens = arrays["tokens"]
    answer = arrays["answer"]
    if tokens.ndim not in (2, 3) or not tokens.size:
        raise InputError(f"`tokens` needs the shape (example, position), not {tokens.shape}.")
    if tokens.size > MOST_CELLS:
        raise InputError(f"`tokens` has {tokens.size:,} entries; the limit is {MOST_CELLS:,}.")
    for name, array in arrays.items():
        if array.dtype.kind not in "iub":
            raise InputError(f"`{name}` must hold integers, not {array.dtype}. Use .astype(int).")
        if array.shape[:1] != tokens.shape[:1]:
            raise InputError(
                f"`{name}` has the shape {array.shape}, and `tokens` has {len(tokens)} rows. "
                "Give each array one row for each example."
            )
        if name in ("mask", "held_out") and not np.isin(array, (0, 1)).all():
            raise InputError(f"`{name}` must hold true or false for each entry.")
        if name.startswith(("strata.", "held_out")) and array.ndim > 1:
            raise InputError(f"`{name}` needs one value for each example, not {array.shape}.")
        if name.startswith("heuristics.") and array.size != answer.size:
            raise InputError(f"`{name}` needs the shape of `answer`, {answer.shape}.")
    if answer.ndim > 2 or not 0 < answer[0].size <= tokens.shape[1]:
        raise InputError(
            "`answer` needs one value for each example, or one for each of its last few "
            f"positions, not the shape {answer.shape}."
        )


def _mask(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Beside a single answer, a mask over the tokens marks the real ones, and the last answers."""
    tokens = arrays["tokens"]
    answer = arrays["answer"]
    mask = arrays.get("mask", np.ones(answer.shape, bool))
    mask = mask.astype(bool).reshape(len(tokens), -1)
    empty = np.flatnonzero(~mask.any(axis=1))
    if len(empty):
        raise InputError(f"row {empty[0]} of `mask` is all false, so it has no answer. Drop it.")
    if mask.size == answer.size:
        return mask
    if answer[0].size > 1 or mask.shape != tokens.shape[:2]:
        raise InputError(f"`mask` needs the shape of `answer`, {answer.shape}, not {mask.shape}.")
    length = tokens.shape[1]
    queries = _last_queries(mask, length)
    return queries[:, None] == np.arange(queries.min(), length)


def _last_queries(mask: np.ndarray, length: int) -> np.ndarray:
    """Return each row's last true position, for a mask over the last few of `length` positions."""
    return length - 1 - mask[:, ::-1].argmax(axis=1)


def _check_ids(name: str, ids: np.ndarray, names: list[str] | None) -> None:
    limit = len(names) if names else MOST_IDS
    outside = np.argwhere((ids < 0) | (ids >= limit))
    if len(outside):
        first = tuple(outside[0])
        hint = " To leave a position out, give a `mask`." if name == "answer" else ""
        raise InputError(
            f"row {first[0]} of `{name}` holds {ids[first]}. Ids must be from 0 "
            f"to {limit - 1:,}.{hint}"
        )


def _numerals(ids: np.ndarray) -> list[str]:
    """Name each id, up to the highest, by its number."""
    return [str(number) for number in range(int(ids.max()) + 1)]


def _padding(tokens: np.ndarray, mask: np.ndarray) -> int | None:
    """Return the token that fills each row after its last answer, if it occurs nowhere else."""
    length = tokens.shape[1]
    is_after = np.arange(length) > _last_queries(mask, length)[:, None]
    fillers = np.unique(tokens[is_after])
    if len(fillers) != 1 or fillers[0] in tokens[~is_after]:
        return None
    return int(fillers[0])
