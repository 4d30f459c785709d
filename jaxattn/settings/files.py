"""Reading YAML and JSON. Scalars stay text, to be converted by each setting's declared type.

YAML's own guesses are unsafe here: it reads `1e-3` as text, `010` as 8 and `no` as false.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxattn.errors import InputError
from jaxattn.runtime.paths import read_text

MAX_FILE_BYTES = 256_000
MAX_VALUES = 50_000  # Counted after aliases are expanded.
MAX_DEPTH = 20
_PATTERN_KEYS = ("task.line", "task.tokenizer")  # Their braces and colons are not YAML's.


def read_file(path: Path) -> dict[str, Any]:
    """Read the nested settings in a YAML or JSON file."""
    text = read_text(path, MAX_FILE_BYTES).replace("\xa0", " ")  # As pasted from a web page.
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON allows tabs between values; YAML does not.
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. `jaxattn presets binding` prints an example.")
    return settings


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read the command line's `KEY=VALUE` words. Each value is read as YAML."""
    settings = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        key = key.strip()
        value = value.strip()
        if not key or not value:
            raise InputError(f"'{assignment}' is not KEY=VALUE, as in train.steps=200.")
        if key in settings:
            raise InputError(f"{key} is given twice. Keep one.")
        has_hash = re.match(r"[^\"'\[{].*\s#", value)  # YAML would drop the rest as a comment.
        is_pattern = key.lower() in _PATTERN_KEYS and value[0] not in "\"'" and value != "null"
        settings[key] = value if has_hash or is_pattern else parse_yaml(value, key)
    return settings


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML into lists, dicts, strings and None. Errors name the text as `source`."""
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        problem = str(error.problem)
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here. Use spaces"
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{source}, line {line}: {problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{source} nests deeper than {MAX_DEPTH} levels.") from None
    if node is None:
        return None
    return _expand(node, source, depth=0, counter=itertools.count(1))


def _expand(node: yaml.Node, source: str, depth: int, counter: Iterator[int]) -> Any:
    """Turn a node into plain data. `counter` numbers the values of the whole document."""
    if next(counter) > MAX_VALUES or depth > MAX_DEPTH:
        limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
        raise _error_at(node, source, f"expands past {limits}. Check its aliases")
    if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
        raise _error_at(node, source, f"the tag {node.tag} is not supported. Write plain values")
    if isinstance(node, yaml.SequenceNode):
        _check_commas(node.value, source)
        return [_expand(item, source, depth + 1, counter) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _expand_mapping(node, source, depth + 1, counter)
    if node.tag.endswith(":null"):
        return None
    return _text(node, source)


def _expand_mapping(
    node: yaml.MappingNode, source: str, depth: int, counter: Iterator[int]
) -> dict[str, Any]:
    for (_, value_node), (next_key_node, _) in itertools.pairwise(node.value):
        _check_commas([value_node, next_key_node], source)

    merged: dict[str, Any] = {}
    entries: dict[str, Any] = {}
    for key_node, value_node in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise _error_at(key_node, source, "a key must be a plain name")
        key = _text(key_node, source).lower()
        value = _expand(value_node, source, depth, counter)
        if key in entries:
            raise _error_at(key_node, source, f"'{key}' is given twice. Keep one")
        if key != "<<":
            entries[key] = value
            continue
        mappings = value if isinstance(value, list) else [value]
        for mapping in mappings:
            if not isinstance(mapping, dict):
                raise _error_at(key_node, source, "only a mapping can be merged with <<")
            merged = mapping | merged
    return merged | entries


def _text(node: yaml.Node, source: str) -> str:
    # JSON escapes an emoji as two halves, which YAML leaves apart.
    try:
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise _error_at(node, source, f"{node.value!a:.80} holds half of a character") from None


def _check_commas(items: Sequence[yaml.Node], source: str) -> None:
    """Refuse a comma inside a number, as in 1,000 or 0,5, which cuts it into two items."""
    unspaced = []
    others_are_spaced = False
    for first, second in itertools.pairwise(items):
        if not isinstance(first, yaml.ScalarNode) or not isinstance(second, yaml.ScalarNode):
            continue
        if second.start_mark.index - first.end_mark.index < 2:
            unspaced.append((first, second))
        else:
            others_are_spaced = True

    for first, second in unspaced:
        number = f"{first.value},{second.value}"
        has_leading_zero = re.fullmatch(r"-?\d{1,3},0\d+", number)
        could_be_one_number = re.fullmatch(r"-?(\d{1,3},\d{3}|0,\d+)", number)
        if has_leading_zero or (could_be_one_number and others_are_spaced):
            reason = (
                f"the comma in {number} makes two values of it. Write numbers as in 1000 or 0.5, "
                "and put a space after each comma between values"
            )
            raise _error_at(first, source, reason)


def _error_at(node: yaml.Node, source: str, reason: str) -> InputError:
    return InputError(f"{source}, line {node.start_mark.line + 1}: {reason}.")
