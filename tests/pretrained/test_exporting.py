"""Members that leave: as plain files, and as folders from which `transformers` computes alike."""

import json

import jax
import numpy as np
import pytest
import scipy.special
from language_models import TEXT, save_tokenizer
from safetensors.numpy import load_file
from support import train_index

import jaxattn
from jaxattn import InputError, pretrained
from jaxattn.pretrained import Prompt
from jaxattn.pretrained.export.standard import standardise
from jaxattn.pretrained.series import Series
from jaxattn.pretrained.tokenising import tokens_of
from jaxattn.runs.export import write_for_transformers
from jaxattn.tasks.finite import example_batch
from jaxattn.training.steering import Ablation, steered
from jaxattn.training.step.batches import signature_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TASK = jaxattn.tasks.Recall(pairs=3, items=5, labels=4)
LAYER = {"norm": "layer", "mlp_width": 6}
GATED = {"mlp_width": 6, "mlp_gate": True}
NORMED_AFTER = {"input_norms": False, "output_norms": True}
TURNED = {"base": 9, "pairing": "interleaved", "plane_mask": [[1, 0], [1, 1], [0, 1], [1, 1]]}
EXPRESSIBLE = [
    ("llama", {}),
    ("llama", {"mlp_width": 6, "activation": "relu", "attention_bias": True, "key_heads": 2}),
    ("llama", {"position": TURNED, "embedding_scale": 0.3, "ablated": [[1, 2]]}),
    ("llama", {"position": {"base_angle": 2}, "value_width": 3, "query_key_width": 6}),
    ("llama", GATED | {"position": "none", "activation": "gelu_exact"}),
    ("mistral", {"windows": [3, 3]}),
    ("ministral", GATED | {"windows": [3, None]}),
    ("qwen3", {"query_key_norm": "head", "position": {"pairing": "interleaved"}}),
    ("olmo2", GATED | NORMED_AFTER | {"query_key_norm": "layer", "key_heads": 2}),
    ("gemma2", GATED | {"output_norms": True, "logit_cap": 1, "readout_cap": 30}),
    ("gpt2", LAYER | {"position": "ape", "key_heads": 1, "mlp_bias": True}),
    ("gpt2", {"norm": "layer", "position": "sinusoidal"}),
    ("gpt_neox", LAYER | {"block": "parallel", "position": {"base": 5, "planes": 1}}),
    ("gptj", LAYER | {"block": "parallel", "readout_bias": True}),
]


def random_model(task=TASK, seed=0, ablated=None, **settings):
    architecture = jaxattn.Transformer(**{"layers": 2, "heads": 4, "width": 16} | settings)
    shapes = jax.eval_shape(
        lambda: jaxattn.Model.init(architecture, signature_of(task), jax.random.key(0))
    )
    draws = np.random.default_rng(seed)
    model = jax.tree.map(lambda x: np.float32(draws.normal(0.1, 0.5, x.shape)), shapes)
    return steered(model, [Ablation(heads=ablated, strength=0.7)] if ablated else [], task, 0)


def assert_only_answers(logits, outputs):
    stray = np.delete(scipy.special.softmax(np.float64(logits), axis=-1), outputs, axis=-1)
    assert (stray.sum(axis=-1) < 1e-9).all()


def through_transformers(folder, text):
    import torch
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values())
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(ids).logits[0].numpy()
    assert_only_answers(logits, model.config.output_token_ids)
    return logits[:, model.config.output_token_ids]


