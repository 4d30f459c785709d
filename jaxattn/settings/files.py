"""Reading YAML and JSON. Scalars stay text, to be converted by each setting's declared type.

YAML's own guesses are unsafe here: it reads `1e-3` as text, `010` as 8 and `no` as false.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxattn.errors import InputError
from jaxattn.runtime.paths import read_text

MAX_FILE_BYTES = 256_000
MAX_VALUES = 50_000  # Counted after aliases are expanded.
MAX_DEPTH = 20


def read_file(path: Path) -> dict[str, Any]:
    """The nested settings in a YAML or JSON file."""
    text = read_text(path, MAX_FILE_BYTES).replace("\xa0", " ")  # As pasted from a web page.
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON allows tabs between values; YAML does not.
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. `jaxattn presets binding` prints an example.")
    return settings


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Command-line `KEY=VALUE` words. Each value is read as YAML."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals and value):
            raise InputError(f"'{assignment}' is not KEY=VALUE, as in train.steps=200.")
        if key in settings:
            raise InputError(f"{key} is given twice. Keep one.")
        has_hash = re.match(r"[^\"'\[{].*\s#", value)  # YAML would drop the rest as a comment.
        settings[key] = value if has_hash else parse_yaml(value, key)
    return settings


def parse_yaml(text: str, source: str) -> Any:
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
    return None if node is None else _Expander(source).expand(node, depth=0)


class _Expander:
    """Turns YAML nodes into plain data, within the limits on size."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.values = 0

    def expand(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise self._refusal(node, f"expands past {limits}. Check its aliases")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise self._refusal(node, f"the tag {node.tag} is not supported. Write plain values")
        if isinstance(node, yaml.SequenceNode):
            self._check_commas(node.value)
            return [self.expand(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        return None if node.tag.endswith(":null") else self._text(node)

    def _text(self, node: yaml.Node) -> str:
        """JSON escapes an emoji as two halves, which YAML leaves apart."""
        try:
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._refusal(node, f"{node.value!a:.80} holds half of a character") from None

    def _check_commas(self, items: Sequence[yaml.Node]) -> None:
        """A comma inside a number, as in 1,000 or 0,5, cuts it into two items of a list."""
        pairs = [pair for pair in itertools.pairwise(items) if all(map(_is_scalar, pair))]
        unspaced = [pair for pair in pairs if pair[1].start_mark.index - pair[0].end_mark.index < 2]
        for first, second in unspaced:
            number = f"{first.value},{second.value}"
            reason = (
                f"the comma in {number} makes two values of it. Write numbers as in 1000 or 0.5, "
                "and put a space after each comma between values"
            )
            has_leading_zero = re.fullmatch(r"-?\d{1,3},0\d+", number)
            could_be_one = re.fullmatch(r"-?(\d{1,3},\d{3}|0,\d+)", number)
            others_are_spaced = len(unspaced) < len(pairs)
            if has_leading_zero or (could_be_one and others_are_spaced):
                raise self._refusal(first, reason)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for (_, value_node), (key_node, _) in itertools.pairwise(node.value):
            self._check_commas([value_node, key_node])
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._refusal(key_node, "a key must be a plain name")
            key = self._text(key_node).lower()
            value = self.expand(value_node, depth)
            if key in own:
                raise self._refusal(key_node, f"'{key}' is given twice. Keep one")
            if key != "<<":
                own[key] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    raise self._refusal(key_node, "only a mapping can be merged with <<")
                merged = part | merged
        return merged | own

    def _refusal(self, node: yaml.Node, reason: str) -> InputError:
        return InputError(f"{self.source}, line {node.start_mark.line + 1}: {reason}.")


def _is_scalar(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode)
