"""Runs: starting them, opening them, and measuring any history of weights."""
