"""Hugging Face language models, as weights of the usual transformer."""

from jaxattn.pretrained.language_model import LanguageModel, load
from jaxattn.pretrained.prompts import Prompt, name_colour_prompts, read_prompts

__all__ = ["LanguageModel", "Prompt", "load", "name_colour_prompts", "read_prompts"]
