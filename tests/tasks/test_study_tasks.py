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
    context = [word.split(",") for word in words[:-1]]
    query, _ = words[-1].split(",")
    matches = [slot for slot, (symbol, _) in enumerate(context) if symbol == query[1:]]
    assert len(matches) == getattr(task, "occurrences", 1)
    return context[matches[-1]][1], matches[-1] - task.extra_tokens


def solve_number(task, words):
    words = words[task.extra_tokens :]
    assert all(1 <= int(words[slot]) <= slot for slot in range(task.targets, len(words)))
    position = len(words) - 1
    hops = 0
    while words[position].isdigit():
        position -= int(words[position])
        hops += 1
    return words[position], hops


def solve_letter(task, words):
    pairs = [word.split(",") for word in words]
    lefts = [left for left, _ in pairs]
    rights = [right for _, right in pairs]
    position = len(words) - 1
    hops = 0
    while rights[position].startswith(">"):
        letter = rights[position][1:]
        assert lefts.count(letter) == 1
        assert rights.count(rights[position]) == 1
        assert task.extra_tokens <= lefts.index(letter) < position
        position = lefts.index(letter)
        hops += 1
    return words[position], hops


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
        (Letter(tokens="atomic"), solve_letter),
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
