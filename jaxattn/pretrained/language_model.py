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
from jaxattn.hub import ModelFiles
from jaxattn.model import Model, Transformer
from jaxattn.positions import RoPE
from jaxattn.pretrained.configs import describe
from jaxattn.pretrained.tensors import count_weights, read_tensors
from jaxattn.pretrained.weights import convert
from jaxattn.training.memory import available_memory, require_memory


@dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """A pretrained model with its tokenizer, as `load` returns it.

    Attributes:
        name: The name or folder that it was loaded from, followed by `@revision` if one was given.
        model: The network and its weights. It is an ordinary `Model`, which takes token indices and
            has all the usual activation sites and edits.
        tokenizer: Its `tokenizers.Tokenizer`, with truncation and padding turned off.
        bos_token: The index of its beginning-of-sequence token, or None if its config names none.
    """

    name: str
    model: Model
    tokenizer: Any
    bos_token: int | None

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r})"

    @property
    def architecture(self) -> Transformer:
        """The `Transformer` settings into which the model's config.json was translated."""
        assert isinstance(self.model.architecture, Transformer)
        return self.model.architecture

    @property
    def planes(self) -> int:
        """The number of RoPE planes in each head."""
        rope = self.architecture.position
        assert isinstance(rope, RoPE)
        return len(rope.plane_features(self.architecture.geometry(self.model.signature)))

    def without_planes(self, planes: Iterable[int]) -> "LanguageModel":
        """Make a copy of the model in which some RoPE planes add nothing to any head's logits.

        Args:
            planes: The indices of the planes to mask. Plane 0 is the fastest.

        Returns:
            The copy, which shares this model's weights. These planes replace any that were masked
            before.

        Raises:
            InputError: If the model has no such plane.
        """
        masked, valid = set(planes), range(self.planes)
        if outside := masked.difference(valid):
            raise InputError(f"{self.name} has the planes 0 to {valid[-1]}, not {min(outside)}.")
        mask = tuple(int(plane not in masked) for plane in valid)
        rope = self.architecture.position.model_copy(update={"plane_mask": mask})
        architecture = self.architecture.model_copy(update={"position": rope})
        return replace(self, model=replace(self.model, architecture=architecture))

    def digest(self) -> str:
        """Compute a fingerprint of the architecture and the values of the weights.

        It does not depend on how the weights' files were sharded or labelled, so it reveals
        checkpoints that are duplicates.

        Returns:
            A SHA-256 digest in hexadecimal.
        """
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
    """Load a language model from the Hugging Face Hub or from a folder, with float32 weights.

    The model types `llama`, `qwen2`, `gemma2`, `gpt_neox` and `gptj` are supported. The weights
    must be safetensors: pickled weights and a model's own code are never loaded.

    Args:
        source: A name on the Hub, such as `EleutherAI/pythia-14m`, or a folder with config.json.
        revision: A branch, tag or commit of a model on the Hub. By default, its main branch.
        tokenizer: Another name or folder to take tokenizer.json from, for a checkpoint that was
            saved without one.

    Returns:
        The model with its tokenizer.

    Raises:
        InputError: If a file cannot be found or read, if the model has a setting or a tensor that
            is not implemented, or if its weights do not fit in memory.
    """
    files = ModelFiles(source, revision)
    name = f"{source}@{revision}" if revision else str(source)
    description = describe(files.read_json(files.require("config.json")), name)
    loaded_tokenizer = _load_tokenizer(ModelFiles(tokenizer) if tokenizer else files)
    shards = files.shards()
    weight_bytes = 4 * sum(map(count_weights, shards))
    advice = "Use a smaller model or a larger machine."
    require_memory(name, weight_bytes, available_memory(), advice)
    tensors = (tensor for shard in shards for tensor in read_tensors(shard))
    model = convert(description, tensors, name)
    return LanguageModel(name, model, loaded_tokenizer, description.bos_token)


def _load_tokenizer(files: ModelFiles) -> Any:
    advice = "Name a model or folder that has one with tokenizer= (--tokenizer)."
    tokenizers, path = extra("tokenizers"), files.require("tokenizer.json", advice)
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # It raises nothing narrower.
        raise InputError(f"Cannot read {path} ({error}). {advice}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
