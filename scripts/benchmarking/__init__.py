"""The cases of scripts/benchmark.py, and their peers in PyTorch."""
