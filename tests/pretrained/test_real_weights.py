"""GPT-2 against hooks in `transformers`, and a series that its Trainer saved."""

import json

import numpy as np
import pytest
from language_models import load_or_skip, save_tokenizer
from support import python

import jaxattn
from jaxattn.pretrained import Prompt
from jaxattn.pretrained.examples import of_repeats

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

GPT_2 = "openai-community/gpt2"
SENTENCE = "When {} and {} met, {} gave it to"
INDIRECT_OBJECTS = [
    Prompt(SENTENCE.format(a, b, b), f" {a}", SENTENCE.format(a, b, a), f" {b}")
    for a, b in [("Mary", "John"), ("Tom", "Anna")]
]


def test_induction_heads_and_a_patch_map_of_gpt_2_are_those_from_hooks():
    import torch
    import transformers

    loaded = load_or_skip(GPT_2)
    series = jaxattn.open_checkpoints(loaded, INDIRECT_OBJECTS)
    # Layer 8 acts on the answer only through later layers. All twelve would take minutes.
    patch = {"name": "patch", "site": "layer_8.head_output"}
    found = series.replay([{"name": "induction", "examples": 4}, patch]).squeeze()
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT_2, attn_implementation="eager")
    model.requires_grad_(False)

    repeats = torch.tensor(of_repeats(loaded, bos=False).held.tokens[:4]).long()
    patterns = torch.stack(model.transformer(repeats, output_attentions=True).attentions)
    induction = patterns.diagonal(-49, -2, -1)[..., 1:].mean(dim=(1, 3)).numpy()
    np.testing.assert_allclose(found.induction, induction, atol=1e-4)
    top = found.induction.to_series().nlargest(5).index
    assert set(top) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}

    clean, old, changed, new = (
        torch.tensor([loaded.tokenizer.encode(getattr(one, part)).ids for one in INDIRECT_OBJECTS])
        for part in ("text", "answer", "counterfactual", "counterfactual_answer")
    )

    def difference(tokens):
        logits = model(tokens, logits_to_keep=1).logits[:, -1]
        return (logits.gather(1, new) - logits.gather(1, old)).mean().item()

    heads, kept, effects = model.transformer.h[8].attn.c_proj, [], []
    with heads.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])):
        difference(changed)
    for own in torch.arange(768) // 64 == torch.arange(12)[:, None]:
        with heads.register_forward_pre_hook(lambda _, x, own=own: torch.where(own, kept[0], x[0])):
            effects.append(difference(clean))
    effects = np.subtract(effects, difference(clean))
    np.testing.assert_allclose(found.patch_effect.sel(layer=8), effects, atol=2e-3)
    assert abs(effects).max() > 0.5


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_trainers_checkpoints_replay_into_one_report(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 16, "vocab_size": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    ids, out = [1, 2, 4, 5, 7, 3, 4, 6], tmp_path / "trainer"
    steps = {"max_steps": 30, "save_steps": 10, "learning_rate": 1e-2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(out, **steps, report_to=[], use_cpu=True)
    rows = [{"input_ids": ids, "labels": ids}] * 8
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    save_tokenizer(out)

    text = "--text", "Ana likes red. Bob likes green"
    done = python("-m", "jaxattn", "checkpoints", out, *text, "--json", cwd=tmp_path)
    found, tokens = json.loads(done.stdout), torch.tensor([ids])
    assert found["step"] == [10, 20, 30] and found["loss"][0] > found["loss"][2]
    loss = model.eval()(tokens, labels=tokens).loss.item()
    assert found["loss"][2] == pytest.approx(loss, abs=1e-5)
    assert "checkpoint-30" in (tmp_path / "checkpoints/series/trainer/report.html").read_text()
