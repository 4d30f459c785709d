"""Hugging Face checkpoints as a `History` of one member, whose examples are prompts."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxattn.analysis import datasets
from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.pretrained import LanguageModel, Prompt
from jaxattn.pretrained.examples import PromptSet, of_prompts, of_repeats
from jaxattn.pretrained.prompt_scores import score_prompts
from jaxattn.pretrained.prompts import usual_blocks
from jaxattn.pretrained.series import Series
from jaxattn.pretrained.tokenising import BlockRule, tokenise
from jaxattn.probes import Accuracy, Induction, PlaneScores, PreviousToken, Probe, Scores
from jaxattn.runs.measure import Wanted
from jaxattn.runtime.compiling import Compiled, Memo
from jaxattn.runtime.workers import worker_devices

Loaded = tuple[int, LanguageModel]  # A checkpoint, after its step.


def usual_inputs(probe: Probe) -> str:
    return "repeats" if isinstance(probe, Induction | PreviousToken) else "prompts"


@dataclass(frozen=True)
class CheckpointHistory:
    """It holds one checkpoint in memory at a time. Make one for each measurement.

    Attributes:
        bos: Whether prompts begin with the BOS token. None leaves that to the tokenizer.
        out: A folder that keeps each checkpoint's results, so that a repeat resumes.
        on: `prompts` or `repeats`, in place of each probe's usual inputs.
        blocks: What head scores swap, in place of the probe's `block_size`.
        masked_planes: Head scores add the answer's probability without these RoPE planes.
        shows_layers: Whether head scores show a progress bar over the layers.
    """

    series: Series
    prompts: list[Prompt]
    bos: bool | None
    out: Path | None
    on: str | None = None
    blocks: BlockRule | None = None
    masked_planes: tuple[int, ...] = ()
    shows_layers: bool = False
    _once: Memo = field(default_factory=Memo, init=False)

    def has_bos(self, model: LanguageModel) -> bool:
        return model.adds_bos if self.bos is None else self.bos

    def task(self, model: LanguageModel) -> PromptSet:
        make = partial(of_prompts, model, self.prompts, self.has_bos(model))
        return self._once(_compile_key(model), make)

    def swept(self, member: int) -> Mapping[str, Any]:
        return {}

    def select(self, steps: Iterable[int] | None, members: Iterable[int] | None) -> Wanted:
        if members is not None and (not isinstance(members, Iterable) or list(members) != [0]):
            raise InputError("A series of checkpoints has one member, which is 0.")
        return {0: self.series.steps(steps)}

    def jobs(self, probes: Sequence[Probe], wanted: Wanted) -> tuple[list[Wanted], Sequence[Any]]:
        return [{0: [step]} for step in wanted[0]], worker_devices()[:1]

    def weights(self, wanted: Wanted, device: Any) -> Iterator[Loaded]:
        for step in wanted[0]:
            model = self.series.load(step)
            self.series.warn_of_copies(model, step)
            yield step, model

    def apply(self, probe: Probe, weights: Loaded, device: Any) -> xr.Dataset:
        step, model = weights
        inputs = self.on or usual_inputs(probe)
        if type(probe) in (Scores, PlaneScores):
            results = self._scores(probe, model, inputs)
        else:
            results = self._whole_model(probe, model, inputs, device)
        self._require_one_trajectory(probe, results, model.name)
        labels = {"checkpoint": model.name, "digest": model.digest(), "commit": model.commit or ""}
        results = results.expand_dims(member=[0], step=[step])
        return results.assign_coords({key: ("step", [text]) for key, text in labels.items()})

    def _whole_model(
        self, probe: Probe, model: LanguageModel, inputs: str, device: Any
    ) -> xr.Dataset:
        make = partial(self._compile, probe, model, inputs, device)
        program, examples, digest = self._once((id(probe), _compile_key(model)), make)

        def apply() -> xr.Dataset:
            return datasets.as_dataset(program(device, model.model.params, examples))

        results = datasets.kept(self.out, digest + model.digest(), apply)
        if isinstance(probe, Accuracy) and inputs == "prompts" and not self.task(model).has_answers:
            # To get a whole text right is no accuracy. `token_accuracy` stays.
            exact = [name for name in map(str, results) if name.startswith(("accuracy", "hard_"))]
            results = results.assign({name: results[name] * np.nan for name in exact})
        return results

    def _compile(
        self, probe: Probe, model: LanguageModel, inputs: str, device: Any
    ) -> tuple[Compiled, Example, str]:
        """The program, its examples, and a digest by which a changed probe or prompt is noticed."""
        task = of_repeats(model, self.has_bos(model)) if inputs == "repeats" else self.task(model)
        network = replace(model.model, params={})

        def function(params: Any, examples: Example) -> dict:
            return probe(network.with_params(params), task, examples)

        program = Compiled(function, model.model.params, task.held, effort="large")
        traced = program.traced(device)
        examples = jax.tree.map(np.ndarray.tolist, task.held)
        computed = repr((traced.lower().as_text(), traced.out_tree, examples))
        return program, task.held, hashlib.sha256(computed.encode()).hexdigest()

    def _scores(self, probe: Any, model: LanguageModel, inputs: str) -> xr.Dataset:
        """These go a prompt and a layer at a time, so that long prompts fit in memory."""
        is_by_layer = probe.query == -1 and getattr(probe, "level", "layer") == "layer"
        if inputs != "prompts" or not is_by_layer or not isinstance(probe.block_size, int):
            raise InputError(
                "Checkpoints are scored at each prompt's last token, by layer, in equal blocks. "
                "For anything else, call the probe on series.model(step)."
            )
        given = probe.model_fields_set
        blocks: Any = probe.block_size if "block_size" in given else usual_blocks(self.prompts)
        blocks = self.blocks or blocks
        # A language model's first token is usually an attention sink.
        fixed_prefix = probe.fixed_prefix if "fixed_prefix" in given else 1
        shuffles = probe.shuffles if "shuffles" in given else Scores().shuffles
        bos = self.has_bos(model)
        prompts = self.prompts[: probe.examples]
        tokenised = [tokenise(model, prompt, blocks, fixed_prefix, bos) for prompt in prompts]
        probes: list[Scores | PlaneScores] = [
            Scores(temperature=probe.temperature, shuffles=shuffles)
        ]
        if isinstance(probe, PlaneScores) and model.planes:
            probes.append(PlaneScores(temperature=probe.temperature, shuffles=min(shuffles, 1)))
        settings = {
            "prompt_count": len(prompts),
            "blocks": str(blocks),
            "temperature": probe.temperature,
            "fixed_prefix": fixed_prefix,
            "bos": int(bos),
            "masked_planes": ",".join(map(str, self.masked_planes)),
            "shuffles": shuffles,
        }

        def apply() -> xr.Dataset:
            results = score_prompts(model, tokenised, probes, self.masked_planes, self.shows_layers)
            texts = [prompt.text for prompt in prompts]
            return results.assign_coords(text=("prompt", texts)).assign_attrs(settings)

        request = repr((model.digest(), tokenised, prompts, probes, settings))
        return datasets.kept(self.out, request, apply)

    def _require_one_trajectory(self, probe: Probe, results: xr.Dataset, name: str) -> None:
        layout = (dict(results.sizes), np.asarray(results.get("token_id", 0)).tolist())
        first_name, first_layout = self._once(id(probe), lambda: (name, layout))
        if layout != first_layout:
            raise InputError(
                f"{name} has other shapes or tokens than {first_name}, so they are not one "
                "trajectory. Score them apart."
            )


def without_blank_commits(results: xr.Dataset) -> xr.Dataset:
    """Only a model on the Hub has a commit."""
    return results if any(results.commit.values) else results.drop_vars("commit")


def _compile_key(model: LanguageModel) -> tuple:
    """What checkpoints must share to share their examples and a compilation."""
    network = model.model
    tokenizer = hash(pickle.dumps(model.tokenizer))  # A compiled one has no `to_str`.
    shapes = jax.tree.structure(network.params)
    reading = (tokenizer, model.bos_token, model.exported)
    return network.architecture, network.signature, shapes, reading
