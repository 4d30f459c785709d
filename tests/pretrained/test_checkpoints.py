"""Replaying a series of tiny made-up checkpoints, against one prompt at a time."""

import json
import re
import shutil
import weakref

import jax
import numpy as np
import pytest
from language_models import WORDS, save_model

import jaxattn
from jaxattn import Edit, InputError, pretrained
from jaxattn.pretrained import Prompt
from jaxattn.pretrained.examples import of_repeats
from jaxattn.pretrained.language_model import load_files

PROMPTS = [
    Prompt("Ana likes red. Ana likes", " red", "Ana likes green. Ana likes", " green"),
    Prompt("Bob likes green. Bob", " likes green", "Bob likes red. Bob", " likes red."),
]


@pytest.fixture
def trainer(tmp_path):
    """A Trainer's output, whose tokenizer lies above its checkpoints."""
    (folder := tmp_path / "trainer").mkdir()
    for step in (20, 100):
        saved = save_model(folder / f"checkpoint-{step}", step)
        (saved / "tokenizer.json").replace(folder / "tokenizer.json")
    return folder


def record_step(folder, step):
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def names_by_step(series):
    found = series.replay("weight_norms").checkpoint.to_series()
    return {step: name.rpartition("/")[2] for step, name in found.items()}


def test_a_trainers_own_record_orders_its_folders(trainer):
    record_step(save_model(trainer / "best", 1), 60)
    record_step(trainer / "checkpoint-100", 400)
    shutil.copytree(trainer / "checkpoint-100", trainer / "final")
    series = jaxattn.open_checkpoints(trainer, "Ana likes")
    assert names_by_step(series) == {20: "checkpoint-20", 60: "best", 400: "checkpoint-100"}


def test_a_folder_of_an_unknown_step_is_refused_until_the_steps_are_given(trainer):
    save_model(trainer / "best", 1)
    with pytest.raises(InputError, match=r"best has no step.*checkpoint-20, checkpoint-100, best"):
        jaxattn.open_checkpoints(trainer, "Ana likes")
    series = jaxattn.open_checkpoints(trainer, "Ana likes", steps=[20, 100, 70])
    assert names_by_step(series) == {20: "checkpoint-20", 70: "best", 100: "checkpoint-100"}
    (trainer / "best" / "trainer_state.json").write_text("{")
    with pytest.raises(InputError, match="has no global_step"):
        jaxattn.open_checkpoints(trainer, "Ana likes")


def run(model, text, *edits):
    return jax.device_get(jax.jit(lambda: model(text, edits=edits))())


@pytest.mark.slow
def test_loss_and_patching_are_those_of_each_prompt_alone(trainer):
    series = jaxattn.open_checkpoints(trainer, PROMPTS)
    found = series.replay(["accuracy", "patch"]).sel(member=0, step=100)
    model, (likes, red, green) = series.model(100), map(WORDS.index, ("likes", "red", "green"))
    texts = ["Ana likes {}. Ana likes", "Bob likes {}. Bob likes"]
    first, second = (
        jax.nn.log_softmax(run(model, text.format(colour)).logits)
        for text, colour in zip(texts, ("red", "green"), strict=True)
    )
    loss = -(first[-1, red] + (second[-2, likes] + second[-1, green]) / 2) / 2
    assert series.steps == [20, 100] and found.loss == pytest.approx(float(loss), rel=1e-5)
    assert found.loss_uniform == pytest.approx(np.log(8))

    effects = []
    for text, (old, new) in zip(texts, [(red, green), (green, red)], strict=True):
        clean, other = (run(model, text.format(WORDS[colour])) for colour in (old, new))
        site = "layer_0.head_output"
        edit = Edit(site, other.activations[site], np.array([[False], [True]]))
        change = (run(model, text.format(WORDS[old]), edit).logits - clean.logits)[-1]
        effects.append(change[new] - change[old])
    assert found.patch_effect[0, 1] == pytest.approx(np.mean(effects), abs=1e-5)


def test_induction_is_measured_on_repeats_unless_prompts_are_asked_for(trainer):
    series = jaxattn.open_checkpoints(trainer, "Ana likes red. Ana")
    found = series.replay("induction", [20], on="prompts").squeeze()
    assert np.isnan(found.induction).all()  # The last token is only predicted.
    found = series.replay("induction", [20]).squeeze()
    tokens = of_repeats(pretrained.load(trainer / "checkpoint-20"), bos=True).held.tokens
    assert (tokens[:, 0] == 1).all() and (tokens[:, 1:8] == tokens[:, 8:]).all()
    pattern = run(series.model(20), tokens).activations["layer_1.pattern"]
    queries = np.arange(8, 15)
    expected = pattern[:, :, queries, queries - 6].mean(axis=(0, 2))
    np.testing.assert_allclose(found.induction[1], expected, atol=1e-6)
    assert found.induction_uniform.values == pytest.approx(np.mean(1 / (queries + 1)))
    assert list(series.results) == ["induction, on prompts", "induction"]


