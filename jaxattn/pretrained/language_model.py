"""A pretrained model with its tokenizer."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jaxattn.errors import InputError, extra
from jaxattn.model import Model, Output, Transformer
from jaxattn.positions import RoPE
from jaxattn.pretrained.configs import describe
from jaxattn.pretrained.exported import Exported, read_exported
from jaxattn.pretrained.prompts import Prompt
from jaxattn.pretrained.revisions import find_weights
from jaxattn.pretrained.tensors import count_weights, read_tensors
from jaxattn.pretrained.weights import convert
from jaxattn.runtime.hub import ModelFiles
from jaxattn.runtime.memory import available_memory, memory_of, require_memory
from jaxattn.tasks.data.tokenizing import can_encode, encode, read_tokenizer


@dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """A pretrained model with its tokenizer, as `load` returns it.

    Attributes:
        name: The name or folder that it was loaded from, followed by `@revision` if one was given.
        model: The network and its weights. It is an ordinary `Model`, which takes strings or token
            indices, and has all the usual activation sites and edits. Calling this calls that.
        tokenizer: Its `tokenizers.Tokenizer`, with truncation and padding turned off. Under
            `tokenizers` 1.x it is compiled.
        bos_token: The index of its beginning-of-sequence token, or None if it has none.
        is_main: Whether it is a revision that shares a file of weights with its main branch.
        commit: The commit that it was loaded from, if it is on the Hub.
        exported: What it says of its task, if it is one of jaxattn's own exports.
    """

    name: str
    model: Model
    tokenizer: Any
    bos_token: int | None
    is_main: bool = False
    commit: str | None = None
    exported: Exported | None = None

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r})"

    def __call__(self, inputs: Any, **options: Any) -> Output:
        """Run the model on `inputs`, such as a string, with the `options` of a `Model`'s call."""
        return self.model(inputs, **options)

    @property
    def adds_bos(self) -> bool:
        """Whether its tokenizer puts the beginning-of-sequence token before a text."""
        return _added_first(self.tokenizer) is not None

    @property
    def architecture(self) -> Transformer:
        """The `Transformer` settings into which the model's config.json was translated."""
        assert isinstance(self.model.architecture, Transformer)
        return self.model.architecture

    @property
    def planes(self) -> int:
        """The number of RoPE planes in each head, which is 0 under another encoding."""
        rope = self.architecture.position
        if not isinstance(rope, RoPE):
            return 0
        geometry = self.architecture.geometry(self.model.signature)
        return len(rope.plane_features(geometry))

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
        masked = set(planes)
        valid = range(self.planes)
        if not valid:
            raise InputError(f"{self.name} does not use RoPE, so it has no planes to mask.")
        outside = masked.difference(valid)
        if outside:
            raise InputError(f"{self.name} has the planes 0 to {valid[-1]}, not {min(outside)}.")
        mask = tuple(int(plane not in masked) for plane in valid)
        rope = self.architecture.position.model_copy(update={"plane_mask": mask})
        architecture = self.architecture.model_copy(update={"position": rope})
        model = replace(self.model, architecture=architecture)
        return replace(self, model=model)

    def digest(self) -> str:
        """Compute a fingerprint of the architecture and the values of the weights.

        It does not depend on how the weights' files were sharded or labelled, so it reveals
        checkpoints that are duplicates.

        Returns:
            A SHA-256 digest in hexadecimal.
        """
        return self._digest

    @cached_property
    def _digest(self) -> str:
        # Without defaults, so that adding a setting to the transformer changes no digest.
        digest = hashlib.sha256(_changed_settings(self.architecture).encode())
        for array in jax.tree.leaves(self.model.params):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @cached_property
    def matrix_digests(self) -> dict[str, str]:
        """The SHA-256 digest of each matrix that training must change, by its dotted name.

        Gains and biases may stay the same, a table of positions may be sinusoidal, and a matrix of
        zeros stands for a part that the model lacks.
        """
        digests = {}
        for name, array in flatten_dict(self.model.params, sep=".").items():
            values = np.ascontiguousarray(array)
            if values.ndim > 1 and name != "position.table" and values.any():
                digests[name] = hashlib.sha256(values.data).hexdigest()
        return digests


def _changed_settings(architecture: Transformer) -> str:
    settings = architecture.to_dict()
    changed = {key: settings[key] for key in architecture.written()}
    return json.dumps(changed, sort_keys=True)


