"""Each study from start to end, on models too small and too briefly trained to learn anything."""

import json
import math
import re
from dataclasses import dataclass, field

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file
from support import ROOT

import jaxattn
from jaxattn.pretrained import name_colour_prompts
from jaxattn.runs.sources import read_source
from jaxattn.settings import flatten
from jaxattn.settings.components import CodePolicy
from jaxattn.settings.sweep import expand
from jaxattn.studies import (
    Study,
    binding,
    binding_mechanism,
    causes,
    circuits,
    classics,
    lengths,
    multihop,
    pretrained,
    pretrained_paper,
    steering,
)
from jaxattn.studies.findings import Finding
from jaxattn.training.config import Config

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

STEPS = 4
BRIEF = {
    "train.steps": STEPS,
    "train.warmup_steps": 0,
    "train.batch": 4,
    "train.optimizer": "sgd",
    "train.group_size": 2,
    "checkpoint.every": 1,
    "evaluate.every": 2,
    "evaluate.examples": 64,
}
TINY = BRIEF | {"model.layers": 1, "model.width": 16, "model.heads": 1, "model.mlp_width": 0}


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    def at_toy_size(
        name, *, figures, toy=None, stand_ins=None, untrained=(), undefined=(), needs_no_training=()
    ):
        """Run the study, and compare its claims with the documented ones.

        Each recipe takes seconds to compile, so a run is reused where the study cannot tell.

        Args:
            figures: The names of those that it must draw.
            toy: Settings that are laid over each of the study's recipes.
            stand_ins: Patterns of labels, and the earlier run that is given in their place.
            untrained: How the claims begin that need no training, and so must be as expected.
            undefined: How those begin that may be NaN when nothing is learnt.
            needs_no_training: The only findings that may come out as reproduced.
        """

        @dataclass
        class ToyStudy(Study):
            runs: dict = field(default_factory=dict)

            def train(self, preset, overrides, *, seeds, label=None):
                # The full-size recipe must be valid, even where it is not the one trained.
                expand(Config, read_source(preset).written, overrides, CodePolicy())
                label = label or preset
                for pattern, earlier in (stand_ins or {}).items():
                    if re.fullmatch(pattern, label) and earlier in self.runs:
                        return self.runs[earlier]
                run = super().train(preset, flatten(overrides) | toy, seeds=2, label=label)
                opened[run.path] = run
                self.runs[label] = run
                return run

            def draw(self, name, figure):
                figure.set_layout_engine("none")  # Laying out takes longer than drawing.
                super().draw(f"{name}.svg", figure)

        opened = {}
        monkeypatch.setattr("jaxattn.studies.Study", ToyStudy)
        monkeypatch.setattr(jaxattn, "open_run", opened.__getitem__)  # Keeps its compiled code.
        claims = jaxattn.reproduce(name, out=tmp_path, progress=False)

        checks = [claim for claim in claims if claim.holds is not None]
        assert list(map(terms, checks)) == list(map(terms, documented(name)))
        for start in untrained:
            surprises = {claim.is_surprise for claim in checks if claim.claim.startswith(start)}
            assert surprises == {False}
        earned = {claim.finding for claim in claims if claim.verdict == "reproduced"}
        assert earned == {finding.text for finding in needs_no_training}
        for claim in claims:
            values = claim.measured.values() if claim.holds is None else [claim.measured]
            assert values, claim
            assert claim.claim.startswith(undefined) or not any(map(math.isnan, values)), claim
        drawn = (tmp_path / f"{name}-0" / "figures").iterdir()
        assert {path.stem for path in drawn} == set(figures.split())

    return at_toy_size


def documented(study):
    rows = json.loads((ROOT / "docs/studies/claims.json").read_text(encoding="utf-8"))
    checks = [row for row in rows if (row["study"], row["seed"]) == (study, 0)]
    checks = [row for row in checks if row["holds"] is not None]
    return [jaxattn.Claim.model_construct(**row) for row in checks]


def terms(claim):
    """All that the code decides about a check, and measuring does not."""
    names = "claim", "comparison", "threshold", "finding", "role", "condition"
    return [getattr(claim, name) for name in names]


def test_binding(reproduce, monkeypatch):
    monkeypatch.setattr(binding_mechanism, "EARLY_STEPS", STEPS)
    monkeypatch.setattr(binding, "FRESH_PROGRAMS", 64)
    reproduce(
        "binding",
        toy=TINY | {"evaluate.probes": [], "model.layers": 2},
        stand_ins={"binding-.*": "binding"},
        undefined=("2. Transition step", "6. A", "7. Trained to depth 3"),
        figures="phases subspaces persistence patch-maps heads-through-training characters deep",
    )


def test_binding_characters(reproduce):
    reproduce("binding-characters", toy=TINY, figures="phases")


def test_frequencies(reproduce):
    reproduce(
        "frequencies",
        toy=BRIEF,
        stand_ins={
            "retrieval|.*-edge": "index",
            "partial-induction-longer": "partial-induction",
            "retrieval-planes": "index-planes",
        },
        untrained=["1.", "4. Hand-built"],
        undefined=("3. The lower",),
        needs_no_training=[Finding.PURE_HEADS],
        figures="peak-attention queries-and-keys answer-position accuracy-by-angle scores-by-plane",
    )


