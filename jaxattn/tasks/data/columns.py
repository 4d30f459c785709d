"""Which of a table's columns is what. A real doubt is refused with the setting that settles it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxattn.errors import InputError
from jaxattn.tasks.data.delimited import plain_name
from jaxattn.tasks.data.tables import NO_TEXT, Table, Texts

# For each role, its usual names, and then those that count only if it has none of the former.
_NAMES = {
    "input": (
        "input prompt text question source sequence tokens x",
        "sentence input_text source_text src command query problem expression input_ids",
    ),
    "answer": (
        "answer label target output completion",
        "y result response target_text output_text tgt actions gold_label class solution sum "
        "quality is_duplicate sentiment",
    ),
    "split": ("split held_out",),
}
# Beside an input, these are most often the rest of it.
_COMPANION = re.compile(
    r"(context|passage|story|paragraph|premise|hypothesis|instruction|fact|theory|query|sentence"
    r"|question|choice|option|ending|sol|text_pair|text_b)s?(_?\d|_[a-e])?"
)
_DECLARED = re.compile(r"(strat(?:a|um)|heuristics?)\.(.*\w.*)")
_IDENTIFIER = re.compile(r"(|unnamed.*|__.*|(.*_)?(id|idx|index|uid|guid)|pairid|row)")
_SAMPLED_ROWS = 20_000
_MANY_CONFLICTS = 0.1
_MOST_SPLITS = 16


def columns_named(header: Sequence[str], tiers: Sequence[str]) -> list[str]:
    """Return the columns with a name in the first of the `tiers` that any column has."""
    for tier in tiers:
        names = tier.split()
        found = [column for column in header if _spellings(column) & set(names)]
        if found:
            return found
    return []


def companions(header: Sequence[str]) -> list[str]:
    """Return the columns whose names say that they are part of an input."""
    return [column for column in header if _COMPANION.fullmatch(plain_name(column))]


def _spellings(column: str) -> set[str]:
    name = plain_name(column)
    return {name, name.removesuffix("s")}


def find_column(header: Sequence[str], name: str) -> str | None:
    """Return the column that the user means by `name`."""
    if name in header:
        return name
    return next((column for column in header if plain_name(column) == plain_name(name)), None)


def as_override(key: str, names: Sequence[str]) -> str:
    """Spell a setting of the task as a shell takes it."""
    quoted = [name if re.fullmatch(r"\w[\w .]*", name) else f'"{name}"' for name in names]
    value = quoted[0] if len(names) == 1 else f"[{','.join(quoted)}]"
    return shlex.quote(f"task.{key}={value}")


@dataclass(frozen=True)
class Roles:
    """The columns of one file, by what they are used for.

    Attributes:
        inputs: Those that the model reads, in order.
        used: The others, under `answer`, `split`, `strata.NAME` and `heuristics.NAME`.
        left: Those that training does not use.
    """

    inputs: list[str]
    used: dict[str, str]
    left: list[str]

    def describe(self) -> str:
        parts = [f"the input is {' and '.join(map(repr, self.inputs))}"]
        for role, column in self.used.items():
            parts.append(f"the {role} is {column!r}" if role in _NAMES else f"{role} is used")
        left = ", ".join(map(repr, self.left)) or "none"
        return f"Of the columns, {', '.join(parts)}. Left out of training: {left:.300}."


@dataclass(frozen=True)
class Chooser:
    """Gives columns their roles. `inputs` and `answer` are the names that the user gave, if any."""

    inputs: Sequence[str]
    answer: str | None

    def recognise(self, cells: Sequence[str]) -> int:
        """Count the roles of input and answer that a header would fill, and declared columns."""
        found = [self._candidates(role, cells) for role in ("input", "answer")]
        return sum(map(bool, found)) + any(_DECLARED.fullmatch(plain_name(c)) for c in cells)

    def _given(self, role: str, header: Sequence[str]) -> Sequence[str]:
        if role == "answer":
            return [self.answer] if self.answer else []
        if len(self.inputs) == 1 and not find_column(header, self.inputs[0]):
            return self.inputs[0].split(",")
        return self.inputs

    def _candidates(self, role: str, header: Sequence[str]) -> list[str]:
        named = {
            other: [find_column(header, name) for name in self._given(other, header)]
            for other in ("input", "answer")
        }
        if named.get(role):
            return [column for column in named[role] if column is not None]
        free = [column for column in header if column not in named["input"] + named["answer"]]
        return columns_named(free, _NAMES[role])

    def roles(self, table: Table, place: str) -> Roles:
        header = list(table.columns)
        inputs = self._candidates("input", header)
        answers = self._candidates("answer", header)
        for role, found in (("input", inputs), ("answer", answers)):
            given = self._given(role, header)
            if len(found) < len(given):
                missing = next(name for name in given if not find_column(header, name))
                raise self._refusal(table, place, f"cannot find {missing!r} among {header!r:.200}")
            if not found:
                problem = f"cannot find a column for the {role} among {header!r:.200}"
                raise self._refusal(table, place, problem)
            if len(found) > 1 and not given:
                rivals = " and ".join(map(repr, found))
                raise self._refusal(table, place, f"{rivals} could each be the {role}")
        if answers[0] in inputs:
            raise InputError(f"{place}: {answers[0]!r} cannot be both input and answer.")

        others = [column for column in header if column not in inputs + answers]
        used = {"answer": answers[0]} | _declared(place, others) | self._split(table, place, others)
        left = [column for column in others if column and column not in used.values()]
        if not self.inputs:
            self._require_whole_input(table, place, inputs[0], answers[0], left)
        return Roles(inputs, used, left)

    def _split(self, table: Table, place: str, others: Sequence[str]) -> dict[str, str]:
        found = columns_named(others, _NAMES["split"])
        if not found:
            found = [column for column in others if _names_splits(table.columns[column])]
        if len(found) > 1:
            rivals = " and ".join(map(repr, found))
            raise InputError(f"{place}: {rivals} could each be the split. Call only one `split`.")
        return {"split": found[0]} if found else {}

    def _require_whole_input(
        self, table: Table, place: str, chosen: str, answer: str, left: Sequence[str]
    ) -> None:
        wanted = companions(left) + columns_named(left, ["y"])
        wanted = [column for column in wanted if _is_filled(table.columns[column])]
        reason = "is usually part of an input"
        if not wanted:
            wanted = _deciding(table, chosen, answer, left)
            reason = f"tells apart rows whose {chosen!r} is equal and whose answers differ"
        if not wanted:
            return
        inputs = [column for column in table.columns if column in (chosen, *wanted)]
        mend = as_override("input_column", inputs)
        if not self.answer and plain_name(answer) == "y" and wanted[-1] == list(table.columns)[-1]:
            mend = _overrides([chosen, *wanted[:-1], answer], wanted[-1])
        raise InputError(
            f"{place}: the column {wanted[0]!r} would be left out, but it {reason}. To use it, add "
            f"{mend}. To leave it, add {as_override('input_column', [chosen])}."
        )

    def _refusal(self, table: Table, place: str, problem: str) -> InputError:
        header = list(table.columns)
        columns = _headerless_overrides(table)
        if table.has_header and len(header) == 1 and not self.inputs:
            return InputError(
                f"{place} has one column. If its lines hold inputs and answers, give their shape, "
                "as in 'task.line={input} -> {answer}'. If another file has the answers, name it "
                "as task.answer_path. If it is running text, add task.name=text."
            )
        if table.has_header and self.recognise(header) < 2 and _begins_with_data(table):
            return InputError(
                f"{place} seems to have no header: it begins {header!r:.200}. To name its columns "
                f"in order, add {columns}."
            )
        message = f"{place}: {problem}."
        guess = self._guess(table)
        if guess:
            message += f" Name the input and the answer, as with {_overrides(*guess)}."
        else:
            message += " Name the input and the answer in task.input_column and task.answer_column."
        if table.has_header and not self.recognise(header):
            message += f" If that line is no header, add {columns}."
        return InputError(message)

    def _guess(self, table: Table) -> tuple[list[str], str] | None:
        """The likeliest inputs and answer, for the user to accept or to correct."""
        plain = [column for column in table.columns if _may_be_data(table, column)]
        # Of nested groups with the same fields, the last is the question, and the rest examples.
        group, _, last = plain[-1].rpartition(".") if plain else ("", "", "")
        if group and sum(column.endswith(f".{last}") for column in plain) > 1:
            plain = [column for column in plain if column.startswith(f"{group}.")]
        if len(plain) < 2:
            return None
        answers = self._candidates("answer", plain)[-1:]
        for column in plain:
            if columns_named(column.split("."), _NAMES["answer"]):
                answers.append(column)
        answer = (answers or plain[-1:])[0]
        prefix = f"{group}." if all(column.startswith(f"{group}.") for column in plain) else ""
        leaves = [column.removeprefix(prefix) for column in plain if column != answer]
        usual = columns_named(leaves, [" ".join([*_NAMES["input"], "y"])]) + companions(leaves)
        known = [prefix + leaf for leaf in leaves if leaf in usual]
        if len(known) > 1:
            known = [column for column in known if plain_name(column) != "source"]
        return known or plain[: plain.index(answer)] or plain[1:], answer


def _overrides(inputs: Sequence[str], answer: str) -> str:
    return f"{as_override('input_column', inputs)} {as_override('answer_column', [answer])}"


def _declared(place: str, columns: Sequence[str]) -> dict[str, str]:
    """Return the columns of strata and heuristics, under names that results can take."""
    declared: dict[str, str] = {}
    for column in columns:
        match = _DECLARED.fullmatch(plain_name(column))
        if not match:
            continue
        kind = "strata" if match[1].startswith("s") else "heuristics"
        name = re.sub(r"\W+", "_", match[2]).strip("_")
        first = declared.setdefault(f"{kind}.{name}", column)
        if first != column:
            raise InputError(f"{place}: {first!r} and {column!r} are one name. Rename one.")
    return declared


def _sample(cells: Texts) -> list[str]:
    """Rows from all over a column, since a file may be sorted."""
    return cells[:: 1 + len(cells) // _SAMPLED_ROWS].tolist()


def _is_filled(cells: Texts) -> bool:
    return bool(set(_sample(cells)) - {"", NO_TEXT})


def _names_splits(cells: Texts) -> bool:
    names = {cell.lower() for cell in _sample(cells)}
    has_held_out = any(re.match("test|val|dev|eval|gen|ood", name) for name in names)
    return "train" in names and has_held_out and len(names) <= _MOST_SPLITS


def _is_identifier(column: str, cells: Texts) -> bool:
    values = cells[:_SAMPLED_ROWS].tolist()
    counts_up = values in ([str(row + first) for row in range(len(values))] for first in (0, 1))
    return counts_up or bool(_IDENTIFIER.fullmatch(plain_name(column)))


def _may_be_data(table: Table, column: str) -> bool:
    if _DECLARED.fullmatch(plain_name(column)) or columns_named([column], _NAMES["split"]):
        return False
    is_named = bool(columns_named([column], _NAMES["input"] + _NAMES["answer"]))
    return is_named or not _is_identifier(column, table.columns[column])


def _deciding(table: Table, chosen: str, answer: str, left: Sequence[str]) -> list[str]:
    """Return the columns without which many equal inputs have different answers."""
    left = [column for column in left if _may_be_data(table, column)]
    if not left:
        return []
    import pandas as pd  # It is slow to import, and most tables do without it.

    names = [chosen, answer, *left]
    rows = pd.DataFrame({name: _sample(table.columns[name]) for name in names})

    def conflicts(inputs: list[str]) -> float:
        return float((rows.groupby(inputs)[answer].transform("nunique") > 1).mean())

    before = conflicts([chosen])
    if before < _MANY_CONFLICTS or conflicts([chosen, *left]) > _MANY_CONFLICTS * before:
        return []
    alone = [column for column in left if conflicts([chosen, column]) <= _MANY_CONFLICTS * before]
    return alone[:1] or left


def _begins_with_data(table: Table) -> bool:
    """Whether the cells that were taken for the header are like those below them."""
    if not next(iter(table.columns)):  # The index of a pandas table has no name.
        return not _is_identifier("-", table.columns[""])
    alike = []
    for name, cells in table.columns.items():
        below = _sample(cells)
        if name and (name in below or len(name.split()) > 4 or re.fullmatch(r"[\d\W]+", name)):
            return True
        lengths = [len(cell) for cell in below]
        has_spaces = {" " in cell for cell in below}
        has_characters = set(name) <= set("".join(below))
        fits = (" " in name) in has_spaces and min(lengths) <= len(name) <= max(lengths)
        alike.append(has_characters and fits)
    return all(alike)


def _headerless_overrides(table: Table) -> str:
    """Three or more columns of numbers are taken for operands and their result."""
    are_numbers = all(all(map(str.isdecimal, _sample(cells))) for cells in table.columns.values())
    if not are_numbers or len(table.columns) < 3:
        return as_override("columns", _names_for(table))
    inputs = [f"operand_{number}" for number in range(1, len(table.columns))]
    return f"{as_override('columns', [*inputs, 'answer'])} {as_override('input_column', inputs)}"


def _names_for(table: Table) -> list[str]:
    """Guess the input, which varies the most, and the answer, for a table without a header."""
    samples: Mapping[int, list[str]] = {
        place: _sample(cells)
        for place, (name, cells) in enumerate(table.columns.items())
        if not _is_identifier("-", np.append(name, cells[:_SAMPLED_ROWS]))
    }
    kinds = {place: len(set(cells)) for place, cells in samples.items()}
    names = [f"column_{place + 1}" for place in range(len(table.columns))]
    if len(kinds) < 2:
        return ["input", "answer", *names[2:]]
    first = next(place for place in kinds if 2 * kinds[place] >= max(kinds.values()))
    filled = [place for place in kinds if place != first and all(samples[place])]
    varied = [place for place in filled if kinds[place] > 1] or [max(kinds.keys() - {first})]
    later = [place for place in varied if place > first]
    numbered = [place for place in varied if all(map(str.isdecimal, samples[place]))]
    names[first] = "input"
    names[later[0] if later else min(numbered or varied, key=kinds.__getitem__)] = "answer"
    return names
