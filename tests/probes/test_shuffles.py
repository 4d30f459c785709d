"""The shuffled control, and attention by role, against literal reruns and hand-built heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from my_lab import Largest
from scipy.stats import chisquare
from support import random_model, random_tokens

import jaxattn
from jaxattn import Example, tasks, theory
from jaxattn.probes import RoleAttention, Scores
from jaxattn.probes.head_scores.shuffles import shuffled_entries, with_shuffled_heads


def values(probe, model, task, examples):
    results = jax.jit(lambda model: probe(model, task, examples))(model)
    return {name: np.asarray(result.values) for name, result in results.items()}


def test_a_shuffle_keeps_every_entry_and_parts_neighbours_evenly():
    matrix = jnp.arange(24.0).reshape(4, 6)
    each = jax.vmap(lambda index: shuffled_entries(matrix, index, 4000, 0))(jnp.arange(4000))
    flat = np.asarray(each).reshape(4000, -1)
    assert (np.sort(flat) == np.arange(24)).all()
    places = np.argsort(flat)
    assert chisquare(np.bincount(places[:, 0])).pvalue > 0.01
    for neighbour in (1, 6):  # In its row, and in its column.
        same_row = np.mean(places[:, 0] // 6 == places[:, neighbour] // 6)
        assert same_row == pytest.approx(5 / 23, abs=0.05)


@pytest.mark.parametrize(
    ("position", "level"),
    [
        ("rope", "layer"),
        pytest.param("ape", "layer", marks=pytest.mark.slow),
        pytest.param("rope", "input", marks=pytest.mark.slow),
    ],
)
def test_the_control_is_the_score_of_a_model_with_one_layer_shuffled(position, level):
    model = random_model(position=position, mlp_width=8)
    tokens = random_tokens(2)
    examples = Example(tokens, tokens[:, -1:])
    plain = Scores(shuffles=0, level=level)
    got = values(Scores(shuffles=3, level=level), model, Largest(), examples)
    score = jax.jit(lambda model: plain(model, Largest(), examples))
    for layer in range(2):
        each = []
        for index in range(3):
            other = with_shuffled_heads(model, model.attention_layers(), jnp.int32(index), 3)
            name = f"layer_{layer}"
            found = score(model.with_params(model.params | {name: other.params[name]}))
            each.append([found[kind].values[layer] for kind in ("positional", "symbolic")])
        control = [got[f"{kind}_shuffled"][layer] for kind in ("positional", "symbolic")]
        np.testing.assert_allclose(control, np.mean(each, axis=0), atol=1e-4)
        leans = np.array(each)[:, 0] - np.array(each)[:, 1]
        gap = got["positional"][layer] - got["symbolic"][layer] - leans.mean(axis=0)
        spread = np.sqrt(leans.var(axis=0, ddof=1).mean())
        np.testing.assert_allclose(got["clearance"][layer], gap / spread, atol=1e-2)


def test_untrained_heads_seldom_stand_clear_though_they_look_symbolic():
    model = random_model()
    tokens = random_tokens(32)
    examples = Example(tokens, tokens[:, -1:])

    def of_seed(key):
        drawn = jaxattn.Model.init(model.architecture, model.signature, key)
        found = Scores()(drawn, Largest(), examples)
        return found["symbolic"].values, found["clearance"].values

    symbolic, clearance = jax.jit(jax.vmap(of_seed))(jax.random.split(jax.random.key(0), 100))
    assert symbolic.mean() > 0.85
    assert np.mean(np.abs(clearance) >= 3) < 0.04 and 0.7 < clearance.std() < 1.5


@pytest.mark.parametrize(
    ("task", "head"),
    [
        (tasks.Index(length=8, extra_tokens=2), theory.index_head),
        (tasks.PartialInduction(length=10), theory.partial_induction_head),
    ],
)
def test_a_hand_built_head_attends_to_its_target(task, head):
    got = values(RoleAttention(), head(task), task, task.batch(jax.random.key(0), 40))
    np.testing.assert_allclose(got["role_attention"][0, 0], [0, 1], atol=1e-4)
    np.testing.assert_allclose(got["role_attention_uniform"][0, 0], [0, 0.1], atol=1e-6)


@pytest.mark.slow
def test_attention_from_a_role_is_the_mean_over_the_examples_that_have_both():
    task = tasks.Binding(lines=5)
    signature = jaxattn.Signature(len(task.vocabulary), 10, (6, 2))
    model = jaxattn.Model.init(jaxattn.Transformer(layers=2), signature, jax.random.key(0))
    examples = jax.jit(lambda key: task.batch(key, 48))(jax.random.key(1))
    got = values(RoleAttention(at="depth_2"), model, task, examples)
    roles = jax.device_get(jax.jit(jax.vmap(task.roles))(examples))
    pattern = np.asarray(model(examples).activations["layer_1.pattern"])
    lines = [
        (n, two.argmax(), roles["root"][n].argmax())
        for n, two in enumerate(roles["depth_2"])
        if two.any()
    ]
    looks = [pattern[n, :, second, root] for n, second, root in lines]
    np.testing.assert_allclose(got["role_attention"][1, :, 0], np.mean(looks, axis=0), atol=1e-5)
    uniform = np.mean([1 / (second + 1) for _, second, _ in lines])
    np.testing.assert_allclose(got["role_attention_uniform"][..., 0], uniform, atol=1e-5)


def test_the_table_and_the_figures_show_the_control(run, command):
    last = run.metrics.sel(member=1, step=300)
    timeline = run.phases()[1]
    assert [head.symbolic_shuffled for head in timeline.last_scores] == list(
        last.symbolic_shuffled[0]
    )
    clear = [head.clear_as is not None for head in timeline.last_scores]
    assert clear == list(abs(last.clearance[0]) >= 3)
    cell = f"{float(last.positional[0, 1]):.2f} ({float(last.positional_shuffled[0, 1]):.2f})"
    assert cell in command("phases", run.path)[1]
    _, crosses, rings = jaxattn.report.plot_head_plane(last).axes[0].collections
    np.testing.assert_allclose(crosses.get_offsets()[:, 1], last.symbolic_shuffled[0])
    assert len(rings.get_offsets()) == sum(clear)