@pytest.mark.peers
@pytest.mark.parametrize(("family", "settings"), EXPRESSIBLE)
def test_transformers_computes_the_same_logits(family, settings, tmp_path):
    model, text = random_model(**settings), "x3 y1 x0 y2 x4 y0 x0"
    write_for_transformers(tmp_path / "out", model, TASK)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == family
    expected = jax.jit(model)(TASK.parse(text)).logits
    np.testing.assert_allclose(through_transformers(tmp_path / "out", text), expected, atol=1e-4)


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["parts", "characters", "tokenizer", "table"])
def test_the_tokenizer_reads_a_tasks_own_text(kind, tmp_path):
    (tmp_path / "a.txt").write_text(f"{TEXT}\n" * 40)
    rows = [f"{'ab' * n},odd\n{'ab' * n}b,even\n" for n in range(1, 11)]
    (tmp_path / "a.csv").write_text("input,answer\n" + "".join(rows))
    save_tokenizer(tmp_path)
    tasks, book = jaxattn.tasks, {"path": tmp_path / "a.txt", "length": 8}
    task, typed, text = {
        "parts": lambda: (tasks.Binding(), "a=3 b=a #b:", None),
        "characters": lambda: (tasks.Text(**book), "Bob likes\nA", "Bob likes\nA"),
        "tokenizer": lambda: (tasks.Text(**book, tokenizer=tmp_path), "Bob likes.", "Bob likes."),
        "table": lambda: (tasks.Dataset(path=tmp_path / "a.csv"), "bab", "bab"),
    }[kind]()
    model, example = random_model(task, tied_readout=kind == "characters"), task.parse(typed)
    text = text or " ".join(",".join(task.vocabulary[i] for i in row) for row in example.tokens)
    write_for_transformers(tmp_path / "out", model, task)
    expected = jax.jit(model)(example.tokens).logits
    np.testing.assert_allclose(through_transformers(tmp_path / "out", text), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"position": "alibi"}, "model.position=.*alibi"),
        ({"position": "ape"}, "model.position=.*ape"),
        ({"position": {"angles": [1, 0.5, 0.1]}, "query_key_width": 6}, "model.position"),
        ({"convolution": 2}, "model.convolution=2"),
        ({"norm": "none"}, "model.norm=none"),
        ({"causal": False}, "model.causal=False"),
        ({"windows": [2, 3]}, "model.windows"),
        ({"windows": [2, 2], "attention_bias": True}, "model.windows|model.attention_bias"),
        ({"readout_bias": True}, "model.readout_bias=True"),
    ],
)
def test_the_setting_in_the_way_is_named(settings, named):
    with pytest.raises(InputError, match=named):
        standardise(random_model(**settings), 9)


@pytest.mark.parametrize("settings", [{}, LAYER | {"position": "ape"}])
def test_an_exports_plain_softmax_is_the_models_own(settings, tmp_path):
    model = random_model(**settings)
    write_for_transformers(tmp_path / "out", model, TASK)
    loaded = pretrained.load(tmp_path / "out")
    tokens = np.random.default_rng(0).integers(len(TASK.vocabulary), size=(20, 7))
    logits = jax.jit(loaded.model)(tokens).logits
    outputs = list(loaded.exported.outputs)
    expected = jax.nn.log_softmax(jax.jit(model)(tokens).logits)
    np.testing.assert_allclose(
        np.array(jax.nn.log_softmax(logits))[..., outputs], expected, atol=1e-4
    )
    assert_only_answers(logits, outputs)


def test_a_cap_that_leaves_other_tokens_a_share_is_refused(tmp_path):
    model = random_model(**GATED, output_norms=True, readout_cap=2)
    with pytest.raises(InputError, match="readout_cap=2"):
        write_for_transformers(tmp_path / "out", model, TASK)


@pytest.mark.parametrize("settings", [{}, {"norm": "layer", "position": "sinusoidal"}])
def test_a_series_of_exports_has_its_steps_and_is_no_copy(settings, tmp_path):
    for step, name in [(30, "a"), (5, "b")]:
        write_for_transformers(tmp_path / name, random_model(seed=step, **settings), TASK, step)
    series = Series.of([tmp_path / "a", tmp_path / "b"])
    for step in series.steps(None):
        series.warn_of_copies(series.load(step), step)  # A warning would be an error.
    assert series.sources == {5: (tmp_path / "b", None), 30: (tmp_path / "a", None)}


