"""Plain text with one example on each line, as in `IN: jump OUT: JUMP` or `12+34=46`."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxattn.errors import InputError

_FIELD = re.compile(r"\{([\w.]+)\}")
_MARKS = ("####", "|||", "->", "=>", "→", "=", "|", "#", ";", ":", ",", " ")  # The likeliest first.
_LEAST_LINES = 8
_MOST = 0.95  # A title or a last line may differ from the rest.


def templated_rows(
    path: Path, text: Iterable[str], template: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the fields of each line that is not blank, after its number."""
    names, earliest, latest = _patterns(template)
    for number, line in enumerate(text, 1):
        line = line.rstrip("\n")
        if not line.strip():
            continue
        match = earliest.fullmatch(line.strip(" ")) or earliest.fullmatch(line)
        if not match:
            raise InputError(
                f"{path}, line {number}: {line!r:.80} does not have the shape {template!r}. "
                "Change task.line, or delete the line."
            )
        other = latest.fullmatch(match.string)
        if other and other.groups() != match.groups():
            raise InputError(
                f"{path}, line {number}: {line!r:.80} fits {template!r} in two ways. To cut it at "
                f"the last mark, add {shlex.quote(f'task.line={latest.pattern}')}. With .*? in "
                "place of .* it is cut at the first."
            )
        yield number, {name: match[group] or "" for group, name in names.items()}


def _patterns(template: str) -> tuple[dict[str, str], re.Pattern, re.Pattern]:
    """Return each group's column, and the patterns that cut a line earliest and latest."""
    if "(?P<" in template:
        try:
            pattern = re.compile(template)
        except re.error as error:
            raise InputError(f"task.line is no regular expression: {error}.") from None
        return {name: name for name in pattern.groupindex}, pattern, pattern
    parts = _FIELD.split(template.replace("\\t", "\t").strip(" "))
    names = {name.replace(".", "_"): name for name in parts[1::2]}
    if not names or len(names) < len(parts) // 2 or not all(map(str.isidentifier, names)):
        raise InputError("task.line must name each field once, as in 'IN: {input} OUT: {answer}'.")

    def with_fields_as(field: str) -> re.Pattern:
        pattern = re.escape(parts[0])
        for group, after in zip(names, parts[2::2], strict=True):
            pattern += f"(?P<{group}>{field}){re.escape(after)}"
        return re.compile(pattern)

    return names, with_fields_as(".*?"), with_fields_as(".*")


def shared_shape(lines: Sequence[str]) -> str | None:
    """Return a template that nearly all the lines fit, if they are many and differ."""
    lines = [line.strip() for line in lines]
    if len(set(lines)) < _LEAST_LINES:
        return None
    if all(line.startswith("__label__") for line in lines):  # As fastText takes them.
        return r"__label__(?P<answer>\S+) (?P<input>.*)"
    first_word = _shared(line.split()[0] for line in lines)
    words = Counter(word for line in lines for word in set(line.split()[1:]))
    labels = [f" {word} " for word, _ in words.most_common(20) if _is_label(word)]
    for mark in (*labels, *_MARKS):
        cut = [line.split(mark) for line in lines]
        fitting = [parts for parts in cut if len(parts) == 2 and parts[1]]
        if len(fitting) < _MOST * len(lines):
            continue
        opening = f"{first_word} " if _is_label(first_word) else ""
        closing = _shared(re.findall(r"[$;]?\Z", line)[0] for line in lines)
        if closing and _shared(line[0] for line in lines) == closing:
            opening = closing
        return f"{opening}{{input}}{mark}{{answer}}{closing}"
    if _shared(str(len(line.split())) for line in lines) not in ("", "1"):
        return r"(?P<input>.*) (?P<answer>\S+)"
    return None


def _is_label(word: str) -> bool:
    return bool(re.fullmatch(r"\w+:|<\w+>|\[\w+\]", word))


def _shared(values: Iterable[str]) -> str:
    counts = Counter(values)
    ((value, count),) = counts.most_common(1)
    return value if count >= _MOST * counts.total() else ""
