"""What a series of checkpoints does with each model that it loads."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxattn.analysis import datasets
from jaxattn.errors import InputError
from jaxattn.pretrained import LanguageModel, Prompt
from jaxattn.pretrained.examples import PromptSet, of_prompts, of_repeats
from jaxattn.pretrained.probing import Prober
from jaxattn.pretrained.prompt_scores import ScoringOptions
from jaxattn.pretrained.prompts import usual_blocks
from jaxattn.probes import Induction, PlaneScores, PreviousToken, Probe, Scores
from jaxattn.runs.checkpoints.score import kept_scores
from jaxattn.runtime.compiling import Memo
from jaxattn.runtime.progress import Reporter
from jaxattn.training.plans.unused_settings import warn_of_unused_settings

Measure = Callable[[LanguageModel], list[xr.Dataset]]


class SeriesReplay:
    def __init__(self, prompts: list[Prompt], bos: bool | None, out: Path | None) -> None:
        self.prompts = prompts
        self._bos = bos
        self._out = out
        self._once = Memo()
        self.known_task: PromptSet | None = None

    def has_bos(self, model: LanguageModel) -> bool:
        return model.adds_bos if self._bos is None else self._bos

    def task(self, model: LanguageModel) -> PromptSet:
        make = partial(of_prompts, model, self.prompts, self.has_bos(model))
        self.known_task = task = self._once(self._kind(model), make)
        return task

    @contextmanager
    def of(
        self, probes: Sequence[Probe], on: str | None, count: int, progress: bool
    ) -> Iterator[tuple[list[str], Measure]]:
        """Yield a name for each probe's results, and the function that measures one model."""
        if on not in (None, "prompts", "repeats"):
            raise InputError(f"on must be prompts or repeats, not {on!r:.40}.")
        warn_of_unused_settings(probes)
        usual = [
            "repeats" if isinstance(p, Induction | PreviousToken) else "prompts" for p in probes
        ]
        inputs = [on or one for one in usual]
        reporter = Reporter(progress)
        names = [
            probe.name if own == default else f"{probe.name}, on {own}"
            for probe, own, default in zip(probes, inputs, usual, strict=True)
        ]
        probers = Memo()  # For this replay alone, since a probe's code may change between two.

        def measure(model: LanguageModel) -> list[xr.Dataset]:
            found = []
            kind = self._kind(model)
            for at, (probe, own) in enumerate(zip(probes, inputs, strict=True)):
                if type(probe) in (Scores, PlaneScores):
                    found.append(self._scores(model, probe, own))
                else:
                    prober = probers((at, kind), partial(self._prober, model, probe, own))
                    request = prober.request + model.digest()
                    found.append(datasets.kept(self._out, request, partial(prober, model.model)))
                advance(1)
            return found

        with reporter.bar("Replaying", count * len(probes)) as advance:
            yield names, measure

    def _prober(self, model: LanguageModel, probe: Probe, on: str) -> Prober:
        task = of_repeats(model, self.has_bos(model)) if on == "repeats" else self.task(model)
        return Prober(probe, model.model, task)

    def _scores(self, model: LanguageModel, probe: Any, on: str) -> xr.Dataset:
        """These go a layer at a time, so that long prompts fit in memory."""
        given = probe.model_fields_set
        is_by_layer = probe.query == -1 and getattr(probe, "level", "layer") == "layer"
        if on != "prompts" or not is_by_layer or not isinstance(probe.block_size, int):
            raise InputError(
                "Checkpoints are scored at each prompt's last token, by layer, in equal blocks. "
                "For anything else, call the probe on series.model(step)."
            )
        options = ScoringOptions.model_validate(
            {
                "blocks": probe.block_size if "block_size" in given else usual_blocks(self.prompts),
                "temperature": probe.temperature,
                "fixed_prefix": probe.fixed_prefix if "fixed_prefix" in given else 1,
                "bos": self.has_bos(model),
                "planes": isinstance(probe, PlaneScores),
                "masked_planes": (),
                "shuffles": probe.shuffles if "shuffles" in given else Scores().shuffles,
            }
        )
        prompts = self.prompts[: probe.examples]
        return kept_scores(model, prompts, options, self._out, Reporter(False))

    def _kind(self, model: LanguageModel) -> tuple:
        """What checkpoints must share to share their examples and a compilation."""
        network = model.model
        tokenizer = hash(pickle.dumps(model.tokenizer))  # A compiled one has no `to_str`.
        shapes = jax.tree.structure(network.params)
        reading = (tokenizer, model.bos_token, model.exported)
        return network.architecture, network.signature, shapes, reading
