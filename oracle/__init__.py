"""Float64 truth with hand-derived gradients, and an error budget for every element."""

from sparsecheck.oracle.evaluate import Truth, evaluate

__all__ = ["Truth", "evaluate"]
