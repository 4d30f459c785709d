"""A text file's tokens, and the baselines that are counted from them."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jaxattn import Config, InputError
from jaxattn.settings import CodePolicy, expand
from jaxattn.tasks import Text
from jaxattn.tasks.data import corpus, statistics

WORDS = np.random.default_rng(0).choice(["the ", "café ", "cat ", "sat.\n", "on "], 600)
TEXT = "".join(WORDS)
TOKENS = st.lists(st.integers(0, 4), min_size=4, max_size=40).map(np.array)


def read(folder, content=TEXT, **settings):
    (folder / "a.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Text(path=folder / "a.txt", **{"length": 8} | settings)


def spelt(task, ids):
    return [task.vocabulary[token] for token in np.ravel(ids)]


def test_windows_tile_the_text_and_its_end_is_held_out(tmp_path):
    task = read(tmp_path)
    cut = round(0.9 * len(TEXT))
    for side, text in ((False, TEXT[:cut]), (True, TEXT[cut:])):
        windows = task.take(task.side(side), np.arange(task.count(side)))
        size = (len(text) - 1) // 8 * 8
        assert spelt(task, windows.tokens) == list(text[:size])
        assert spelt(task, windows.answer) == list(text[1 : size + 1])


def test_a_file_as_people_save_it_is_the_same_text(tmp_path):
    saved = ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("é", "e\u0301")]
    found = {read(tmp_path, content).data for content in (TEXT, TEXT.encode("utf-16"), *saved)}
    assert len(found) == 1


def test_a_long_file_is_read_in_pieces_as_its_tokenizer_would_read_it_whole(tmp_path, monkeypatch):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=266, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(corpus, "_PIECE", 50)
    task = read(tmp_path, tokenizer=tmp_path)
    assert spelt(task, task.data.encoded.arrays["text"]) == tokenizer.encode(TEXT).tokens
    assert task.describe(task.parse("the café sat")).startswith("the café sat")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (" \n", {}, "is empty"),
        (b"\x00\x01\x02" * 99, {}, "not text|not UTF-8"),
        (TEXT, {"length": 500}, "Lower task.length"),
    ],
    ids=["empty", "binary", "short"],
)
def test_a_file_that_cannot_be_trained_on_is_refused(content, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, **settings).count(held_out=True)


@given(TOKENS, TOKENS)
def test_the_baselines_are_their_formulas(trained, held_out):
    pairs = Counter(pairwise(trained))

    def bigram(before, after):
        continuation = (sum(b == after for _, b in pairs) + 1) / (len(pairs) + 5)
        counts = [count for (first, _), count in pairs.items() if first == before]
        if not counts:
            return continuation
        spare = 0.75 * len(counts) * continuation
        return (max(pairs[before, after] - 0.75, 0) + spare) / sum(counts)

    assert sum(bigram(held_out[0], after) for after in range(5)) == pytest.approx(1)
    unigram = [(sum(trained[1:] == after) + 1) / (len(trained) + 4) for after in held_out[1:]]
    expected = {"unigram": unigram, "bigram": [bigram(*pair) for pair in pairwise(held_out)]}
    counts = statistics.count_pairs(trained, 5)
    losses = statistics.ngram_baselines(counts, held_out[:-1], held_out[1:])["loss"]
    assert losses == pytest.approx({k: -np.mean([*map(math.log, v)]) for k, v in expected.items()})


def test_repeated_windows_are_found_across_chunks(monkeypatch):
    monkeypatch.setattr(statistics, "_CHUNK", 16)
    draws = np.random.default_rng(0)
    tokens = draws.integers(0, 3, 200, np.uint8)
    windows = draws.integers(0, 3, (300, 5), np.uint8)
    expected = [window.tobytes() in tokens.tobytes() for window in windows]
    assert statistics.occur_in(windows, tokens).tolist() == expected and 0 < sum(expected) < 300
    assert statistics.count_pairs(tokens, 3)[1, 2] == Counter(pairwise(tokens))[1, 2]


def test_a_named_text_is_read_again_and_the_other_is_kept(tmp_path):
    held_out = tmp_path / "held_out.txt"
    held_out.write_text("the cat sat. " * 9)
    before = read(tmp_path, held_out_path=held_out)
    held_out.write_text("a dog sat. " * 9)
    expected = read(tmp_path, held_out_path=held_out)
    (tmp_path / "a.txt").write_text("edited, and not named")
    (found,) = expand(
        Config, {"task": before}, {"task.held_out_path": held_out}, CodePolicy()
    ).members
    assert found.task.data == expected.data != before.data
