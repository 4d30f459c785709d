"""Between Hugging Face tensors and parameters of the transformer. No tensor is passed over."""

import re
from collections.abc import Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxattn.errors import InputError
from jaxattn.model import Model, Signature, Transformer
from jaxattn.pretrained.configs import Description
from jaxattn.settings.keys import differences, nest

Named = Iterator[tuple[str, np.ndarray]]
# What `torch.compile`, and training on several devices, add to a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module)\.")
# Causal masks and RoPE tables, which older files store and the settings determine.
_BUFFER = re.compile(r".*\.(inv_freq|masked_bias|attn\.bias|attention\.bias)")
_TABLES = {"tokens": "embedding", "position": "table"}
_FUSED = "attention.fused"
_PARTS = ("attention.query", "attention.key", "attention.value")


def convert(
    description: Description, tensors: Iterable[tuple[str, np.ndarray]], source: str
) -> Model:
    """Build a `Model` from Hugging Face tensors, which must be exactly those that it needs."""
    params = {
        name: jnp.asarray(array)
        for their_name, tensor in tensors
        if not _BUFFER.fullmatch(their_name)
        for name, array in _as_params(description, their_name, tensor, source)
    }
    architecture = description.architecture
    if architecture.tied_readout and "readout.kernel" in params:
        embedding = params.setdefault("tokens.embedding", params["readout.kernel"].T)
        if jnp.array_equal(params["readout.kernel"].T, embedding):
            del params["readout.kernel"]
        else:
            architecture = architecture.model_copy(update={"tied_readout": False})
    expected = parameter_shapes(architecture, description.signature)
    for name in (name for name in expected if name.endswith(description.family.lacks)):
        params.setdefault(name, jnp.zeros(expected[name]))
    shapes = {name: array.shape for name, array in params.items()}
    for name, (wanted, found) in differences(expected, shapes).items():
        raise InputError(
            f"The weights of {source} do not fit its config.json: {name} is {found or 'absent'} "
            f"and should be {wanted or 'absent'}. Is it a whole causal language model?"
        )
    return Model(architecture, description.signature, nest(params))


def parameter_shapes(architecture: Transformer, signature: Signature) -> dict[str, tuple[int, ...]]:
    short = Signature(signature.vocabulary_size, signature.output_size, (2,))
    model = jax.eval_shape(lambda key: Model.init(architecture, short, key), jax.random.key(0))
    return {name: leaf.shape for name, leaf in flatten_dict(model.params, sep=".").items()}


def _as_params(description: Description, name: str, tensor: np.ndarray, source: str) -> Named:
    """Yield the parameters that one Hugging Face tensor holds, under our names and layout."""
    family = description.family
    heads = description.architecture.heads
    pattern = rf"(?:{family.body}\.)?(?:{family.layers}\.(\d+)\.)?(.+)\.(weight|bias)"
    match = re.fullmatch(pattern, _WRAPPERS.sub("", name))
    layer, theirs, kind = match.groups() if match else (None, "", "")
    module = (family.outer if layer is None else family.inner).get(theirs)
    if module is None:
        raise InputError(f"{source} has the tensor {name}, which is not implemented.")
    leaf = "bias" if kind == "bias" else _leaf(module)
    if leaf == "kernel" and (family.is_transposed or layer is None):
        tensor = tensor.T
    parts = {module: tensor + family.norm_offset if leaf == "scale" else tensor}
    if module == _FUSED and tensor.shape[-1] % (3 * heads) == 0:
        groups = heads if family.fused_by == "head" else 1
        split = np.unstack(tensor.reshape(*tensor.shape[:-1], groups, 3, -1), axis=-2)
        parts = dict(zip(_PARTS, (x.reshape(*x.shape[:-2], -1) for x in split), strict=True))
    for part, array in parts.items():
        if part == _PARTS[0] and int(layer or 0) < len(description.query_scales):
            array = array * np.float32(description.query_scales[int(layer or 0)])
        prefix = "" if layer is None else f"layer_{layer}."
        yield f"{prefix}{part}.{leaf}", array


def as_tensors(description: Description, params: Mapping[str, np.ndarray]) -> Named:
    """The reverse of `convert`, for a config whose query scales are 1."""
    family = description.family
    settings = description.architecture
    # Of two names for one module, the later is the family's own.
    names = {
        ours: theirs if ours == "readout" else f"{family.body}.{theirs}"
        for theirs, ours in family.outer.items()
    }
    for layer in range(settings.layers):
        prefix = f"{family.body}.{family.layers}.{layer}"
        names |= {f"layer_{layer}.{o}": f"{prefix}.{t}" for t, o in family.inner.items()}
    groups = settings.heads if family.fused_by == "head" else 1
    for module, theirs in names.items():
        parts = [module.replace(_FUSED, part) for part in _PARTS] if _FUSED in module else [module]
        for leaf, kind in {_leaf(module): "weight", "bias": "bias"}.items():
            if f"{parts[0]}.{leaf}" not in params:
                continue
            tensor, *others = arrays = [params[f"{part}.{leaf}"] for part in parts]
            if others:
                by_group = [one.reshape(*one.shape[:-1], groups, -1) for one in arrays]
                tensor = np.stack(by_group, axis=-2).reshape(*tensor.shape[:-1], -1)
            if leaf == "kernel" and (family.is_transposed or module == "readout"):
                tensor = tensor.T
            tensor = tensor - family.norm_offset if leaf == "scale" else tensor
            yield f"{theirs}.{kind}", np.ascontiguousarray(tensor, np.float32)


def _leaf(module: str) -> str:
    return _TABLES.get(module, "scale" if module.endswith("norm") else "kernel")
