"""Heads that solve Index, Retrieval and Partial induction, as weights of the usual transformer."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxattn.errors import InputError
from jaxattn.model import Model, Signature, Transformer
from jaxattn.positions import RoPE
from jaxattn.tasks import Index, PartialInduction, Retrieval
from jaxattn.theory.checks import require_angle, require_task

_MARGIN = 30.0  # The right key's lead in logits, which leaves the others e^-30 of the attention.


def index_head(task: Index, angle: float | None = None) -> Model:
    """Build a model with one positional head that solves the Index task without training.

    The head has one RoPE plane. All tokens have the same key, so only position matters. The query
    for position j gives slot t the logit `b cos((j - t) angle)`, where b is large enough that slot
    j leads all others by 30. After Urrutia et al. (arXiv 2511.11579); the weights are ours.

    Args:
        task: The `Index` task to solve.
        angle: The plane's angle in radians per token, above 0 and at most 2 pi / n, for n tokens
            before the query. By default it is pi / n.

    Returns:
        A one-layer `Transformer` with its weights, without a norm or a residual connection.

    Example:
        >>> import jax
        >>> from jaxattn.tasks import Index
        >>> from jaxattn.theory import index_head
        >>> task = Index(length=4, symbols=8)
        >>> model = index_head(task)
        >>> logits, activations = jax.jit(model)(task.parse("s3 s0 s7 s5 @2"))
        >>> task.outputs[logits[-1].argmax()]
        's7'
    """
    require_task(task, Index)
    length = task.length + task.extra_tokens
    angle = _angle_or_default(angle, max_angle=2 * np.pi / length)
    sharpness = _MARGIN / (1 - np.cos(angle))
    offsets = np.arange(task.length) - task.length
    keys = np.ones((len(task.vocabulary), 1), complex)
    queries = np.zeros_like(keys)
    queries[task.symbols :, 0] = sharpness * np.exp(1j * offsets * angle)
    return _one_head(task, queries, keys, angles=[angle], token_shape=(length + 1,))


def retrieval_head(task: Retrieval) -> Model:
    """Build a model with one symbolic head that solves the Retrieval task without training.

    The head has one RoPE plane, which does not turn, so only content matters. The K symbols lie w =
    2 pi / K apart on a circle. The query for symbol s gives a slot with symbol s_t the logit
    `b cos((s_t - s) w)`, where b is large enough that the match leads all others by 30. After
    Urrutia et al. (arXiv 2511.11579); the weights are ours.

    Args:
        task: The `Retrieval` task to solve.

    Returns:
        A one-layer `Transformer` with its weights, without a norm or a residual connection.
    """
    require_task(task, Retrieval)
    queries, keys = _symbol_plane(task, _MARGIN)
    length = task.length + task.extra_tokens
    return _one_head(task, queries, keys, angles=[0.0], token_shape=(length + 1, 2))


def partial_induction_head(task: PartialInduction, angle: float | None = None) -> Model:
    """Build a model with one head that solves the Partial induction task without training.

    The head has two RoPE planes. The first is that of `retrieval_head`, and finds the slots that
    hold the queried symbol. The second adds `b2 cos((n - t) angle)` to the logit of slot t, for the
    query at n, and so prefers the latest of them. After Urrutia et al. (arXiv 2511.11579); the
    weights are ours.

    Args:
        task: The `PartialInduction` task to solve. The head solves a `Retrieval` task too.
        angle: The second plane's angle in radians per token, above 0 and at most pi / n, for n
            tokens before the query. By default it is half of that.

    Returns:
        A one-layer `Transformer` with its weights, without a norm or a residual connection.
    """
    if not isinstance(task, Retrieval):  # The head solves plain Retrieval too.
        require_task(task, PartialInduction)
    length = task.length + task.extra_tokens
    angle = _angle_or_default(angle, max_angle=np.pi / length)
    recency = _MARGIN / (1 - np.cos(angle))
    # A mismatch must cost more than the second plane can ever give, which is 2 * b2.
    queries, keys = _symbol_plane(task, 2 * recency + _MARGIN)
    queries = np.hstack([queries, recency * (queries != 0)])
    keys = np.hstack([keys, keys != 0])
    return _one_head(task, queries, keys, angles=[0.0, angle], token_shape=(length + 1, 2))


def _angle_or_default(angle: Any, max_angle: float) -> float:
    if angle is None:
        return max_angle / 2
    require_angle(angle)
    if not 0 < angle <= max_angle:
        raise InputError(
            f"At this length the head needs an angle above 0 and up to {max_angle:.4g}."
        )
    return angle


def _symbol_plane(task: Retrieval, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Place the symbols on a circle, so that a matching key leads the others by `margin`."""
    spacing = 2 * np.pi / task.symbols
    first = task.values + 1
    points = np.exp(1j * spacing * np.arange(task.symbols))
    keys = np.zeros((len(task.vocabulary), 1), complex)
    queries = np.zeros_like(keys)
    keys[first : first + task.symbols, 0] = points
    queries[first + task.symbols :, 0] = points * margin / (1 - np.cos(spacing))
    return queries, keys


def _one_head(
    task: Index | Retrieval,
    queries: np.ndarray,
    keys: np.ndarray,
    angles: list[float],
    token_shape: tuple[int, ...],
) -> Model:
    """Build a model whose one head copies the answer from the token that it attends to.

    The queries and keys are complex numbers, by token and plane. A token's embedding is its value,
    query and key side by side, and each projection picks one of the three.
    """
    outputs = len(task.outputs)
    features = 2 * len(angles)
    values = np.eye(len(task.vocabulary), outputs)  # Both vocabularies begin with the outputs.
    embedding = np.hstack([values, _as_features(queries) * features**0.5, _as_features(keys)])
    width = embedding.shape[1]
    identity = np.eye(width, dtype=np.float32)
    value, query, key = np.split(identity, [outputs, outputs + features], axis=1)
    attention = {
        "value": {"kernel": value},
        "query": {"kernel": query},
        "key": {"kernel": key},
        "output": {"kernel": value.T},
    }
    params = {
        "tokens": {"embedding": embedding.astype(np.float32)},
        "layer_0": {"attention": attention},
        "readout": {"kernel": value},
    }
    architecture = Transformer(
        layers=1,
        heads=1,
        width=width,
        query_key_width=features,
        value_width=outputs,
        norm="none",
        residual=False,
        attend_to_self=False,
        position=RoPE(angles=tuple(angles)),
    )
    signature = Signature(
        vocabulary_size=len(task.vocabulary), output_size=outputs, token_shape=token_shape
    )
    return Model(architecture, signature, params)


def _as_features(planes: np.ndarray) -> Float[np.ndarray, "token feature"]:
    return np.hstack([planes.real, planes.imag])
