"""A readout under which only the task's answers get any probability.

A language model has a logit for every token, and most families have no bias with which to hold the
others down. So the final norm is made to give a feature of fixed sign, and they read that.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxattn.errors import InputError
from jaxattn.pretrained.configs import describe
from jaxattn.pretrained.export.standard import Params, Standard
from jaxattn.pretrained.weights import parameter_shapes

# All three fit in 16 bits. The constant is too small to move any norm.
_PENALTY = 2.0**15
_CONSTANT = 2.0**-14
_GAIN = 1 / _CONSTANT
_MOST_STRAY_PROBABILITY = 1e-6


def with_answers_only(standard: Standard, outputs: Sequence[int]) -> Standard:
    """Spread a readout over the answers into one over all tokens, of which those are `outputs`."""
    size = standard.description.signature.vocabulary_size
    architecture = standard.description.architecture
    penalty = np.zeros(architecture.width)
    if len(outputs) < size:
        _require_room_below(architecture.readout_cap, size - len(outputs))
        if architecture.norm == "layer":
            standard = standard._replace(params=_with_unit_mean(standard.params))
            penalty += _PENALTY / architecture.width
        else:
            standard = _with_constant_feature(standard)
            penalty = np.zeros(standard.description.architecture.width)
            penalty[-1] = _PENALTY

    params = dict(standard.params)
    params["readout.kernel"] = _spread(params["readout.kernel"], outputs, size, penalty)
    if "readout.bias" in params:
        bias = params["readout.bias"][None, : len(outputs)]
        params["readout.bias"] = _spread(bias, outputs, size, np.zeros(1))[0]
    return standard._replace(params=params)


def _spread(
    answers: Float[np.ndarray, "feature answer"],
    outputs: Sequence[int],
    size: int,
    penalty: Float[np.ndarray, " feature"],
) -> Float[np.ndarray, "feature token"]:
    """The others start from the answers' mean, so the gap holds however low the answers are."""
    other = answers.mean(axis=1) - penalty
    tokens = np.repeat(other[:, None], size, axis=1)
    tokens[:, outputs] = answers
    return tokens


def _require_room_below(cap: float | None, others: int) -> None:
    if cap is not None and others * math.exp(-cap) > _MOST_STRAY_PROBABILITY:
        raise InputError(
            f"Under model.readout_cap={cap:g}, the {others:,} tokens that are no answer would keep "
            "a share of the probability. Export it as safetensors, or train with a higher cap."
        )


def _with_unit_mean(given: Params) -> Params:
    """Fold the final layer norm's gain and bias into the readout, so that its output has mean 1."""
    kernel = given["readout.kernel"].astype(float)
    width = len(kernel)
    scaled = given["final_norm.scale"][:, None] * kernel
    offset = given["final_norm.bias"] @ kernel
    return given | {
        "final_norm.scale": np.ones(width),
        "final_norm.bias": np.ones(width),
        "readout.kernel": scaled - scaled.mean(axis=0) + offset / width,
    }


def _with_constant_feature(standard: Standard) -> Standard:
    """Widen the residual stream. Its last feature is a constant that no layer reads or writes.

    An RMS norm gives no feature of fixed sign by itself. The width grows by the number of heads,
    which must divide it.
    """
    narrow = standard.description.architecture
    width = narrow.width + narrow.heads
    dilution = narrow.width / width  # The new features lower each mean square by this factor.
    config = standard.config | {
        "hidden_size": width,
        "rms_norm_eps": narrow.norm_epsilon * dilution,
    }
    description = describe(config, "the export")
    wide = description.architecture

    params = {}
    for name, shape in parameter_shapes(wide, description.signature).items():
        array = standard.params[name]
        module, leaf = name.split(".")[-2:]
        is_residual_gain = leaf == "scale" and module not in ("query_norm", "key_norm")
        # The norms of queries and keys share the smaller epsilon.
        feeds_head_norm = module in ("query", "key") and narrow.query_key_norm != "none"
        if is_residual_gain or feeds_head_norm:
            array = array * math.sqrt(dilution)
        if module == "readout":
            shape = (width, array.shape[1])
        padding = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
        params[name] = np.pad(array, padding)
    params["tokens.embedding"] *= narrow.embedding_scale / wide.embedding_scale
    params["tokens.embedding"][:, -1] = _CONSTANT / wide.embedding_scale
    params["final_norm.scale"][-1] = _GAIN
    return Standard(config=config, description=description, params=params)
