import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxattn import InputError, theory
from jaxattn.probes import Discrepancy
from jaxattn.probes.geometry import discrepancy
from jaxattn.tasks import Index, Letter, Number, PartialInduction, Retrieval
from jaxattn.theory.bounds import index_logits, retrieval_logits
from jaxattn.theory.mechanisms import plane_logits


def draw(task, count=200):
    return jax.jit(lambda key: task.batch(key, count))(jax.random.key(0))


@pytest.mark.parametrize(
    ("task", "build"),
    [
        (Index(length=7, symbols=3, extra_tokens=2), theory.index_head),
        (Index(), lambda task: theory.index_head(task, angle=2 * np.pi / 32)),
        (Retrieval(length=9, symbols=5, values=7), theory.retrieval_head),
        (PartialInduction(length=12, symbols=3), theory.partial_induction_head),
        (PartialInduction(), lambda task: theory.partial_induction_head(task, angle=np.pi / 32)),
    ],
)
def test_hand_built_heads_put_all_their_attention_on_the_answer(task, build):
    examples = draw(task)
    model = build(task)
    logits, activations = jax.jit(model.__call__)(examples)
    np.testing.assert_array_equal(logits[:, -1].argmax(-1), examples.answer[:, 0])
    slots = examples.strata["answer_position"] + task.extra_tokens
    assert activations["layer_0.pattern"][np.arange(200), 0, -1, slots].min() > 0.999


def test_an_angle_that_would_alias_is_refused():
    with pytest.raises(InputError, match=r"up to 0\.1963"):
        theory.index_head(Index(), angle=0.3)
    with pytest.raises(InputError, match="needs an angle"):
        theory.solve_letter(Letter(), jnp.zeros((1, 200, 2), int))


@pytest.mark.parametrize("extra", [0, 83])
@pytest.mark.parametrize(
    ("kind", "solve"), [(Number, theory.solve_number), (Letter, theory.solve_letter)]
)
def test_mechanisms_solve_every_chain_and_need_a_round_for_each_hop(kind, solve, extra):
    task = kind(extra_tokens=extra)
    examples = draw(task)
    both = jax.jit(lambda tokens: (solve(task, tokens), solve(kind(hops=1), tokens)))
    answers, after_one_round = both(examples.tokens)
    np.testing.assert_array_equal(answers, examples.answer[:, 0])
    np.testing.assert_array_equal(after_one_round == answers, examples.strata["hops"] == 1)


def test_the_formulas_behind_the_bounds_are_the_mechanisms_logits():
    same = jnp.zeros((1, 17))
    np.testing.assert_allclose(
        plane_logits(same - 0.8 * 5, same, 0.8)[0, 0, -1], index_logits(17, 0.8)[5], atol=1e-5
    )
    expected = retrieval_logits(17, 0.01, 8)[3]
    np.testing.assert_allclose(
        plane_logits(same, same - 3 * np.pi / 4, 0.01)[0, 0, -1], expected, atol=1e-5
    )


@given(st.floats(0.01, 3.1), st.integers(2, 100))
def test_the_index_bound_holds_for_the_worst_input(angle, length):
    gaps = theory.index_discrepancy([length], angle)
    # Where two keys tie exactly, the head has no unique peak and the bound does not apply.
    if np.min(1 - np.cos(angle * np.arange(1, length))) > 1e-11:
        assert gaps.worst <= gaps.bound + 1e-12


def test_the_index_bound_fails_for_the_best_input():
    gaps = theory.index_discrepancy([17], 2 * np.pi / 9 + 1e-5)
    assert gaps.best.item() == pytest.approx(0.234, abs=1e-3) and gaps.best > gaps.bound


def test_retrieval_discrepancy_equals_a_search_of_every_input():
    table = retrieval_logits(4, 0.05, 5)
    found = {1: [], 2: []}
    for letters in itertools.product(range(5), repeat=4):
        if 0 in letters:
            top, second = np.sort(table[letters, range(4)])[:-3:-1]
            found[min(2, letters.count(0))].append(top - second)
    gaps = theory.retrieval_discrepancy([4], 0.05, 5).squeeze()
    expected = min(found[1] + found[2]), min(found[1]), max(found[1])
    np.testing.assert_allclose([gaps.worst, gaps.worst_single_match, gaps.best], expected)


def test_discrepancy_skips_ties():
    np.testing.assert_array_equal(
        discrepancy(jnp.array([[3.0, 1, 3, 2.5], [1, 1, 1, 1]])), [0.5, 0]
    )
    found = Discrepancy()(theory.index_head(Index()), Index(), draw(Index()))
    assert found["worst_discrepancy"].values.item() == pytest.approx(30, rel=1e-3)


@given(st.integers(1, 7).flatmap(lambda n: arrays(float, (n, n), elements=st.floats(-50, 50))))
def test_exclusion(logits):
    variance, deviation = theory.exclusion_sides(logits)
    assert variance <= deviation + 1e-9
    halfway = (np.diagonal(logits) + np.diagonal(logits)[:, None]) / 2
    assert theory.exclusion_sides(halfway) == pytest.approx((variance, variance), abs=1e-9)


def test_the_corrected_bound_is_attained_and_atomic_pairs_are_solved_too():
    gaps = theory.retrieval_discrepancy([2, 17, 100])
    ratios = (gaps.worst_single_match / gaps.corrected_bound).values
    assert ratios[0] == pytest.approx(1) and (ratios[1:] < 1).all()
    assert gaps.worst_single_match[1] > gaps.bound[1]
    task = Letter(tokens="atomic")

    @jax.jit
    def solved(key):
        batch = task.batch(key, 64)
        return theory.solve_letter(task, batch.tokens) == batch.answer[:, 0]

    assert len(task.vocabulary) == 128 and solved(jax.random.key(0)).all()
