"""Reading a set of prompts as it was published."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, suggest
from jaxattn.pretrained.prompts import MAX_PROMPTS, Prompt
from jaxattn.runtime.paths import local_path, read_text
from jaxattn.settings.files import parse_yaml
from jaxattn.tasks.data import records
from jaxattn.tasks.data.columns import columns_named, companions, find_column
from jaxattn.tasks.data.delimited import plain_name

_MOST_YAML_BYTES = 4_000_000
# They count only if no column has the field's own name.
_USUAL_NAMES = {
    "text": "prompt clean clean_prompt clean_text clean_prefix input question sentence prefix",
    "answer": "target completion output attribute clean_answer correct_answer correct target_true "
    "correct_idx",
    "counterfactual": "corrupt corrupted corrupt_prompt corrupted_prompt patch_prefix",
    "counterfactual_answer": "corrupt_answer corrupted_answer patch_answer wrong_answer "
    "incorrect_answer incorrect target_false incorrect_idx",
}
_OF_TOKEN_IDS = re.compile(r".*_(idx|ids?)")
Named = Mapping[str, str]  # The file's own name for some fields.


def read_prompts(
    path: str | os.PathLike, *, fields: Mapping[str, str] | None = None, count: int | None = None
) -> list[Prompt]:
    """Read prompts from a text or YAML file, or from any table that `tasks.Dataset` reads.

    A text file has a prompt on each line. In the others, a prompt is a string, or has the fields of
    a `Prompt` under their usual names, such as `prompt`, `clean`, `corrupted` and `target`. Spaces
    before a text or an answer are kept. An answer under a name such as `correct_idx` is a token id.

    Args:
        path: The file, whose ending says its format.
        fields: The file's own name for any of a `Prompt`'s fields, as in `{"text": "story"}`.
            `context,question` joins two columns, and `answers.0` is the first item of a list.
        count: How many of the first prompts to read. By default all, of which there may be 1,000.

    Returns:
        The prompts, in the order of the file. Blank lines are skipped.

    Raises:
        InputError: If the file cannot be read, is over 100 MB, or has a bad entry, which it names.
    """
    prompts, _ = read_prompts_and_columns(path, fields or {}, count)
    return prompts


def read_prompts_and_columns(
    path: str | os.PathLike, named: Named, count: int | None
) -> tuple[list[Prompt], str]:
    """Return the prompts, and a sentence on the columns that were used and left, if it has any."""
    path = local_path(path)
    for field in named:
        if field not in _USUAL_NAMES:
            hint = suggest(str(field), _USUAL_NAMES)
            raise InputError(f"A prompt has no field '{field}'. {hint}")
    if count is not None and count not in range(1, MAX_PROMPTS + 1):
        raise InputError(f"count must be from 1 to {MAX_PROMPTS:,}, not {count}.")
    found = _records(path, named)
    entries = list(islice(found.rows, count or MAX_PROMPTS + 1))
    if not 1 <= len(entries) <= MAX_PROMPTS:
        hint = " Take its first few with count= (--count)." if entries else ""
        raise InputError(f"{path} must hold a list of 1 to {MAX_PROMPTS:,} prompts.{hint}")
    if found.has_header:
        entries = [(at, _with_answers_listed(entry, named)) for at, entry in entries]
    prompts = [_prompt(f"{path}, {found.unit} {at}", entry, named) for at, entry in entries]
    _, first = entries[0]
    if not isinstance(first, dict):
        return prompts, ""
    return prompts, _describe_columns(list(_with_inner_fields(first, named)), named)


def _records(path: Path, named: Named) -> records.Records:
    recognise = partial(_count_fields, named)
    suffix = records.format_of(path)
    if suffix in (".yaml", ".yml"):
        rows = records.rows_in(parse_yaml(read_text(path, _MOST_YAML_BYTES), str(path)), recognise)
        return records.Records(enumerate(rows, 1), "prompt", len(rows))
    if suffix not in records.BY_ENDING:
        text = records.Text(path)
        if not any(recognise(line.split("\t")) > 1 for line in text.first_filled(1)):
            lines = ((number, line.rstrip()) for number, line in enumerate(text, 1) if line.strip())
            return records.Records(lines, "line", text.most_lines)
    return records.read_records(path, records.Layout(recognise))


def _with_answers_listed(entry: dict[str, str], named: Named) -> dict[str, Any]:
    """A table has no lists, so pandas writes them as text."""
    listed: dict[str, Any] = dict(entry)
    for field in ("answer", "counterfactual_answer"):
        for column in _candidates(field, list(entry), named):
            listed[column] = records.as_list(entry[column].strip()) or entry[column]
    return listed


def _with_inner_fields(entry: dict[str, Any], named: Named) -> dict[str, Any]:
    """Add the nested values that the user has named, as in `edit.prompt`."""
    inner = {}
    for name in ",".join(named.values()).split(","):
        value: Any = entry
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            inner[name] = value
    return entry | inner


def _count_fields(named: Named, header: Sequence[str]) -> int:
    return sum(1 for field in _USUAL_NAMES if _candidates(field, header, named))


def _candidates(field: str, header: Sequence[str], named: Named) -> list[str]:
    """Return the columns that could hold a field, or those of them that the user named."""
    if field in named:
        columns = [find_column(header, name) for name, _ in _parts(named[field], header)]
        return [column for column in columns if column is not None]
    taken = {column for other in named for column in _candidates(other, header, named)}
    free = [column for column in header if column not in taken]
    exact = [column for column in free if plain_name(column) == field]
    return exact or columns_named(free, [f"{field} {_USUAL_NAMES[field]}"])


def _parts(written: str, header: Sequence[str]) -> list[tuple[str, int | None]]:
    """Return each column that is named, with the item of its list if one is chosen."""
    if find_column(header, written):
        return [(written, None)]
    parts: list[tuple[str, int | None]] = []
    for part in written.split(","):
        name, _, item = part.rpartition(".")
        parts.append((name, int(item)) if item.isdecimal() else (part, None))
    return parts


def _describe_columns(header: Sequence[str], named: Named) -> str:
    used = {field: _candidates(field, header, named) for field in _USUAL_NAMES}
    roles = [
        f"the {field} is {' and '.join(map(repr, used[field]))}" for field in used if used[field]
    ]
    left = [name for name in header if name and not any(name in some for some in used.values())]
    return f"Of the columns, {', '.join(roles)}. Left out: {', '.join(map(repr, left)) or 'none'}."


def _prompt(place: str, entry: Any, named: Named) -> Prompt:
    if isinstance(entry, str):
        entry = {"text": entry}
        named = {field: name for field, name in named.items() if field != "text"}
    if not isinstance(entry, dict):
        raise InputError(f'{place}: must be a string, or {{"text": "...", "answer": "..."}}.')
    entry = _with_inner_fields(entry, named)
    header = list(entry)
    values: dict[str, Any] = {}
    for field in _USUAL_NAMES:
        columns = _candidates(field, header, named)
        parts = _parts(named[field], header) if field in named else [(field, None)]
        if len(columns) > len(parts):
            rivals = " and ".join(map(repr, columns))
            choice = _option(field, columns[0])
            raise InputError(f"{place}: {rivals} could each be the {field}. Choose, as {choice}.")
        if len(columns) < len(parts) and (field == "text" or field in named):
            raise InputError(
                f"{place}: cannot find the {field} among {header!r:.200}. Name it with --field "
                f"{field}=NAME (fields=)."
            )
        each = zip(columns, parts, strict=False)
        texts = [_cell(place, field, column, entry[column], item) for column, (_, item) in each]
        values[field] = _joined(texts)
        is_id = field.endswith("answer") and any(map(_OF_TOKEN_IDS.fullmatch, columns))
        if is_id and values[field] and re.fullmatch(r" *\d+(\.0)? *", values[field]):
            values[field] = int(float(values[field]))
    if values["text"] is None:
        raise InputError(f"{place}: the prompt is empty. Fill it in, or delete it.")
    if "text" not in named:
        _require_whole_text(place, entry, named)
    return Prompt(**values)


def _option(field: str, name: str) -> str:
    return f"--field {shlex.quote(f'{field}={name}')}"


def _require_whole_text(place: str, entry: Mapping[str, Any], named: Named) -> None:
    header = list(entry)
    used = {column for field in _USUAL_NAMES for column in _candidates(field, header, named)}
    left = [column for column in header if column not in used and entry[column]]
    wanted = companions(left)
    wanted = [column for column in wanted if isinstance(entry[column], str)]
    if wanted:
        (text,) = _candidates("text", header, named)
        whole = ",".join(column for column in header if column in (text, *wanted))
        raise InputError(
            f"{place}: {wanted[0]!r} would be left out, but it is usually part of a prompt. To use "
            f"it, add {_option('text', whole)}. To leave it, add {_option('text', text)}."
        )


def _cell(place: str, field: str, column: str, value: Any, item: int | None) -> str:
    if isinstance(value, list) and value:
        if (item is None and len(value) > 1) or (item or 0) >= len(value):
            raise InputError(
                f"{place}: '{column}' lists {len(value)} texts, and a prompt takes one. To take "
                f"the first, add {_option(field, f'{column}.0')}."
            )
        value = value[item or 0]
    if type(value) in (int, float):  # From Parquet.
        value = str(value)
    if not isinstance(value, str | None):
        raise InputError(f"{place}: '{column}' must be text, not {value!r:.60}.")
    return (value or "").replace("\xa0", " ")  # As pasted from a web page.


def _joined(texts: Sequence[str]) -> str | None:
    """Put a space between two texts, unless they have one."""
    joined = ""
    for text in filter(None, texts):
        if joined and not joined[-1].isspace() and not text[0].isspace():
            joined += " "
        joined += text
    return joined or None
