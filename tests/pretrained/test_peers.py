"""Against `transformers` on tiny random models, and against stored scores of real ones."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from language_models import load_or_skip, save_model, save_tokenizer

import jaxattn
from jaxattn import positions, pretrained
from jaxattn.pretrained.layerwise import run_by_layer
from jaxattn.pretrained.tokenising import tokenise

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

SIZES = {"vocab_size": 40, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 24, "num_key_value_heads": 2, "rms_norm_eps": 1e-2}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 30.0,
    "factor": 4.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rope(theta, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | more}


MODELS = {
    "llama 3": ("llama", GATED | {"head_dim": 16, "rope_parameters": LLAMA_3}),
    "tied llama with biases": (
        "llama",
        GATED
        | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
        | rope(70.0, rope_type="linear", factor=3.0),
    ),
    "qwen2": (
        "qwen2",
        GATED
        | rope(50.0)
        | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "gemma2": (
        "gemma2",
        GATED
        | rope(20.0)
        | {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 5}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 24} | rope(40.0, partial_rotary_factor=0.5)),
    "sequential gpt_neox": (
        "gpt_neox",
        {"intermediate_size": 24, "use_parallel_residual": False, "attention_bias": False}
        | rope(9.0, partial_rotary_factor=0.75),
    ),
    "mistral": ("mistral", GATED | rope(60.0) | {"sliding_window": 4, "head_dim": 6}),
    "qwen3": ("qwen3", GATED | rope(60.0) | {"head_dim": 12, "attention_bias": True}),
    "olmo2": ("olmo2", GATED | rope(30.0, rope_type="dynamic", factor=2.0)),
    "gpt2": ("gpt2", {"n_positions": 16}),
    "gpt2 scaled by layer": (
        "gpt2",
        {"n_inner": 24, "scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False},
    ),
    "gptj": ("gptj", {"rotary_dim": 4, "n_inner": 24}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_attention_match_transformers(name, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(MODELS[name][0], **SIZES, **MODELS[name][1])
    theirs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tokens = np.random.default_rng(0).integers(0, 40, 11)
    with torch.no_grad():
        for weight in theirs.parameters():  # Norms and biases start at values that hide slips.
            weight.copy_((weight + 0.1 * torch.randn_like(weight)).bfloat16())
        expected = theirs.eval()(torch.tensor(tokens)[None], output_attentions=True)
    theirs.bfloat16().save_pretrained(tmp_path, max_shard_size="10KB")
    save_tokenizer(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    model = pretrained.load(tmp_path).model
    logits, activations = jax.jit(lambda tokens: model(tokens))(tokens)
    np.testing.assert_allclose(logits, expected.logits[0], atol=2e-4)
    for layer, pattern in enumerate(expected.attentions):
        np.testing.assert_allclose(activations[f"layer_{layer}.pattern"], pattern[0], atol=2e-5)
    by_layer, _ = run_by_layer(model, tokens.tolist(), last=2)
    np.testing.assert_allclose(by_layer, expected.logits[0, -2:].log_softmax(1), atol=2e-4)


class NotTensors:
    pass


@pytest.mark.parametrize("is_sharded", [False, True])
def test_pickled_weights_are_read_only_on_request(is_sharded, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import load_file

    folder = save_model(tmp_path / "model")
    expected, tensors = pretrained.load(folder).digest(), load_file(folder / "model.safetensors")
    files = {
        name: f"pytorch_model{f'-{at % 2}' * is_sharded}.bin" for at, name in enumerate(tensors)
    }
    for at, file in enumerate(sorted(set(files.values()))):
        own = {name: tensors[name] for name in tensors if files[name] == file}
        torch.save(own, folder / file, _use_new_zipfile_serialization=not at)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    with pytest.raises(jaxattn.InputError, match="--allow-pickle"):
        pretrained.load(folder)
    assert pretrained.load(folder, allow_pickle=True).digest() == expected
    torch.save({"weight": NotTensors()}, folder / file)
    with pytest.raises(jaxattn.InputError, match=r"more than named tensors \(UnpicklingError"):
        pretrained.load(folder, allow_pickle=True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(jaxattn.InputError, match=r"Install 2\.6"):
        pretrained.load(folder, allow_pickle=True)


REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "pretrained_scores.json").read_text())


@pytest.mark.parametrize("known", REFERENCE, ids=lambda known: known["model"])
def test_scores_of_real_models_match_literal_swaps_through_transformers(known):
    model = load_or_skip(known["model"])
    options = {key: known[key] for key in ("temperature", "fixed_prefix")}
    found = jaxattn.score(model, known["text"], planes=False, progress=False, **options).squeeze()
    assert found.token_id.values.tolist() == known["token_ids"]
    assert found.top_token_id.values.tolist() == known["top_token_ids"]
    np.testing.assert_allclose(found.top_log_probability, known["top_log_probs"], atol=0.02)
    for name in ("positional", "symbolic"):
        np.testing.assert_allclose(found[name], known[name], atol=2e-3)


@pytest.mark.parametrize("known", REFERENCE, ids=lambda known: known["model"])
def test_sentences_and_answers_are_cut_as_transformers_cuts_the_text(known):
    import transformers

    model = load_or_skip(known["model"])
    sentences = ["Zoë said 3.5.", ' "Why?"\n\n', "It is late. \n", "A b!", " Bob likes"]
    text = "".join(sentences)
    theirs = transformers.AutoTokenizer.from_pretrained(known["model"])
    last_characters = [
        end - 1 for _, end in theirs(text, return_offsets_mapping=True).offset_mapping
    ]
    ends = np.cumsum(list(map(len, sentences)))
    found = tokenise(model, pretrained.Prompt(text, "green"), "sentence", 0, bos=False)
    expected = np.searchsorted(ends, last_characters, side="right")
    assert found.block_of_each_token()[:-1] == expected[:-1].tolist()
    assert [*found.ids, *found.answer] == theirs(f"{text} green").input_ids


@pytest.mark.parametrize("heads", [8, 6])
def test_alibi_and_t5_match_transformers(heads):
    import torch
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor
    from transformers.models.t5.modeling_t5 import T5Attention

    at, geometry = jax.numpy.arange(200), jaxattn.Geometry(heads, heads, 1, 200)
    pairs = positions.Pairs(at[None, -1:, None], at[None, None])
    queries = jax.numpy.zeros((1, 1, heads, 1))
    theirs = build_alibi_tensor(torch.ones(1, 200), heads, torch.float32)[:, 0].numpy()
    ours = positions.ALiBi().bias({}, queries, pairs, geometry)[0, :, 0]
    np.testing.assert_allclose(ours, theirs - theirs[:, -1:], atol=1e-4)

    buckets = T5Attention._relative_position_bucket(torch.arange(-199, 1), False, 4 * heads, 128)
    table = jax.random.normal(jax.random.key(0), (4 * heads, heads))
    ours = positions.T5(buckets=4 * heads).bias({"table": table}, queries, pairs, geometry)
    np.testing.assert_array_equal(ours[0, :, 0].T, table[buckets.numpy()])
