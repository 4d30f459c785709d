"""Next-token prediction on the user's own text."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Integer
from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.store.task_data import Encoded, TaskData
from jaxattn.tasks.data import statistics
from jaxattn.tasks.data.corpus import read_corpus
from jaxattn.tasks.data.tokenizing import Tokenizer
from jaxattn.tasks.finite import FiniteTask
from jaxattn.tasks.own_data import Locate, OwnData


class Text(OwnData, FiniteTask):
    """Predict each next token of a text file, which is cut into windows of one length.

    The vocabulary is the tokens that occur. The loss and token accuracy of a unigram and a bigram
    model are given as baselines. The tokens are stored with the run.

    Attributes:
        tokenizer: `characters`, `words`, a regular expression for one token, or a Hugging Face
            tokenizer by its name, folder or file.
        length: The number of tokens in a window. Windows do not overlap.
        train_share: The share of the text, from its start, that is trained on. Its end is held out.
    """

    name = "text"
    tokenizer: str = "characters"
    length: int = Field(default=64, ge=3, le=16_384)
    train_share: float = Field(default=0.9, gt=0, lt=1)

    reading_keys = ("path", "held_out_path", "tokenizer")

    @property
    def vocabulary(self) -> Sequence[str]:
        """The tokens that occur in the text."""
        return self.data.encoded.index["vocabulary"]

    @property
    def phase_metric(self) -> str:
        """The loss, which must fall below the bigram model's."""
        return "loss"

    def unused(self) -> dict[str, str]:
        return {"train_share": "held_out_path"} if self.held_out_path else {}

    def side(self, held_out: bool) -> Integer[np.ndarray, " token"]:
        arrays = self.data.encoded.arrays
        if "held_out" in arrays:
            training_text = arrays["text"]
            held_out_text = arrays["held_out"]
        else:
            cut = round(self.train_share * len(arrays["text"]))
            training_text, held_out_text = np.split(arrays["text"], [cut])
        if min(len(training_text), len(held_out_text)) <= 2 * self.length:
            raise InputError(
                f"{self.path} gives {len(training_text):,} tokens to train on and "
                f"{len(held_out_text):,} to hold out, and each needs two windows of "
                f"{self.length}. Lower task.length, or give more text."
            )
        return held_out_text if held_out else training_text

    def count(self, held_out: bool) -> int:
        return (len(self.side(held_out)) - 1) // self.length

    def take(
        self, side: Integer[Array | np.ndarray, " token"], rows: Int[Array | np.ndarray, "*batch"]
    ) -> Example:
        starts = rows[..., None] * self.length
        offsets = np.expand_dims(np.arange(self.length + 1), axis=tuple(range(rows.ndim)))
        window = side[starts + offsets].astype("int32")
        next_tokens = window[..., 1:]
        # The mask is all true. A comparison gives it in NumPy or in JAX, like the window.
        return Example(tokens=window[..., :-1], answer=next_tokens, mask=next_tokens >= 0)

    def are_trained_on(self, examples: Example) -> Bool[np.ndarray, " batch"]:
        return statistics.occur_in(np.asarray(examples.tokens), self.side(held_out=False))

    def overlap(self) -> int:
        def count() -> int:
            end = self.count(held_out=True) * self.length
            windows = self.side(held_out=True)[:end].reshape(-1, self.length)
            is_repeated = statistics.occur_in(windows, self.side(held_out=False))
            return int(is_repeated.sum())

        return self.data.derived(("overlap", self.train_share, self.length), count)

    def baseline_results(self, examples: Example) -> dict[str, dict[str, float]]:
        """Return what a unigram and a bigram model of the training text get on the `examples`."""
        counts = self.data.derived(
            ("pairs", self.train_share),
            lambda: statistics.count_pairs(self.side(held_out=False), len(self.vocabulary)),
        )
        return statistics.ngram_baselines(
            counts, before=np.asarray(examples.tokens), after=np.asarray(examples.answer)
        )

    def describe_data(self) -> str:
        return (
            f"{self.count(held_out=False):,} training and {self.count(held_out=True):,} held-out "
            f"windows of {self.length} tokens. They are {self._tokenizer().unit}, of "
            f"{len(self.vocabulary):,} kinds."
        )

    def describe(self, example: Example) -> str:
        tokenizer = self._tokenizer()
        window = tokenizer.join([self.vocabulary[token] for token in example.tokens])
        next_token = tokenizer.join([self.vocabulary[example.answer[-1]]])
        return f"{window} -> {next_token}"

    def parse(self, text: str) -> Example:
        """Read `text` as the file was read. The model then predicts the token after it."""
        ids = self._tokenizer().ids(text, self.vocabulary)
        if not ids:
            raise InputError("Type at least one token, as in the run's examples.")
        return Example(tokens=jnp.array(ids), answer=jnp.array([ABSTAIN]))

    def describe_answer(self, outputs: Sequence[int]) -> str:
        return self._tokenizer().join([self.vocabulary[output] for output in outputs])

    def _tokenizer(self) -> Tokenizer:
        definition = self.data.encoded.index["tokenizer"]
        return self.data.derived("tokenizer", lambda: Tokenizer(definition))

    def _read(self, locate: Locate, kept: Mapping[str, TaskData], progress: bool) -> Encoded:
        if isinstance(self.held_out_path, tuple):
            raise InputError(
                "a text takes one held_out_path. Give further files as sets, as in "
                "evaluate.sets.other.held_out_path=other.txt."
            )
        texts: dict[str, Path | Encoded] = {}
        for side, key in {"text": "path", "held_out": "held_out_path"}.items():
            if key in kept:
                texts[side] = kept[key].encoded
            elif getattr(self, key) is not None:
                texts[side] = locate(getattr(self, key))
        tokenizer = self._tokenizer_named(self.tokenizer, locate, kept)
        return read_corpus(texts, tokenizer)
