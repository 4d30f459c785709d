"""Prompts, and repeated random tokens, as a task and examples that any probe can take."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.pretrained.language_model import LanguageModel, text_encoder
from jaxattn.pretrained.prompts import Prompt
from jaxattn.pretrained.tokenising import Tokens, tokens_of, with_bos
from jaxattn.tasks import Task
from jaxattn.tasks.data.tokenizing import added_token_ids

_REPEATS = 16
_REPEATED_TOKENS = 50


class _Row(NamedTuple):
    """Whole tokens, of which those from `first_answer` on are to be predicted."""

    ids: Sequence[int]
    first_answer: int


class PromptSet(Task):
    """Fixed examples of a language model. The stratum `prompt` numbers them.

    Attributes:
        held: The batch of examples.
        pairs: Their counterfactuals, or why there are none to use, or None if none was given.
        tokenizer: The model's tokenizer.
        encode: Turns a typed text into tokens.
        size: The size of the model's vocabulary, which may exceed the tokenizer's.
        answers: How many of those tokens the model can answer with.
        has_answers: False if the prompts came without any, so that every next token is asked for.
    """

    held: Any
    pairs: Any = None
    tokenizer: Any
    encode: Any
    size: int
    answers: int
    has_answers: bool = True

    @property
    def answer_count(self) -> int:
        return self.answers

    @property
    def vocabulary(self) -> Sequence[str]:
        return [self.tokenizer.id_to_token(at) or f"⟨{at}⟩" for at in range(self.size)]

    def sample(self, key: PRNGKeyArray) -> Example:
        return _row_of(self.held, jax.random.randint(key, (), 0, len(self.held)))

    def parse(self, text: str) -> Example:
        return Example(jnp.array(self.encode(text)), jnp.array([ABSTAIN]))

    def counterfactuals(self, example: Example, key: PRNGKeyArray) -> dict[str, Example]:
        if isinstance(self.pairs, str):
            raise InputError(self.pairs)
        return {} if self.pairs is None else {"pair": _row_of(self.pairs, example.strata["prompt"])}


def of_prompts(model: LanguageModel, prompts: Sequence[Prompt], bos: bool) -> PromptSet:
    """Prompts without answers are asked for each of their next tokens that can be an answer."""
    given = [tokens_of(model, one, bos) for one in prompts]
    lacking = [one.text for one in given if not one.answer]
    if 0 < len(lacking) < len(given):
        raise InputError(
            f"Some prompts have an answer, and {lacking[0][:40]!r} has none. Give it one."
        )
    rows = [_Row(one.ids + one.answer, 1 if lacking else len(one.ids)) for one in given]
    for prompt, row in zip(prompts, rows, strict=True):
        if not 0 < row.first_answer < len(row.ids):
            raise InputError(
                f"The prompt {prompt.text!r} has nothing to predict from. Lengthen it."
            )
    held = _batch(rows)
    if model.exported:
        is_output = np.isin(held.answer, model.exported.outputs)
        held = replace(held, mask=np.asarray(held.mask) & is_output)
    pairs = None
    if any(one.counterfactual for one in prompts):
        pairs = _pairs(model, prompts, given, held, bos)
    return _task(model, bos, held, pairs).model_copy(update={"has_answers": not lacking})


def of_repeats(model: LanguageModel, bos: bool) -> PromptSet:
    """Distinct random tokens, and then the same again, as in Olsson et al. (arXiv 2209.11895)."""
    tokenizer = model.tokenizer
    signature = model.model.signature
    known = min(tokenizer.get_vocab_size(), signature.vocabulary_size)
    plain = np.setdiff1d(
        range(known),
        [*added_token_ids(tokenizer), -1 if model.bos_token is None else model.bos_token],
    )
    length = min(_REPEATED_TOKENS, len(plain), (signature.token_shape[0] - bos) // 2)
    draws = np.random.default_rng(0)
    first = with_bos(model, []) if bos else []
    once = (draws.choice(plain, length, replace=False).tolist() for _ in range(_REPEATS))
    rows = [_Row([*first, *ids, *ids, ids[0]], bos + length + 1) for ids in once]
    return _task(model, bos, _batch(rows), None)


def _task(model: LanguageModel, bos: bool, held: Example, pairs: Any) -> PromptSet:
    size = model.model.signature.vocabulary_size
    return PromptSet(
        held=held,
        pairs=pairs,
        tokenizer=model.tokenizer,
        encode=text_encoder(model.tokenizer, model.bos_token if bos else None, model.exported),
        size=size,
        answers=len(model.exported.outputs) if model.exported else size,
    )


def _batch(rows: Sequence[_Row]) -> Example:
    longest = max(len(row.ids) for row in rows)
    earliest = min(row.first_answer for row in rows)
    ids = np.zeros((len(rows), longest), np.int32)
    counts = np.zeros((len(rows), longest), bool)
    for at, row in enumerate(rows):
        ids[at, : len(row.ids)] = row.ids
        counts[at, row.first_answer : len(row.ids)] = True
    strata = {"prompt": np.arange(len(rows), dtype=np.int32)}
    return Example(ids[:, :-1], ids[:, earliest:], counts[:, earliest:], strata=strata)


def _pairs(
    model: LanguageModel, prompts: Sequence[Prompt], given: list[Tokens], held: Example, bos: bool
) -> Example | str:
    """Two answers are compared at the first token in which they differ."""
    tokens = np.array(held.tokens)
    answer = np.array(held.answer)
    mask = np.zeros_like(held.mask)
    before_answers = tokens.shape[1] + 1 - answer.shape[1]
    for row, (prompt, own) in enumerate(zip(prompts, given, strict=True)):
        if prompt.counterfactual:
            changed = Prompt(
                prompt.counterfactual, prompt.counterfactual_answer, verbatim=prompt.verbatim
            )
            other = tokens_of(model, changed, bos)
            both = zip(own.answer, other.answer, strict=False)
            differing = [at for at, (one, two) in enumerate(both) if one != two]
            if differing and len(other.ids) == len(own.ids):
                place = row, len(own.ids) + differing[0] - before_answers
                tokens[row, : len(own.ids)] = other.ids
                answer[place] = other.answer[differing[0]]
                mask[place] = True
    need = "an answer, a counterfactual of equally many tokens, and another counterfactual_answer"
    if not mask.any():
        return f"No prompt can be patched. Each needs {need}."
    left_out = np.flatnonzero(~mask.any(axis=1)).tolist()
    if left_out:
        warnings.warn(
            f"Patching leaves out {len(left_out)} of {len(prompts)} prompts, such as "
            f"{prompts[left_out[0]].text[:40]!r}. Each needs {need}.",
            stacklevel=1,
        )
    return Example(tokens, answer, mask, strata=held.strata)


def _row_of(batch: Example, row: Any) -> Example:
    return jax.tree.map(lambda array: jnp.asarray(array)[row], batch)
