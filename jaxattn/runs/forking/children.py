"""The settings of a fork's members: their parents', with each branch's changes."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxattn.errors import InputError
from jaxattn.runs.forking.branches import Branch, too_many_members
from jaxattn.runs.forking.sharing import sharing_a_step
from jaxattn.runs.run_history import RunHistory
from jaxattn.settings import MAX_MEMBERS, CodePolicy, expand, look_up, with_numbers
from jaxattn.store.manifest import ARM, CONTROL, REPEAT
from jaxattn.training.config import Config
from jaxattn.training.plans.overrides import (
    fork_uses,
    inherited_lengths,
    keys_in,
    require_untrained_examples,
    warn_of_no_effect,
)
from jaxattn.training.programs import Programs


class Child(NamedTuple):
    branch: Branch
    config: Config


def children_of(parent: RunHistory, branches: Sequence[Branch]) -> tuple[list[Child], list[str]]:
    """The members of these branches, and the keys that their overrides sweep."""
    children = []
    swept_keys = []
    unused: dict[str | None, dict[str, str]] = {}  # By arm, the keys that no parent takes.
    for branch in branches:
        arm = branch.labels.get(ARM)
        trained = parent.config(branch.parent)
        try:
            sweep = expand(Config, trained.written(), branch.overrides, CodePolicy(), strict=False)
            for member in sweep.members:
                config = _inherit(trained, member, keys_in(branch.overrides))
                _require_continuable(parent, branch.parent, config, branch.step)
                children.append(Child(branch, _with_batches_of(branch, config)))
        except InputError as error:
            raise _in_arm(arm, str(error)) from None
        swept_keys += sweep.swept_keys
        so_far = unused.get(arm, sweep.unused)
        unused[arm] = {key: so_far[key] for key in so_far if key in sweep.unused}
        if len(children) > MAX_MEMBERS:
            raise too_many_members()
    for arm, messages in unused.items():
        if messages:
            raise _in_arm(arm, messages[min(messages)])
    _warn_of_unused_overrides(parent, children)
    return _with_shared_steps(children), swept_keys


def _in_arm(arm: str | None, message: str) -> InputError:
    return InputError(message if arm in (None, CONTROL) else f"Arm {arm}: {message}")


def _with_batches_of(branch: Branch, config: Config) -> Config:
    """A repeat has batches of its own, which all of its arms share."""
    if REPEAT not in branch.labels:
        return config
    if config.train.batch == "all" or config.train.fixed_batch:
        raise InputError(
            "Repeats differ in their batches, and this run trains on the same one at every step. "
            "Fork several seeds, without repeats."
        )
    entropy = [config.filled().data_seed or 0, branch.parent, branch.labels[REPEAT]]
    (word,) = np.random.SeedSequence(entropy).generate_state(1)
    return with_numbers(config, {"data_seed": int(word) // 2})


def _with_shared_steps(children: Sequence[Child]) -> list[Child]:
    siblings = defaultdict(list)
    for index, (branch, _) in enumerate(children):
        if ARM in branch.labels:
            siblings[branch.parent, branch.step].append(index)
    shared = list(children)
    for indices in siblings.values():
        configs = sharing_a_step([children[index].config for index in indices])
        for index, config in zip(indices, configs, strict=True):
            shared[index] = Child(children[index].branch, config)
    return shared


def _inherit(trained: Config, child: Config, given: set[str]) -> Config:
    """Pin `decay_steps` and `trained_lengths` to the parent's, lest an override move them too."""
    held = inherited_lengths(trained, child, given)
    decay_end = trained.filled().train.decay_steps or 0
    follows_steps = child.train.decay_steps is None and "train.decay_steps" not in given
    if follows_steps and trained.train.decays and child.train.decays:
        if child.train.steps > decay_end:
            raise InputError(
                f"The parent's learning rate decays until step {decay_end}, and a fork to step "
                f"{child.train.steps} must say where its own decay ends. "
                f"train.decay_steps={decay_end} keeps the parent's rates. "
                f"train.decay_steps={child.train.steps} stretches the decay, so the rate jumps up "
                "at the fork. A longer fork that was begun without this setting has the latter."
            )
        if child.train.steps < decay_end:
            held["train.decay_steps"] = decay_end
    return with_numbers(child, held)


def _require_continuable(parent: RunHistory, member: int, config: Config, step: int) -> None:
    if config.train.steps <= step:
        raise InputError(
            f"train.steps ({config.train.steps}) counts from step 0, so a fork at step {step} "
            "needs more than that."
        )
    trained = parent.config(member)
    old = Programs.of(trained, parent.memo)
    new = Programs.of(config, parent.memo)
    new.require_weights_of(old)
    require_untrained_examples(trained, config)
    for key in ("steering", "curriculum"):
        for at, one in enumerate(getattr(config.train, key)):
            if one not in getattr(trained.train, key) and (one.stop or step + 1) <= step:
                raise InputError(
                    f"train.{key}.{at} stops at step {one.stop}, and the fork begins at {step}, so "
                    "it would never act. A fork's steps keep their numbers, so stop it later."
                )
    is_same_kind = config.train.optimizer.name == trained.train.optimizer.name
    if is_same_kind and not new.takes_opt_state_of(old):
        warnings.warn(
            "The optimiser's stored state does not fit the changed train.optimizer, so it starts "
            "afresh.",
            stacklevel=2,
        )


def _warn_of_unused_overrides(parent: RunHistory, children: Sequence[Child]) -> None:
    """Each key is tried once for each compile key, on the first child in which it differs.

    An arm needs no trial: if it changes nothing, it ends with its control's weights.
    """
    tried: set[tuple[str, str]] = set()
    for branch, child in children:
        if branch.labels.get(ARM, CONTROL) != CONTROL:
            continue
        trained = parent.config(branch.parent)
        compile_key = child.compile_key()
        old = trained.to_dict()
        new = child.to_dict()
        keys = {key for key in keys_in(branch.overrides) if look_up(old, key) != look_up(new, key)}
        untried = [key for key in keys if (compile_key, key) not in tried]
        if untried:
            tried.update((compile_key, key) for key in untried)
            uses = fork_uses(branch.step, child)
            warn_of_no_effect(trained, child, untried, uses, parent.memo)