class TopLogit(jaxattn.Probe):
    def measure(self, model, task, examples):
        return {"top": SCALE * model(examples).logits.max()}


SCALE = 1.0


def test_results_resume_until_the_probe_or_the_weights_change(trainer, tmp_path, monkeypatch):
    loaded = []

    def watched(*arguments, **options):
        assert all(earlier() is None for earlier in loaded)
        model = load_files(*arguments, **options)
        loaded.append(weakref.ref(model.model.params["tokens"]["embedding"]))
        return model

    monkeypatch.setattr("jaxattn.pretrained.series.load_files", watched)
    out = tmp_path / "out"
    first = jaxattn.open_checkpoints(trainer, PROMPTS, out=out).replay(TopLogit()).top
    with monkeypatch.context() as patched:
        patched.setattr("jaxattn.runtime.compiling.Compiled.__call__", lambda *_: 1 / 0)
        assert jaxattn.open_checkpoints(out).replay(TopLogit()).top.equals(first)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    np.testing.assert_allclose(jaxattn.open_checkpoints(out).replay(TopLogit()).top, 2 * first)

    other = save_model(tmp_path / "other", 7) / "model.safetensors"
    other.replace(trainer / "checkpoint-20" / "model.safetensors")
    series = jaxattn.open_checkpoints(out)
    series.replay("weight_norms")
    assert list(series.results) == ["weight_norms"]
    assert jaxattn.open_checkpoints(trainer, "Ana likes red", out=out).results == {}


@pytest.mark.parametrize(
    ("prompts", "replayed", "message"),
    [
        ([PROMPTS[0], "Bob likes"], ["accuracy"], "'Bob likes' has none"),
        (Prompt("Ana likes", None, "Bob likes"), ["patch"], "No prompt can be patched"),
        (PROMPTS, ["accuracy", [30]], r"from \[20, 100\]"),
        (PROMPTS, ["accuracy", None, [1]], "one member"),
        (PROMPTS, [{"name": "scores", "level": "input"}], "call the probe on series.model"),
    ],
)
def test_what_cannot_be_replayed_is_refused(prompts, replayed, message, trainer):
    with pytest.raises(InputError, match=message):
        jaxattn.open_checkpoints(trainer, prompts).replay(*replayed)


def test_a_pair_of_unequal_lengths_is_left_out_with_a_warning(trainer):
    uneven = Prompt("Ana likes", " red", "Bob. Bob likes", " green")
    with pytest.warns(UserWarning, match="leaves out 1 of 3 prompts, such as 'Ana likes'"):
        found = jaxattn.open_checkpoints(trainer, [*PROMPTS, uneven]).replay("edges", [20])
    assert found.edge_examples == 2


@pytest.mark.slow
def test_the_command_line_replays_a_series_into_one_report(trainer, tmp_path, command):
    (tmp_path / "p.json").write_text(json.dumps([vars(prompt) for prompt in PROMPTS]))
    status, printed, _ = command("checkpoints", trainer, "--prompts", tmp_path / "p.json")
    out = "checkpoints/series/trainer"
    assert status == 0 and "step 100" in printed and f"{out}/report.html" in printed
    for probe in (["edges", "method=exact"], ["logit_lens", "--steps", "50:"], ["patch"]):
        assert command("replay", out, "--probe", *probe)[0] == 0
    assert command("report", out, "--out", tmp_path / "page.html")[0] == 0

    data = re.search(
        r'type="application/json">(.*?)</script>', (tmp_path / "page.html").read_text()
    )
    (member,), results = json.loads(data[1])["members"], jaxattn.open_checkpoints(out).results
    panels = {title: dict(lines) for title, lines in member["results"]}
    assert panels.keys() >= {"loss", "induction", "previous_token", "edge_effect", "lens_loss"}
    assert panels["loss"]["loss"] == pytest.approx(results["accuracy"].loss[0].values, 1e-3)
    assert panels["lens_loss"]["layer 1"] == [None, panels["loss"]["loss"][1]]
    maps = {title: values for title, _, values in member["maps"]}
    expected = results["patch"].patch_effect.values.reshape(2, 4)
    np.testing.assert_allclose(maps["patch_effect"], expected, atol=1e-3)
    scored = jaxattn.score(
        sorted(trainer.glob("check*")), PROMPTS, bos=True, planes=False, progress=False
    )
    np.testing.assert_allclose(results["scores"].symbolic, scored.symbolic, atol=1e-6)
