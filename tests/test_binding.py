import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import jaxattn
from jaxattn.tasks import Binding


def draw(task, count, held_out=False):
    return jax.device_get(
        jax.jit(lambda key: task.batch(key, count, held_out=held_out))(jax.random.key(0))
    )


def interpret(text):
    """The answer and the depth, from the text alone."""
    *lines, query = text.partition(":")[0].split()
    state = {}
    for line in lines:
        left, right = line.split("=")
        assert left != right
        state[left] = (int(right), 1) if right.isdigit() else (state[right][0], state[right][1] + 1)
    return state[query[1]]


@pytest.mark.parametrize(
    "task",
    [Binding(), Binding(lines=16, variables=26, depth=4), Binding(lines=5, reassign=False)],
    ids=repr,
)
@pytest.mark.parametrize("held_out", [False, True])
def test_answers_and_depths_agree_with_an_interpreter(task, held_out):
    batch = draw(task, 3000, held_out)
    texts = [task.describe(batch[index]) for index in range(3000)]
    answers, depths = np.array([interpret(text) for text in texts]).T
    np.testing.assert_array_equal(batch.answer[:, 0], answers)
    np.testing.assert_array_equal(batch.strata["depth"], depths)
    assert chisquare(np.bincount(depths)[1:]).pvalue > 1e-3 and depths.max() == task.depth
    assert chisquare(np.bincount(answers)).pvalue > 1e-3
    for line in (1, 2):
        rights = [text.split()[line - 1][2] for text in texts]
        expected = [int(right) if right.isdigit() else jaxattn.ABSTAIN for right in rights]
        np.testing.assert_array_equal(batch.heuristics[f"line_{line}"][:, 0], expected)
    repeats = any(
        len({line[0] for line in text.split()[: task.lines]}) < task.lines for text in texts
    )
    assert repeats == task.reassign


def test_held_out_programs_are_never_training_programs():
    task = Binding(lines=2, variables=3, depth=2)  # Few enough to see every one.
    training, held_out = (
        {row.tobytes() for row in draw(task, 60_000, flag).tokens[:, :-1]} for flag in (False, True)
    )
    assert len(held_out) == 3 * (3 * 10 + 2)
    assert len(training) == 9 * len(held_out)
    assert not training & held_out


def test_lines_follow_the_stated_distribution():
    task = Binding(lines=3, variables=26, depth=1, constant_probability=0.3, reassign=False)
    rights = draw(task, 20_000).tokens[:, 1:3, 1]
    assert (rights < 10).mean() == pytest.approx(0.3, abs=0.01)

    # After `a=5 b=a`, line 3 reads b with weight 2 ** 3 against a's 1.
    batch = draw(Binding(lines=3, variables=26, depth=3, reassign=False), 40_000)
    left, right = batch.tokens[batch.strata["depth"] == 1].transpose(2, 1, 0)
    chained = (right[1] >= 10) & (right[2] >= 10)
    assert (right[2] == left[1] - 26)[chained].mean() == pytest.approx(8 / 9, abs=0.015)


def test_a_depth_that_cannot_be_drawn_is_an_error():
    with pytest.raises(jaxattn.InputError, match="have no answer"):
        jaxattn.check_task(Binding(lines=8, depth=8, constant_probability=0.9), examples=32)
