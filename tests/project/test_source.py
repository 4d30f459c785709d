"""The shape of the source, and the words that a stranger meets in it."""

import doctest
import importlib
import inspect
import pydoc
import re
import runpy

import pytest
from support import ROOT

import jaxattn

SOURCES = sorted((ROOT / "jaxattn").rglob("*.py"))
PUBLIC = ["", ".positions", ".tasks", ".probes", ".theory", ".pretrained", ".report"]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def public_things():
    for suffix in PUBLIC:
        module = importlib.import_module(f"jaxattn{suffix}")
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                yield name, thing, thing.__doc__
            for key, member in vars(thing).items() if inspect.isclass(thing) else ():
                is_method = inspect.isfunction(member) or isinstance(member, classmethod | property)
                if is_method and not key.startswith(("_", "tree_", "setup", "model_")):
                    yield f"{name}.{key}", getattr(thing, key), inspect.getdoc(getattr(thing, key))


def test_every_public_name_has_a_docstring_that_names_its_arguments():
    faults = []
    for name, thing, docstring in public_things():
        is_callable = inspect.isfunction(thing) or inspect.ismethod(thing)
        arguments = set(inspect.signature(thing).parameters) - {"self"} if is_callable else ()
        unnamed = [one for one in arguments if not re.search(rf"\b{one}\b", docstring or "")]
        if not docstring or unnamed:
            faults.append((name, unnamed))
    assert faults == []


def test_the_settings_page_is_made_of_the_settings_own_descriptions():
    script = runpy.run_path(str(ROOT / "scripts" / "tables" / "settings.py"))
    page = script["PAGE"].read_text()
    assert script["rewritten"](page) == page, "Run scripts/tables/settings.py."
    assert {*script["CONTRACTS"], "config", "train", "checkpoint", "evaluate", "phases"} <= {
        match[2] for match in script["TABLES"].finditer(page)
    }


def test_help_shows_each_setting_of_a_class_with_those_that_it_inherits():
    class Mine(jaxattn.Penalty):
        """Mine.

        Attributes:
            layer: The layer
                to read.
        """

        layer: int = 0

    assert Mine.model_fields["layer"].description == "The layer to read."
    assert "weight: The factor on the penalty's value." in pydoc.plaintext.document(Mine)
    assert "temperature: How the pairs" in pydoc.plaintext.document(jaxattn.probes.Scores)


@pytest.mark.slow
@pytest.mark.parametrize("path", [p for p in SOURCES if ">>>" in p.read_text()], ids=module_name)
def test_the_examples_in_docstrings_run(path, tmp_path, monkeypatch, unchecked_types):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(
        importlib.import_module(module_name(path)), globs={"__name__": "__main__"}
    )
    assert tried and not failed
