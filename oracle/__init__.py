"""Float64 truth with hand-derived gradients, and an error tolerance for every element."""

from sparsecheck.oracle.evaluate import evaluate, sampled_if_large
from sparsecheck.oracle.truth import Truth

__all__ = ["Truth", "evaluate", "sampled_if_large"]
