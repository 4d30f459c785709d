"""Each family of Hugging Face models: what its config means, and how it names its tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxattn.pretrained.reader import Reader

Written = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """A `model_type`. The same description serves to load a model and to write one.

    Attributes:
        title: How the name of its class in `transformers` begins.
        read: Gives the transformer's settings, the `context`, and any `query_scales` by layer.
        body: The prefix of all tensors but the readout's.
        layers: The prefix of a layer's tensors, before its number.
        outer: Our name for each of its modules outside the layers.
        inner: The same inside a layer. `attention.fused` holds queries, keys and values.
        fused_by: Whether that tensor is ordered by `head`, or by `part`.
        is_transposed: Whether the layers' matrices have their outputs first.
        norm_offset: What a norm adds to its stored gain.
        lacks: The parameters of a layer that the settings call for, but that it holds at zero.
    """

    title: str
    read: Callable[[Reader], Written]
    body: str
    layers: str
    outer: Mapping[str, str]
    inner: Mapping[str, str]
    fused_by: Literal["head", "part"] = "head"
    is_transposed: bool = True
    norm_offset: float = 0
    lacks: tuple[str, ...] = ()


def _sizes(reader: Reader, is_tied: bool = False) -> Written:
    return {
        "layers": reader.take("num_hidden_layers"),
        "width": reader.take("hidden_size"),
        "heads": reader.take("num_attention_heads"),
        "mlp_width": reader.take("intermediate_size"),
        "context": reader.take("max_position_embeddings", 2048),
        "tied_readout": reader.take("tie_word_embeddings", is_tied),
    }


def _gated(
    reader: Reader, head_width: int = 0, epsilon: float = 1e-6, is_tied: bool = False
) -> Written:
    """Read what Llama and its descendants share. The arguments are the family's defaults."""
    settings = _sizes(reader, is_tied=is_tied)
    head_width = reader.take("head_dim", head_width) or settings["width"] // settings["heads"]
    return settings | {
        "key_heads": reader.take("num_key_value_heads", None),
        "query_key_width": head_width,
        "value_width": head_width,
        "mlp_gate": True,
        "norm_epsilon": reader.take("rms_norm_eps", epsilon),
        "position": reader.rope(head_width, reader.take("rope_theta", 10_000)),
    }


def _llama(reader: Reader) -> Written:
    return _gated(reader) | {
        "activation": reader.activation("hidden_act", "silu"),
        "attention_bias": reader.take("attention_bias", False),
        "mlp_bias": reader.take("mlp_bias", False),
    }


def _mistral(reader: Reader) -> Written:
    settings = _gated(reader)
    window = reader.take("sliding_window", 4096)
    return settings | {
        "activation": reader.activation("hidden_act", "silu"),
        "windows": reader.windows(window, sliding=[True] * settings["layers"]),
    }


def _qwen2(reader: Reader, head_width: int = 0) -> Written:
    settings = _gated(reader, head_width=head_width)
    window = reader.take("sliding_window", 4096)
    first_sliding = reader.take("max_window_layers", 28)
    if not reader.take("use_sliding_window", False):
        window = None
    sliding = [layer >= first_sliding for layer in range(settings["layers"])]
    return settings | {
        "activation": reader.activation("hidden_act", "silu"),
        "attention_bias": True,
        "windows": reader.windows(window, sliding),
    }


def _qwen3(reader: Reader) -> Written:
    return _qwen2(reader, head_width=128) | {
        "attention_bias": reader.take("attention_bias", False),
        "query_key_norm": "head",
    }


def _olmo2(reader: Reader) -> Written:
    return _gated(reader, epsilon=1e-5) | {
        "activation": reader.activation("hidden_act", "silu"),
        "attention_bias": reader.take("attention_bias", False),
        "input_norms": False,
        "output_norms": True,
        "query_key_norm": "layer",
    }


def _gemma2(reader: Reader) -> Written:
    settings = _gated(reader, head_width=256, is_tied=True)
    scale = math.sqrt(settings["value_width"] / reader.take("query_pre_attn_scalar", 256))
    sliding = [layer % 2 == 0 for layer in range(settings["layers"])]
    return settings | {
        "activation": reader.activation("hidden_activation", "gelu_pytorch_tanh"),
        "attention_bias": reader.take("attention_bias", False),
        "output_norms": True,
        "embedding_scale": math.sqrt(settings["width"]),
        "query_scales": [scale] * settings["layers"],
        "logit_cap": reader.take("attn_logit_softcapping", 50),
        "readout_cap": reader.take("final_logit_softcapping", 30),
        "windows": reader.windows(reader.take("sliding_window", 4096), sliding),
    }


