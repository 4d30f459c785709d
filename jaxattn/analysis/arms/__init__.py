"""Comparing treatments in pairs that share a parent or a seed."""
