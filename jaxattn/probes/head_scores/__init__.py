"""Positional and symbolic scores: what a head's attention does when two tokens swap."""
