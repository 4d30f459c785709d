"""Text from the user's files never reaches the terminal as a code that it would obey."""

import itertools
import json
import unicodedata

import pytest
from support import python

import jaxattn
from jaxattn.runtime.display import printable

RED = "\x1b[31m"
SPELT = "\\u001b[31m"
SMALL = {
    "task.answers": "labels",
    "model.layers": 1,
    "model.width": 8,
    "train.steps": 2,
    "evaluate.probes": [],
    "evaluate.locate": False,
}


def controls_in(text):
    controls = {character for character in text if unicodedata.category(character) == "Cc"}
    return controls - {"\n", "\t"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Its labels hold an escape code."""
    rows = ["input,answer"]
    for letters in itertools.product("abcd", repeat=3):
        rows.append(f"{''.join(letters)},{RED}{letters[-1]}")
    path = tmp_path_factory.mktemp("escapes") / "table.csv"
    path.write_text("\n".join(rows))
    return path


@pytest.fixture(scope="module")
def coloured(table):
    return jaxattn.train(table, SMALL, table.parent / RED, progress=False)


def test_every_control_character_is_spelt_out_and_json_keeps_its_value():
    text = "".join(map(chr, range(0x2100)))
    assert not controls_in(printable(text))
    assert "\u202e" not in printable(text)
    assert json.loads(printable(json.dumps(text, ensure_ascii=False))) == text
    assert printable("größer\t数\n") == "größer\t数\n"


def test_tables_sentences_and_errors_spell_out_escape_codes(coloured, command):
    for arguments in [
        ("ask", coloured.path, "abc", "--steps", "2"),
        ("store", coloured.path, "--steps", "1"),
        ("phases", coloured.path / "missing"),
    ]:
        _, out, err = command(*arguments)
        assert SPELT in out + err
        assert not controls_in(out + err)


@pytest.mark.slow
def test_a_whole_run_prints_no_escape_code(table, tmp_path):
    settings = [f"{key}={json.dumps(value)}" for key, value in SMALL.items()]
    done = python("-m", "jaxattn", "run", table, *settings, "--out", tmp_path / RED)
    assert done.returncode == 0, done.stderr
    assert SPELT in done.stdout
    assert not controls_in(done.stdout)
    assert not controls_in(done.stderr)
