"""From Hugging Face tensors to parameters of the transformer. No tensor is passed over."""

import re
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxattn.errors import InputError
from jaxattn.model import Model, Signature
from jaxattn.pretrained.configs import Description
from jaxattn.settings.keys import differences, nest

# Their modules and ours, outside and inside a layer.
_OUTER = {
    "embed_tokens": "tokens",
    "embed_in": "tokens",
    "wte": "tokens",
    "norm": "final_norm",
    "final_layer_norm": "final_norm",
    "ln_f": "final_norm",
    "lm_head": "readout",
    "embed_out": "readout",
}
_INNER = {
    "input_layernorm": "attention_norm",
    "ln_1": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "query_key_value": "attention.fused",
    "o_proj": "attention.output",
    "out_proj": "attention.output",
    "dense": "attention.output",
    "gate_proj": "mlp_gate",
    "up_proj": "mlp_in",
    "dense_h_to_4h": "mlp_in",
    "fc_in": "mlp_in",
    "down_proj": "mlp_out",
    "dense_4h_to_h": "mlp_out",
    "fc_out": "mlp_out",
}
_GEMMA_INNER = _INNER | {
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}
_NAME = re.compile(
    r"(?:model\.|gpt_neox\.|transformer\.)?(?:(?:layers|h)\.(\d+)\.)?"
    r"(?:self_attn\.|attention\.|attn\.|mlp\.)?(\w+)\.(weight|bias)"
)
# Causal masks and RoPE tables, which older files store and the settings determine.
_BUFFER = re.compile(r".*\.(inv_freq|masked_bias|attn\.bias|attention\.bias)")


def convert(
    description: Description, tensors: Iterable[tuple[str, np.ndarray]], source: str
) -> Model:
    """Build a `Model` from Hugging Face tensors, which must be exactly those that it needs."""
    params = {
        name: jnp.asarray(array)
        for their_name, tensor in tensors
        if not _BUFFER.fullmatch(their_name)
        for name, array in _convert_tensor(description, their_name, tensor, source)
    }
    architecture, size = description.architecture, description.vocabulary_size
    if architecture.tied_readout and "readout.kernel" in params:
        if jnp.array_equal(params["readout.kernel"].T, params.get("tokens.embedding", 0)):
            del params["readout.kernel"]
        else:
            architecture = architecture.model_copy(update={"tied_readout": False})
    if description.family == "qwen2":
        # Of its attention's projections, only the output has no bias.
        for layer in range(architecture.layers):
            params.setdefault(f"layer_{layer}.attention.output.bias", jnp.zeros(architecture.width))

    signature = Signature(size, size, (description.context,))
    short = Signature(size, size, (2,))
    expected = jax.eval_shape(
        lambda key: Model.init(architecture, short, key).params, jax.random.key(0)
    )
    shapes = (
        {k: v.shape for k, v in one.items()} for one in (flatten_dict(expected, sep="."), params)
    )
    for name, (wanted, found) in differences(*shapes).items():
        raise InputError(
            f"The weights of {source} do not fit its config.json: {name} is {found or 'absent'} "
            f"and should be {wanted or 'absent'}. Is it a whole causal language model?"
        )
    return Model(architecture, signature, nest(params))


def _convert_tensor(
    description: Description, name: str, tensor: np.ndarray, source: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the parameters that one Hugging Face tensor holds, under our names and layout."""
    is_gemma, match = description.family == "gemma2", _NAME.fullmatch(name)
    layer, module, kind = match.groups() if match else (None, "", "")
    our_name = (_OUTER if layer is None else _GEMMA_INNER if is_gemma else _INNER).get(module)
    if our_name is None:
        raise InputError(f"{source} has the tensor {name}, which is not implemented.")
    prefix = "" if layer is None else f"layer_{layer}."
    parts = {
        our_name: tensor * description.query_scale if our_name == "attention.query" else tensor
    }
    if our_name == "attention.fused" and len(tensor) % (3 * description.architecture.heads) == 0:
        by_head = tensor.reshape(description.architecture.heads, 3, -1, *tensor.shape[1:])
        parts = {
            f"attention.{part}": by_head[:, index].reshape(-1, *tensor.shape[1:])
            for index, part in enumerate(("query", "key", "value"))
        }
    for path, array in parts.items():
        if kind == "bias":
            yield f"{prefix}{path}.bias", array
        elif path.endswith("norm"):
            yield f"{prefix}{path}.scale", array + 1 if is_gemma else array
        elif path == "tokens":
            yield "tokens.embedding", array
        else:
            yield f"{prefix}{path}.kernel", array.T
