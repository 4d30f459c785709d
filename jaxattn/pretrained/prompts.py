"""A prompt, and the built-in ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxattn.errors import InputError

MAX_FACTS = 256
MAX_PROMPTS = 1000
COLOURS = ("red", "green", "blue", "yellow", "black", "white", "pink", "purple", "brown", "orange")


@dataclass(frozen=True)
class Prompt:
    """A text on which to measure a language model, and optionally what should follow it.

    Attributes:
        text: The input. Heads are scored at its last token.
        answer: The text that should come next. It is tokenised as it would be in running text, so
            after `likes`, both `"green"` and `" green"` are the next word. If it is None, `score`
            takes the model's likeliest token in its place. An integer is the id of one token.
        counterfactual: A changed text of equally many tokens, from which patching takes its values.
        counterfactual_answer: What should follow that text, in place of `answer`.
        verbatim: Whether the answers follow their texts exactly as written, with no space added.
            Set it to score the rest of a word.
    """

    text: str
    answer: str | int | None = None
    counterfactual: str | None = None
    counterfactual_answer: str | int | None = None
    verbatim: bool = False


class BuiltInPrompt(Prompt):
    """A prompt of ours, which by default is swapped by sentence."""


def first_names() -> list[str]:
    """Return the names of the people in the built-in prompts."""
    return Path(__file__).with_name("names.txt").read_text(encoding="utf-8").split()


def name_colour_prompts(facts: int = 16, count: int = 4, seed: int = 0) -> list[Prompt]:
    """Make prompts that say which colour each of several people likes, and then ask for one.

    An example is `Ana likes red. Bob likes green. Bob likes`, whose answer is ` green`. These are
    the prompts that `jaxattn.score` uses by default.

    Args:
        facts: The number of people in each prompt, from 2 to 256.
        count: The number of prompts, from 1 to 1,000.
        seed: The seed from which names, colours and questions are drawn.

    Returns:
        The prompts, each with its answer.

    Example:
        >>> from jaxattn.pretrained import name_colour_prompts
        >>> (prompt,) = name_colour_prompts(facts=2, count=1)
        >>> prompt.text, prompt.answer
        ('Marco likes red. Michael likes black. Michael likes', ' black')
    """
    if facts not in range(2, MAX_FACTS + 1) or count not in range(1, MAX_PROMPTS + 1):
        raise InputError(
            f"Built-in prompts take 2 to {MAX_FACTS} facts and a count of 1 to {MAX_PROMPTS:,}, "
            f"not {facts} and {count}."
        )
    names = first_names()
    generator = random.Random(seed)
    prompts: list[Prompt] = []
    for _ in range(count):
        people = generator.sample(names, facts)
        colour_of = {name: generator.choice(COLOURS) for name in people}
        # The first name is never asked for, since it may be in the fixed prefix.
        query_name = generator.choice(list(colour_of)[1:])
        sentences = " ".join(f"{name} likes {colour}." for name, colour in colour_of.items())
        text = f"{sentences} {query_name} likes"
        prompts.append(BuiltInPrompt(text=text, answer=f" {colour_of[query_name]}"))
    return prompts


def are_built_in(prompts: Sequence[Prompt]) -> bool:
    """Return whether all the prompts come from `name_colour_prompts`."""
    return all(isinstance(prompt, BuiltInPrompt) for prompt in prompts)


def listed_prompts(prompts: str | Prompt | Sequence[str | Prompt]) -> list[Prompt]:
    """Turn one text or prompt, or a sequence of them, into a list of prompts."""
    if isinstance(prompts, str | Prompt):
        prompts = [prompts]
    is_list = isinstance(prompts, Sequence) and 1 <= len(prompts) <= MAX_PROMPTS
    if not is_list or not all(isinstance(prompt, str | Prompt) for prompt in prompts):
        raise InputError(
            f"prompts must be text or a list of 1 to {MAX_PROMPTS:,} texts. For a file, use "
            "jaxattn.pretrained.read_prompts."
        )
    return [Prompt(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]


def usual_blocks(prompts: Sequence[Prompt]) -> str | int:
    """Return what head scores swap by default: sentences of built-in prompts, or else tokens."""
    return "sentence" if are_built_in(prompts) else 1
