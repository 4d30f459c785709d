"""A setting's description is its entry under `Attributes:` in the docstring of its class."""

import inspect
import re
import textwrap

import pydantic

_SECTION = re.compile(r"^Attributes:\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def describe_fields(kind: type[pydantic.BaseModel]) -> None:
    """Give each field its description, and list the inherited ones where `help` will show them."""
    own = _entries(kind)
    docstring = inspect.cleandoc(kind.__doc__ or "")
    known = {name: text for base in kind.__mro__[::-1] for name, text in _entries(base).items()}
    inherited = []
    for name, field in kind.model_fields.items():
        field.description = known.get(name, field.description)
        if field.description and name not in own:
            entry = f"    {name}: {field.description}"
            inherited.append(textwrap.fill(entry, 96, subsequent_indent=" " * 8))
    if inherited:
        kind.__doc__ = "\n".join([docstring, "", "Further settings:", *inherited])


def _entries(kind: type) -> dict[str, str]:
    sections = _SECTION.findall(inspect.cleandoc(kind.__doc__ or ""))
    return {name: " ".join(text.split()) for one in sections for name, text in _ENTRY.findall(one)}
