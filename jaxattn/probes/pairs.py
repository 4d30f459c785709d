"""Which of the three hand-built solutions of the pair task a model resembles."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model, PairBlock
from jaxattn.probes.behaviour import answer_logits
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import CategoryPairs, Task
from jaxattn.tasks.losses import example_losses

Solution = Literal["mlp", "query_key", "value"]
SOLUTIONS: tuple[Solution, ...] = ("mlp", "query_key", "value")
_MATRICES = ("query_key", "value")
_KINDS = ("categories", "positions")


class PairSolution(Probe):
    """Measure which of the three hand-built solutions of the pair task a `PairBlock` resembles.

    The query-key matrix W and the value matrix v each have four blocks, since their rows and
    columns are either categories or positions. The harm of a part is the rise in the loss when it
    is zeroed, with the loss capped at 1. There are two routes to the answer, each as strong as the
    less harmful of its two parts. The route by position has W's position block, and all that v
    reads from categories. The route by category has W's category block, and all that v reads from
    positions. The results are:

    - `table_in_value`: the share of v's category block that the transposed table explains, once a
      constant and the identity are taken out.
    - `resemblance`: a number from 0 to 1 for each `solution`, which sum to at most 1. That of
      `query_key` is the route by category. The route by position is split between `value` and `mlp`
      by `table_in_value`. Each model from `jaxattn.theory.pair_solution` scores 1 for itself.
    - `block_norm` and `block_ablation_loss`: for each of the eight blocks, its norm, and the loss
      with it zeroed.
    """

    name = "pair_solution"
    examples: PositiveInt | None = 256

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if not (isinstance(model.architecture, PairBlock) and isinstance(task, CategoryPairs)):
            raise InputError("pair_solution needs the task `pairs` and the model `pair_block`.")
        params = model.params
        query_key = params["query_key"] * model.architecture.allowed(model.signature)
        matrices = jnp.stack([query_key, params["value"]])

        def loss_without(is_zeroed: Array) -> Float[Array, ""]:
            new_matrices = dict(zip(_MATRICES, matrices * ~is_zeroed, strict=True))
            logits = answer_logits(model.with_params(params | new_matrices), examples)
            return example_losses(task, logits, examples).mean()

        is_position = np.arange(len(query_key)) >= task.categories
        kinds = np.stack([~is_position, is_position])
        # blocks[matrix, rows, columns] marks one block within the stacked matrices.
        blocks = np.einsum("mn,ri,cj->mrcnij", np.eye(2, dtype=bool), kinds, kinds)
        value_reads = blocks[1].any(axis=0)
        each_block = blocks.reshape(8, *matrices.shape)
        nothing = np.zeros(matrices.shape, bool)
        cuts = [*each_block, *value_reads, nothing]
        losses = jax.lax.map(loss_without, np.stack(cuts))

        # Beyond the loss of answering with the mean, which is 1, a model is no more broken.
        harm = jnp.maximum(jnp.minimum(losses, 1) - losses[-1], 0)
        by_block = harm[:8].reshape(2, 2, 2)
        by_read = harm[8:10]
        finds_position = jnp.minimum(by_block[0, 1, 1], by_read[0])
        compares_categories = jnp.minimum(by_block[0, 0, 0], by_read[1])
        category_block = matrices[1, : task.categories, : task.categories]
        in_value = _share_explained(category_block, task.table.T)
        routes = [finds_position * (1 - in_value), compares_categories, finds_position * in_value]
        resemblance = jnp.stack(routes) / jnp.maximum(finds_position + compares_categories, 1)

        axes = ["matrix", "rows", "columns"]
        labels = {"matrix": _MATRICES, "rows": _KINDS, "columns": _KINDS}
        squares = jnp.einsum("mrcnij,nij->mrc", blocks.astype(np.float32), matrices**2)
        return {
            "resemblance": Labelled(resemblance, ["solution"], {"solution": SOLUTIONS}),
            "block_norm": Labelled(jnp.sqrt(squares), axes, labels),
            "block_ablation_loss": Labelled(losses[:8].reshape(2, 2, 2), axes, labels),
            "table_in_value": in_value,
        }


def _share_explained(
    block: Float[Array, "category category"], table: Float[np.ndarray, "category category"]
) -> Float[Array, ""]:
    """Return the table's share of the block's power, without a constant and the identity."""
    constant = np.ones(table.size)
    identity = np.eye(len(table)).ravel()
    design = np.stack([constant, identity, table.ravel()], axis=1)
    basis = np.linalg.qr(design, mode="complete").Q.astype(np.float32)
    powers = (block.ravel() @ basis) ** 2
    return powers[2] / (powers[2:].sum() + 1e-6 * powers.sum() + 1e-30)
