"""From a Hugging Face config.json to settings of the transformer. No key is passed over unread."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxattn.errors import InputError, suggest
from jaxattn.model import Transformer
from jaxattn.settings.base import validate

_ACTIVATIONS = {
    "gelu": "gelu_exact",
    "gelu_fast": "gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# These say how a model was made, stored or sampled from, and leave its forward pass alone.
_INERT_PREFIXES = ("_", "summary_", "transformers", "output_", "unsloth")
_INERT_SUFFIXES = ("_token_id", "dropout", "_dropout_prob", "_pdrop", "dtype")
_INERT = {
    "architectures",
    "cache_implementation",
    "do_sample",
    "gradient_checkpointing",
    "id2label",
    "initializer_range",
    "is_decoder",
    "is_llama_config",
    "label2id",
    "max_length",
    "max_sequence_length",
    "n_ctx",
    "pretraining_tp",
    "return_dict",
    "sliding_window_size",
    "task_specific_params",
    "temperature",
    "tokenizer_class",
    "top_k",
    "top_p",
    "use_cache",
}
_ONLY_SUPPORTED_VALUE = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "rotary": True,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
_REQUIRED = object()


@dataclass(frozen=True)
class Description:
    """What a config.json says about a model. `query_scale` is folded into the query weights."""

    family: str
    architecture: Transformer
    vocabulary_size: int
    context: int
    bos_token: int | None
    query_scale: float


class _Reader:
    """Hands out each key once, so that what is left at the end is what we do not implement."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.unread_keys = dict(config)

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self.unread_keys and default is _REQUIRED:
            raise InputError(f"it has no {key}")
        return self.unread_keys.pop(key, default)

    def activation(self, key: str, default: str) -> str:
        if (name := self.take(key, default)) not in _ACTIVATIONS:
            raise InputError(f"{key} = {name!r} is not implemented")
        return _ACTIVATIONS[name]

    def finish(self, prefix: str = "") -> None:
        for key, value in self.unread_keys.items():
            is_inert = key.startswith(_INERT_PREFIXES) or key.endswith(_INERT_SUFFIXES)
            if not (is_inert or key in _INERT or value in (None, _ONLY_SUPPORTED_VALUE.get(key))):
                raise InputError(f"{prefix}{key} = {value!r:.80} is not implemented")


def describe(config: Mapping[str, Any], source: str) -> Description:
    """Translate a config.json into our settings, and refuse any key that is not implemented."""
    reader = _Reader(config)
    family = str(reader.take("model_type", None))
    if family not in _FAMILIES:
        raise InputError(
            f"{source} has the model_type '{family}', which is not implemented. "
            + suggest("", _FAMILIES)
        )
    try:
        settings = _FAMILIES[family](reader)
        settings["tied_readout"] = reader.take("tie_word_embeddings", family == "gemma2")
        query_scale = settings.pop("query_scale", 1.0)
        context = reader.take("n_positions" if family == "gptj" else "max_position_embeddings")
        sizes = int(reader.take("vocab_size")), int(context)
        reader.finish()
        architecture = validate(Transformer, settings)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"Cannot use the config.json of {source}: {str(error).rstrip('.')}. "
            "docs/pretrained.md lists what is supported."
        ) from None
    return Description(family, architecture, *sizes, config.get("bos_token_id"), query_scale)


def _sizes(reader: _Reader) -> dict[str, Any]:
    return {
        "layers": reader.take("num_hidden_layers"),
        "width": reader.take("hidden_size"),
        "heads": reader.take("num_attention_heads"),
        "mlp_width": reader.take("intermediate_size"),
    }


def _llama_style_settings(reader: _Reader, head_width: int | None = None) -> dict[str, Any]:
    """Read the settings that Llama, Qwen 2 and Gemma 2 share."""
    sizes = _sizes(reader)
    head_width = reader.take("head_dim", head_width) or sizes["width"] // sizes["heads"]
    return sizes | {
        "key_heads": reader.take("num_key_value_heads", None),
        "query_key_width": head_width,
        "value_width": head_width,
        "mlp_gate": True,
        "norm_epsilon": reader.take("rms_norm_eps", 1e-6),
        "position": _rope(reader, head_width, reader.take("rope_theta", 10_000)),
    }


def _llama(reader: _Reader) -> dict[str, Any]:
    return _llama_style_settings(reader) | {
        "activation": reader.activation("hidden_act", "silu"),
        "attention_bias": reader.take("attention_bias", False),
        "mlp_bias": reader.take("mlp_bias", False),
    }


