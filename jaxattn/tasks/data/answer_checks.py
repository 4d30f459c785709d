"""Refusing a table whose answers could not be learnt, or are likely not what was meant."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from jaxattn.tasks.data.tables import Table
from jaxattn.tasks.data.token_columns import Rows, TokenColumn

ROWS_PER_LABEL = 4
_MANY_ROWS = 100


def require_answerable(
    table: Table,
    name: str,
    is_in_set: Rows,
    arrays: dict[str, np.ndarray],
    outputs: Sequence[str],
    is_chosen: bool,
) -> None:
    """Refuse a set in which each answer needs an output that training never gives."""
    answer = arrays["answer"]
    mask = arrays["mask"]
    is_new = np.ones(len(outputs), bool)
    is_new[answer[mask & ~arrays["held_out"][:, None]]] = False
    if is_new.all() or not (is_new[answer[is_in_set]] & mask[is_in_set]).any(axis=1).all():
        return
    texts = table.columns["answer"][is_in_set]
    problem = f"no answer of the set {name} occurs in training, such as {texts[0]!r:.60}"
    if (texts == texts[0]).all():
        table.refuse_any(is_in_set, f"{problem}. If the set has no labels, leave it out")
    if not is_chosen:
        kind = "labels" if mask.sum() == len(mask) else "sequences"
        table.refuse_any(
            is_in_set,
            f"{problem}. To write answers from their characters, add task.tokenizer=characters "
            f"task.answers=sequences. To train as it is, add task.answers={kind}",
        )


def require_recurring(table: Table, labels: TokenColumn) -> None:
    """A label that occurs once cannot be learnt. Sums with spaces, cut into words, give such."""
    if len(table) < _MANY_ROWS:
        return
    ids = labels.ids()
    occurs_once = np.bincount(ids) == 1
    if occurs_once.sum() > len(table) / ROWS_PER_LABEL:
        table.refuse_any(
            occurs_once[ids],
            f"this answer is one of {occurs_once.sum():,} labels that occur only once. To write "
            "them by character, add task.tokenizer=characters. To make a label of each, add "
            "task.answers=labels",
        )


def require_one_spelling(table: Table, labels: TokenColumn) -> None:
    seen: dict[str, str] = {}
    for number, label in enumerate(labels.tokens):
        caseless = unicodedata.normalize("NFKC", label).casefold() if len(label) > 1 else label
        plain = re.sub(r"(?<=\d)[.,]0+$|(?<=[^\W\d]{2})\.$", "", caseless)
        first = seen.setdefault(plain, label)
        if first != label:
            table.refuse_any(
                labels.ids() == number,
                f"the answers {first!r} and {label!r} may be one label. If so, spell them alike. "
                "If they are two, add task.answers=labels",
            )
