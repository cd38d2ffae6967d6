"""The core's laws, on generated cases of every operator."""

from hypothesis import settings

QUICKLY = settings(max_examples=15, derandomize=True, database=None, deadline=None)
