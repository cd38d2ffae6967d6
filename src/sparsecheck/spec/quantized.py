"""K and V in fp8. They stand for the exact products of their stored values and their scales."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.precision import PRECISIONS, canonical_dtype

FP8 = "float8_e4m3fn"
LEAST_QUANTIZED = 1e-4  # DeepSeek's quantiser scales a smaller vector as if it reached this


def read_kv_dtype(name: str, given: Any) -> str:
    return canonical_dtype(given, name, allowed=(FP8,))


@dataclass(frozen=True, eq=False)
class Quantized:
    """A scale is [1], [Hkv] or [key tokens, Hkv, groups of channels]. Of a latent, only V's."""

    scales: dict[str, Floats] = field(repr=False)  # of "k" and "v", as far as they have one
    group: int | None = None  # channels; None is all of them

    @property
    def kind(self) -> int | str:
        """Its value of the domain key."""
        finest = max(self.scales.values(), key=lambda x: (x.ndim, x.size), default=None)
        if finest is None or finest.ndim == 3:
            return "unscaled" if finest is None else self.group or "token"
        return "head" if finest.size > 1 else "tensor"

    def factors(self, name: str, channels: int) -> Floats:
        """They broadcast to [key tokens, Hkv, channels]."""
        scales = self.scales.get(name, np.ones(1)).astype(np.float64)
        if scales.ndim == 1:
            return scales[None, :, None]
        return scales.repeat(self.group, axis=2)[..., :channels] if self.group else scales

    def stored(self, name: str, values: Floats) -> Floats:
        """The nearest fp8 values, in float32."""
        factors = self.factors(name, values.shape[2])
        return PRECISIONS[FP8].round(values / np.where(factors == 0, 1.0, factors))

    def meant(self, name: str, stored: Floats) -> Floats:
        products = stored * self.factors(name, stored.shape[2])
        single = products.astype(np.float32)
        return single if np.array_equal(single, products, equal_nan=True) else products
