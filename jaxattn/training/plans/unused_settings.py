"""Warnings, before anything runs, of settings that will not do what they say."""

import warnings
from collections.abc import Sequence

from jaxattn.probes import Probe
from jaxattn.settings import Settings, check_rounding, sections
from jaxattn.tasks.finite import FiniteTask
from jaxattn.training.config import Config
from jaxattn.training.sizes import on_accelerator


def check_settings(configs: Sequence[Config], is_fork: bool) -> None:
    """Warn of each setting that will not do what it says. A fork's are compared with its parent."""
    check_rounding(configs)
    _warn_of_zero_rate(configs)
    for config in configs:
        for penalty in config.train.penalties:
            if penalty.start >= config.train.steps:
                message = f"{penalty.log_name} starts after the last update, so never acts."
                warnings.warn(message, stacklevel=2)
    if not on_accelerator() and any(one.train.precision == "tensorfloat32" for one in configs):
        warnings.warn("train.precision=tensorfloat32 has no effect on a CPU.", stacklevel=2)
    if not is_fork:
        warn_of_unused_settings(configs)
    evaluations = [(config.evaluate.probes, config.evaluation_size) for config in configs]
    for probes, size in dict.fromkeys(evaluations):
        warn_of_few_examples(probes, size)
    for config in configs:
        _check_batches(config)


def _check_batches(config: Config) -> None:
    size = config.batch_size
    task = config.task
    if isinstance(task, FiniteTask) and config.train.fixed_batch and size < task.count(False):
        warnings.warn(
            f"train.fixed_batch trains on only {size} of the {task.count(False):,} training "
            "examples, and train_accuracy counts the others too. For all of them, set "
            "train.batch=all.",
            stacklevel=2,
        )


def warn_of_unused_settings(members: Sequence[Settings]) -> None:
    """Warn of settings that are changed from their defaults, and act in none of the members."""
    unused = {}
    acting = set()
    for member in members:
        for prefix, section in sections(member):
            reasons = section.unused()
            for name in section.written():
                if name in reasons:
                    unused[prefix + name] = reasons[name]
                else:
                    acting.add(prefix + name)
    for key in sorted(unused.keys() - acting):
        warnings.warn(f"{key} has no effect with {unused[key]}.", stacklevel=2)


def warn_of_few_examples(probes: Sequence[Probe], available: int) -> None:
    for probe in probes:
        if "examples" in probe.model_fields_set and (probe.examples or 0) > available:
            warnings.warn(
                f"The probe {probe.name} has examples={probe.examples}, and the evaluation set has "
                f"only {available}, so it uses those. For more, raise evaluate.examples.",
                stacklevel=2,
            )


def _warn_of_zero_rate(configs: Sequence[Config]) -> None:
    for config in configs:
        train = config.filled().train
        decayed = train.decays and train.final_rate_ratio == 0
        if decayed and train.steps > max(train.decay_steps or 0, train.warmup_steps):
            warnings.warn(
                f"The learning rate is zero after step {train.decay_steps} of {train.steps}, so "
                "later steps change nothing. See train.decay_steps and train.final_rate_ratio.",
                stacklevel=2,
            )
            return
