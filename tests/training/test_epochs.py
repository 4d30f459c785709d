"""The order in which training visits a finite set."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import jaxattn
from jaxattn.tasks import Modular
from jaxattn.training.step.batches import training_batch
from jaxattn.training.step.epochs import rows_at

KEY = jax.random.key(0)


def rows(steps, batch, count):
    at_steps = jax.vmap(partial(rows_at, KEY, batch=batch, count=count))
    return np.ravel(at_steps(jnp.asarray(steps)))


@pytest.mark.parametrize(("batch", "count"), [(4, 12), (5, 13), (30, 7), (3, 1)])
def test_each_epoch_has_each_row_once(batch, count):
    epochs = rows(np.arange(1, count + 1), batch, count).reshape(batch, count)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(count), (batch, 1)))
    assert count == 1 or len(np.unique(epochs, axis=0)) > 0.9 * batch


def test_each_pair_of_rows_is_as_likely_to_open_an_epoch():
    first, second = rows(np.arange(1, 6001), 6, 6).reshape(-1, 6).T[:2]
    _, counts = np.unique(6 * first + second, return_counts=True)
    assert len(counts) == 30 and chisquare(counts).pvalue > 0.001


def test_epochs_stay_whole_once_more_rows_were_seen_than_32_bits_can_count():
    step, batch, count = 9_999_999, 1000, 77
    skipped = -(step - 1) * batch % count
    epochs = rows([step], batch, count)[skipped:][: 11 * count].reshape(11, count)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(count), (11, 1)))


def test_a_batch_of_all_is_each_training_example_once():
    task = Modular(modulus=7)
    batch = training_batch(jaxattn.Config(task=task, train={"batch": "all"}).filled(), jnp.int32(5))
    seen, held_out = ({*map(tuple, one.tokens.tolist())} for one in (batch, task.side(True)))
    assert len(batch) == len(seen) == 24 and len(seen | held_out) == 49


def test_an_endless_task_has_no_batch_of_all(tmp_path):
    with pytest.raises(jaxattn.InputError, match="needs a finite set"):
        jaxattn.train({"task": "index", "train.batch": "all"}, out=tmp_path, progress=False)
