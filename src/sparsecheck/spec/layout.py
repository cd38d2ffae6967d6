"""Where a problem's numbers lie in memory. No layout changes the answer."""

from dataclasses import dataclass

from sparsecheck.spec.cache import Cache

LAYOUTS = ("batched", "packed")


@dataclass(frozen=True, kw_only=True)
class Layout:
    tokens: str = "packed"  # or "batched", with an axis for sequences of equal length
    cache: Cache | None = None
    as_mask: bool = False  # selected blocks are passed as a mask, not as lists
    strided: bool | str = False
    fill: float = 0.0  # of the memory round each tensor, and of a cache's dead places
    copies: int = 1  # of the whole problem along the batch

    @property
    def has_batch_axis(self) -> bool:
        return self.tokens == "batched" or self.cache is not None
