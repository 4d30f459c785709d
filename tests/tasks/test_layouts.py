"""Files in the layouts of published data sets: read at once, or by the mend that is spelt out."""

import gzip
import itertools
import json
import re
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxattn import Config, InputError
from jaxattn.pretrained import Prompt, read_prompts
from jaxattn.pretrained.export.files import _tokenizer_settings
from jaxattn.runs.sources import read_source
from jaxattn.settings import CodePolicy, expand
from jaxattn.settings.files import read_assignments
from jaxattn.tasks import Dataset
from jaxattn.tasks.data import records, tables
from jaxattn.tasks.data.tokenizing import build_tokenizer

WORDS = ["owl", "elk", "yak", "cod"]
INPUTS = [" ".join(words) for n in (2, 3) for words in itertools.product(WORDS, repeat=n)]
PAIRS = [(text, " ".join(text.upper().split()[::-1])) for text in INPUTS]
RECORDS = [{"input": text, "target": answer} for text, answer in PAIRS]
FRAME = pd.DataFrame(RECORDS)
EXPECTED = sorted(f"{text} -> {answer}" for text, answer in PAIRS)
SETTING = r"'task\.[^']*'|task\.\w+=\S*[^\s.]"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def lines(template, pairs=PAIRS):
    return "".join(template.format(*pair) + "\n" for pair in pairs)


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def task_of(name, *words):
    """The task of `jaxattn run NAME WORDS`."""
    overrides = read_assignments(words)
    source = read_source(name, overrides)
    return expand(Config, source.written, overrides, CodePolicy()).members[0].task


def mended(name, *words):
    """The task of the second command, which has the first settings that the refusal spells out."""
    with pytest.raises(InputError) as refusal:
        task_of(name, *words)
    mend = re.search(rf"(?:[aA]dd|with) ((?:{SETTING})(?: (?:{SETTING}))*)", str(refusal.value))
    return task_of(name, *words, *shlex.split(mend[1]))


def described(task, sides=(False, True)):
    batches = [task.subset(10**6, held_out=side) for side in sides]
    return sorted(task.describe(batch[row]) for batch in batches for row in range(len(batch)))


def tokens_of(task, text):
    return [task.vocabulary[token] for token in task.parse(text).tokens]


AT_ONCE = {
    "list.json": json.dumps(RECORDS, indent=1),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": json_lines(RECORDS),
    "within.json": json.dumps({"canary": "a b", "examples": RECORDS}),
    "by_name.json": json.dumps({f"example{n}": row for n, row in enumerate(RECORDS)}),
    "by_column.json": json.dumps(FRAME.to_dict("list")),
    "pandas.json": FRAME.to_json(),
    "pandas_split.json": FRAME.to_json(orient="split"),
    "a.jsonl.gz": gzip.compress(json_lines(RECORDS).encode()),
    "a.CSV.gz": gzip.compress(FRAME.to_csv().encode()),
    "a.parquet": FRAME.to_parquet(),
    "lists.parquet": FRAME.map(str.split).to_parquet(),
    "lists.csv": FRAME.map(str.split).to_csv(index=False),
    "arrays.csv": FRAME.map(lambda text: np.array(text.split())).to_csv(index=False),
    "a.dev": FRAME.to_csv(sep="\t", index=False),
    "b.dev": json_lines(RECORDS),
    "tuples.csv": FRAME.map(lambda text: tuple(text.split())).to_csv(index=False),
    "scalars.csv": FRAME.map(lambda text: list(np.array(text.split()))).to_csv(index=False),
    "header.txt": FRAME.to_csv(sep="\t", index=False),
    "lines.txt": json_lines(RECORDS),
    "described.json": json.dumps({"task": "backwards", "seed": 0, "examples": RECORDS}),
    "short_rows.csv": "input,answer,note\n" + lines("{},{}"),
}


@pytest.mark.parametrize("name", AT_ONCE)
def test_a_layout_that_leaves_no_doubt_is_read_at_once(name):
    write({name: AT_ONCE[name]})
    assert described(task_of(name)) == EXPECTED