@pytest.mark.filterwarnings("ignore:invalid value encountered in scalar")  # inf - inf, inf / inf
def test_multihop(reproduce, monkeypatch):
    monkeypatch.setattr(multihop, "EXAMPLES", {0: 64, 100: 32})
    reproduce(
        "multihop",
        toy=TINY,
        untrained=["5."],
        undefined=("3.",),
        figures="hops-and-heads length discrepancy-bounds",
    )


@pytest.mark.filterwarnings("ignore:invalid value encountered in scalar")  # inf - inf, inf / inf
def test_multihop_paper(reproduce, monkeypatch):
    monkeypatch.setattr(multihop, "EXAMPLES", {0: 64, 100: 32})
    reproduce("multihop-paper", toy=TINY, undefined=("3.",), figures="hops-and-heads length")


@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")  # Half of two seeds has no interval.
def test_lengths(reproduce, monkeypatch):
    # Reverse has all three encodings, so it goes first and stands in for the rest.
    monkeypatch.setattr(lengths, "ALIGNED", {"reverse": []} | lengths.ALIGNED)
    reproduce(
        "lengths",
        toy=TINY | {"task.test_scales": [5, 20], "evaluate.examples": 8},
        stand_ins={
            "|".join([*lengths.SEVEN, ".*-base-10"]): "copy",
            ".*-aligned|parity-control": "reverse-aligned",
            "select-.*": "select-first",
        },
        untrained=["5."],
        figures="hint ideal ideal-labels aligned convergence learned-labels control",
    )


def test_pairs(reproduce):
    reproduce(
        "pairs",
        toy=BRIEF | {"train.steps": 50, "train.learning_rate": 1e-2, "evaluate.every": 25},
        stand_ins={".*": "pairs"},
        untrained=["1.", "2. Point"],
        needs_no_training=[Finding.EXACT_SOLUTIONS],
        figures="resemblance weights loss-by-variant",
    )


def test_classics(reproduce, monkeypatch):
    monkeypatch.setattr(classics, "CURVATURE_STEPS", 2)
    reproduce(
        "classics",
        toy=BRIEF | {"model.width": 16},
        stand_ins={"induction-one-head": "induction"},
        figures="grokking decay-and-share through-grokking induction",
    )


def test_markov(reproduce):
    toy = BRIEF | {"task.length": 8}
    reproduce("markov", toy=toy, stand_ins={"one-layer": "markov"}, figures="strategies")


def test_steering(reproduce, monkeypatch):
    monkeypatch.setattr(steering, "WEIGHTS", (0.5,))
    monkeypatch.setattr(steering, "DOSES", (4,))
    monkeypatch.setattr(steering, "RECIPES", {"binding": steering.RECIPES["binding"], "number": {}})
    monkeypatch.setitem(steering.LONGER, "number", steering.LONGER["binding"])
    reproduce(
        "steering",
        toy=TINY,
        stand_ins={"number-.*": "binding-penalised"},
        undefined=("1. Delay", "1. First", "3. Binding: d", "3. Number: d"),
        figures="bias penalties",
    )


def test_circuits(reproduce, monkeypatch):
    monkeypatch.setattr(circuits, "DRAWS", 1)
    reproduce(
        "circuits",
        toy=TINY,
        untrained=["5. Hand-built"],
        undefined=("6. The circuit at the end",),
        needs_no_training=[Finding.ATTRIBUTION],
        figures="circuits edges",
    )


def test_curriculum(reproduce):
    reproduce("curriculum", toy=TINY | {"train.curriculum": []}, figures="curriculum")


def test_causes(reproduce, monkeypatch):
    toy_values = {"START": 1, "DONOR": 4, "FORK_STEPS": (0, 1), "REPEATS": 2, "WINDOW": 3}
    for name, value in toy_values.items():
        monkeypatch.setattr(causes, name, value)
    monkeypatch.setitem(causes.FORKED, "train.steps", STEPS)
    reproduce(
        "causes",
        toy=TINY | {"model.heads": 2},
        undefined=("1. Delay", "2.", "3. Median"),
        figures="heads decided programs",
    )


def test_pretrained(reproduce, monkeypatch, tmp_path):
    model = jaxattn.pretrained.load(save_language_model(tmp_path / "model"))
    monkeypatch.setattr(jaxattn.pretrained, "load", lambda name: model)
    monkeypatch.setattr(pretrained, "PROMPTS", 1)
    monkeypatch.setattr(pretrained, "EASY_PROMPTS", 1)
    reproduce("pretrained", figures="scores frequencies")


def test_pretrained_paper(reproduce, monkeypatch, tmp_path):
    monkeypatch.setattr(pretrained_paper, "MODEL", str(save_language_model(tmp_path / "model")))
    monkeypatch.setattr(pretrained_paper, "FACTS", 8)
    monkeypatch.setattr(pretrained_paper, "PROMPTS", 1)
    reproduce("pretrained-paper", figures="layers")


def save_language_model(folder):
    """Three layers and four planes, since the study takes thirds and quarters of them."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator([name_colour_prompts(32)[0].text], trainer)
    config = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
    }
    layer = {f"self_attn.{name}_proj": (16, 16) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (16, 16) for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(3) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], 16), "norm": (16,)}
    draws = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": np.float32(draws.normal(0, 0.6, shape))
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
