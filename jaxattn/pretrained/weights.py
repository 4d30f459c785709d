"""Between Hugging Face tensors and parameters of the transformer. No tensor is passed over."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxattn.errors import InputError
from jaxattn.model import Model, Signature, Transformer
from jaxattn.pretrained.configs import Description
from jaxattn.settings.keys import nest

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
    params = {}
    for tensor_name, tensor in tensors:
        if _BUFFER.fullmatch(tensor_name):
            continue
        for name, array in _as_params(description, tensor_name, tensor, source):
            params[name] = jnp.asarray(array)

    architecture = description.architecture
    if architecture.tied_readout and "readout.kernel" in params:
        embedding = params.setdefault("tokens.embedding", params["readout.kernel"].T)
        if jnp.array_equal(params["readout.kernel"].T, embedding):
            del params["readout.kernel"]
        else:
            architecture = architecture.model_copy(update={"tied_readout": False})

    expected = parameter_shapes(architecture, description.signature)
    for name, shape in expected.items():
        if name.endswith(description.family.lacks) and name not in params:
            params[name] = jnp.zeros(shape)
    shapes = {name: array.shape for name, array in params.items()}
    for name in expected | shapes:
        found = shapes.get(name)
        wanted = expected.get(name)
        if found != wanted:
            raise InputError(
                f"The weights of {source} do not fit its config.json: {name} is "
                f"{found or 'absent'} and should be {wanted or 'absent'}. Is it a whole causal "
                "language model?"
            )
    return Model(architecture=architecture, signature=description.signature, params=nest(params))


def parameter_shapes(architecture: Transformer, signature: Signature) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter of such a model, by its dotted name."""
    short = Signature(
        vocabulary_size=signature.vocabulary_size,
        output_size=signature.output_size,
        token_shape=(2,),
    )
    model = jax.eval_shape(lambda key: Model.init(architecture, short, key), jax.random.key(0))
    return {name: leaf.shape for name, leaf in flatten_dict(model.params, sep=".").items()}


def _as_params(description: Description, name: str, tensor: np.ndarray, source: str) -> Named:
    """Yield the parameters that one Hugging Face tensor holds, under our names and layout."""
    family = description.family
    pattern = rf"(?:{family.body}\.)?(?:{family.layers}\.(\d+)\.)?(.+)\.(weight|bias)"
    match = re.fullmatch(pattern, _WRAPPERS.sub("", name))
    layer, their_module, kind = match.groups() if match else (None, "", "")
    modules = family.outer if layer is None else family.inner
    if their_module not in modules:
        raise InputError(f"{source} has the tensor {name}, which is not implemented.")
    module = modules[their_module]

    leaf = "bias" if kind == "bias" else _leaf(module)
    if leaf == "kernel" and (family.is_transposed or layer is None):
        tensor = tensor.T
    if leaf == "scale":
        tensor = tensor + family.norm_offset
    if layer is None:
        yield f"{module}.{leaf}", tensor
        return

    parts = {module: tensor}
    if module == _FUSED and tensor.shape[-1] % (3 * description.architecture.heads) == 0:
        parts = dict(zip(_PARTS, _unfuse(tensor, description), strict=True))
    for part, array in parts.items():
        if part == "attention.query" and int(layer) < len(description.query_scales):
            array = array * np.float32(description.query_scales[int(layer)])
        yield f"layer_{layer}.{part}.{leaf}", array


def as_tensors(description: Description, params: Mapping[str, np.ndarray]) -> Named:
    """Yield the Hugging Face tensors. This undoes `convert`, if the query scales are 1."""
    family = description.family
    for module, their_module in _their_modules(description).items():
        parts = [module]
        if _FUSED in module:
            parts = [module.replace(_FUSED, part) for part in _PARTS]
        for leaf in (_leaf(module), "bias"):
            if f"{parts[0]}.{leaf}" not in params:
                continue
            arrays = [params[f"{part}.{leaf}"] for part in parts]
            tensor = _fuse(arrays, description) if len(arrays) > 1 else arrays[0]
            if leaf == "kernel" and (family.is_transposed or module == "readout"):
                tensor = tensor.T
            if leaf == "scale":
                tensor = tensor - family.norm_offset
            kind = "bias" if leaf == "bias" else "weight"
            yield f"{their_module}.{kind}", np.ascontiguousarray(tensor, np.float32)


def _their_modules(description: Description) -> dict[str, str]:
    """Return the Hugging Face name of each of our modules. Of two, the later is the usual one."""
    family = description.family
    names = {}
    for theirs, ours in family.outer.items():
        names[ours] = theirs if ours == "readout" else f"{family.body}.{theirs}"
    for layer in range(description.architecture.layers):
        for theirs, ours in family.inner.items():
            names[f"layer_{layer}.{ours}"] = f"{family.body}.{family.layers}.{layer}.{theirs}"
    return names


def _fused_groups(description: Description) -> int:
    """Return how many times queries, keys and values take turns along a fused tensor."""
    return description.architecture.heads if description.family.fused_by == "head" else 1


def _fuse(parts: Sequence[np.ndarray], description: Description) -> np.ndarray:
    leading = parts[0].shape[:-1]
    groups = _fused_groups(description)
    by_group = [part.reshape(*leading, groups, -1) for part in parts]
    return np.stack(by_group, axis=-2).reshape(*leading, -1)


def _unfuse(tensor: np.ndarray, description: Description) -> list[np.ndarray]:
    leading = tensor.shape[:-1]
    by_group = tensor.reshape(*leading, _fused_groups(description), len(_PARTS), -1)
    return [part.reshape(*leading, -1) for part in np.unstack(by_group, axis=-2)]


def _leaf(module: str) -> str:
    """Return our name for the parameter that Hugging Face calls the module's `weight`."""
    if module in _TABLES:
        return _TABLES[module]
    return "scale" if module.endswith("norm") else "kernel"