BY_A_MEND = {
    "marked.txt": {"marked.txt": lines("IN: {} OUT: {}")},
    "arrows.txt": {"arrows.txt": lines("{} -> {}")},
    "bars.txt": {"bars.txt": lines("{} ||| {}")},
    "unnamed.csv": {"unnamed.csv": pd.DataFrame(PAIRS).to_csv()},
    "arrows.train": {"arrows.train": lines("{} -> {}")},
    "tabs.txt": {"tabs.txt": lines("{}\t{}\tplain")},
    "a.tsv": {"a.tsv": lines("{}\t{}\tplain")},
    "a.csv": {"a.csv": lines("{},{}")},
    "last.tsv": {"last.tsv": "".join(f"{n}\t{a}\t{b}\n" for n, (a, b) in enumerate(PAIRS))},
    "a.train": {"a.train": lines("{}\t{}")},
    "a.src": {"a.src": lines("{}"), "a.tgt": lines("{1}") + "\n"},
    "src-a.txt": {"src-a.txt": lines("{}"), "tgt-a.txt": lines("{1}")},
    "named.csv": {"named.csv": "id,The animals,Backwards\n" + lines("7,{},{}")},
    "pairs.json": {"pairs.json": json.dumps(PAIRS)},
    "nested.json": {
        "nested.json": json.dumps(
            {
                f"example{n}": {"shown": {"question": "a", "answer": "b"}, "test": row}
                for n, row in enumerate({"question": a, "answer": b} for a, b in PAIRS)
            }
        )
    },
}


@pytest.mark.parametrize("name", BY_A_MEND)
def test_a_doubt_is_refused_with_the_setting_that_settles_it(name):
    write(BY_A_MEND[name])
    assert described(mended(name)) == EXPECTED


def test_running_text_and_settings_are_not_taken_for_examples():
    prose = "".join(f"The {a} met the {b.lower()}, and so on.\nIt rained.\n" for a, b in PAIRS)
    write({"a.txt": prose, "b.txt": lines("{} -> {}"), "c.json": '{"task": {"name": "index"}}'})
    assert task_of("a.txt").name == task_of("b.txt", "task.name=text").name == "text"
    assert task_of("c.json").name == "index"


def test_a_line_that_can_be_cut_in_two_ways_is_refused():
    write({"a.txt": lines("{}=b={}")})
    with pytest.raises(InputError, match=r"line 1: .* in two ways") as refusal:
        task_of("a.txt", "task.line={input}={answer}")
    (mend,) = shlex.split(re.search(r"'task\.line=.*'", str(refusal.value))[0])
    assert described(task_of("a.txt", mend)) == sorted(f"{a}=b -> {b}" for a, b in PAIRS)


@pytest.mark.parametrize("other", ["context", "sentence", "option1", "setting"])
def test_a_column_that_the_answer_needs_is_not_dropped(other):
    rows = [{other: a, "question": "which is first", "answer": a.split()[0]} for a, _ in PAIRS]
    write({"a.jsonl": json_lines(rows)})
    task = mended("a.jsonl")
    assert described(task) == sorted(f"{a} | which is first -> {a.split()[0]}" for a, _ in PAIRS)
    assert tokens_of(task, "owl elk | first") == ["owl", "elk", "⟨and⟩", "first"]


@pytest.mark.parametrize(
    "header", ["x,y,result", "x,y,z", "a,b,label", "premise,hypothesis,label", ""]
)
def test_two_operands_are_both_input(header):
    sums = [(a, b, (a + b) % 7) for a in range(7) for b in range(7)]
    write({"a.csv": f"{header}\n" + lines("{},{},{}", sums)})
    assert described(mended("a.csv")) == sorted(f"{a} | {b} -> {c}" for a, b, c in sums)


def test_other_columns_are_named_and_kept_but_change_nothing():
    kinds = [f"{len(text.split())} animals" for text in INPUTS]
    write({"a.csv": FRAME.assign(kind=kinds, note=INPUTS).to_csv(), "b.csv": FRAME.to_csv()})
    task = task_of("a.csv")
    assert "Left out of training: 'kind', 'note'" in task.describe_data()
    assert task.data == task_of("b.csv").data
    batch = task.subset(16, held_out=True, seed=3)
    notes = task.columns_of(task.places(16, held_out=True, seed=3), held_out=True)["note"]
    assert notes == [task.describe(batch[row]).partition(" -> ")[0] for row in range(16)]


def test_strata_may_be_names_and_heuristics_may_be_spelt_freely():
    columns = {"strata.kind": ["pair"] * 16 + ["longer"] * 64, "heuristics.first word!": "OWL"}
    write({"a.csv": FRAME.assign(**columns).to_csv()})
    task = task_of("a.csv")
    assert task.level_names == {"kind": ["longer", "pair"]}
    assert list(task.side(True).heuristics) == ["first_word"]
    assert sum(task.side(side).strata["kind"].sum() for side in (False, True)) == 16


