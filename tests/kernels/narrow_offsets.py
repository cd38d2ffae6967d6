"""Our Triton kernel with 32-bit offsets, which only a tensor past 2^31 elements shows."""

from sparsecheck.properties.mutants.patched import patched_kernel
from sparsecheck.properties.mutants.patches import Patch

kernel = patched_kernel(
    Patch(
        name="triton-narrow-offsets",
        language="triton",
        kind="integer limits",
        mistake="offsets are computed in int32",
        file="tiles.py",
        old="start.to(tl.int64)",
        new="start",
        causes=[],
    )
)
