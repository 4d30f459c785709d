"""What changed settings mean for trained weights. Forks and replays both go through here.

No list says which settings matter. A setting has an effect if the programs that would run, as JAX
lowers them, differ without it. That holds for the settings of a user's own classes too.
"""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model.kernels import Kernels
from jaxattn.probes import Accuracy, Probe
from jaxattn.runtime.compiling import Memo, pinned_numerics
from jaxattn.settings import CodePolicy, Overlay, differences, expand, flatten, host_only_keys
from jaxattn.tasks.finite import FiniteTask
from jaxattn.tasks.own_data import FILE_KEYS
from jaxattn.training.config import Config, Training
from jaxattn.training.plans.intervention_checks import require_steerable
from jaxattn.training.programs import Programs
from jaxattn.training.step.batches import evaluation_batch, signature_of
from jaxattn.training.step.update import update

_NETWORK = ("task.", "model.", "trained_lengths", "train.steering")
_EXAMPLES = ("task.", "evaluate.examples", "evaluate.seed")
_SCHEDULE = {"learning_rate", "schedule", "warmup_steps", "decay_steps", "final_rate_ratio"}
_MOST_RATES = 4096


class Use(NamedTuple):
    """One use of settings. `outcome(config, *arguments)` sums up what it does under them."""

    keys: tuple[str, ...]  # The prefixes of those that it may read.
    outcome: Callable[..., Any]
    arguments: tuple = ()


def keys_in(overrides: Mapping[str, Any]) -> set[str]:
    """The dotted keys that are set or swept."""
    keys = set(Overlay.read(Config, overrides).keys)
    return keys | {"train.schedule"} if "train.schedule.name" in keys else keys


def for_replay(trained: Config, overrides: Mapping[str, Any], memo: Memo) -> Config:
    require_replayable(overrides)
    (config,) = expand(Config, trained.written(), overrides, CodePolicy()).members
    config = config.model_copy(update=inherited_lengths(trained, config, keys_in(overrides)))
    programs = Programs.of(config, memo)
    programs.require_weights_of(Programs.of(trained, memo))
    require_steerable(programs, [config])
    check = partial(require_untrained_examples, trained, config)
    memo(("untrained", trained.task, config.evaluation_key()), check)
    return config


def require_replayable(overrides: Mapping[str, Any]) -> None:
    allowed = dict.fromkeys((*_NETWORK, *_EXAMPLES))
    for key in flatten(overrides):
        if not f"{key}.".startswith(tuple(allowed)):
            listed = ", ".join(prefix.rstrip(".") for prefix in allowed)
            raise InputError(f"'{key}' cannot change after training. Only these can: {listed}.")


def inherited_lengths(trained: Config, changed: Config, given: set[str]) -> dict[str, Any]:
    """The setting that keeps a network's angles and tables as they were under another task."""
    if "trained_lengths" in given or changed.trained_lengths or changed.task == trained.task:
        return {}
    with pinned_numerics():
        old = signature_of(trained.task).lengths
        new = signature_of(changed.task).lengths
    return {} if old == new else {"trained_lengths": old}


def require_untrained_examples(trained: Config, changed: Config) -> None:
    """Under another split or file, examples that were trained on would pass for held-out ones."""
    old = trained.task
    new = changed.task
    if old == new or not isinstance(old, FiniteTask) or not isinstance(new, FiniteTask):
        return
    examples = evaluation_batch(changed)
    is_leaked = old.are_trained_on(examples)
    is_same_data = getattr(old, "data", None) == getattr(new, "data", None)
    if is_same_data or old.overlap():
        # The data repeats itself, and the changed task sets its repeats apart as training did.
        is_leaked &= ~new.are_trained_on(examples)
    if is_leaked.any():
        raise InputError(
            f"{is_leaked.sum():,} of the {len(examples):,} examples that these settings hold out "
            "were trained on, so results on them would flatter the model. Keep the run's split, "
            "or give a task.held_out_path without them. For a new split, train a new run."
        )