@pytest.mark.parametrize(
    "settings", [(), (r"task.tokenizer=<[^>]+>",), (r"task.tokenizer=[^>]+>",)]
)
def test_glued_tags_are_tokens(settings):
    rows = [{"input_text": f"<n_{n}><k_{n % 3}>", "target_text": f"<n_{n % 4}>"} for n in range(40)]
    write({"a.jsonl": json_lines(rows)})
    task = task_of("a.jsonl", *settings)
    assert tokens_of(task, "<n_12><k_0>") == ["<n_12>", "<k_0>", "⟨answer⟩"]
    assert "<n_12><k_0> -> <n_0>" in described(task)
    exported, _ = _tokenizer_settings(task, [])
    ids = build_tokenizer(json.dumps(exported), "").encode("<n_12><k_0>⟨answer⟩").ids
    assert ids == task.parse("<n_12><k_0>").tokens.tolist()
    with pytest.raises(InputError, match="leaves out '<k_0>'"):
        task_of("a.jsonl", r"task.tokenizer=<n_\d+>")


def test_answers_that_are_new_in_the_held_out_file_are_written_from_their_characters():
    def sums(numbers):
        return "input,answer\n" + "".join(f"{a}+{b},{a + b}\n" for a in numbers for b in numbers)

    write({"a.csv": sums(range(20)), "b.csv": sums(range(100, 110))})
    assert len(task_of("a.csv").outputs) == 39
    assert task_of("a.csv", "task.held_out_path=b.csv").outputs == [*"0123456789", "⟨end⟩"]


def test_large_numbers_between_spaces_are_not_made_labels():
    write({"a.csv": "input,answer\n" + "".join(f"{n} + {n},{2 * n}\n" for n in range(200))})
    assert mended("a.csv").outputs == [*"0123456789", "⟨end⟩"]


@pytest.mark.parametrize("settings", [(), ("task.tokenizer=characters",), ("task.answers=labels",)])
def test_a_held_out_file_without_labels_is_refused(settings):
    rows = [{"text": text, "label": n % 2} for n, text in enumerate(INPUTS)]
    write({"a.jsonl": json_lines(rows), "b.jsonl": json_lines([{"text": "owl", "label": -1}] * 9)})
    with pytest.raises(InputError, match=r"b.jsonl, line 1: no answer of the set test occurs"):
        task_of("a.jsonl", "task.held_out_path=b.jsonl", *settings)


def test_held_out_answers_are_found_beside_their_inputs():
    for name, pairs in {"train": PAIRS[:60], "test": PAIRS[60:]}.items():
        write({f"{name}.en": lines("{}", pairs), f"{name}.de": lines("{1}", pairs)})
    settings = "task.answer_path=train.de", "task.held_out_path=test.en"
    assert described(task_of("train.en", *settings), [True]) == sorted(
        f"{a} -> {b}" for a, b in PAIRS[60:]
    )
    write({"train.de": lines("{1}", PAIRS[:59])})
    with pytest.raises(InputError, match=r"has 60 lines and train.de 59"):
        task_of("train.en", *settings)


@pytest.mark.parametrize("column", ["split", "fold"])
def test_each_value_of_a_split_column_is_a_set(column):
    splits = ["train"] * 50 + ["dev"] * 10 + ["gen"] * 20
    by_split = {"train": RECORDS[:50], "dev": RECORDS[50:60], "gen": RECORDS[60:]}
    write({"a.csv": FRAME.assign(**{column: splits}).to_csv(), "a.json": json.dumps(by_split)})
    assert "The sets are dev (10), gen (20)." in task_of("a.csv").describe_data()
    assert task_of("a.json").data == task_of("a.csv").data


def test_stray_quotes_between_tabs_are_text_and_paired_ones_are_not():
    texts = ['"owl elk', "yak cod", 'cod owl"', '"owl" elk', *INPUTS[20:40]]
    rows = [(text, n % 2) for n, text in enumerate(texts)]
    quoted = pd.DataFrame(rows, columns=["text", "label"]).to_csv(sep="\t", index=False)
    write({"a.tsv": "text\tlabel\n" + lines("{}\t{}", rows), "b.tsv": quoted})
    assert described(task_of("a.tsv")) == sorted(f"{a} -> {b}" for a, b in rows)
    assert task_of("b.tsv").data == task_of("a.tsv").data
    write(
        {
            "c.tsv": "text\tlabel\tnote\n"
            + lines("{}\t{}\tn", rows[:-1])
            + lines("{}\t{}", rows[-1:])
        }
    )
    assert task_of("c.tsv").data == task_of("a.tsv").data
    write({"a.csv": "text,label\n" + lines("{},{}", rows[:3])})
    with pytest.raises(InputError, match="line 2: a quote begins a cell and does not end it"):
        task_of("a.csv")


