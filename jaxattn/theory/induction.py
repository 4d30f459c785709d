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
    token, before, place, answer = np.split(np.eye(width), np.cumsum([size, size, length]), axis=1)

    def layer(head: int, *wires: np.ndarray) -> dict:
        query, key, value, output = (one @ np.eye(one.shape[1], size) for one in wires)
        kernels = _NOISE * noise.normal(size=(4, width, 2, size))
        kernels[:, :, head] = _MARGIN * size**0.5 * query, key, value, output
        *inputs, written = kernels.astype(np.float32).reshape(4, width, -1)
        named = zip(("query", "key", "value", "output"), (*inputs, written.T), strict=True)
        return {"attention": {name: {"kernel": kernel} for name, kernel in named}}

    # The first position has no previous token and copies its own, so it must not match.
    previous = before - place[:, :1]
    params = {
        "tokens": {"embedding": np.float32(token.T)},
        "position": {"table": np.float32(place.T)},
        "layer_0": layer(0, place @ np.eye(length, k=-1), place, token, before),
        "layer_1": layer(1, token, previous, token, answer),
        "readout": {"kernel": np.float32(_ANSWER_LOGIT * answer)},
    }
    sizes: dict = {"width": width, "query_key_width": size, "value_width": size}
    architecture = Transformer(layers=2, heads=2, norm="none", position=APE(), **sizes)
    return Model(architecture, Signature(size, task.labels, (length,)), params)