def replay_uses(probes: Sequence[Probe]) -> list[Use]:
    """What a replay of these probes does with its settings, the quickest to compare first."""
    each = dict.fromkeys([Accuracy(), *probes])
    return [Use(_EXAMPLES, _examples), *(Use(_NETWORK, _measurement, (one,)) for one in each)]


def fork_uses(first_step: int, config: Config) -> list[Use]:
    """What training from `first_step` does with its settings."""
    examples, accuracy, *recorded = replay_uses(config.evaluate.probes)
    of_update = [f"train.{name}" for name in Training.model_fields.keys() - _SCHEDULE]
    return [
        Use((*host_only_keys(config), "evaluate.", "train.group_size"), Config.to_dict),
        Use(tuple(f"train.{name}" for name in _SCHEDULE), _rates, (first_step,)),
        examples,
        accuracy,
        Use((*_NETWORK, *of_update, "seed", "data_seed"), _update),
        *recorded,
    ]


def warn_of_no_effect(
    trained: Config,
    changed: Config,
    keys: Iterable[str],
    uses: Sequence[Use],
    known: Memo,
) -> None:
    """Name each key that could go back to its trained value without changing any of the `uses`.

    `known` keeps outcomes from one call to the next.
    """

    def outcome(use: Use, config: Config) -> Any:
        return known(
            (use.outcome, config, *use.arguments), partial(use.outcome, config, *use.arguments)
        )

    old = flatten(trained.filled().to_dict())
    new = flatten(changed.to_dict())
    for key in sorted(set(keys) & differences(old, new).keys() & old.keys() & new.keys()):
        if key.endswith(".name") or key.removeprefix("task.") in FILE_KEYS:
            continue  # A file that is named is read, and the one before it may be gone or edited.
        reading = [use for use in uses if key.startswith(use.keys)]
        try:
            (without,) = expand(Config, changed.written(), {key: old[key]}, CodePolicy()).members
            if any(outcome(use, changed) != outcome(use, without) for use in reading):
                continue
        except InputError:  # The other changes depend on this one.
            continue
        message = f"{key}={new[key]} has no effect here: the results are those of {key}={old[key]}."
        if key == "seed":
            message += " The weights are drawn already. For other batches, change data_seed."
        warnings.warn(message, stacklevel=2)


def _lowered(function: Callable, *arguments: Any) -> bytes:
    """A digest of the program. Lowering drops whatever the results do not depend on."""
    with pinned_numerics():
        traced = jax.jit(function).trace(*arguments)
        constants = map(_as_bytes, traced.jaxpr.consts)
        return hashlib.sha256(b"".join([traced.lower().as_text().encode(), *constants])).digest()


def _as_bytes(array: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _examples(config: Config) -> Any:
    return config.task.chance, _lowered(partial(evaluation_batch, config))


def _measurement(config: Config, probe: Probe) -> Any:
    programs = Programs(config)

    def measure(params: dict[str, Any], at: Any, examples: Example) -> Any:
        model = replace(programs.model(programs.config, params, at), kernels=Kernels())
        return probe(model, config.task, examples)

    return _lowered(measure, programs.param_shapes, np.int32(0), programs.example_shapes)


def _rates(config: Config, first_step: int) -> bytes:
    early = np.arange(first_step + 1, min(first_step + _MOST_RATES, config.train.steps))
    steps = np.append(early, np.linspace(first_step + 1, config.train.steps, _MOST_RATES))
    with pinned_numerics():
        return np.asarray(jax.jit(config.train.rate)(steps.astype(np.int32))).tobytes()


def _update(config: Config) -> Any:
    programs = Programs(config)
    take_step = partial(
        update, programs.config, programs.signature, Kernels(config.train.precision)
    )
    return _lowered(partial(take_step, 1), programs.state, np.int32(1), programs.data_shapes)
