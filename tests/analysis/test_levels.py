"""The worst level of difficulty decides the phases."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import digests, made_up_examples, made_up_phases

import jaxattn
from jaxattn.settings.phases import PhaseRules

TINY = {
    "task": {"name": "binding", "lines": 4, "variables": 4, "depth": 2},
    "model": {"layers": 1, "width": 8},
    "train": {"steps": 40, "batch": 16, "learning_rate": 2e-2, "warmup_steps": 4},
    "evaluate": {"examples": 256, "probes": []},
}


def test_a_small_level_that_is_learnt_late_decides():
    is_deep = np.arange(1000) < 50

    examples = made_up_examples(1000, depth=is_deep.astype(int))

    def verdicts_at(step):
        return step >= np.where(is_deep, 713, 205), None

    def transition(by):
        return made_up_phases(PhaseRules(by=by), examples, verdicts_at, 1001)[-1].start

    assert transition(by=None) == 205
    assert transition(by="depth") == 713


@pytest.fixture(scope="module")
def binding(tmp_path_factory):
    return jaxattn.train(TINY, out=tmp_path_factory.mktemp("levels") / "run", progress=False)


def test_hard_accuracy_by_level_is_that_of_the_programs_that_no_shortcut_solves(binding):
    said = binding.model(40)(binding.examples).logits[:, -1].argmax(axis=-1).tolist()
    right = {1: [], 2: []}
    for text, depth, guess in zip(
        binding.examples, binding.examples.strata["depth"], said, strict=True
    ):
        first, second, *_, answer = text.split()
        if answer not in (first[-1], second[-1]):
            right[depth].append(str(guess) == answer)
    recorded = binding.metrics.hard_accuracy_by_depth.sel(member=0, step=40)
    np.testing.assert_allclose(recorded, [np.mean(one) for one in right.values()], atol=1e-6)
    (timeline,) = binding.phases()
    assert timeline.rules.by == "depth"
    # A level that has under half of a quarter of the 256 examples is drawn up to that quarter.
    assert len(right[2]) < 32 <= len(right[1])
    assert timeline.hard_examples_by_level == {1: len(right[1]), 2: 64}


def test_the_rule_can_be_changed_afterwards_and_few_examples_are_warned_of(binding, command):
    with pytest.warns(UserWarning, match=r"Under 50 examples .* \d+ at depth 1"):
        binding.phases()
    (pooled,) = binding.phases(by=None)
    assert pooled.hard_examples == sum(binding.phases()[0].hard_examples_by_level.values())
    assert "at every depth" not in command("phases", binding.path, "phases.by=null")[1]
    assert "at every depth. Examples that decide" in command("phases", binding.path)[1]
    status, _, error = command("phases", binding.path, "by=dept")
    assert status == 2 and "Did you mean 'depth'" in error
    with pytest.raises(jaxattn.InputError, match="no stratum 'hops'"):
        jaxattn.train(TINY, {"phases.by": "hops"}, binding.path.parent / "other")


def test_a_repeated_command_judges_by_its_own_rule(binding, tmp_path):
    path = shutil.copytree(binding.path, tmp_path / "run")
    before = digests(path / "groups")
    for changes, rule in [
        ({"phases.by": None}, None),
        ({}, "depth"),
    ]:
        jaxattn.train(TINY, changes, path, progress=False)
        assert json.loads((path / "phases" / "0.json").read_text())["rules"]["by"] == rule
    assert digests(path / "groups") == before


def test_a_task_may_name_its_own_difficulty_and_have_a_setting_of_that_name():
    class Sums(jaxattn.Task):
        difficulty: int = 2

        @property
        def vocabulary(self):
            return list("01")

        @property
        def strata(self):
            return {"ones": range(3)}

        def sample(self, key):
            bits = jax.random.randint(key, (2,), 0, 2)
            return jaxattn.Example(bits, jnp.max(bits), strata={"ones": bits.sum()})

    class Named(Sums):
        @property
        def difficulty_stratum(self):
            return "ones"

    assert [jaxattn.Config(task=kind()).judged_by() for kind in (Sums, Named)] == [None, "ones"]
