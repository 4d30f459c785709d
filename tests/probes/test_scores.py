import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from my_lab import Largest
from scipy.special import softmax
from scipy.stats import entropy
from support import ENCODINGS, mostly_slow, random_model, random_tokens

from jaxattn import Edit, Example, InputError
from jaxattn.positions import APE, RPE, RoPE
from jaxattn.probes import PlaneScores, Scores
from jaxattn.probes.head_scores.swaps import swap_scores


def cosine(a, b):
    return np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def literal_scores(model, tokens, layer, probe, edges, edits=()):
    """The published method: swap two blocks, rerun, and compare the blocks' mean attention."""
    query = edges[-1]
    blocks = [list(range(a, b)) for a, b in itertools.pairwise(edges)]
    pairs = list(itertools.combinations(range(len(blocks)), 2))
    layouts = [blocks]
    for i, j in pairs:
        layouts.append([*blocks[:i], blocks[j], *blocks[i + 1 : j], blocks[i], *blocks[j + 1 :]])
    orders = np.array(
        [[*range(edges[0]), *itertools.chain(*layout), *range(query, 7)] for layout in layouts]
    )
    if getattr(probe, "level", "layer") == "layer":
        params = model.params.get("position", {})
        added = model.architecture.position.embed(params, jnp.arange(7), model.module.geometry)
        fixed = np.asarray(0 if added is None else added)
        moving = np.asarray(model(tokens).activations[f"layer_{layer}.input"]) - fixed
        edits = [Edit(f"layer_{layer}.input", moving[orders] + fixed), *edits]
    reruns = model(tokens[orders], edits=edits).activations[f"layer_{layer}.pattern"]

    def block_means(row, layout):
        ends = np.cumsum([len(block) for block in layout])
        return np.array([part.mean() for part in np.split(row[edges[0] : query], ends[:-1])])

    scores = []
    for rows in np.float64(reruns)[:, :, query].swapaxes(0, 1):
        before, *after = map(block_means, rows, layouts)
        weights = softmax([abs(before[i] - before[j]) / probe.temperature for i, j in pairs])
        cosines = [
            [cosine(moved[[i, j]], before[[i, j]]), cosine(moved[[i, j]], before[[j, i]])]
            for moved, (i, j) in zip(after, pairs, strict=True)
        ]
        scores.append(weights @ cosines)
    return np.array(scores)


def measured(probe, model, tokens):
    probe = probe.model_copy(update={"shuffles": 0})  # They have tests of their own.
    results = jax.jit(lambda tokens: probe(model, Largest(), examples_of(tokens)))(tokens)
    return {name: np.asarray(result.values) for name, result in results.items()}


def examples_of(tokens):
    return Example(tokens, tokens[:, -1:])


BY_TOKEN = Scores(), range(7)
UNEQUAL = Scores(temperature=0.1, block_size=(1, 3, 2)), [0, 1, 4, 6]
OTHERS = [
    (Scores(temperature=0.1, query=5, fixed_prefix=1), range(1, 6)),
    (Scores(temperature=0.1, block_size=2), [0, 2, 4, 6]),
    (Scores(temperature=0.1, block_size=2, fixed_prefix=1), [1, 3, 5, 6]),
    (Scores(level="input"), range(7)),
    (Scores(level="input", temperature=0.1, query=5, block_size=(2, 1, 2)), [0, 2, 3, 5]),
]


@pytest.mark.parametrize(
    ("encoding", "case"),
    [
        *mostly_slow(itertools.product(ENCODINGS, [BY_TOKEN]), quick=(0, 3, 4)),
        *(pytest.param(encoding, UNEQUAL, marks=pytest.mark.slow) for encoding in ENCODINGS),
        *mostly_slow(itertools.product([RoPE(base=9)], OTHERS), quick=(2, 3)),
    ],
)
def test_scores_equal_literal_swaps(encoding, case):
    model = random_model(position=encoding, mlp_width=8, key_heads=1)
    tokens = random_tokens(2)
    got = measured(case[0], model, tokens)
    for layer in range(2):
        literal = np.mean([literal_scores(model, row, layer, *case) for row in tokens], axis=0)
        closed = np.stack([got["positional"][layer], got["symbolic"][layer]], axis=1)
        np.testing.assert_allclose(closed, literal, atol=1e-4)


