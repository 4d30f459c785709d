"""Standing in for another setup, within one process."""

from contextlib import contextmanager

import optax
import pytest

from jaxattn.runtime.compiling import Memo
from jaxattn.runtime.machine import PROGRAM_CACHE
from jaxattn.training.programs import Programs

_PROGRAMS_OF = Programs.of  # Before any fixture replaces it.
_MEMOS = {}


@contextmanager
def another_processor(error=1e-6):
    """One that has another name, and gets each update wrong by this share."""
    memo = _MEMOS.setdefault(error, Memo())
    apply = optax.apply_updates

    def apply_roughly(params, updates):
        return apply(params, optax.tree.scale(1 + error, updates))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optax, "apply_updates", apply_roughly)
        patch.setattr(Programs, "of", lambda config, _: _PROGRAMS_OF(config, memo))
        patch.setattr("jaxattn.store.environment.describe_processor", lambda: "another")
        patch.setenv(PROGRAM_CACHE, "")
        yield