def load(
    source: str | os.PathLike,
    revision: str | None = None,
    *,
    tokenizer: str | os.PathLike | None = None,
    allow_pickle: bool = False,
    weights: str | None = None,
) -> LanguageModel:
    """Load a language model from the Hugging Face Hub or from a folder, with float32 weights.

    The model types `gpt2`, `llama`, `mistral`, `ministral`, `qwen2`, `qwen3`, `olmo2`, `gemma2`,
    `gpt_neox` and `gptj` are supported. A model's own code is never loaded.

    Args:
        source: A name on the Hub, such as `EleutherAI/pythia-14m`, or a folder with config.json.
        revision: A branch, tag or commit of a model on the Hub. By default, its main branch.
        tokenizer: Another name or folder to take tokenizer.json from, for a checkpoint that was
            saved without one. By default it is then looked for in the folder above.
        allow_pickle: Whether to read `pytorch_model.bin` if there are no safetensors, or if a
            revision's are a copy of the main branch's. That goes through the `weights_only` loader
            of torch 2.6 or later, from the `pickle` extra.
        weights: Which file to read where there are several: `model.safetensors`,
            `pytorch_model.bin`, or either with `.index.json` added for its shards.

    Returns:
        The model with its tokenizer.

    Raises:
        InputError: If a file cannot be found or read, if the model has a setting or a tensor that
            is not implemented, if its weights do not fit in memory, or if an early revision has
            only the main branch's weights.
    """
    files = ModelFiles(source, revision)
    return load_files(files, tokenizer=tokenizer, allow_pickle=allow_pickle, weights=weights)


def load_files(
    files: ModelFiles,
    tokenizer: str | os.PathLike | None,
    allow_pickle: bool,
    weights: str | None,
    later_revisions: Sequence[str] = (),
) -> LanguageModel:
    """Do as `load` does. `later_revisions` are those known to come after this one in training."""
    name = f"{files.source}@{files.revision}" if files.revision else files.source
    config = files.read_json(files.require("config.json"))
    description = describe(config, name)
    tokenizer_files = _tokenizer_files(files, tokenizer)
    loaded_tokenizer = _load_tokenizer(tokenizer_files)
    shards, is_main = find_weights(
        files, allow_pickle=allow_pickle, chosen=weights, later=later_revisions
    )

    weight_bytes = 4 * sum(count_weights(shard) for shard in shards)
    device = jax.local_devices()[0]
    available = min(available_memory(), memory_of(device))  # They pass through the host.
    require_memory(name, weight_bytes, available, hint="Use a smaller model or a larger machine.")
    tensors = (tensor for shard in shards for tensor in read_tensors(shard))
    model = convert(description, tensors, name)

    exported = read_exported(config)
    encoder = text_encoder(loaded_tokenizer, _added_first(loaded_tokenizer), exported)
    tokenizer_config = tokenizer_files.optional_json("tokenizer_config.json")
    return LanguageModel(
        name=name,
        model=replace(model, encode=encoder),
        tokenizer=loaded_tokenizer,
        bos_token=_bos_token(loaded_tokenizer, tokenizer_config, config),
        is_main=is_main,
        commit=files.commit,
        exported=exported,
    )


def _tokenizer_files(files: ModelFiles, named: str | os.PathLike | None) -> ModelFiles:
    """A Trainer often saves its tokenizer once, above its checkpoints."""
    if named:
        return ModelFiles(named)
    if files.folder and not files.find("tokenizer.json"):
        above = ModelFiles(files.folder.resolve().parent)
        if above.find("tokenizer.json"):
            return above
    return files


def _added_first(tokenizer: Any) -> int | None:
    """Return the special token that the tokenizer puts before a text, if there is one."""
    added = tokenizer.encode("").ids
    if not added:
        return None
    special = added[0]
    # It may also be an end marker, which a text of ordinary tokens tells apart.
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token])
        if not can_encode(tokenizer, text):
            continue
        plain_ids = encode(tokenizer, text)
        if plain_ids and plain_ids[0] != special:
            comes_first = tokenizer.encode(text).ids[0] == special
            return special if comes_first else None
    return None


def _bos_token(tokenizer: Any, settings: dict[str, Any], config: dict[str, Any]) -> int | None:
    """Return what the tokenizer puts first, or else what it names, or what the config names."""
    token = _added_first(tokenizer)
    name = settings.get("bos_token")
    if isinstance(name, dict):
        name = name.get("content")
    if token is None and name:
        token = tokenizer.token_to_id(str(name))
    if token is None:
        token = config.get("bos_token_id")
    return token if isinstance(token, int) else None


def text_encoder(
    tokenizer: Any, bos: int | None, exported: Exported | None
) -> Callable[[str], list[int]]:
    """Return a function from text to ids. It puts any `bos` first, unless the text does so."""

    def encoder(text: str) -> list[int]:
        if exported:
            text = exported.respell(Prompt(text)).text
        ids = encode(tokenizer, text)
        if bos is None or ids[:1] == [bos]:
            return ids
        return [bos, *ids]

    return encoder


def _load_tokenizer(files: ModelFiles) -> Any:
    extra("tokenizers")  # So that the error names this feature's extra.
    advice = "Name a model or folder that has one with tokenizer= (--tokenizer)."
    return read_tokenizer(files.require("tokenizer.json", advice))