@pytest.mark.parametrize(("pairing", "plane_1"), [("half", [1, 4]), ("interleaved", [2, 3])])
def test_a_plane_scores_as_a_head_whose_other_features_are_zero(pairing, plane_1):
    model = random_model(position=RoPE(base=8, planes=3, pairing=pairing))
    tokens = random_tokens(1)
    probe = PlaneScores(temperature=0.1)
    got = measured(probe, model, tokens)
    for features, prefix, pick in [(plane_1, "plane", (1, ..., 1)), ([6, 7], "unrotated", 1)]:
        only = Edit("layer_1.query", 0.0, ~np.isin(np.arange(8), features))
        literal = literal_scores(model, tokens[0], 1, probe, range(7), [only])
        closed = [got[f"{prefix}_{name}"][pick] for name in ("positional", "symbolic")]
        np.testing.assert_allclose(np.transpose(closed), literal, atol=1e-4)
    np.testing.assert_allclose(got["plane_share"].sum(-1) + got["unrotated_share"], 1, atol=1e-5)
    np.testing.assert_allclose(got["plane_angle"], [1, 0.5, 0.25])


def test_without_a_residual_later_layers_hold_no_position_embedding():
    model = random_model(position=APE(), residual=False)
    symbolic = measured(Scores(temperature=0.1), model, random_tokens())["symbolic"]
    assert symbolic[0].max() < 0.99 and symbolic[1].min() > 1 - 1e-5


def test_a_masked_plane_has_no_share_in_that_head_alone():
    encoding = RoPE(plane_mask=[[1, 0, 1, 1], [1, 1, 1, 1]])
    share = measured(PlaneScores(), random_model(position=encoding), random_tokens())["plane_share"]
    np.testing.assert_array_equal(share[0] > 0, encoding.plane_mask)


@pytest.mark.parametrize("encoding", [APE(), RPE()], ids=repr)
def test_without_planes_the_unrotated_part_is_the_whole_head(encoding):
    model = random_model(position=encoding)
    tokens = random_tokens()
    whole = measured(Scores(temperature=0.1), model, tokens)
    parts = measured(PlaneScores(temperature=0.1), model, tokens)
    np.testing.assert_allclose(parts["unrotated_symbolic"], whole["symbolic"], atol=1e-5)
    assert "plane_symbolic" not in parts


@pytest.mark.parametrize(("temperature", "low"), [(1e-4, 0.0135), (0.1, 0.0144), (1.0, 0.7441)])
def test_hand_built_heads_at_17_tokens(temperature, low):
    logits = jnp.zeros(17).at[3].set(5)
    attention = jax.nn.softmax(logits)[:16]
    by_slot = jnp.tile(logits[:16], (16, 1))
    uniform = swap_scores(jnp.zeros((16, 16)), jnp.full(16, 1 / 17), temperature)
    np.testing.assert_allclose(uniform, (1, 1), atol=1e-5)
    np.testing.assert_allclose(swap_scores(by_slot, attention, temperature), (1, low), atol=5e-5)
    np.testing.assert_allclose(swap_scores(by_slot.T, attention, temperature), (low, 1), atol=5e-5)


def test_huge_logits_stay_finite():
    by_slot = jnp.tile(jnp.array([0.0, 500, -500]), (3, 1))
    np.testing.assert_allclose(
        swap_scores(by_slot, jnp.array([0.0, 1, 0]), 1e-4), (1, 0), atol=1e-6
    )