@pytest.mark.parametrize(
    "task",
    [TASK, jaxattn.tasks.Binding(lines=3, variables=3), jaxattn.tasks.Modular(modulus=5)],
    ids=lambda task: task.name,
)
def test_an_export_reads_examples_as_reports_write_them(task, tmp_path):
    write_for_transformers(tmp_path / "out", random_model(task), task)
    loaded = pretrained.load(tmp_path / "out")
    example = jax.device_get(jax.jit(lambda: example_batch(task, jax.random.key(1), 1))())[0]
    found = tokens_of(loaded, Prompt(task.describe(example)), bos=False)
    parts = [loaded.tokenizer.id_to_token(token).split(",") for token in found.ids]
    expected = np.array(task.vocabulary)[example.tokens]
    assert np.reshape(parts, expected.shape).tolist() == expected.tolist()
    assert found.answer == (loaded.exported.outputs[example.answer[0]],)
    if task.name != "recall":  # These two work out an answer that is left off.
        question = task.describe(example).partition("->")[0]
        assert tokens_of(loaded, Prompt(question), bos=False) == found
    with pytest.raises(InputError, match=f"learnt the task {task.name}.*looks like"):
        jaxattn.score(loaded, pretrained.name_colour_prompts())


def test_an_answer_of_several_digits_follows_its_arrow(tmp_path):
    task = jaxattn.tasks.Reverse()
    write_for_transformers(tmp_path / "out", random_model(task), task)
    loaded = pretrained.load(tmp_path / "out")
    found = tokens_of(loaded, Prompt("^672= -> 276"), bos=False)
    assert list(map(loaded.tokenizer.id_to_token, found.ids)) == list("^672=")
    assert list(map(loaded.tokenizer.id_to_token, found.answer)) == list("276")


def test_an_export_is_measured_on_its_own_task_by_default(tmp_path):
    model = random_model()
    write_for_transformers(tmp_path / "out", model, TASK)
    found = jaxattn.open_checkpoints(tmp_path / "out").replay("accuracy").squeeze()
    examples = jax.jit(lambda: example_batch(TASK, jax.random.key(0), 32, held_out=True))()
    odds = np.array(jax.nn.log_softmax(jax.jit(model)(examples.tokens).logits[:, -1]))
    assert found.loss == pytest.approx(-odds[np.arange(32), examples.answer[:, 0]].mean(), 1e-4)
    assert found.loss_uniform == pytest.approx(np.log(len(TASK.outputs)))
    with pytest.raises(InputError, match="never answers 'x0'"):
        jaxattn.score(tmp_path / "out", Prompt("x3 y1 x0 y2 x3", "x0"))


def test_a_config_cannot_name_code_or_data_as_its_task(tmp_path):
    write_for_transformers(tmp_path / "out", random_model(), TASK)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    for task in ({"name": "mine:Task"}, {"name": "text", "path": "config.json"}):
        (tmp_path / "out" / "config.json").write_text(json.dumps(config | {"jaxattn_task": task}))
        assert pretrained.load(tmp_path / "out").exported.task is None


def test_the_command_writes_each_format(tmp_path, command):
    run = train_index(tmp_path / "run")
    options = "export", run.path, "--step", "3", "--out"
    assert command(*options, tmp_path / "plain", "--format", "safetensors")[0] == 0
    saved = load_file(tmp_path / "plain")["readout.kernel"]
    np.testing.assert_array_equal(saved, run.params(3)["readout"]["kernel"])
    assert command(*options, tmp_path / "orbax")[0] == 0
    assert (tmp_path / "orbax" / "_METADATA").is_file()
    for name, format in [("plain", "safetensors"), ("a.npz", "orbax"), ("b", "onnx")]:
        assert command(*options, tmp_path / name, "--format", format)[0] == 2
    folder = run.export(3, path=tmp_path / "standard", format="transformers")
    loaded, tokens = pretrained.load(folder), run.examples.tokens[0]
    logits = [jax.jit(model)(tokens).logits for model in (run.model(3), loaded.model)]
    np.testing.assert_allclose(logits[1][:, : logits[0].shape[1]], logits[0], atol=1e-4)
