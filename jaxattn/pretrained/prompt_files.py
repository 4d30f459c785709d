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
    for field in named.keys() - _USUAL_NAMES.keys():
        raise InputError(f"A prompt has no field '{field}'. {suggest(str(field), _USUAL_NAMES)}")
    if count is not None and count not in range(1, MAX_PROMPTS + 1):
        raise InputError(f"count must be from 1 to {MAX_PROMPTS:,}, not {count}.")
    entries = list(islice(_entries(path, named), count or MAX_PROMPTS + 1))
    if not 1 <= len(entries) <= MAX_PROMPTS:
        hint = " Take its first few with count= (--count)." if entries else ""
        raise InputError(f"{path} must hold a list of 1 to {MAX_PROMPTS:,} prompts.{hint}")
    return [_prompt(place, entry, named) for place, entry in entries]


def _entries(path: Path, named: Mapping[str, str]) -> Entries:
    kind = path.suffix.lower()
    if kind in (".xlsx", ".xls", ".parquet", ".arrow", ".pkl", ".gz", ".zip"):
        raise InputError(f"{path} is not text. Save it as CSV or JSON Lines.")
    text = read_text(path, _MOST_YAML_BYTES if kind in (".yaml", ".yml") else _MOST_BYTES)
    text = text.replace("\xa0", " ")  # As pasted from a web page.
    if "\0" in text:
        raise InputError(f"{path} is not a list of prompts. Save it as text, one on each line.")
    lines = (
        (f"{path}, line {number}", line.rstrip())
        for number, line in enumerate(io.StringIO(text, newline=None), 1)
        if line.strip()
    )
    if kind in (".csv", ".tsv"):
        return _rows(path, text, named)
    if kind in (".yaml", ".yml"):
        return _items(path, parse_yaml(text, str(path)))
    if kind == ".json":
        try:
            return _items(path, json.loads(text, parse_int=str, parse_float=str))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":  # That is JSON Lines under the wrong name.
                raise _not_json(f"{path}, line {error.lineno}", error) from None
        except RecursionError as error:
            raise _not_json(str(path), error) from None
    return _json_lines(lines) if kind in (".json", ".jsonl", ".ndjson") else lines


def _json_lines(lines: Entries) -> Entries:
    for place, line in lines:
        try:
            yield place, json.loads(line, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError) as error:
            raise _not_json(place, error) from None


def _not_json(place: str, error: Exception) -> InputError:
    return InputError(f"{place} is not JSON ({getattr(error, 'msg', 'it nests too deeply')}).")


def _items(path: Path, content: Any) -> Entries:
    if isinstance(content, dict):
        content = next((content[key] for key in _LISTS if key in content), [content])
    listed = content if isinstance(content, list) else []
    return ((f"{path}, prompt {number}", entry) for number, entry in enumerate(listed, 1))


def _rows(path: Path, text: str, named: Mapping[str, str]) -> Entries:
    def recognise(cells: Sequence[str]) -> int:
        return sum(bool(_candidates(field, cells, named)) for field in _USUAL_NAMES)

    records = read_delimited(path, text, recognise, strip=False)
    for _, header in islice(records, 1):
        for place, cells in records:
            if recognise(header[len(cells) :]):
                raise InputError(f"{place}: this row lacks cells that the header has. Add them.")
            yield place, dict(zip(header, cells, strict=False))


def _candidates(field: str, keys: Sequence[str], named: Mapping[str, str]) -> list[str]:
    own = [key for key in keys if plain_name(key) == plain_name(named.get(field, field))]
    if own or field in named:
        return own
    usual = {field, *_USUAL_NAMES[field].split()} - set(map(plain_name, named.values()))
    return [key for key in keys if plain_name(key).removesuffix("s") in usual]


def _prompt(place: str, entry: Any, named: Mapping[str, str]) -> Prompt:
    entry = {named.get("text", "text"): entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict):
        raise InputError(f'{place}: must be a string, or {{"text": "...", "answer": "..."}}.')
    found: dict[str, Any] = {}
    for field in _USUAL_NAMES:
        keys = _candidates(field, list(entry), named)
        hint = f"--field {field}=NAME (fields=)"
        if len(keys) > 1:
            rivals = " and ".join(map(repr, keys))
            raise InputError(f"{place}: {rivals} could each be the {field}. Choose with {hint}.")
        if not keys and (field == "text" or field in named):
            raise InputError(
                f"{place}: cannot find the {field} among {list(entry)!r:.200}. Name it with {hint}."
            )
        found[field] = _text(place, keys[0], entry[keys[0]]) if keys else None
    if found["text"] is None:
        raise InputError(f"{place}: the prompt is empty. Fill it in, or delete it.")
    return Prompt(**found)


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
