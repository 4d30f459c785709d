import jax
import numpy as np
import pytest
from scipy.stats import chisquare
from support import assert_same_bits

import jaxattn
from jaxattn.probes.counterfactuals import counterfactuals_of, map_over_examples
from jaxattn.tasks import Binding
from jaxattn.tasks.sampling import first_accepted


def draw(task, count, held_out=False):
    return jax.device_get(
        jax.jit(lambda key: task.batch(key, count, held_out=held_out))(jax.random.key(0))
    )


def interpret(text):
    """The answer and the depth, from the text alone."""
    *lines, query = text.partition(":")[0].split()
    state = {}
    for line in lines:
        left, right = line.split("=")
        assert left != right
        state[left] = (int(right), 1) if right.isdigit() else (state[right][0], state[right][1] + 1)
    return state[query[1]]


def chain_of(text):
    """The numbers of the lines that the answer passes through."""
    *lines, query = text.partition(":")[0].split()
    chains = {}
    for number, (left, _, right) in enumerate(lines):
        chains[left] = [*chains.get(right, []), number]
    return chains[query[1]]


@pytest.mark.parametrize(
    "task",
    [
        Binding(),
        Binding(lines=16, variables=26, depth=4),
        Binding(lines=5, reassign=False, tokens="char", pairs="seen"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("held_out", [False, True])
def test_answers_and_depths_agree_with_an_interpreter(task, held_out):
    batch = draw(task, 3000, held_out)
    texts = [task.describe(batch[index]) for index in range(3000)]
    answers, depths = np.array([interpret(text) for text in texts]).T
    np.testing.assert_array_equal(batch.answer[:, 0], answers)
    np.testing.assert_array_equal(batch.strata["depth"], depths)
    assert chisquare(np.bincount(depths)[1:]).pvalue > 1e-3 and depths.max() == task.depth
    assert task.pairs != "all" or chisquare(np.bincount(answers)).pvalue > 1e-3
    roots = [chain_of(text)[0] + 1 for text in texts]
    np.testing.assert_array_equal(batch.strata["answer_line"], roots)
    for line in (1, 2):
        rights = [text.split()[line - 1][2] for text in texts]
        expected = [int(right) if right.isdigit() else jaxattn.ABSTAIN for right in rights]
        np.testing.assert_array_equal(batch.heuristics[f"line_{line}"][:, 0], expected)
    repeats = any(
        len({line[0] for line in text.split()[: task.lines]}) < task.lines for text in texts
    )
    assert repeats == task.reassign


def test_held_out_programs_are_never_training_programs():
    task = Binding(lines=2, variables=3, depth=2)  # Few enough to see every one.

    def programs(held_out):
        lines = draw(task, 60_000, held_out).tokens[:, :-1]
        return {program.tobytes() for program in lines}

    training = programs(held_out=False)
    held_out = programs(held_out=True)
    assert len(held_out) == 3 * (3 * 10 + 2)
    assert len(training) == 9 * len(held_out)
    assert not training & held_out


def test_lines_follow_the_stated_distribution():
    task = Binding(lines=3, variables=26, depth=1, constant_probability=0.3, reassign=False)
    rights = draw(task, 20_000).tokens[:, 1:3, 1]
    assert (rights < 10).mean() == pytest.approx(0.3, abs=0.01)

    # After `a=5 b=a`, line 3 reads b with weight 2 ** 3 against a's 1.
    batch = draw(Binding(lines=3, variables=26, depth=3, reassign=False), 40_000)
    left, right = batch.tokens[batch.strata["depth"] == 1].transpose(2, 1, 0)
    chained = (right[1] >= 10) & (right[2] >= 10)
    assert (right[2] == left[1] - 26)[chained].mean() == pytest.approx(8 / 9, abs=0.015)


def test_a_depth_that_cannot_be_drawn_is_an_error():
    with pytest.raises(jaxattn.InputError, match="have no answer"):
        jaxattn.check_task(Binding(lines=8, depth=8, constant_probability=0.9), examples=32)


@pytest.mark.parametrize("tokens", ["line", "char"])
def test_counterfactuals_roles_and_concepts_agree_with_the_interpreter(tokens):
    task = Binding(lines=6, variables=5, tokens=tokens)

    def annotate(key):
        batch = task.batch(key, 200)
        changed = {k: counterfactuals_of(task, batch, k) for k in ("root", "distractor", "query")}
        return (
            batch,
            changed,
            map_over_examples(task.roles, batch),
            map_over_examples(task.concepts, batch),
        )

    batch, changed, roles, concepts = jax.device_get(jax.jit(annotate)(jax.random.key(0)))
    span = 4 if tokens == "char" else 1
    assert changed["root"].mask.all() and 0.5 < changed["distractor"].mask.mean() < 1
    for row in range(200):
        text = task.describe(batch[row])
        chain = chain_of(text)
        answer, _ = interpret(text)
        for role, line in zip(("root", "depth_2", "depth_3"), [*chain, None, None], strict=False):
            expected = [] if line is None else [span * line + span // 2]
            assert np.flatnonzero(roles[role][row]).tolist() == expected
        off_chain = np.flatnonzero(roles["off_chain"][row]) // span
        assert set(off_chain) == set(range(6)) - set(chain)
        for letter, value in zip("abcde", concepts["state"][row], strict=True):
            asked = f"{text.partition('#')[0]}#{letter}:"
            assert value == (interpret(asked)[0] if f"{letter}=" in text else jaxattn.ABSTAIN)

        for kind, copies in changed.items():
            if copies.mask[row]:
                new = task.describe(copies[row])
                changes = [place for place in range(text.index(":")) if text[place] != new[place]]
                (place,) = changes
                assert (place // 4 == chain[0]) == (kind == "root")
                led_to = int(new[place]) if kind == "distractor" else interpret(new)[0]
                assert copies.answer[row] == led_to != answer
                assert (interpret(new)[0] == answer) == (kind == "distractor")


def test_character_tokens_spell_the_program_as_it_is_typed():
    task = Binding(tokens="char")
    example = task.parse("A = 3, b=a;\r\nc=7 #b")
    assert "".join(task.vocabulary[token] for token in example.tokens) == "a=3;b=a;c=7;#b:"
    assert example.answer == 3
    for text, message in [("a=3", "then a query"), ("a=b #a:", "reads b"), ("z=1 #z:", "a to l")]:
        with pytest.raises(jaxattn.InputError, match=message):
            task.parse(text)


def test_withheld_pairs_are_only_ever_the_answer_of_the_unseen_test():
    for pairs in ("seen", "unseen"):
        batch = draw(Binding(pairs=pairs), 2000, held_out=pairs == "unseen")
        left, right = batch.tokens[:, :-1].transpose(2, 0, 1)
        is_answer = np.arange(1, 9) == batch.strata["answer_line"][:, None]
        np.testing.assert_array_equal(right == (left - 22) % 10, is_answer & (pairs == "unseen"))


@pytest.mark.parametrize("most", [1, 3, 1000])
def test_rejection_sampling_gives_a_batch_what_it_gives_each_example_alone(most):
    def attempt(key, number, before):
        noise = jax.random.uniform(jax.random.fold_in(key, number), (2,))
        bar = jax.numpy.where(number == 0, noise[0], before[0])
        return (bar, number), noise[1] > bar

    def draw(key):
        return first_accepted(attempt, (np.float32(0), np.int32(0)), key, most)

    keys = jax.random.split(jax.random.key(0), 24)
    together = jax.jit(jax.vmap(draw))(keys)
    alone = jax.jit(lambda keys: jax.lax.map(draw, keys))(keys)
    assert_same_bits(together, alone)
    assert min(most - 1, 5) <= together[1].max() < most
