import random
from dataclasses import replace

import jax.numpy as jnp
import nbformat
import pytest
from my_lab import Largest
from nbclient import NotebookClient
from support import OWN_CODE, SMALL, python, train

import jaxattn
from jaxattn import InputError
from jaxattn.tasks import Binding


@pytest.mark.slow
def test_the_worked_examples_run_from_yaml_and_replay_only_on_trust(tmp_path):
    out = tmp_path / "run"
    done = python("-m", "jaxattn", "run", OWN_CODE / "my_sweep.yaml", "--out", out, own_code=False)
    assert done.returncode == 0, done.stderr
    attention = jaxattn.open_run(out).metrics.attention_on_answer.max("head").isel(step=-1)
    assert attention.sel(member=0) > 0.5 and attention.sel(member=0) > attention.sel(member=2)

    replay = "-m", "jaxattn", "replay", out, "--probe", "weight_norms", "--steps", "7"
    refused = python(*replay, own_code=False, cwd=OWN_CODE)
    assert refused.returncode == 2 and "--trust-code" in refused.stderr
    assert python(*replay, "--trust-code", own_code=False, cwd=OWN_CODE).returncode == 0


def altered(change):
    class Altered(Largest):
        def sample(self, key):
            return change(super().sample(key))

    return Altered()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: replace(e, tokens=e.tokens + 1), "token 11 is outside the vocabulary"),
        (lambda e: replace(e, answer=e.answer + 2), "answer 11 is outside the outputs"),
        (lambda e: replace(e, tokens=e.tokens / 2), "tokens must be integers"),
        (lambda e: replace(e, tokens=jnp.zeros(4, int)), "every example is the same"),
        (lambda e: replace(e, strata={"depth": e.answer}), "strata"),
        (
            lambda e: replace(e, heuristics={"oracle": e.answer}),
            "heuristics get every example right",
        ),
        (lambda e: e if e.answer > 3 else replace(e, answer=0), "must work under jax.jit"),
        (lambda e: replace(e, scale=jnp.array(random.randrange(2**30))), "randomness from `key`"),
        (lambda e: (e.tokens, e.answer), "must sample a jaxattn.Example"),
    ],
)
def test_check_task_says_what_is_wrong(change, message):
    with pytest.raises(InputError, match=message):
        jaxattn.check_task(altered(change), examples=64)


def test_a_loss_without_an_answer_axis_is_refused(tmp_path):
    class Flat(Largest):
        def loss(self, logits, answer):
            return super().loss(logits, answer)[:, 0]

    with pytest.raises(InputError, match="`loss` must give a value for each answer position"):
        jaxattn.check_task(Flat(), examples=64)
    with pytest.raises(InputError, match="`loss` must give"):
        train(tmp_path, {"task": Flat()})


def test_incomplete_classes_are_told_what_they_lack(tmp_path):
    class Empty(jaxattn.Task):
        pass

    with pytest.raises(InputError, match="must define sample and vocabulary"):
        train(tmp_path, {"task": Empty})
    with pytest.raises(InputError, match="Declare it as a tuple"):

        class Listed(jaxattn.Encoding):
            layers: list[int]


@pytest.mark.parametrize("task", [Largest(), Binding()], ids=repr)
def test_check_task_accepts_sound_tasks(task):
    assert jaxattn.check_task(task) is None


@pytest.mark.slow
def test_a_run_is_not_resumed_with_a_task_whose_code_changed(tmp_path, monkeypatch):
    train(tmp_path, {"train.steps": 3})
    sample = Largest.sample
    monkeypatch.setattr(Largest, "sample", lambda self, key: replace(sample(self, key), answer=3))
    with pytest.raises(InputError, match="code has changed"):
        train(tmp_path, {"train.steps": 6})
    monkeypatch.setattr(
        Largest, "sample", lambda self, key: replace(sample(self, key), heuristics={})
    )
    with pytest.raises(InputError, match="code has changed"):
        jaxattn.open_run(tmp_path).replay("accuracy", [3])


@pytest.mark.slow
def test_everything_works_in_a_jupyter_kernel(tmp_path):
    cells = [
        f"import sys; sys.path.insert(0, {str(OWN_CODE)!r}); import jaxattn",
        "class Mine(jaxattn.Probe):\n def measure(self, model, task, examples):\n  return {'x': 1}",
        "class Mine(jaxattn.Probe):\n def measure(self, model, task, examples):\n  return {'x': 2}",
        f"run = jaxattn.train({str(SMALL)!r}, {{'train.steps': 20, 'checkpoint.every': 7}}, 'run')",
        "run = jaxattn.open_run('run'); run.store([3]); run.export(4, 0, path='exported')",
        "fork = run.fork(5, out='fork'); print(fork.replay(Mine(), [9]).x.values.ravel())",
        "jaxattn.report.plot_transitions(run.phases())",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-2].outputs[-1].text == "[2. 2. 2.]\n"
    assert "image/png" in notebook.cells[-1].outputs[-1].data