def test_the_empty_string_is_an_example_and_a_missing_input_is_not():
    rows = [("".join(bits), n % 2) for n in range(5) for bits in itertools.product("01", repeat=n)]
    write({"a.csv": "input,label\n" + lines("{},{}", rows)})
    task = task_of("a.csv")
    assert described(task) == sorted(f"{a} -> {b}" for a, b in rows)
    assert tokens_of(task, "") == ["⟨answer⟩"]
    write({"a.jsonl": json_lines([*RECORDS, {"target": "OWL"}])})
    with pytest.raises(InputError, match="line 81: the input is missing"):
        task_of("a.jsonl")


def test_a_list_is_cut_into_its_items_beside_characters():
    write({"a.jsonl": json_lines({"x": f"{n}+1", "y": [n, n + 1]} for n in range(10, 30))})
    task = task_of("a.jsonl")
    assert task.outputs == [str(n) for n in range(10, 31)] and "12+1 -> 12 13" in described(task)


def test_a_stratum_keeps_its_numbers_under_another_held_out_file():
    for name, kinds in {"a": ["mid", "zed"], "b": ["mid"] * 2, "c": ["6-10", "zed"]}.items():
        write({f"{name}.csv": FRAME.assign(**{"strata.kind": kinds * 40}).to_csv()})
    before = task_of("a.csv", "task.held_out_path=b.csv")
    sweep = expand(Config, {"task": before}, {"task.held_out_path": "c.csv"}, CodePolicy())
    assert sweep.members[0].task.level_names == {"kind": ["mid", "zed", "6-10"]}


def test_brackets_and_long_numbers_are_kept_as_written():
    rows = [("[" * n + "]" * m, 10**25 + n) for n in range(1, 5) for m in range(1, 5)]
    write({"a.jsonl": json_lines({"x": a, "y": b} for a, b in rows)})
    assert described(task_of("a.jsonl")) == sorted(f"{a} -> {b}" for a, b in rows)


def test_a_file_past_a_limit_is_refused(monkeypatch):
    write({"a.csv.gz": gzip.compress(FRAME.to_csv().encode()), "a.parquet": FRAME.to_parquet()})
    monkeypatch.setattr(tables, "MOST_ROWS", 50)
    with pytest.raises(InputError, match="over 50 rows"):
        task_of("a.parquet")
    monkeypatch.setattr(records, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over 1,000 bytes"):
        task_of("a.csv.gz")


@pytest.mark.slow
def test_a_short_row_costs_so_little_memory_that_the_most_fit_in_2_gb():
    def peak(rows):
        cells = np.random.default_rng(0).integers(97, 107, (rows, 8), dtype=np.uint8)
        cells[:, 5] = ord(",")
        cells[:, 7] = ord("\n")
        write({"a.csv": b"input,answer\n" + cells.tobytes()})
        tracemalloc.start()
        Dataset(path="a.csv").describe_data()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert (peak(200_000) - peak(100_000)) / 100_000 * tables.MOST_ROWS < 1.8e9


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tab", "prefix\tanswer\nThe owls\t are\n", Prompt("The owls", " are")),
        ("a.txt", "prefix\tanswer\nThe owls\t are\n", Prompt("The owls", " are")),
        ("a.csv", 'clean, answer\n"An owl, an",  elk\n', Prompt("An owl, an", " elk")),
        ("a.csv", "clean,answers\nOwls are,['birds']\n", Prompt("Owls are", "birds")),
        ("a.csv", "clean,correct_idx,incorrect_idx\nA,47,5\n", Prompt("A", 47, None, 5)),
        ("a.jsonl.gz", gzip.compress(b'{"text": "A", "answer": 47}'), Prompt("A", "47")),
        ("a.json", '{"prompts": ["A"], "answers": ["[1]"]}', Prompt("A", "[1]")),
        ("a.parquet", FRAME[:1].to_parquet(), Prompt("owl owl", "OWL OWL")),
    ],
    ids=range(8),
)
def test_prompts_come_through_the_same_reader(name, content, expected):
    write({name: content})
    assert read_prompts(name) == [expected]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"context": "It is in a jar.", "question": "In a"}, Prompt("It is in a jar. In a")),
        ({"text": "Owls are", "answers": "['birds', 'wise']"}, Prompt("Owls are", "birds")),
    ],
)
def test_a_doubt_in_prompts_is_refused_with_the_field_that_settles_it(row, expected):
    write({"a.csv": pd.DataFrame([row]).to_csv()})
    with pytest.raises(InputError) as refusal:
        read_prompts("a.csv")
    field, name = re.search(r"--field (\w+)=(\S*\w)", str(refusal.value)).groups()
    assert read_prompts("a.csv", fields={field: name}) == [expected]
