"""Examples as arrays, from Python and from an .npz file."""

import numpy as np
import pytest

from jaxattn import InputError
from jaxattn.tasks import Dataset

TOKENS = np.random.default_rng(0).integers(1, 9, (40, 5))
ANSWER = TOKENS[:, 0]


def test_a_file_and_arrays_of_any_integer_type_are_the_same_data(tmp_path):
    extras = {"strata.size": TOKENS[:, 1] % 2, "heuristics.last": TOKENS[:, -1]}
    held_out = np.arange(40) >= 30
    np.savez(tmp_path / "a.npz", tokens=TOKENS, answer=ANSWER, held_out=held_out, **extras)
    task = Dataset(
        tokens=TOKENS.astype(np.int8),
        answer=ANSWER.tolist(),
        held_out=held_out,
        strata={"size": extras["strata.size"]},
        heuristics={"last": extras["heuristics.last"]},
    )
    assert task.data == Dataset(path=tmp_path / "a.npz").data and task.strata == {"size": [0, 1]}
    np.testing.assert_array_equal(task.side(True).tokens, TOKENS[30:])
    np.testing.assert_array_equal(task.side(True).are_hard(), (TOKENS[:, -1] != ANSWER)[30:])


def test_a_mask_over_the_tokens_puts_the_question_at_the_last_real_one():
    lengths = np.arange(40) % 3 + 3
    is_real = np.arange(5) < lengths[:, None]
    task = Dataset(tokens=TOKENS * is_real, answer=ANSWER, mask=is_real, held_out=lengths == 4)
    batch = task.side(False)
    np.testing.assert_array_equal(batch.query_positions(), lengths[lengths != 4] - 1)
    np.testing.assert_array_equal(batch.answer[batch.mask], ANSWER[lengths != 4])
    assert task.padding_token == 0


def test_an_answer_that_is_nearly_always_right_counts_as_a_shortcut():
    task = Dataset(tokens=TOKENS, answer=np.arange(40) % 10 == 0, held_out=np.arange(40) < 20)
    assert task.chance == 0.9 and task.side(True).are_hard().sum() == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": TOKENS / 1}, "must hold integers"),
        ({"tokens": [[1, 2], [3]]}, "differ in length"),
        ({"tokens": ANSWER}, r"shape \(example, position\)"),
        ({"answer": ANSWER[1:]}, "one row for each example"),
        ({"answer": np.where(ANSWER > 4, -100, ANSWER)}, "holds -100.*give a `mask`"),
        ({"answer": np.ones((40, 6), int)}, "one value for each example"),
        ({"held_out": np.arange(40)}, "true or false"),
        ({"mask": TOKENS > 7}, "is all false"),
        ({"vocabulary": ["a", "b"]}, "Ids must be from 0 to 1"),
        ({"path": "a.npz"}, "Drop one"),
    ],
)
def test_bad_arrays_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Dataset(**{"tokens": TOKENS, "answer": ANSWER} | changes)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"tokens": np.array([{}]), "answer": ANSWER}, "never loaded"),
        ({"tokens": TOKENS, "answers": ANSWER}, "'answers' has no meaning.*'answer'"),
        ({"tokens": TOKENS}, "`answer` is missing"),
    ],
)
def test_a_bad_file_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        Dataset(path=tmp_path / "a.npz")
