"""Loading and scoring tiny made-up models, without torch or a network."""

import http.server
import json
import shutil
import sys
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest
from language_models import CONFIG, TEXT, WORDS, save_model, save_tokenizer
from safetensors.numpy import load_file, save_file

import jaxattn
from jaxattn import InputError, pretrained
from jaxattn.cli import main
from jaxattn.model import Signature
from jaxattn.pretrained.configs import describe
from jaxattn.pretrained.prompts import Prompt
from jaxattn.pretrained.tokenising import tokenise
from jaxattn.probes import PlaneScores, Scores


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "step10")


@pytest.mark.slow
def test_scores_by_layer_equal_the_usual_probes_on_the_whole_model(folder):
    model, texts = pretrained.load(folder), [Prompt(TEXT, " green"), TEXT.replace("red", "Bob")]
    found = jaxattn.score(
        model,
        texts,
        blocks="sentence",
        bos=False,
        temperature=0.1,
        masked_planes=[1],
        progress=False,
    )
    assert found.token[0].values.tolist() == TEXT.replace(".", " .").split()
    assert found.block[0].values.tolist() == [-1, 0, 0, 0, 1, 1, 1, 1, 2, -1]

    def whole(tokens):
        options = {"temperature": 0.1, "fixed_prefix": 1, "block_size": (3, 4, 1)}
        examples = jaxattn.Example(tokens[None], tokens[None])
        return Scores(**options).of(model.model, examples) | PlaneScores(**options).of(
            model.model, examples
        )

    for name, each in jax.jit(jax.vmap(whole))(found.token_id.values).items():
        if name == "clearance":  # It is worked out from the means.
            continue
        # A layer at a time, each layer gets the shuffles of the first.
        at = 0 if name.endswith("_shuffled") else slice(None)
        np.testing.assert_allclose(found[name][at], np.mean(each.values, axis=0)[at], atol=1e-4)
        if name != "plane_angle":
            deviations = found[f"{name}_std"][at], np.std(each.values, axis=0)[at]
            np.testing.assert_allclose(*deviations, atol=1e-4)
    lean = found.positional - found.symbolic - found.positional_shuffled + found.symbolic_shuffled
    assert (np.sign(found.clearance) == np.sign(lean)).all()
    tokens, kept = found.token_id[0].values, np.array([True, False, True, False])
    edits = [jaxattn.Edit(f"layer_{layer}.query", 0.0, ~kept) for layer in range(2)]
    for name, made in [("answer_probability", []), ("masked_answer_probability", edits)]:
        expected = jax.nn.softmax(model.model(tokens, edits=made).logits[-1])[WORDS.index("green")]
        np.testing.assert_allclose(found[name][0], expected, atol=1e-5)


@pytest.mark.slow
def test_a_trajectory_is_ordered_by_step_warns_of_duplicates_and_resumes(
    folder, monkeypatch, capsys
):
    early, copy = save_model(folder.with_name("step2"), seed=1), folder.with_name("step30")
    shutil.copytree(folder, copy)
    save_file(load_file(folder / "model.safetensors"), copy / "model.safetensors", {"other": "1"})
    out = folder.with_name("out")
    arguments = ["score", folder, copy, early, "--text", TEXT, "--no-bos", "--out", out, "--json"]
    monkeypatch.setattr(sys, "argv", ["jaxattn", *map(str, arguments)])
    with pytest.warns(UserWarning, match="step30 has the same weights"), pytest.raises(SystemExit):
        main()
    printed = json.loads(capsys.readouterr().out)
    assert printed["step"] == [2, 10, 30] and 1 not in printed["token_ids"][0]
    assert (out / "scores.png").is_file()

    monkeypatch.setattr("jaxattn.pretrained.prompt_scores.run_by_layer", None)
    again = jaxattn.score([folder, early], TEXT, bos=False, out=out, progress=False)
    assert again.positional.dims == ("member", "step", "layer", "head")
    assert again.positional[0].values.tolist() == printed["positional"][:2]


