"""A tiny made-up Llama, saved as Hugging Face would save it."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxattn

TEXT = "Ana likes red. Bob likes green. Bob likes"
WORDS = ["?", "<s>", "Ana", "Bob", "likes", "red", "green", "."]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 40,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "rope_theta": 9,
}


def save_tokenizer(folder, words=WORDS, pieces=r"\w+|[^\w\s]+"):
    """It adds BOS, and each match of `pieces` is a token. Every `tokenizers` reads this format."""
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    settings = {
        "version": "1.0",
        # Saved tokenizers often carry this.
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": f"<s>|{pieces}"},
            "behavior": "Removed",
            "invert": True,
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: at for at, word in enumerate(words)},
            "unk_token": "?",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(settings))


def save_model(folder, seed=0):
    layer = {f"self_attn.{name}_proj": (8, 8) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (6, 8), "mlp.up_proj": (6, 8), "mlp.down_proj": (8, 6)}
    layer |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (8, 8), "norm": (8,)}
    draws = np.random.default_rng(seed)
    folder.mkdir()
    tensors = {f"model.{k}.weight": np.float16(draws.normal(0, 0.6, v)) for k, v in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_tokenizer(folder)
    return folder


def load_or_skip(name):
    """A model from the Hub. The test is skipped where the Hub cannot be reached."""
    try:
        return jaxattn.pretrained.load(name)
    except jaxattn.InputError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(str(error))
