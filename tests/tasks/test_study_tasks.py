"""Each sampler against a plain solver that reads only the example's text."""

from collections import Counter

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from jaxattn.tasks import Index, Letter, Number, PartialInduction, Retrieval
from jaxattn.tasks.checks import check_examples


def solve_index(task, words):
    position = int(words[-1][1:])
    return words[task.extra_tokens + position], position


def solve_retrieval(task, words):
    *context, (query, _) = (word.split(",") for word in words)
    matches = [at for at, (symbol, _) in enumerate(context) if symbol == query[1:]]
    assert len(matches) == getattr(task, "occurrences", 1)
    return context[matches[-1]][1], matches[-1] - task.extra_tokens


def solve_number(task, words):
    words = words[task.extra_tokens :]
    assert all(1 <= int(words[slot]) <= slot for slot in range(task.targets, len(words)))
    at, hops = len(words) - 1, 0
    while words[at].isdigit():
        at, hops = at - int(words[at]), hops + 1
    return words[at], hops


def solve_letter(task, words):
    pairs, at, hops = [word.split(",") for word in words], len(words) - 1, 0
    while pairs[at][1].startswith(">"):
        (found,) = (slot for slot, (left, _) in enumerate(pairs) if left == pairs[at][1][1:])
        assert task.extra_tokens <= found < at
        assert sum(right == pairs[at][1] for _, right in pairs) == 1
        at, hops = found, hops + 1
    return words[at], hops


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "solve"),
    [
        (Index(), solve_index),
        (Index(length=5, symbols=3, extra_tokens=9), solve_index),
        (Retrieval(), solve_retrieval),
        (PartialInduction(length=9, occurrences=4, extra_tokens=20), solve_retrieval),
        (Number(), solve_number),
        (Number(targets=3, pointers=2, hops=3, extra_tokens=20), solve_number),
        (Letter(), solve_letter),
        (Letter(targets=2, pointers=2, hops=3, integers=5, extra_tokens=20), solve_letter),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_answers_and_strata_agree_with_a_plain_solver(task, solve):
    batch = jax.device_get(jax.jit(lambda key: task.batch(key, 1500))(jax.random.key(0)))
    check_examples(task, batch)
    (stratum,) = batch.strata.values()
    for index in range(len(batch)):
        words, answer = task.describe(batch[index]).split(" -> ")
        assert solve(task, words.split()) == (answer, stratum[index])
    assert chisquare(np.bincount(batch.answer[:, 0], minlength=len(task.outputs))).pvalue > 1e-3
    if not isinstance(task, PartialInduction):
        assert chisquare(list(Counter(stratum).values())).pvalue > 1e-3
        assert set(stratum) == set(*task.strata.values())


def test_the_unique_letter_shortcut_scores_as_guessing_among_unique_letters_does():
    batch = jax.device_get(jax.jit(lambda key: Letter().batch(key, 4000))(jax.random.key(0)))
    odds = [1 / list(Counter(row).values()).count(1) for row in batch.tokens[:, :8, 0].tolist()]
    assert (batch.heuristics["unique_letter"] == batch.answer).mean() == pytest.approx(
        np.mean(odds), abs=0.02
    )


def test_decoys_keep_the_chain_and_leave_the_shortcut_a_guess():
    task = Letter(extra_tokens=100, decoys=3)
    batch = jax.device_get(jax.jit(lambda key: task.batch(key, 600))(jax.random.key(0)))
    for index in range(60):
        *words, _, answer = task.describe(batch[index]).split()
        assert solve_letter(task, words) == (answer, batch.strata["hops"][index])
        counts = Counter(word[0] for word in words[:108])
        unique = [at for at, word in enumerate(words[:108]) if counts[word[0]] == 1]
        assert len(unique) == 4 and min(unique) >= 100
    shortcut = np.mean(batch.heuristics["unique_letter"] == batch.answer)
    assert shortcut == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("task", [Number(extra_tokens=3), Letter(extra_tokens=3)])
def test_the_roles_of_a_chain_end_on_the_answer(task):
    batch = jax.jit(lambda key: task.batch(key, 40))(jax.random.key(0))
    roles, batch = jax.device_get((jax.jit(jax.vmap(task.roles))(batch), batch))
    for index, hops in enumerate(batch.strata["hops"]):
        *words, _, answer = task.describe(batch[index]).split()
        assert [roles[f"hop_{n}"][index].sum() for n in range(1, 5)] == [n < hops for n in range(4)]
        assert words[roles["target"][index].argmax()] == answer
        assert (roles["target"][index] == roles[f"hop_{hops}"][index]).all()