def test_every_prompt_gets_the_tokenizers_bos_and_only_built_in_ones_get_sentences(folder):
    options = {"planes": False, "progress": False}
    own = jaxattn.score(folder, TEXT, **options)
    ids = pretrained.load(folder).tokenizer.encode(TEXT).ids
    assert ids[0] == 1 and own.token_id[0].values.tolist() == ids and own.attrs["blocks"] == "1"
    assert jaxattn.open_checkpoints(folder, TEXT).examples.tokens[0].tolist() == ids[:-1]
    built_in = jaxattn.score(folder, pretrained.name_colour_prompts(2, 1), **options)
    assert built_in.token_id[0, 0] == 1
    assert built_in.block[0].values.tolist() == [-1, 0, 0, 0, 0, 1, 1, 1, 1, 2, -1]


@pytest.mark.parametrize(
    ("breaks", "pieces", "sizes"),
    [("\n", r"\n", (5, 5, 1)), ("\n\n", r"\n+(?!\S)|\n", (6, 6, 1))],
)
def test_a_line_break_belongs_to_the_sentence_that_it_ends(breaks, pieces, sizes, folder):
    """In the second case, as in GPT-2, two breaks are one token only at the end of a text."""
    save_tokenizer(folder, [*WORDS, "\n", "\n\n"], rf"\w+|\.|{pieces}")
    saved = json.loads((folder / "tokenizer.json").read_text()) | {"decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    model = pretrained.load(folder)
    model = replace(model, model=replace(model.model, signature=Signature(10, 10, (40,))))
    prompt = Prompt(TEXT.replace(". ", f".{breaks}"))
    assert tokenise(model, prompt, "sentence", 0, False).block_sizes == sizes


def test_edits_are_never_dropped_unnoticed(folder):
    model = pretrained.load(folder)
    edited = replace(model, model=model.model.with_edits(jaxattn.Edit("layer_1.key", 0.0)))
    with pytest.raises(InputError, match="with edits"):
        jaxattn.score(edited, TEXT, bos=False, progress=False)


def test_built_in_prompts_ask_for_a_fact_that_they_state_once():
    for prompt in pretrained.name_colour_prompts(256, count=3):
        *facts, question = prompt.text.split(". ")
        assert len({fact.split()[0] for fact in facts}) == 256
        assert question + prompt.answer in facts[1:]


def test_both_spellings_of_rope_settings_mean_the_same():
    older = CONFIG | {"rope_scaling": {"type": "linear", "factor": 4}}
    newer = CONFIG | {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 9},
    }
    for config in (older, newer):
        assert describe(config, "it").architecture.position.angles == pytest.approx((1 / 4, 1 / 12))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'.*llama"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_scaling of the type 'yarn'"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "wide"}, "Cannot use the config"),
        ({"tie_word_embeddings": False}, "readout.kernel is absent"),
        ({"num_hidden_layers": 1}, "layer_1.* should be absent"),
    ],
)
def test_settings_that_are_not_implemented_are_refused_by_name(change, message, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(InputError, match=message):
        pretrained.load(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "never loaded"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "fetch it again"),
        (lambda f: (f / "tokenizer.json").unlink(), "--tokenizer"),
        (lambda f: (f / "config.json").write_text("{"), "not JSON"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_broken_folders_say_what_to_do(spoil, message, folder):
    spoil(folder)
    with pytest.raises(InputError, match=message):
        pretrained.load(folder)


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(InputError, match="`pretrained` extra"):
        pretrained.load(folder)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated"),
        (404, "RepoNotFound", "neither a folder nor a model"),
        (404, "RevisionNotFound", "no revision 'step1'"),
        (None, "", "Check the name and the network"),
    ],
)
def test_refusals_of_the_hub_say_what_to_do(status, code, message, tmp_path, monkeypatch):
    import huggingface_hub

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        download = huggingface_hub.hf_hub_download
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}
        options |= {"local_files_only": status is None, "token": False}
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, **k, **options)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            with pytest.raises(InputError, match=message):
                pretrained.load("someone/model", "step1")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Ana likes red", {}, "too short"),
        ("", {}, "too short"),
        ("Ana likes red Bob", {"blocks": "sentence"}, "too short"),
        ("Ana " * 41, {}, "limit of 40 tokens"),
        (TEXT, {"masked_planes": [2]}, "planes 0 to 1"),
        (TEXT, {"temperature": 0}, "temperature"),
        (Prompt(TEXT, "green", verbatim=True), {}, "Start it with a space"),
        (Prompt("Ana likes red.", "green"), {}, "may be a new word or not"),
    ],
)
def test_prompts_that_cannot_be_scored_are_refused(text, options, message, folder):
    with pytest.raises(InputError, match=message):
        jaxattn.score(folder, text, bos=False, **options)
