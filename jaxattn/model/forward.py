"""The forward pass that is under way: its edits, its kernels, and the activations seen so far.

`Model` opens a pass around each call of a module. The module's own code then needs no extra
arguments, and works unchanged outside a `Model`, where every site is the identity.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float, Int

from jaxattn.errors import InputError, suggest
from jaxattn.model.edits import Edit
from jaxattn.model.kernels import Kernels


@dataclass
class ForwardPass:
    """One call of a module. `attentions` lists each call of an `Attention`, in order.

    `weighed_by_function` has the places there of those whose weights come from their `function`.
    """

    edits: Sequence[Edit] = ()
    length: int = 0
    scale: Int[Array, " batch"] | None = None
    kernels: Kernels = field(default_factory=Kernels)
    is_padding: Bool[Array, "batch length"] | None = None
    activations: dict[str, Array] = field(default_factory=dict)
    attentions: list[nn.Module] = field(default_factory=list)
    weighed_by_function: set[int] = field(default_factory=set)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Make this the current pass, and afterwards refuse any edit that met no site."""
        token = _OPEN.set((self, get_opaque_trace_state()))
        try:
            yield
        finally:
            _OPEN.reset(token)
        for edit in self.edits:
            if edit.site not in self.activations:
                hint = suggest(edit.site, self.activations)
                raise InputError(f"Unknown site '{edit.site}'. {hint}")


_OPEN: ContextVar[tuple[ForwardPass, Any] | None] = ContextVar("forward_pass", default=None)


def current_pass() -> ForwardPass:
    """Return the open pass.

    Inside `nn.scan`, `nn.remat` or `nn.vmap` it is a throwaway one with the same scale,
    padding and precision, since recording an activation there would leak a tracer.
    """
    opened = _OPEN.get()
    if opened is None:
        return ForwardPass()
    forward, trace = opened
    if trace == get_opaque_trace_state():
        return forward
    kernels = Kernels(forward.kernels.precision)
    return ForwardPass(scale=forward.scale, kernels=kernels, is_padding=forward.is_padding)


def site(name: str, activation: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Declare an activation of your own module, so that probes can read it and edits change it.

    A site inside a JAX or Linen transformation, such as `nn.scan` or `nn.remat`, is not seen.

    Args:
        name: The site's name. `layer_0.output`, `layer_1.output` and so on make `output` a site
            that probes map over layers.
        activation: An array over (batch, position, feature), or with a head axis before the last.

    Returns:
        The activation after any edits. Go on with this array, not with the one that you gave.
    """
    forward = current_pass()
    if name in forward.activations:
        raise InputError(f"The model declares the site '{name}' twice. Give each its own name.")
    for edit in forward.edits:
        if edit.site == name:
            activation = edit.cropped(activation.shape, forward.length).apply(activation)
    forward.activations[name] = activation
    return activation
