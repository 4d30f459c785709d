"""From a Hugging Face config.json to settings of the transformer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxattn.errors import InputError, suggest
from jaxattn.model import Signature, Transformer
from jaxattn.pretrained.families import FAMILIES, Family
from jaxattn.pretrained.reader import Reader
from jaxattn.settings.base import validate


@dataclass(frozen=True)
class Description:
    """What a config.json says about a model.

    Attributes:
        family: How its tensors are named and laid out.
        architecture: The settings of the transformer that computes the same.
        signature: The sizes of its vocabulary and its context.
        query_scales: A factor on each layer's logits, which is folded into its query weights.
        keys: Those of the config that say all this.
    """

    family: Family
    architecture: Transformer
    signature: Signature
    query_scales: Sequence[float]
    keys: set[str]


def describe(config: Mapping[str, Any], source: str) -> Description:
    """Translate a config.json, and refuse what would compute otherwise than `transformers` does."""
    reader = Reader(config)
    name = str(reader.take("model_type", None))
    if name not in FAMILIES:
        raise InputError(
            f"{source} has the model_type '{name}', which is not implemented. "
            + suggest("", FAMILIES)
        )
    family = FAMILIES[name]
    try:
        settings = family.read(reader)
        scales = settings.pop("query_scales", None)
        size = int(reader.take("vocab_size"))
        context = int(settings.pop("context"))
        signature = Signature(vocabulary_size=size, output_size=size, token_shape=(context,))
        reader.finish()
        architecture = validate(Transformer, settings)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"Cannot use the config.json of {source}: {str(error).rstrip('.')}. "
            "docs/how-to/pretrained.md lists what is supported."
        ) from None
    return Description(
        family=family,
        architecture=architecture,
        signature=signature,
        query_scales=scales or [1.0] * architecture.layers,
        keys=reader.asked,
    )
