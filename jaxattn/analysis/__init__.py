"""Datasets in, spans and statistics out. Nothing here runs a model or imports JAX."""
