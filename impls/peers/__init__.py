"""Adapters for other people's kernels that have a short name."""
