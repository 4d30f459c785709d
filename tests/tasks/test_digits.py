"""The digit tasks against Python's own arithmetic, their relations, and POLA."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import InputError, tasks, theory
from jaxattn.tasks.checks import check_examples


def written(value, base, width):
    return np.base_repr(value, base).lower().zfill(width)


def answer_of(name, prompt, base, hinted):
    a, *rest = re.split(r"[+*/]", prompt[1:-1])
    b = "".join(rest)
    value = partial(int, base=base)
    sums = "".join(
        written(sum(map(value, a[: k + 1].strip("_"))) % base, base, 1)
        for k in range(len(a))
        if "_" not in a
    )
    return {
        "copy": lambda: a,
        "reverse": lambda: a[::-1],
        "shift": lambda: a[1:] + a[0],
        "select_first": lambda: a[0],
        "select_middle": lambda: a[(len(a) - 1) // 2],
        "select_last": lambda: a[-1],
        "parity": lambda: sums,
        "parity_control": lambda: sums[-1],
        "addition": lambda: written(value(a[::-1]) + value(b[::-1]), base, len(a) + hinted)[::-1],
        "multiplication": lambda: written(value(a) * value(b[::-1]), base, len(b) + hinted)[::-1],
        "division": lambda: written(value(a) // value(b), base, len(a)),
    }[name]()


SELECTS = [tasks.SelectFirst, tasks.SelectMiddle, tasks.SelectLast]
KINDS = [tasks.Copy, tasks.Reverse, tasks.Shift, tasks.Parity, tasks.ParityControl]
KINDS += [tasks.Addition, tasks.Multiplication, tasks.Division]
SCALES = {"scale": 3, "test_scales": (1, 2, 3, 6)}
TASKS = [kind(**SCALES) for kind in KINDS + SELECTS]
TASKS += [kind(**SCALES, form="aligned", width=7, base=3) for kind in KINDS]


@pytest.fixture(params=TASKS, ids=lambda task: f"{task.name}-{task.form}", scope="module")
def drawn(request):
    task = request.param
    batch = jax.jit(partial(task.batch, size=200, held_out=True))(jax.random.key(0))
    return task, jax.device_get(batch)


def test_answers_agree_with_python(drawn):
    task, examples = drawn
    check_examples(task, examples)
    for index in range(len(examples)):
        example = examples[index]
        prompt, answer = task.describe(example).split(" -> ")
        assert answer == answer_of(task.name, prompt, task.base, task.form == "hinted")
        text = "".join(task.vocabulary[token] for token in example.tokens)
        assert text.startswith(prompt + answer[:-1])
        first_query = len(text) - len(example.mask) + example.mask.argmax()
        assert first_query == len(prompt) - 1
        field = max(re.findall(r"\w+", prompt), key=len)
        used = field if task.form == "hinted" else field.strip("_0")
        assert len(used) <= example.strata["scale"] and len(field) in (example.scale, 7)


def test_the_labelled_tokens_determine_the_next_one(drawn):
    task, examples = drawn
    label = task.relation.label
    answers = {}
    for index in range(len(examples)):
        example = examples[index]
        hint = [] if example.scale is None else [int(example.scale)]
        offset = len(example.tokens) - len(example.mask)
        for query in (offset + np.flatnonzero(example.mask)).tolist():
            keys = [(label(query, key, *hint), example.tokens[key]) for key in range(query + 1)]
            operands = tuple(sorted(pair for pair in keys if pair[0]))
            answer = example.answer[query - offset]
            assert answers.setdefault(operands, answer) == answer
    assert len(answers) < examples.mask.sum()


@pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.name}-{task.form}")
def test_the_checker_accepts_the_ideal_relation_and_rejects_it_shifted(task):
    found = theory.check_relation(task, scales=range(1, 7))
    grows = task.name == "parity_control" and task.form == "hinted"
    assert found and list(found.operators.values()) == ([1, 2, 3, 4, 5, 6] if grows else [1] * 6)
    assert found.labels[6] == task.relation.count - 1

    def shifted(i, j, n):
        if task.form == "hinted":
            return task.relation.label(i, j + 1, n)
        return task.relation.label(i, j + 1)

    assert not theory.check_relation(task, shifted, range(1, 7))


def test_the_checker_shows_where_a_relation_fails():
    distance = theory.check_relation(tasks.Copy(), lambda i, j: i - j)
    assert distance.inconsistent_at == ((1, 2, 1, "source", 1), (2, 3, 1, "source", 2))
    assert not distance.distinct and distance.labels[20] == 20
    assert "not consistent: (i=2, j=1, n=1" in str(distance)
    assert theory.check_relation(tasks.Copy(form="aligned"), lambda i, j: i - j)

    merged = theory.check_relation(tasks.Parity(), lambda i, j, n: i - j in (0, n))
    assert merged.consistent
    assert {pair.role for pair in merged.indistinct_at} == {"digit", "sum so far"}
    with pytest.raises(InputError, match="no `operands`"):
        theory.check_relation(tasks.Binding())


def test_training_sees_only_small_scales_and_text_is_read_back():
    task = tasks.Addition(test_scales=(100,))
    jaxattn.check_task(task, 64)
    examples = jax.device_get(jax.jit(partial(task.batch, size=64))(jax.random.key(0)))
    assert set(examples.scale.tolist()) == {1, 2, 3, 4, 5}
    typed = task.parse("^677 + 979 = 55")
    assert typed.scale == 3 and "".join(task.vocabulary[t] for t in typed.tokens) == "^677+979=55"
    with pytest.raises(InputError, match="of the form"):
        task.parse("^6777+97=")
    with pytest.raises(ValueError, match=r"task\.width=101"):
        tasks.Copy(form="aligned", test_scales=(100,))


def test_pola_ends_where_gradient_descent_does():
    def target(i, j):
        return j + (i == 3)

    rows, columns = np.tril_indices(5)
    wanted = np.zeros((5, 5))
    wanted[rows, columns] = target(rows + 1, columns + 1)
    inputs = np.sqrt(8) * np.linalg.qr(np.random.default_rng(0).normal(size=(8, 5)))[0]

    def loss(by_distance):
        weights = jnp.zeros((5, 5)).at[rows, columns].set(by_distance[rows - columns])
        return jnp.mean((inputs @ (weights - wanted).T) ** 2)

    found = jax.lax.fori_loop(0, 300, lambda _, p: p - 0.3 * jax.grad(loss)(p), jnp.zeros(9))
    fitted = theory.fit_pola(target, lambda i, j: i - j, rows=9)
    np.testing.assert_allclose(fitted.weight.sel(query=9)[::-1], found, atol=1e-4)
    assert [theory.linear_complexity(target, rows) for rows in (1, 3, 9)] == [1, 4, 9]


@pytest.mark.slow
def test_a_run_generalises_by_scale_and_refuses_lengths_past_its_table(tmp_path):
    changes = {"model.width": 32, "model.heads": 2, "model.mlp_width": 0, "train.steps": 200}
    changes |= {"train.learning_rate": 1e-2, "task.test_scales": [5, 12], "evaluate.examples": 64}
    changes["sweep.model.position.name"] = ["ipe", "ape"]
    run = jaxattn.train("reverse", changes, tmp_path, progress=False)
    final = run.metrics.accuracy_by_scale.isel(step=-1)
    assert final.sel(scale=12).values.tolist() == [1, 0]
    assert [t.learnt["scale"][12] is None for t in run.phases()] == [False, True]
    lines = jaxattn.report.plot_scales(run.metrics, run.phases()).axes[0].lines
    assert [line.get_ydata().tolist() for line in lines] == final.values.tolist()

    longer = {"task.test_scales": [30]}
    found = run.replay(["accuracy", "labels"], [200], [0], overrides=longer).squeeze()
    assert found.accuracy == 1
    assert np.argwhere(found.label.values == 1).tolist() == [[i, 61 - i] for i in range(31, 61)]
    with pytest.raises(InputError, match="max_length=61"):
        run.replay("accuracy", [200], [1], overrides=longer)