def test_entropy_and_swappable_attention_over_several_batches():
    model = random_model(position=RoPE())
    tokens = random_tokens(70)
    got = Scores(fixed_prefix=2)(model, Largest(), examples_of(tokens))
    rows = np.asarray(model(tokens).activations["layer_1.pattern"])[:, :, -1]
    np.testing.assert_allclose(got["entropy"].values[1], entropy(rows, axis=-1).mean(0), atol=1e-5)
    swappable = rows[..., 2:-1].sum(-1).mean(0)
    np.testing.assert_allclose(got["swappable_attention"].values[1], swappable, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{"query": 1}, {"query": 7}, {"fixed_prefix": 5}, {"block_size": 6}]
)
def test_nothing_to_swap_is_an_error(settings):
    with pytest.raises(InputError, match="two slots"):
        Scores(**settings)(random_model(), Largest(), examples_of(random_tokens()))


def test_swaps_stay_inside_a_window_and_see_capped_and_scaled_logits():
    model = random_model(windows=(None, 5), logit_cap=0.7, length_scaling=True)
    tokens = random_tokens(1)
    probe = Scores(temperature=0.1, block_size=(1, 2, 1, 2))
    got = measured(probe, model, tokens)
    planes = measured(PlaneScores(temperature=0.1), model, tokens)
    for layer, edges in enumerate([[0, 1, 3, 4, 6], [3, 4, 6]]):
        literal = literal_scores(model, tokens[0], layer, probe, edges)
        closed = [got[name][layer] for name in ("positional", "symbolic")]
        np.testing.assert_allclose(np.transpose(closed), literal, atol=1e-4)
    only = Edit("layer_1.query", 0.0, np.arange(8) % 4 != 1)
    literal = literal_scores(model, tokens[0], 1, probe, range(2, 7), [only])
    np.testing.assert_allclose(planes["plane_symbolic"][1, :, 1], literal[:, 1], atol=1e-4)
    with pytest.raises(InputError, match="window of 5 tokens"):
        measured(Scores(block_size=3), model, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("site", ["key", "rotated_key"])
def test_edited_keys_are_scored_as_literal_swaps_under_the_edit(site):
    model = random_model()
    tokens = random_tokens(1)
    probe = Scores(temperature=0.1)
    blank = measured(probe, model.with_edits(Edit(f"layer_0.{site}", 0.0)), tokens)
    np.testing.assert_allclose([blank["positional"][0], blank["symbolic"][0]], 1, atol=1e-5)

    draws = np.random.default_rng(0)
    edit = Edit(f"layer_1.{site}", draws.normal(size=(7, 2, 8)), draws.random((7, 2, 8)) < 0.4)
    got = measured(probe, model.with_edits(edit), tokens)
    literal = literal_scores(model, tokens[0], 1, probe, range(7), [edit])
    np.testing.assert_allclose(got["positional"][1], literal[:, 0], atol=1e-4)
    np.testing.assert_allclose(got["symbolic"][1], literal[:, 1], atol=1e-4)

    planes = measured(PlaneScores(temperature=0.1), model.with_edits(edit), tokens)
    only = Edit("layer_1.query", 0.0, np.arange(8) % 4 != 1)
    literal = literal_scores(model, tokens[0], 1, probe, range(7), [edit, only])
    np.testing.assert_allclose(planes["plane_symbolic"][1, :, 1], literal[:, 1], atol=1e-4)


@pytest.mark.parametrize(
    ("probe", "site"),
    [(Scores(), "logits"), (PlaneScores(), "pattern"), (Scores(level="input"), "pattern")],
)
def test_an_edit_that_scores_cannot_see_is_refused(probe, site):
    with pytest.raises(InputError, match=f"cannot see an edit of layer_1.{site}"):
        measured(probe, random_model().with_edits(Edit(f"layer_1.{site}", 0.0)), random_tokens())
