"""Two heads that solve Recall together, as weights of the usual transformer."""

import numpy as np

from jaxattn.model import Model, Signature, Transformer
from jaxattn.positions import APE
from jaxattn.tasks import Recall
from jaxattn.theory.checks import require_task

_MARGIN = 30.0
_ANSWER_LOGIT = 10.0
_NOISE = 0.01  # The scale of the weights of the two heads that do no work.
WIRING = frozenset({("embedding", "L0H0.value"), ("L0H0", "L1H1.key"), ("L1H1", "readout")})


def induction_circuit(task: Recall) -> Model:
    """Build a model whose wiring is known, on which to try a method that traces circuits.

    Head 0 of layer 0 copies the previous token. Head 1 of layer 1 finds the position where that is
    the queried item, and answers with the token there. The other two heads have small random
    weights. So a change of the items goes from the `embedding` to `L0H0.value`, from `L0H0` to
    `L1H1.key`, and from `L1H1` to the `readout`. After Elhage et al. (2021); the weights are ours.

    Args:
        task: The `Recall` task to solve.

    Returns:
        A two-layer `Transformer` with its weights, with absolute positions and no norm.
    """
    require_task(task, Recall)
    size = len(task.vocabulary)
    length = 2 * task.pairs + 1
    width = 2 * size + length + task.labels
    noise = np.random.default_rng(0)
    # The residual stream has a subspace for each of these.
    ends = np.cumsum([size, size, length])
    token, before, position, answer = np.split(np.eye(width), ends, axis=1)

    def padded(subspace: np.ndarray) -> np.ndarray:
        return subspace @ np.eye(subspace.shape[1], size)

    def layer(
        head: int, query: np.ndarray, key: np.ndarray, value: np.ndarray, output: np.ndarray
    ) -> dict:
        """Wire one head to these subspaces, and leave the other as noise."""
        kernels = _NOISE * noise.normal(size=(4, width, 2, size))
        kernels[0, :, head] = _MARGIN * size**0.5 * padded(query)
        kernels[1, :, head] = padded(key)
        kernels[2, :, head] = padded(value)
        kernels[3, :, head] = padded(output)
        flat = kernels.astype(np.float32).reshape(4, width, -1)
        attention = {
            "query": {"kernel": flat[0]},
            "key": {"kernel": flat[1]},
            "value": {"kernel": flat[2]},
            "output": {"kernel": flat[3].T},
        }
        return {"attention": attention}

    previous_position = position @ np.eye(length, k=-1)
    # The first position has no previous token and copies its own, so it must not match.
    previous_token = before - position[:, :1]
    params = {
        "tokens": {"embedding": np.float32(token.T)},
        "position": {"table": np.float32(position.T)},
        "layer_0": layer(head=0, query=previous_position, key=position, value=token, output=before),
        "layer_1": layer(head=1, query=token, key=previous_token, value=token, output=answer),
        "readout": {"kernel": np.float32(_ANSWER_LOGIT * answer)},
    }
    architecture = Transformer(
        layers=2,
        heads=2,
        width=width,
        query_key_width=size,
        value_width=size,
        norm="none",
        position=APE(),
    )
    signature = Signature(vocabulary_size=size, output_size=task.labels, token_shape=(length,))
    return Model(architecture, signature, params)
