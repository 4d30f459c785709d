"""Reading the keys of a Hugging Face config.json, and those that several families share."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxattn.errors import InputError

ACTIVATIONS = {
    "gelu": "gelu_exact",
    "gelu_python": "gelu_exact",
    "gelu_accurate": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "relu": "relu",
    "swish": "silu",
    "silu": "silu",
}
# Any other value of these would change what `transformers` computes.
_ONLY_VALUE = {
    "add_cross_attention": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "pruned_heads": {},
    "quantization_config": {},
    "use_bidirectional_attention": False,
}
# `transformers` ignores these, but a model's own code may not have.
_USUAL_VALUE = {
    "auto_map": {},
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "rotary": True,
    "scale_attn_weights": True,
}
_REQUIRED = object()


class Reader:
    """Hands out a config's values, and remembers which keys were asked for."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.asked: set[str] = set()

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return the value of a key, which must be there unless it has a `default`."""
        if key not in self.config and default is _REQUIRED:
            raise InputError(f"it has no {key}")
        self.asked.add(key)
        return self.config.get(key, default)

    def activation(self, key: str, default: str) -> str:
        """Return our name for the activation function at a key."""
        name = self.take(key, default)
        if name not in ACTIVATIONS:
            raise InputError(f"{key} = {name!r} is not implemented")
        return ACTIVATIONS[name]

    def windows(self, window: int | None, sliding: list[bool]) -> list[int | None]:
        """Return each layer's window. Any `layer_types` overrule which layers are `sliding`."""
        kinds = self.take("layer_types", None)
        if kinds:
            unknown = set(kinds) - {"full_attention", "sliding_attention"}
            if unknown:
                raise InputError(f"layer_types has {min(unknown)!r}, which is not implemented")
            sliding = [kind == "sliding_attention" for kind in kinds]
        return [window if slides else None for slides in sliding]

    def rope(self, head_width: int, base: float, share: float | None = None) -> dict[str, Any]:
        """Return the settings of RoPE, which give each plane's angle."""
        older = self.take("rope_scaling", None) or {}
        newer = self.take("rope_parameters", None) or {}
        if newer and any(newer.get(key) != older[key] for key in older if key != "type"):
            raise InputError("rope_scaling and rope_parameters disagree")
        name = "rope_scaling" if older else "rope_parameters"
        scaling = Reader(newer | older)
        kind = scaling.take("rope_type", scaling.take("type", "default"))
        share = 1 if share is None else scaling.take("partial_rotary_factor", share)
        planes = int(head_width * share) // 2
        base = float(scaling.take("rope_theta", base))
        exponents = np.arange(planes) / planes
        angles = base**-exponents

        if kind == "linear":
            angles = angles / scaling.take("factor")
        elif kind == "llama3":
            # Planes that turn few times over the original context are slowed, with a ramp between.
            turns = angles * scaling.take("original_max_position_embeddings") / (2 * np.pi)
            few_turns = scaling.take("low_freq_factor")
            many_turns = scaling.take("high_freq_factor")
            slowdown = 1 / scaling.take("factor")
            angles = angles * np.interp(turns, [few_turns, many_turns], [slowdown, 1])
        elif kind not in ("default", "dynamic"):  # The last acts only past the model's context.
            raise InputError(f"{name} of the type {kind!r} is not implemented")
        scaling.finish()
        return {"angles": angles.tolist()}

    def finish(self) -> None:
        """Check the keys that were not asked for. Most change nothing, as in `transformers`."""
        for key, value in self.config.items():
            if key in self.asked or value is None:
                continue
            if value != _ONLY_VALUE.get(key, value):
                raise InputError(f"{key} = {value!r:.80} is not implemented")
            if value != _USUAL_VALUE.get(key, value):
                warnings.warn(
                    f"The config's {key} = {value!r:.80} is ignored, as transformers ignores it. "
                    "If the model was trained with code of its own, that may compute otherwise.",
                    stacklevel=2,
                )
