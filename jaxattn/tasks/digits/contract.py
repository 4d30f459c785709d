"""What the tasks on strings of digits share. After Chen et al. (2510.04130), with our formats.

A prompt such as `^a+b=` consists of marks, the fields `a` and `b`, and perhaps a lone digit `m`.
The answer is the field `c`, which follows it. Throughout, n is an example's scale, w the width of a
field, k a place in the answer, i a query's position and j a key's.
"""

import string
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Int, PRNGKeyArray
from pydantic import Field, PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.positions import Relation
from jaxattn.tasks.contract import Task
from jaxattn.tasks.sampling import uniform_index

MAX_SCALE = 1000
_DIGITS = string.digits + string.ascii_lowercase
_MARKS = "_^=+*/"

Size = Any  # An integer, or a traced one.
Fields = dict[str, Int[Array, " _"]]
OperandPlaces = dict[str, tuple[str, Sequence[int]]]  # For each role, a field and places in it.


class DigitTask(Task):
    """The base of the tasks on strings of digits, which test generalisation to longer inputs.

    An example is a prompt and its answer, such as `^677+979=5571`, with one token for each
    character. From the `=` on, each position must predict the next token, given the right tokens so
    far. An example's scale is the number of digits in each string of its prompt. The tasks are
    after Chen et al. (arXiv 2510.04130), with our own formats.

    Attributes:
        scale: Training examples have from 1 to this many digits, and all those scales are equally
            likely.
        test_scales: The numbers of digits in the evaluation examples. Accuracy is recorded for each
            of them.
        base: The base of the digits, from 2 to 36.
        form: In the `hinted` form, each number is as wide as the example's scale, and encodings may
            read that scale. In the `aligned` form, each number is padded to `width`, and there is
            no such hint.
        width: The width to which each number is padded in the `aligned` form, which must exceed
            every scale. It has no effect in the `hinted` form.
    """

    prompt: ClassVar[str] = "^a="
    padding: ClassVar[str] = "0"
    scale: int = Field(default=5, ge=1, le=MAX_SCALE)
    test_scales: tuple[PositiveInt, ...] = Field(default=(5, 10, 15, 20), min_length=1)
    base: int = Field(default=10, ge=2, le=36)
    form: Literal["hinted", "aligned"] = "hinted"
    width: int = Field(default=21, ge=2, le=MAX_SCALE + 1)

    @pydantic.model_validator(mode="after")
    def _scales_fit(self) -> "DigitTask":
        largest = max(self.scale, *self.test_scales)
        if largest > MAX_SCALE or len(set(self.test_scales)) < len(self.test_scales):
            raise ValueError(f"test_scales must differ, and be at most {MAX_SCALE:,}.")
        if self.form == "aligned" and largest >= self.width:
            raise ValueError(
                f"scale {largest} needs training with task.width={largest + 1} or more."
            )
        return self

    def unused(self) -> dict[str, str]:
        return {"width": "form=hinted"} if self.form == "hinted" else {}

    @abstractmethod
    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        """Compute the answer's digits at scale n and width w. Arrays end in spare places."""

    @abstractmethod
    def _operand_places(self, k: int, n: int, w: int) -> OperandPlaces:
        """Return the operands of answer digit k."""

    @abstractmethod
    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        """Return the ideal relation's conditions. The first that holds gives label 1, 2, ..."""

    def _answer_length(self, n: Size, w: Size) -> Size:
        return w

    def _is_digit(self, places: Array, n: Size, w: Size) -> Array:
        return places < n

    @property
    def vocabulary(self) -> Sequence[str]:
        """The digits of the base, then the blank `_` and the marks `^=+*/`."""
        return [*_DIGITS[: self.base], *_MARKS]

    @property
    def outputs(self) -> Sequence[str]:
        """The digits of the base, and the blank `_` if answers are padded with it."""
        has_blank = self.form == "aligned" and self.padding == "_"
        count = self.base + 1 if has_blank else self.base
        return self.vocabulary[:count]

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The one stratum, `scale`, whose values are the `test_scales`."""
        return {"scale": sorted(self.test_scales)}

    @property
    def trained_levels(self) -> Sequence[int]:
        """The scales from 1 to `scale`."""
        return range(1, self.scale + 1)

    @property
    def relation(self) -> Relation:
        """The ideal relation, with a label for each operand of an answer digit and 0 elsewhere."""

        def label(i: Any, j: Any, w: Size) -> Any:
            conditions = self._label_conditions(i, j, w)
            labels = 0
            # Plain arithmetic works on Python's integers as well as on arrays.
            for number in range(len(conditions), 0, -1):
                holds = conditions[number - 1]
                labels = labels * (1 - holds) + number * holds
            gives_answer = i >= self._part_starts(w)["="]
            return labels * gives_answer

        count = 1 + len(self._label_conditions(i=0, j=0, w=1))
        if self.form == "hinted":
            return Relation(label, count=count)
        return Relation(lambda i, j: label(i, j, self.width), count=count)

    def operands(self, scale: int) -> dict[int, dict[str, list[int]]]:
        if self.form == "aligned" and scale >= self.width:
            raise InputError(f"Scale {scale} needs task.width={scale + 1} or more.")
        w = self._field_width(scale)
        starts = self._part_starts(w)
        operands = {}
        for k in range(self._answer_length(scale, w)):
            positions = {}
            for role, (field, places) in self._operand_places(k, scale, w).items():
                positions[role] = [starts[field] + place for place in places]
            operands[starts["="] + k] = positions
        return operands

    def sample(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, range(1, self.scale + 1), with_strata=False)

    def sample_held_out(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, sorted(self.test_scales), with_strata=True)

    def describe(self, example: Example) -> str:
        vocabulary = np.array(self.vocabulary)
        text = "".join(vocabulary[example.tokens])
        prompt, _, _ = text.partition("=")
        answer = "".join(vocabulary[example.answer[example.mask]])
        return f"{prompt}= -> {answer}"

    def describe_answer(self, outputs: Sequence[int]) -> str:
        return "".join(self.outputs[output] for output in outputs)

    def answer_length(self, typed: Example) -> int:
        w = self.width if typed.scale is None else int(typed.scale)
        end = self._part_starts(w)["c"] + self._answer_length(w, w)
        return max(1, int(end) - len(typed.tokens))

    def parse(self, text: str) -> Example:
        """Read a prompt, and any first digits of its answer.

        Args:
            text: Characters such as `^672=` or `^672=6`. Spaces, and anything from `->` on, are
                ignored.

        Returns:
            One example, whose answer is `ABSTAIN`. In the hinted form it has its `scale`.

        Raises:
            InputError: If the text does not have the form of this task's prompts.
        """
        prompt, _, _ = text.partition("->")
        characters = "".join(prompt.split())
        tokens = super().parse(" ".join(characters)).tokens
        equals = characters.find("=")
        widths = [self.width] if self.form == "aligned" else range(1, MAX_SCALE + 1)
        for w in widths:
            starts = self._part_starts(w)
            if starts["="] != equals:
                continue
            marks = [part for part in starts if part in _MARKS]
            if all(characters[starts[mark]] == mark for mark in marks):
                scale = self._scale_hint(jnp.array(w))
                return Example(tokens=tokens, answer=jnp.array([ABSTAIN]), scale=scale)
        raise InputError(f"Type a prompt of the form {self.prompt}, as in the run's examples.")

    def _field_width(self, n: Size) -> Size:
        return n if self.form == "hinted" else self.width

    def _scale_hint(self, n: Array) -> Array | None:
        return n if self.form == "hinted" else None

    def _part_starts(self, w: Size) -> dict[str, Size]:
        """Return the position at which each mark and field begins, for fields of width w."""
        starts = {}
        position = 0
        for part in self.prompt + "c":
            starts[part] = position
            position = position + (w if part in "ab" else 1)
        return starts

    def _sample(self, key: PRNGKeyArray, scales: Sequence[int], with_strata: bool) -> Example:
        """Draw an example at one of the scales, padded with blanks to the length of the largest."""
        max_width = self._field_width(scales[-1])
        token_of = self.vocabulary.index
        noise = jax.random.uniform(key, (3, max_width + 1))
        places = jnp.arange(max_width + 1)
        n = jnp.asarray(scales)[uniform_index(len(scales), noise[2, 0])]
        w = self._field_width(n)

        is_digit = self._is_digit(places, n, w)
        padding = token_of(self.padding)
        fields = {
            "a": jnp.where(is_digit, uniform_index(self.base, noise[0]), padding),
            "b": jnp.where(is_digit, uniform_index(self.base, noise[1]), padding),
            "m": 1 + uniform_index(self.base - 1, noise[2, 1:2]),
        }
        fields["c"] = self._solve(fields, n, w)

        length = self._part_starts(max_width)["c"] + self._answer_length(scales[-1], max_width)
        positions = jnp.arange(length)
        starts = self._part_starts(w)
        text = jnp.zeros_like(positions)
        for part, start in starts.items():
            content: Array | int
            if part in fields:
                content = fields[part].take(positions - start, mode="clip")
            else:
                content = token_of(part)
            text = jnp.where(positions >= start, content, text)

        is_padding = positions >= starts["c"] + self._answer_length(n, w)
        is_answer = (positions >= starts["c"]) & ~is_padding
        min_width = self._field_width(scales[0])
        first_answer = self._part_starts(min_width)["c"]
        return Example(
            tokens=jnp.where(is_padding, token_of("_"), text)[:-1],
            answer=(text * is_answer)[first_answer:],
            mask=is_answer[first_answer:],
            scale=self._scale_hint(n),
            strata={"scale": n} if with_strata else {},
        )
