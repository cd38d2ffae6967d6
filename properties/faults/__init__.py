"""Known faults, as one-function changes to a plain model of an attention kernel.

The diagnosis looks for one that reproduces a wrong output, and `mutants` runs each as a kernel.
`properties.operators` adds those of the operators that have features of their own.
"""

from sparsecheck.properties.faults import (
    arithmetic,
    block_masks,
    caches,
    fp8,
    gradients,
    masking,
    masks,
    meetings,
    pooling,
    scores,
)
from sparsecheck.properties.faults.registry import FAULTS, Cause, Fault

__all__ = [
    "FAULTS",
    "Cause",
    "Fault",
    "arithmetic",
    "block_masks",
    "caches",
    "fp8",
    "gradients",
    "masking",
    "masks",
    "meetings",
    "pooling",
    "scores",
]
