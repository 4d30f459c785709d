"""Hugging Face language models, loaded as weights of jaxattn's own `Transformer`.

This needs the `pretrained` extra. `jaxattn.score` scores the heads of such a model, and
`jaxattn.open_checkpoints` applies any probe to a series of them.
"""

from jaxattn.pretrained.language_model import LanguageModel, load
from jaxattn.pretrained.prompt_files import read_prompts
from jaxattn.pretrained.prompts import Prompt, name_colour_prompts

__all__ = ["LanguageModel", "Prompt", "load", "name_colour_prompts", "read_prompts"]
