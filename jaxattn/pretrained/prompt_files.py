"""Reading a set of prompts as it was published."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, suggest
from jaxattn.pretrained.prompts import MAX_PROMPTS, Prompt
from jaxattn.runtime.paths import local_path, read_text
from jaxattn.settings.files import parse_yaml
from jaxattn.tasks.data.delimited import plain_name, read_delimited

Entries = Iterator[tuple[str, Any]]  # Each with its place in the file.
_MOST_BYTES = 100_000_000
_MOST_YAML_BYTES = 4_000_000
# A field's own name comes first, and settles any doubt.
_USUAL_NAMES = {
    "text": "prompt clean clean_prompt clean_text clean_prefix input question sentence prefix",
    "answer": "target completion output attribute clean_answer correct_answer correct target_true",
    "counterfactual": "corrupt corrupted corrupt_prompt corrupted_prompt patch_prefix",
    "counterfactual_answer": "corrupt_answer corrupted_answer patch_answer wrong_answer "
    "incorrect_answer incorrect target_false",
}
_LISTS = ("prompts", "data", "examples", "rows")


def read_prompts(
    path: str | os.PathLike, *, fields: Mapping[str, str] | None = None, count: int | None = None
) -> list[Prompt]:
    """Read prompts from a text, CSV, TSV, JSON, JSON Lines or YAML file.

    A text file has a prompt on each line. In the others, a prompt is a string, or has the fields of
    a `Prompt` under their usual names, such as `prompt`, `clean`, `corrupted` and `target`. Other
    fields are ignored. Spaces before a text or an answer are kept.

    Args:
        path: The file, whose ending says its format.
        fields: The file's own name for any of a `Prompt`'s fields, as in `{"text": "story"}`.
        count: How many of the first prompts to read. By default all, of which there may be 1,000.

    Returns:
        The prompts, in the order of the file. Blank lines are skipped.

    Raises:
        InputError: If the file cannot be read, is over 100 MB, or has a bad entry, which it names.
    """
    path = local_path(path)
    named = dict(fields or {})
    for field in named:
        if field not in _USUAL_NAMES:
            hint = suggest(str(field), _USUAL_NAMES)
            raise InputError(f"A prompt has no field '{field}'. {hint}")
    if count is not None and count not in range(1, MAX_PROMPTS + 1):
        raise InputError(f"count must be from 1 to {MAX_PROMPTS:,}, not {count}.")
    entries = list(islice(_entries(path, named), count or MAX_PROMPTS + 1))
    if not 1 <= len(entries) <= MAX_PROMPTS:
        hint = " Take its first few with count= (--count)." if entries else ""
        raise InputError(f"{path} must hold a list of 1 to {MAX_PROMPTS:,} prompts.{hint}")
    return [_prompt(place, entry, named) for place, entry in entries]


def _entries(path: Path, named: Mapping[str, str]) -> Entries:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".parquet", ".arrow", ".pkl", ".gz", ".zip"):
        raise InputError(f"{path} is not text. Save it as CSV or JSON Lines.")
    is_yaml = suffix in (".yaml", ".yml")
    text = read_text(path, _MOST_YAML_BYTES if is_yaml else _MOST_BYTES)
    text = text.replace("\xa0", " ")  # As pasted from a web page.
    if "\0" in text:
        raise InputError(f"{path} is not a list of prompts. Save it as text, one on each line.")
    if is_yaml:
        return _items(path, parse_yaml(text, str(path)))
    if suffix in (".csv", ".tsv"):
        return _rows(path, text, named)
    if suffix == ".json":
        return _json(path, text)
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(path, text)
    return _lines(path, text)


def _lines(path: Path, text: str) -> Entries:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield f"{path}, line {number}", line.rstrip()


def _json(path: Path, text: str) -> Entries:
    try:
        content = json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # That is JSON Lines under the wrong name.
            return _json_lines(path, text)
        raise _not_json(f"{path}, line {error.lineno}", error) from None
    except RecursionError as error:
        raise _not_json(str(path), error) from None
    return _items(path, content)


def _json_lines(path: Path, text: str) -> Entries:
    for place, line in _lines(path, text):
        try:
            yield place, json.loads(line, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError) as error:
            raise _not_json(place, error) from None


def _not_json(place: str, error: Exception) -> InputError:
    reason = error.msg if isinstance(error, json.JSONDecodeError) else "it nests too deeply"
    return InputError(f"{place} is not JSON ({reason}).")


def _items(path: Path, content: Any) -> Entries:
    """Yield the items of a list. A mapping holds one under a usual key, or is itself a prompt."""
    if isinstance(content, dict):
        keys = [key for key in _LISTS if key in content]
        content = content[keys[0]] if keys else [content]
    if isinstance(content, list):
        for number, entry in enumerate(content, 1):
            yield f"{path}, prompt {number}", entry


def _rows(path: Path, text: str, named: Mapping[str, str]) -> Entries:
    def recognise(cells: Sequence[str]) -> int:
        return sum(1 for field in _USUAL_NAMES if _candidates(field, cells, named))

    records = read_delimited(path, text, recognise, strip=False)
    first_record = next(records, None)
    if first_record is None:
        return
    _, header = first_record
    for place, cells in records:
        missing_columns = header[len(cells) :]
        if recognise(missing_columns):
            raise InputError(f"{place}: this row lacks cells that the header has. Add them.")
        yield place, dict(zip(header, cells, strict=False))


def _candidates(field: str, keys: Sequence[str], named: Mapping[str, str]) -> list[str]:
    """Return the keys that could hold a field of the prompt."""
    wanted = plain_name(named.get(field, field))
    exact = [key for key in keys if plain_name(key) == wanted]
    if exact or field in named:
        return exact
    taken = {plain_name(name) for name in named.values()}
    usual = {field, *_USUAL_NAMES[field].split()} - taken
    return [key for key in keys if plain_name(key).removesuffix("s") in usual]


def _prompt(place: str, entry: Any, named: Mapping[str, str]) -> Prompt:
    if isinstance(entry, str):
        entry = {named.get("text", "text"): entry}
    if not isinstance(entry, dict):
        raise InputError(f'{place}: must be a string, or {{"text": "...", "answer": "..."}}.')
    texts: dict[str, Any] = {}
    for field in _USUAL_NAMES:
        keys = _candidates(field, list(entry), named)
        hint = f"--field {field}=NAME (fields=)"
        if len(keys) > 1:
            rivals = " and ".join(map(repr, keys))
            raise InputError(f"{place}: {rivals} could each be the {field}. Choose with {hint}.")
        if keys:
            texts[field] = _text(place, keys[0], entry[keys[0]])
        elif field == "text" or field in named:
            raise InputError(
                f"{place}: cannot find the {field} among {list(entry)!r:.200}. Name it with {hint}."
            )
    if texts["text"] is None:
        raise InputError(f"{place}: the prompt is empty. Fill it in, or delete it.")
    return Prompt(**texts)


def _text(place: str, key: str, value: Any) -> str | None:
    if isinstance(value, list) and value:
        if len(value) > 1:
            raise InputError(
                f"{place}: '{key}' lists {len(value)} texts, and a prompt takes one. Keep one, or "
                "write a prompt for each."
            )
        value = value[0]
    if not isinstance(value, str | None):
        raise InputError(f"{place}: '{key}' must be text, not {value!r:.60}.")
    return value or None