def _gpt_neox(reader: Reader) -> Written:
    settings = _sizes(reader)
    base = reader.take("rotary_emb_base", reader.take("rope_theta", 10_000))
    share = reader.take("rotary_pct", reader.take("partial_rotary_factor", 0.25))
    is_parallel = reader.take("use_parallel_residual", True)
    return settings | {
        "activation": reader.activation("hidden_act", "gelu"),
        "block": "parallel_two_norms" if is_parallel else "sequential",
        "norm": "layer",
        "norm_epsilon": reader.take("layer_norm_eps", 1e-5),
        "attention_bias": reader.take("attention_bias", True),
        "mlp_bias": True,
        "position": reader.rope(settings["width"] // settings["heads"], base, share),
    }


def _gpt(reader: Reader, is_tied: bool) -> Written:
    """Read what GPT-2 and GPT-J share."""
    return {
        "layers": reader.take("n_layer"),
        "width": reader.take("n_embd"),
        "heads": reader.take("n_head"),
        "mlp_width": reader.take("n_inner", None) or 4 * reader.take("n_embd"),
        "context": reader.take("n_positions"),
        "tied_readout": reader.take("tie_word_embeddings", is_tied),
        "activation": reader.activation("activation_function", "gelu_new"),
        "norm": "layer",
        "norm_epsilon": reader.take("layer_norm_epsilon", 1e-5),
        "mlp_bias": True,
    }


def _gpt2(reader: Reader) -> Written:
    settings = _gpt(reader, is_tied=True)
    scale = 1.0
    if not reader.take("scale_attn_weights", True):
        scale = math.sqrt(settings["width"] / settings["heads"])
    scales = [scale] * settings["layers"]
    if reader.take("scale_attn_by_inverse_layer_idx", False):
        scales = [scale / (layer + 1) for layer in range(settings["layers"])]
    return settings | {
        "attention_bias": True,
        "query_scales": scales,
        "position": {"name": "ape", "max_length": settings["context"]},
    }


def _gptj(reader: Reader) -> Written:
    rotary_width = reader.take("rotary_dim", 64)
    planes = None if rotary_width is None else rotary_width // 2
    return _gpt(reader, is_tied=False) | {
        "block": "parallel",
        "readout_bias": True,
        "position": {"base": 10_000, "planes": planes, "pairing": "interleaved"},
    }


_LLAMA = Family(
    title="Llama",
    read=_llama,
    body="model",
    layers="layers",
    outer={"lm_head": "readout", "embed_tokens": "tokens", "norm": "final_norm"},
    inner={
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "mlp_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.o_proj": "attention.output",
        "mlp.gate_proj": "mlp_gate",
        "mlp.up_proj": "mlp_in",
        "mlp.down_proj": "mlp_out",
        "self_attn.q_norm": "attention.query_norm",
        "self_attn.k_norm": "attention.key_norm",
    },
)

_WITH_OUTPUT_NORMS = {
    **_LLAMA.inner,
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}

_GPT2 = Family(
    title="GPT2",
    read=_gpt2,
    body="transformer",
    layers="h",
    outer={"lm_head": "readout", "wte": "tokens", "wpe": "position", "ln_f": "final_norm"},
    inner={
        "ln_1": "attention_norm",
        "attn.c_attn": "attention.fused",
        "ln_2": "mlp_norm",
        "attn.c_proj": "attention.output",
        "mlp.c_fc": "mlp_in",
        "mlp.c_proj": "mlp_out",
    },
    fused_by="part",
    is_transposed=False,
)

_GPT_NEOX = Family(
    title="GPTNeoX",
    read=_gpt_neox,
    body="gpt_neox",
    layers="layers",
    outer={
        "lm_head": "readout",
        "embed_in": "tokens",
        "final_layer_norm": "final_norm",
        "embed_out": "readout",
    },
    inner={
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "mlp_norm",
        "attention.query_key_value": "attention.fused",
        "attention.dense": "attention.output",
        "mlp.dense_h_to_4h": "mlp_in",
        "mlp.dense_4h_to_h": "mlp_out",
    },
)

_GPTJ = Family(
    title="GPTJ",
    read=_gptj,
    body="transformer",
    layers="h",
    outer=_GPT2.outer,
    inner={
        "ln_1": "attention_norm",
        "mlp.fc_in": "mlp_in",
        "mlp.fc_out": "mlp_out",
        "attn.q_proj": "attention.query",
        "attn.k_proj": "attention.key",
        "attn.v_proj": "attention.value",
        "attn.out_proj": "attention.output",
    },
)

# An export takes the first that can express its model.
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": replace(_LLAMA, title="Qwen2", read=_qwen2, lacks=("attention.output.bias",)),
    "mistral": replace(_LLAMA, title="Mistral", read=_mistral),
    "ministral": replace(_LLAMA, title="Ministral", read=_mistral),
    "qwen3": replace(_LLAMA, title="Qwen3", read=_qwen3),
    "olmo2": replace(_LLAMA, title="Olmo2", read=_olmo2, inner=_WITH_OUTPUT_NORMS),
    "gemma2": replace(
        _LLAMA, title="Gemma2", read=_gemma2, inner=_WITH_OUTPUT_NORMS, norm_offset=1
    ),
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
    "gptj": _GPTJ,
}