def _qwen2(reader: _Reader) -> dict[str, Any]:
    settings = _llama_style_settings(reader)
    window, first = reader.take("sliding_window", 4096), reader.take("max_window_layers", 28)
    window = window if reader.take("use_sliding_window", False) else None
    return settings | {
        "activation": reader.activation("hidden_act", "silu"),
        "attention_bias": True,
        "windows": _windows(reader, window, [n >= first for n in range(settings["layers"])]),
    }


def _gemma2(reader: _Reader) -> dict[str, Any]:
    settings = _llama_style_settings(reader, head_width=256)
    reader.take("hidden_act", None)  # Gemma 2 reads hidden_activation in its place.
    sliding = [layer % 2 == 0 for layer in range(settings["layers"])]
    return settings | {
        "activation": reader.activation("hidden_activation", "gelu_pytorch_tanh"),
        "attention_bias": reader.take("attention_bias", False),
        "output_norms": True,
        "embedding_scale": math.sqrt(settings["width"]),
        "query_scale": math.sqrt(
            settings["value_width"] / reader.take("query_pre_attn_scalar", 256)
        ),
        "logit_cap": reader.take("attn_logit_softcapping", 50),
        "readout_cap": reader.take("final_logit_softcapping", 30),
        "windows": _windows(reader, reader.take("sliding_window", 4096), sliding),
    }


def _gpt_neox(reader: _Reader) -> dict[str, Any]:
    sizes = _sizes(reader)
    base = reader.take("rotary_emb_base", reader.take("rope_theta", 10_000))
    share = reader.take("rotary_pct", reader.take("partial_rotary_factor", 0.25))
    is_parallel = reader.take("use_parallel_residual", True)
    return sizes | {
        "activation": reader.activation("hidden_act", "gelu"),
        "block": "parallel_two_norms" if is_parallel else "sequential",
        "norm": "layer",
        "norm_epsilon": reader.take("layer_norm_eps", 1e-5),
        "attention_bias": reader.take("attention_bias", True),
        "mlp_bias": True,
        "position": _rope(reader, sizes["width"] // sizes["heads"], base, share),
    }


def _gptj(reader: _Reader) -> dict[str, Any]:
    width, heads = reader.take("n_embd"), reader.take("n_head")
    rotary_width = reader.take("rotary_dim", 64)
    return {
        "layers": reader.take("n_layer"),
        "width": width,
        "heads": heads,
        "mlp_width": reader.take("n_inner", None) or 4 * width,
        "activation": reader.activation("activation_function", "gelu_new"),
        "block": "parallel",
        "norm": "layer",
        "norm_epsilon": reader.take("layer_norm_epsilon", 1e-5),
        "mlp_bias": True,
        "readout_bias": True,
        "position": {
            "base": 10_000,
            "planes": rotary_width and rotary_width // 2,
            "pairing": "interleaved",
        },
    }


_FAMILIES: dict[str, Callable[[_Reader], dict[str, Any]]] = {
    "gemma2": _gemma2,
    "gpt_neox": _gpt_neox,
    "gptj": _gptj,
    "llama": _llama,
    "qwen2": _qwen2,
}


def _windows(reader: _Reader, window: int | None, sliding: list[bool]) -> list[int | None]:
    if kinds := reader.take("layer_types", None):
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise InputError(f"layer_types has {min(unknown)!r}, which is not implemented")
        sliding = [kind == "sliding_attention" for kind in kinds]
    return [window if slides else None for slides in sliding]


def _rope(reader: _Reader, head_width: int, base: float, share: float | None = None) -> dict:
    """Read each plane's angle. `rope_parameters` is the newer spelling of `rope_scaling`."""
    older, newer = reader.take("rope_scaling", None), reader.take("rope_parameters", None)
    name, scaling = (
        ("rope_scaling", _Reader(older)) if older else ("rope_parameters", _Reader(newer or {}))
    )
    if older and newer and any(newer.get(key) != older[key] for key in older if key != "type"):
        raise InputError("rope_scaling and rope_parameters disagree")
    kind = scaling.take("rope_type", scaling.take("type", "default"))
    base = scaling.take("rope_theta", (newer or {}).get("rope_theta", base))
    share = 1 if share is None else scaling.take("partial_rotary_factor", share)
    planes = int(head_width * share) // 2
    angles = float(base) ** -(np.arange(planes) / planes)

    if kind == "linear":
        angles = angles / scaling.take("factor")
    elif kind == "llama3":
        # Planes that turn few times over the original context are slowed, with a ramp between.
        turns = angles * scaling.take("original_max_position_embeddings") / (2 * np.pi)
        ramp = scaling.take("low_freq_factor"), scaling.take("high_freq_factor")
        angles = angles * np.interp(turns, ramp, [1 / scaling.take("factor"), 1])
    elif kind != "default":
        raise InputError(f"{name} of the type {kind!r} is not implemented")
    scaling.finish(f"{name}.")
    return {"angles": angles.tolist()}
