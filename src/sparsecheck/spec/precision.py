"""The number formats that a case can have."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.errors import invalid, one_of


@dataclass(frozen=True)
class Precision:
    name: str
    roundoff: float  # largest relative error of one rounding
    underflow: float  # largest absolute error of one rounding near zero
    largest: float
    bias: float = 1.0  # the systematic relative error of a right kernel, in roundoffs
    rounds_operands: bool = False  # v and dO reach a product rounded once more

    @property
    def smallest(self) -> float:
        """Of its normal values."""
        return 2.0**-14 if self.name == "float16" else 2.0**-126

    def round(self, values: Floats) -> Floats:
        """The nearest values of this format, ties to even, held exactly in float32."""
        single = np.ascontiguousarray(values, dtype=np.float32)
        if self.name == "float16":
            return _round_to_float16(single)
        if self.name == "float32":
            return single
        if self.name == "float8_e4m3fn":  # it saturates
            from ml_dtypes import float8_e4m3fn  # here, since it is slow to import

            return single.clip(-self.largest, self.largest).astype(float8_e4m3fn).astype(np.float32)
        bits = single.view(np.uint32)
        rounded = bits >> 16
        rounded &= 1
        rounded += bits
        rounded += 0x7FFF
        rounded &= np.uint32(0xFFFF0000)
        np.copyto(rounded, bits, where=np.isnan(single))
        return rounded.view(np.float32)


def _round_to_float16(single: Floats) -> Floats:
    """The same bits as numpy's cast there and back, which is several times slower."""
    sizes: Floats = np.abs(single)
    if not sizes.max(initial=0.0) <= PRECISIONS["float16"].largest:
        return single.astype(np.float16).astype(np.float32)
    # A float32 sum drops the 13 bits that float16 lacks, if the other term is 2¹³ times as large.
    larger = (sizes.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)
    larger.clip(2.0**-14, np.inf, out=larger)  # subnormals have one spacing
    larger *= 2.0**13
    sizes += larger
    sizes -= larger
    sizes.view(np.uint32)[...] |= single.view(np.uint32) & np.uint32(0x80000000)
    return sizes


PRECISIONS = {
    "float16": Precision("float16", roundoff=2.0**-11, underflow=2.0**-25, largest=65504.0),
    # bfloat16 shares float32's exponents, and GPUs flush float32 subnormals to zero.
    "bfloat16": Precision("bfloat16", roundoff=2.0**-8, underflow=2.0**-126, largest=3.3895e38),
    # A float32 kernel has no narrower format to round to, but each step costs it a few ulps.
    "float32": Precision("float32", roundoff=2.0**-21, underflow=2.0**-126, largest=3.4028e38),
    "float8_e4m3fn": Precision(
        "float8_e4m3fn", roundoff=2.0**-4, underflow=2.0**-10, largest=448.0
    ),
}
ASSERT_CLOSE_RTOL = {"float16": 1e-3, "bfloat16": 1.6e-2, "float32": 1.3e-6}  # torch's defaults
ASSERT_CLOSE_RTOL["float8_e4m3fn"] = ASSERT_CLOSE_RTOL["float32"]  # as its results are
HALF_TYPES = ("float16", "bfloat16")
WIDE_TYPES = (*HALF_TYPES, "float32")
# Tensor cores cut both operands to 10 bits. Cutting errs twice as far as rounding, and one way,
# so the eight cuts on the way to a gradient add up.
TF32 = replace(PRECISIONS["float32"], roundoff=2.0**-9, bias=4.0, rounds_operands=True)
_ALIASES = {"fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16"}
_ALIASES |= {"fp32": "float32", "f32": "float32", "float": "float32"}
_ALIASES |= dict.fromkeys(("fp8", "float8", "e4m3"), "float8_e4m3fn")


def canonical_dtype(
    dtype: object, field: str = "dtype", allowed: Collection[str] = WIDE_TYPES
) -> str:
    """Read "fp16", "Half", torch.float16 and the like."""
    name = str(dtype).strip().lower().rpartition(".")[2]
    name = _ALIASES.get(name, name)
    if name not in allowed:
        raise invalid(field, dtype, one_of(allowed, name))
    return name
