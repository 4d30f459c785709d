"""Typed settings: how they are declared, read from files, overridden, swept and traced."""

from jaxattn.settings.base import Settings
from jaxattn.settings.components import Component
from jaxattn.settings.tracing import Traced

__all__ = ["Component", "Settings", "Traced"]
