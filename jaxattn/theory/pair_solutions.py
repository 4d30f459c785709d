"""Three exact solutions of the pair task, which hold its table in three different places."""

import jax
import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag

from jaxattn.errors import InputError, suggest
from jaxattn.model import Model, PairBlock, Params, Signature
from jaxattn.probes.pairs import SOLUTIONS, Solution
from jaxattn.tasks import CategoryPairs
from jaxattn.theory.checks import require_task


def pair_solution(task: CategoryPairs, held_in: Solution) -> Model:
    """Build a model that solves the category pair task exactly, with its table in a chosen place.

    The model is a `PairBlock`, which has a query-key matrix W and a value matrix v. In the table
    below, diag(P, R) has the block P for categories and R for positions. Q is the task's table, D
    picks the previous position, and K is 4 max|Q|.

        held_in     W            v                  the MLP
        mlp         diag(0, D)   diag(2 I, 0)       has a unit for each pair of categories
        query_key   diag(Q, 0)   diag(0, D^T / K)   reads the one position feature above 1/2
        value       diag(0, D)   diag(Q^T / K, 0)   reads the one category feature above 1/2

    After Shin and Matzinger (arXiv 2501.11765); the formulas are ours.

    Args:
        task: The `CategoryPairs` task to solve.
        held_in: Which weights hold the table: `mlp`, `query_key` or `value`.

    Returns:
        A `PairBlock` without softmax or norm, with its weights.
    """
    require_task(task, CategoryPairs)
    if not isinstance(held_in, str) or held_in not in SOLUTIONS:
        raise InputError(f"Unknown solution '{held_in}'. {suggest(str(held_in), SOLUTIONS)}")
    table = task.table.astype(float)
    count = task.categories
    size = len(task.vocabulary)
    previous = np.eye(task.length, k=1)
    gain = 4 * np.abs(table).max()
    no_categories = np.zeros_like(table)
    no_positions = np.zeros_like(previous)

    if held_in == "query_key":
        query_key = block_diag(table, no_positions)
        value = block_diag(no_categories, previous.T / gain)
        mlp = _read_the_active_feature(np.eye(size)[count:], gain)
    elif held_in == "value":
        query_key = block_diag(no_categories, previous)
        value = block_diag(table.T / gain, no_positions)
        mlp = _read_the_active_feature(np.eye(size)[:count], gain)
    else:
        query_key = block_diag(no_categories, previous)
        value = block_diag(2 * np.eye(count), no_positions)
        mlp = _a_unit_for_each_pair(table, np.eye(size)[:count])

    params = {"query_key": query_key, "value": value, **mlp}
    architecture = PairBlock(mlp_width=len(mlp["mlp_in"]["bias"]), norm="none")
    signature = Signature(vocabulary_size=size, output_size=1, token_shape=(task.length, 2))
    return Model(architecture, signature, jax.tree.map(np.float32, params))


def _mlp(rows: np.ndarray, thresholds: np.ndarray, weights: np.ndarray, offset: float) -> Params:
    """Return the parameters that compute `weights . relu(rows x - thresholds) + offset`."""
    return {
        "mlp_in": {"kernel": rows.T, "bias": -thresholds},
        "readout": {"kernel": weights[:, None], "bias": np.array([offset])},
    }


def _read_the_active_feature(rows: Float[np.ndarray, "unit feature"], gain: float) -> Params:
    """Build an MLP that recovers the target from the one feature that is above 1/2.

    Attention has added target / gain to the feature that was 1, and little to the rest.
    """
    units = len(rows)
    return _mlp(
        rows, thresholds=np.full(units, 0.5), weights=np.full(units, gain), offset=-gain / 2
    )


def _a_unit_for_each_pair(
    table: Float[np.ndarray, "category category"], categories: Float[np.ndarray, "category feature"]
) -> Params:
    """Build an MLP that looks the target up, with a hidden unit for each pair of categories.

    Its input holds 2 at the previous category, plus 1 at the current one.
    """
    same = np.eye(len(table), dtype=bool)
    previous = categories[:, None]
    current = categories[None]
    rows = np.where(same[..., None], previous, 2 * previous + current)
    # When a category repeats, every other unit of its row fires at 2, which its own takes back.
    weights = table - same * 2 * np.sum(table * ~same, axis=1, keepdims=True)
    return _mlp(
        rows.reshape(table.size, -1),
        thresholds=np.where(same, 2.0, 4.0).ravel(),
        weights=weights.ravel(),
        offset=0.0,
    )
