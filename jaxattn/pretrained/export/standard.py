"""Expressing one of our transformers as a standard Hugging Face architecture.

A config is written for each family in turn, and read back as any other would be. Where what is
read differs from the model, the difference is either folded into the weights or named.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.model import Model, Transformer
from jaxattn.positions import APE, Geometry, NoEncoding, RoPE, Sinusoidal
from jaxattn.pretrained.configs import Description, describe
from jaxattn.pretrained.families import FAMILIES
from jaxattn.pretrained.weights import parameter_shapes

Params = dict[str, np.ndarray]
_LEAST_CONTEXT = 2048
_ACTIVATIONS = {"gelu": "gelu_new", "gelu_exact": "gelu"}
_MUST_AGREE = [
    "attention",
    "norm",
    "input_norms",
    "output_norms",
    "query_key_norm",
    "residual",
    "causal",
    "attend_to_self",
    "length_scaling",
    "logit_cap",
    "readout_cap",
    "convolution",
]


class Standard(NamedTuple):
    """`params` are for the description's architecture, but keep the task's tokens and outputs."""

    config: dict[str, Any]
    description: Description
    params: Params


def standardise(model: Model, vocabulary_size: int) -> Standard:
    ours = model.architecture
    if type(ours) is not Transformer:
        raise _refusal(f"model.name={ours.name}")
    if ours.width % ours.heads:
        raise _refusal(f"model.heads={ours.heads}, which does not divide the width")
    geometry = ours.geometry(model.signature)
    obstacles = {}
    params = _with_ablations_folded(model, ours.heads)
    # `transformers` gives any Qwen 2 model its own kind of tokenizer, and never the task's.
    families = {name: family for name, family in FAMILIES.items() if name != "qwen2"}
    for name, family in families.items():
        config = _every_spelling(ours, geometry) | {"model_type": name}
        config["vocab_size"] = vocabulary_size
        if name == "mistral":  # With this key, it would be taken for a Ministral.
            del config["layer_types"]
        description = describe(config, name)
        obstacles[name] = _obstacles(ours, description, geometry)
        if not obstacles[name]:
            kept = {key: config[key] for key in config if key in description.keys}
            head = "LMHeadModel" if name == "gpt2" else "ForCausalLM"
            kept["architectures"] = [family.title + head]
            return Standard(kept, description, _folded(ours, description, geometry, params))
    nearest = min(obstacles, key=lambda name: len(obstacles[name]))
    position = ours.position.model_dump(mode="json", exclude_defaults=True)
    written = ours.to_dict() | {"position": {"name": ours.position.name} | position}
    written["attention"] = ours.attention.name
    named = " and ".join(f"model.{key}={written[key]}" for key in obstacles[nearest])
    raise _refusal(f"{named}, beside the other settings (the nearest is {nearest})")


def _with_ablations_folded(model: Model, heads: int) -> Params:
    """Scaling a head's output is the one kind of steering that weights can express."""
    params = {name: np.array(x) for name, x in flatten_dict(model.params, sep=".").items()}
    if model.steering is None:
        return params
    tokens = jnp.zeros((1, *model.signature.token_shape), jnp.int32)
    for edit in model.steering(Example(tokens, jnp.full((1, 1), ABSTAIN))):
        layer, _, site = edit.site.partition(".")
        is_scaling = np.ndim(edit.keep) == 0 and edit.basis is None and not np.any(edit.value)
        if site != "head_output" or not is_scaling or np.shape(edit.mask) != (heads, 1):
            raise _refusal("train.steering")
        kernel = params[f"{layer}.attention.output.kernel"]
        gains = np.where(np.ravel(edit.mask), edit.keep or 0, 1)
        kernel *= np.repeat(gains, len(kernel) // heads)[:, None]
    return params


def _refusal(setting: str) -> InputError:
    return InputError(
        f"No standard architecture can express {setting}. Export it as safetensors, or train "
        "without that."
    )


def _angles(settings: Transformer, geometry: Geometry) -> np.ndarray:
    """No encoding at all is RoPE that does not turn."""
    if isinstance(settings.position, RoPE):
        return np.asarray(settings.position.plane_angles(geometry), float)
    return np.zeros(max(1, geometry.query_key_width // 2))


def _every_spelling(ours: Transformer, geometry: Geometry) -> dict[str, Any]:
    angles = _angles(ours, geometry)
    width = geometry.query_key_width
    is_spread = len(angles) > 1 and (angles[:2] > 0).all()
    base = float((angles[0] / angles[1]) ** len(angles)) if is_spread else 10_000.0
    base = float(ours.position.base or base) if isinstance(ours.position, RoPE) else base
    scaling = {"rope_type": "linear", "factor": 1 / max(float(angles[0]), 1e-30)}
    windows = [ours.window(layer) for layer in range(ours.layers)]
    window = max(filter(None, windows), default=None)
    kinds = ["sliding_attention" if one else "full_attention" for one in windows]
    has_table = isinstance(ours.position, APE)
    context = ours.position.max_length if isinstance(ours.position, APE) else None
    context = context or max(geometry.longest, 0 if has_table else _LEAST_CONTEXT)
    spellings = {
        "num_hidden_layers n_layer": ours.layers,
        "hidden_size n_embd": ours.width,
        "num_attention_heads n_head": ours.heads,
        "num_key_value_heads": ours.key_heads or ours.heads,
        "head_dim query_pre_attn_scalar": width,
        "intermediate_size n_inner": ours.mlp_width or 1,
        "hidden_act hidden_activation activation_function": _ACTIVATIONS.get(
            ours.activation, ours.activation
        ),
        "rms_norm_eps layer_norm_eps layer_norm_epsilon": ours.norm_epsilon,
        "max_position_embeddings n_positions": context,
        "tie_word_embeddings": False,
        "attention_bias": ours.attention_bias,
        "mlp_bias": bool(ours.mlp_width) and (ours.mlp_bias or not ours.mlp_gate),
        "use_parallel_residual": ours.block != "sequential",
        "rope_theta rotary_emb_base": base,
        "rope_scaling": None if angles[0] == 1 else scaling,
        "rotary_pct": min(1.0, (2 * len(angles) + 0.5) / width),  # Readers round it down.
        "rotary_dim": 2 * len(angles),
        "use_sliding_window": window is not None,
        "sliding_window": window or context,
        "layer_types": kinds,
        "attn_logit_softcapping": ours.logit_cap,
        "final_logit_softcapping": ours.readout_cap,
    }
    return {key: value for keys, value in spellings.items() for key in keys.split()}


def _obstacles(ours: Transformer, target: Description, own: Geometry) -> list[str]:
    theirs = target.architecture
    layers = range(ours.layers)
    other = theirs.geometry(target.signature)
    differs = {key: getattr(ours, key) != getattr(theirs, key) for key in _MUST_AGREE}
    differs["windows"] = any(ours.window(n) != theirs.window(n) for n in layers)
    differs["query_key_width"] = own.query_key_width != other.query_key_width
    differs["value_width"] = (ours.value_width or ours.width // ours.heads) > other.query_key_width
    differs["position"] = not differs["query_key_width"] and not _has_position(
        ours, theirs, own, other
    )
    biases = ["attention_bias", "readout_bias"]
    if ours.mlp_width:
        biases.append("mlp_bias")
    for key in biases:
        differs[key] = getattr(ours, key) and not getattr(theirs, key)
    if ours.mlp_width:
        differs["activation"] = ours.activation != theirs.activation
        differs["block"] = ours.block != theirs.block and not theirs.block.startswith(ours.block)
        # A gated MLP whose second projection is always 1 is a plain one.
        can_be_plain = theirs.mlp_bias or not theirs.mlp_gate
        differs["mlp_gate"] = not (theirs.mlp_gate if ours.mlp_gate else can_be_plain)
    return [key for key in differs if differs[key]]


def _has_position(ours: Transformer, theirs: Transformer, own: Geometry, other: Geometry) -> bool:
    if isinstance(theirs.position, APE):
        return type(ours.position) in (APE, Sinusoidal, NoEncoding)
    is_masked = getattr(ours.position, "plane_mask", None) is not None
    if type(ours.position) not in (RoPE, NoEncoding) or (
        is_masked and ours.query_key_norm != "none"
    ):
        return False
    wanted = _angles(ours, own)
    given = _angles(theirs, other)
    return wanted.shape == given.shape and np.allclose(wanted, given, rtol=1e-6, atol=1e-20)


def _folded(ours: Transformer, target: Description, geometry: Geometry, given: Params) -> Params:
    theirs = target.architecture
    params = dict(given)
    shapes = parameter_shapes(theirs, target.signature)
    params.setdefault("readout.kernel", params["tokens.embedding"].T)
    scale = ours.embedding_scale / theirs.embedding_scale
    params["tokens.embedding"] = params["tokens.embedding"] * scale
    if isinstance(ours.position, Sinusoidal):
        positions = jnp.arange(shapes["position.table"][0])
        params["position.table"] = np.asarray(ours.position.embed({}, positions, geometry))
    for layer in range(ours.layers):
        prefix = f"layer_{layer}."
        own = {key.removeprefix(prefix): params[key] for key in params if key.startswith(prefix)}
        own |= _attention(ours, target, geometry, own)
        if ours.mlp_width and ours.block != theirs.block:
            own |= {k.replace("attention", "mlp"): own[k] for k in own if "attention_norm" in k}
        if ours.mlp_width and theirs.mlp_gate and not ours.mlp_gate:
            own |= {key.replace("_in", "_gate"): own[key] for key in own if "mlp_in" in key}
            own |= {
                "mlp_in.kernel": 0 * own["mlp_in.kernel"],
                "mlp_in.bias": np.ones(ours.mlp_width),
            }
        params |= {prefix + key: array for key, array in own.items()}
    return {
        name: params.get(name, np.full(shape, float(name.endswith(".scale"))))
        for name, shape in shapes.items()
    }


def _attention(
    ours: Transformer, target: Description, geometry: Geometry, params: Params
) -> Params:
    """Reorder the planes, fold in masks, and give each head the target's sizes."""
    theirs = target.architecture
    width = geometry.query_key_width
    heads = ours.heads
    order = np.arange(width)
    mask = np.ones((heads, width))
    if isinstance(ours.position, RoPE) and isinstance(theirs.position, RoPE):
        planes = ours.position.plane_features(geometry)
        order[theirs.position.plane_features(geometry)] = planes
        if ours.position.plane_mask is not None:
            mask[:, planes] = np.square(ours.position.plane_mask)[..., None]

    def by_head(array: np.ndarray, part: str) -> np.ndarray:
        if part.endswith("_norm"):
            return array.reshape(-1, width)[:, order]
        count = heads if part in ("query", "output") else ours.key_heads or heads
        array = array.reshape(*array.shape[:-1], count, -1)
        if part in ("key", "value"):
            array = np.repeat(array, (theirs.key_heads or heads) // count, axis=-2)
        if part in ("query", "key"):
            return (array * mask if part == "query" else array)[..., order]
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])])

    found = {}
    for key, array in params.items():
        if key == "attention.output.kernel":
            found[key] = by_head(array.T, "output").reshape(ours.width, -1).T
        elif key.startswith("attention.") and key != "attention.output.bias":
            found[key] = by_head(array, key.split(".")[1]).reshape(*array.shape[:-1], -1)
    return found
