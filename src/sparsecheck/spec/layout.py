"""Where a problem's numbers lie in memory. No layout changes the answer."""

from dataclasses import dataclass

from sparsecheck.spec.cache import Cache

LAYOUTS = ("batched", "packed")
ALLOCATED = "allocated"  # stands for the tensors that a kernel's wrapper makes


@dataclass(frozen=True, kw_only=True)
class Layout:
    tokens: str = "packed"  # outside a cache; or "batched", with an axis for equal sequences
    cache: Cache | None = None
    as_mask: bool = False  # selected blocks are passed as a mask, not as lists
    strided: bool | str = False
    fill: float = 0.0  # of the memory round each tensor, and of a cache's dead places
    splits: int = 1  # parts into which a kernel is told to divide the keys
    copies: int = 1  # of the whole problem along the batch
    # These two are for finding the line of a stray access.
    refilled: str = ""  # ones lie round this input, or in the ALLOCATED
    bare: tuple[str, ...] = ()  # inputs, or ALLOCATED, with nothing round them
