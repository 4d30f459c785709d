"""Standing in for another setup, within one process."""

from contextlib import contextmanager

import optax
import pytest

from jaxattn.runtime.machine import PROGRAM_CACHE
from jaxattn.training.programs import Families

_FAMILY_OF = Families.of  # Before any fixture replaces it.
_FAMILIES = {}


@contextmanager
def another_processor(error=1e-6):
    """One that has another name, and gets each update wrong by this share."""
    families = _FAMILIES.setdefault(error, Families())
    apply = optax.apply_updates

    def apply_roughly(params, updates):
        return apply(params, optax.tree.scale(1 + error, updates))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optax, "apply_updates", apply_roughly)
        patch.setattr(Families, "of", lambda _, config: _FAMILY_OF(families, config))
        patch.setattr("jaxattn.store.environment.describe_processor", lambda: "another")
        patch.setenv(PROGRAM_CACHE, "")
        yield
