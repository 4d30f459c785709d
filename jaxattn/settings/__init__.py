"""Typed settings: how they are declared, read from files, overridden, swept and traced."""

from jaxattn.settings.base import Settings, sections, validate
from jaxattn.settings.components import CodePolicy, Component, is_users, source_files, users_classes
from jaxattn.settings.keys import Flat, agree, differences, flatten, look_up, nest
from jaxattn.settings.overlays import MAX_MEMBERS, Overlay
from jaxattn.settings.schedule import EvaluationSchedule
from jaxattn.settings.sweep import expand
from jaxattn.settings.tracing import (
    HostOnly,
    Static,
    Traced,
    check_rounding,
    host_only_keys,
    traced_numbers,
    with_numbers,
)

__all__ = [
    "MAX_MEMBERS",
    "CodePolicy",
    "Component",
    "EvaluationSchedule",
    "Flat",
    "HostOnly",
    "Overlay",
    "Settings",
    "Static",
    "Traced",
    "agree",
    "check_rounding",
    "differences",
    "expand",
    "flatten",
    "host_only_keys",
    "is_users",
    "look_up",
    "nest",
    "sections",
    "source_files",
    "traced_numbers",
    "users_classes",
    "validate",
    "with_numbers",
]
