"""A pretrained model with its tokenizer."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxattn.errors import InputError, extra
from jaxattn.model import Model, Transformer
from jaxattn.positions import RoPE
from jaxattn.pretrained.configs import describe
from jaxattn.pretrained.files import ModelFiles, count_weights, read_tensors
from jaxattn.pretrained.weights import convert
from jaxattn.training.memory import available_memory, require_memory


@dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """`model` is the usual `Model`, and `tokenizer` is a `tokenizers.Tokenizer`."""

    name: str
    model: Model
    tokenizer: Any
    bos_token: int | None

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r})"

    @property
    def architecture(self) -> Transformer:
        assert isinstance(self.model.architecture, Transformer)
        return self.model.architecture

    @property
    def planes(self) -> int:
        """How many RoPE planes each head has."""
        rope = self.architecture.position
        assert isinstance(rope, RoPE)
        return len(rope.plane_features(self.architecture.geometry(self.model.signature)))

    def without_planes(self, planes: Iterable[int]) -> "LanguageModel":
        """With these planes masked in every head. Plane 0 is the fastest."""
        masked, valid = set(planes), range(self.planes)
        if outside := masked.difference(valid):
            raise InputError(f"{self.name} has the planes 0 to {valid[-1]}, not {min(outside)}.")
        mask = tuple(int(plane not in masked) for plane in valid)
        rope = self.architecture.position.model_copy(update={"plane_mask": mask})
        architecture = self.architecture.model_copy(update={"position": rope})
        return replace(self, model=replace(self.model, architecture=architecture))

    def digest(self) -> str:
        """Of the weights as numbers, however their files were sharded or labelled."""
        digest = hashlib.sha256(json.dumps(self.architecture.to_dict()).encode())
        for array in jax.tree.leaves(self.model.params):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def load(
    source: str | os.PathLike,
    revision: str | None = None,
    *,
    tokenizer: str | os.PathLike | None = None,
) -> LanguageModel:
    """Load a model by its name on the Hugging Face Hub, or from a folder, as float32.

    Args:
        revision: A branch, tag or commit.
        tokenizer: Another name or folder to take tokenizer.json from.
    """
    files = ModelFiles(source, revision)
    name = f"{source}@{revision}" if revision else str(source)
    described = describe(files.read_json(files.require("config.json")), name)
    loaded_tokenizer = _tokenizer(ModelFiles(tokenizer) if tokenizer else files)
    shards = files.shards()
    least, mend = 4 * sum(map(count_weights, shards)), "Use a smaller model or a larger machine."
    require_memory(name, least, available_memory(), mend)
    tensors = (tensor for shard in shards for tensor in read_tensors(shard))
    model = convert(described, tensors, name)
    return LanguageModel(name, model, loaded_tokenizer, described.bos_token)


def _tokenizer(files: ModelFiles) -> Any:
    mend = "Name a model or folder that has one with tokenizer= (--tokenizer)."
    tokenizers, path = extra("tokenizers"), files.require("tokenizer.json", mend)
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # It raises nothing narrower.
        raise InputError(f"Cannot read {path} ({error}). {mend}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
