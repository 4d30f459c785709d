"""The tasks `modular` and `recall`, against plain readings of their text."""

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.tasks import Modular, Recall


@pytest.mark.parametrize(
    ("operation", "work"),
    [("add", int.__add__), ("subtract", int.__sub__), ("multiply", int.__mul__)],
)
def test_the_two_sides_of_a_modular_table_make_up_all_of_it(operation, work):
    task = Modular(modulus=7, operation=operation, train_share=0.3)
    sides = [task.subset(99, held_out=side) for side in (False, True)]
    texts = sorted(task.describe(side[row]) for side in sides for row in range(len(side)))
    assert texts == [f"{a} {b} = -> {work(a, b) % 7}" for a in range(7) for b in range(7)]
    assert len(sides[0]) == 15 and task.overlap() == 0


def test_recall_and_its_counterfactuals_ask_for_the_label_after_the_item():
    task = Recall(pairs=3)
    keys = jax.random.split(jax.random.key(0), 100)
    batch = task.batch(keys[0], 100)
    others = jax.device_get(jax.vmap(task.counterfactuals)(batch, keys))
    for examples in (jax.device_get(batch), *others.values()):
        for row in range(100):
            *pairs, query, _, answer = task.describe(examples[row]).split()
            assert len(set(pairs)) == 6 and pairs[pairs.index(query) + 1] == answer
    assert all((other.answer != batch.answer[:, 0]).all() for other in others.values())
    targets = jax.vmap(task.roles)(batch)["target"]
    np.testing.assert_array_equal(batch.tokens[targets], batch.answer[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("task", [Modular(modulus=7), Recall()], ids=lambda task: task.name)
def test_the_task_keeps_the_contract(task):
    assert jaxattn.check_task(task) is None
