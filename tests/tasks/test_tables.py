"""Tables of text, as people save them."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jaxattn import Config, InputError
from jaxattn.settings import CodePolicy, expand
from jaxattn.tasks import Dataset

ROWS = [(f"é {n} b" + " c" * (n % 3), "odd" if n % 2 else "even") for n in range(20)]
CLEAN = "input,answer\n" + "".join(f"{text},{label}\n" for text, label in ROWS)
LINES = "".join(json.dumps({"prompt": text, "label": label}) + "\n" for text, label in ROWS)


def read(folder, content, name="table.csv", **settings):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Dataset(path=path, **settings)


def described(task, sides=(False, True)):
    batches = (task.take(task.side(side), np.arange(task.count(side))) for side in sides)
    return sorted(task.describe(batch[row]) for batch in batches for row in range(len(batch)))


def test_each_row_comes_back_and_is_asked_at_its_last_token(tmp_path):
    task = read(tmp_path, CLEAN)
    assert described(task) == sorted(f"{text} -> {label}" for text, label in ROWS)
    assert (task.count(False), task.count(True), task.outputs) == (16, 4, ["even", "odd"])
    batch = task.subset(16, held_out=False)
    lengths = (batch.tokens != task.padding_token).sum(axis=1)
    np.testing.assert_array_equal(batch.query_positions(), lengths - 1)
    assert set(lengths) == {3, 4, 5}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN.replace(",", ";")),
        ("a.TSV", CLEAN.replace(",", "\t")),
        ("a.csv", CLEAN.replace(",", " , ").replace("input", "Input").replace("answer", "LABEL")),
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", "My data\n\n" + CLEAN.replace("\n", "\n,\n\n")),
        ("a.csv", "sep=;\n" + CLEAN.replace(",", ";")),
        ("a.csv", CLEAN.replace("é", "e\u0301").replace(" b", "\xa0b")),
        ("a.csv", ",answer,input,\n" + "".join(f'0,{b},"{a}",\n' for a, b in ROWS)),
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.ndjson", "\n".join(json.dumps({"X": a.split(), "Y": b}) for a, b in ROWS)),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_file_as_people_save_it_is_the_same_data(name, content, tmp_path):
    assert read(tmp_path, content, name).data == read(tmp_path, CLEAN).data
    assert read(tmp_path, CLEAN.replace("odd", "even", 1)).data != read(tmp_path, CLEAN).data


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "input,answer\n", "no rows"),
        ("a.csv", "a,b\n1,2\n", r"cannot find .* \['a', 'b'\].*task.input_column"),
        ("a.csv", "text,prompt,label\na,b,c\n", "'text' and 'prompt' could each be the input"),
        ("a.csv", CLEAN + "a, b,odd\n", "line 22: this row has 3 cells"),
        ("a.csv", CLEAN + "a b\n", "line 22: this row has 1 cells"),
        ("a.csv", CLEAN + "a b,\n", "line 22: the answer is empty"),
        ("a.csv", CLEAN + '"a b,odd\n', "line 22.*quotes"),
        ("a.csv", CLEAN + CLEAN, "line 22: the header is repeated"),
        ("a.csv", CLEAN + "a " * 5000 + ",odd", "line 22: it has 5,000 tokens"),
        ("a.csv", "input,answer,split\na,b,trian\n", "line 2: the split is 'trian'"),
        ("a.csv", "input,answer,strata.n\na,b,1.5\n", "line 2: strata.n is '1.5'"),
        ("a.jsonl", LINES + "{oops}", "line 21 is not JSON"),
        ("a.jsonl", '{"input": [["a"]], "answer": 1}', "1: the input .* is not text"),
        ("a.jsonl", '{"input": "a", "answer": NaN}', "1: the answer NaN is not text"),
        ("a.xlsx", CLEAN, "Save a spreadsheet as CSV"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_ambiguous_file_or_a_bad_row_is_named(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


def test_columns_with_other_names_can_be_chosen(tmp_path):
    content = CLEAN.replace("input,answer", "The sum,Parity")
    task = read(tmp_path, content, input_column="the sum", answer_column="parity")
    assert task.data == read(tmp_path, CLEAN).data


@pytest.mark.parametrize(("usual", "other"), [("odd", "Odd"), ("1", "1.0")])
def test_one_label_in_two_spellings_is_refused_unless_they_are_meant(usual, other, tmp_path):
    content = CLEAN.replace("odd", usual).replace(f",{usual}", f",{other}", 1)
    with pytest.raises(InputError, match=f"line 5: the answers '{other}' and '{usual}' may be one"):
        read(tmp_path, content)
    assert len(read(tmp_path, content, answers="labels").outputs) == 3


@given(st.lists(st.text("abc", min_size=1, max_size=6), min_size=10, max_size=20, unique=True))
def test_answers_of_any_length_are_predicted_in_turn(tmp_path_factory, words):
    content = "input,answer\n" + "".join(f"{word},{word[::-1]}\n" for word in words)
    task = read(tmp_path_factory.mktemp("rows"), content, answers="sequences")
    assert described(task) == sorted(f"{word} -> {word[::-1]}" for word in words)
    batch = task.subset(20, held_out=False)
    for tokens, answer, mask in zip(batch.tokens, batch.answer, batch.mask, strict=True):
        read_there = [task.vocabulary[token] for token in tokens[-len(mask) :][mask]]
        fed_back = [task.outputs[token] for token in answer[mask][:-1]]
        assert read_there == ["⟨answer⟩", *fed_back]


def test_a_split_is_given_by_a_column_or_a_second_file_or_is_seeded(tmp_path):
    sides = ["Train"] * 15 + ["TEST"] * 5
    marked = "".join(f"{a},{b},{side}\n" for (a, b), side in zip(ROWS, sides, strict=True))
    by_column = read(tmp_path, "input,answer,split\n" + marked)
    assert described(by_column, [True]) == sorted(f"{a} -> {b}" for a, b in ROWS[15:])
    training = "".join(CLEAN.splitlines(keepends=True)[:16])
    second = tmp_path / "test.jsonl"
    second.write_text("".join(LINES.splitlines(keepends=True)[15:]))
    assert read(tmp_path, training, held_out_path=second).data == by_column.data
    with pytest.raises(InputError, match="line 17: its split disagrees with held_out_path"):
        read(tmp_path, "input,answer,split\n" + marked.lower(), held_out_path=second)
    seeded = [described(read(tmp_path, CLEAN, split_seed=seed), [True]) for seed in (0, 0, 1)]
    assert seeded[0] == seeded[1] != seeded[2]


def test_rows_on_both_sides_are_counted_and_are_not_hard(tmp_path):
    rows = [f"{a},{b},train" for a, b in ROWS[:15]] + [f"{a},{b},test" for a, b in ROWS[12:]]
    task = read(tmp_path, "\n".join(["input,answer,split", *rows]))
    assert task.overlap() == 3
    assert task.side(True).are_hard().tolist() == [False] * 3 + [True] * 5


def overridden(task, changes):
    return expand(Config, {"task": task}, changes, CodePolicy()).members[0].task


@pytest.mark.parametrize("answers", ["labels", "sequences"])
@pytest.mark.parametrize("gap", ["", " ", "\n"])
@pytest.mark.parametrize("named", ["path", "held_out_path"])
def test_a_named_file_is_read_again_and_the_other_is_kept(named, gap, answers, tmp_path):
    def write(key, numbers):
        words = [gap.join(f"{number:b}") for number in numbers]
        cells = [
            {"x": word, "y": word[::-1], "strata.n": len(word), "heuristics.same": word}
            for word in words
        ]
        (tmp_path / f"{key}.jsonl").write_text("\n".join(map(json.dumps, cells)))

    settings = {key: tmp_path / f"{key}.jsonl" for key in ("path", "held_out_path")}
    write("path", range(1, 20))
    write("held_out_path", range(20, 30))
    before = Dataset(**settings, answers=answers)
    write(named, range(30, 70))
    expected = Dataset(**settings, answers=answers)
    (other,) = settings.keys() - {named}
    settings[other].unlink()

    found = overridden(before, {f"task.{named}": settings[named]})
    assert found.data == expected.data != before.data
    assert overridden(before, {"task.split_seed": 1}).data == before.data


def test_a_task_given_as_an_override_brings_its_own_data(tmp_path):
    arrays = Dataset(tokens=np.arange(30).reshape(10, 3), answer=np.arange(10) % 2)
    assert overridden(read(tmp_path, CLEAN), {"task": arrays}).data == arrays.data


def test_a_trained_row_is_known_in_a_table_that_is_padded_further(tmp_path):
    task = read(tmp_path, CLEAN)
    longer = read(tmp_path, CLEAN + "é 0 b c c c c,odd\n")
    trained = set(described(task, [False]))
    batch = longer.subset(21, held_out=False)
    expected = [longer.describe(batch[row]) in trained for row in range(len(batch))]
    assert task.are_trained_on(batch).tolist() == expected and 0 < sum(expected) < len(expected)


def test_a_kept_table_needs_no_file_of_its_tokenizer(tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([CLEAN], vocab_size=266, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"held_out_path": tmp_path / "test.csv", "tokenizer": tmp_path / "tokenizer.json"}
    (tmp_path / "test.csv").write_text("input,answer\né 1 1,odd\né 2 2,even\n")
    before = read(tmp_path, CLEAN, **settings)
    (tmp_path / "test.csv").write_text("input,answer\né 3 3,odd\né 4 4,even\n")
    expected = read(tmp_path, CLEAN, **settings)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "table.csv").unlink()
    found = overridden(before, {"task.held_out_path": tmp_path / "test.csv"})
    assert found.data == expected.data != before.data
