"""Hugging Face checkpoints as a history, and the two entry points that measure them."""
