"""Points on which right kernels differ. An adapter declares them; nothing guesses them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparsecheck.spec.errors import require_choice

CONVENTION_CHOICES = {
    "alignment": ("bottom-right", "top-left"),
    "non_causal": ("sees-all", "skips-future-blocks"),
    "duplicates": ("undefined", "once", "twice"),
    "lse_base": ("e", "2"),
    "empty_out": ("0", "nan", "any"),
    "empty_lse": ("-inf", "inf", "0", "nan", "any"),
    "repeats": ("bitwise", "budget"),
    "float32_matmul": ("ieee", "tf32"),
    "slashes": ("tiled", "literal"),
    "out_of_range": ("-inf", "any"),
    "out_dtype": ("input", "float32"),
    "alibi_zero": ("query", "first-key", "first-query"),
    "fp8_scale": ("exact", "power-of-two"),
}


@dataclass(frozen=True, kw_only=True)
class Conventions:
    alignment: str = "bottom-right"  # the last query sits at the last key, or first at first
    non_causal: str = "sees-all"  # or drops blocks that start after the query
    duplicates: str = "undefined"  # the weight of a block that one list names twice
    lse_base: str = "e"
    empty_out: str = "0"  # out of a query that sees no key
    empty_lse: str = "-inf"  # its LSE
    repeats: str = "bitwise"  # or, for a kernel with atomics, equal within the tolerance
    float32_matmul: str = "ieee"
    slashes: str = "tiled"  # a diagonal shows whole tiles, as in MInference, or only its own keys
    out_of_range: str = "-inf"  # an indexer's logits outside their row's range
    out_dtype: str = "input"
    alibi_zero: str = "query"  # where causal ALiBi adds 0, which moves the LSE against any sink
    fp8_scale: str = "exact"  # that a quantiser chooses: its largest value over 448, or rounded up

    def __post_init__(self) -> None:
        for name, options in CONVENTION_CHOICES.items():
            value = getattr(self, name)
            word = f"{value:g}" if type(value) in (int, float) else str(value).strip().lower()
            require_choice(name, word, options)
            object.__setattr__(self, name, word)

    @property
    def has_plain_lse(self) -> bool:
        """Whether results can be merged by their LSEs as they are."""
        return (self.empty_out, self.empty_lse, self.lse_base) == ("0", "-inf", "e")

    def override(self, changes: Mapping[str, Any]) -> "Conventions":
        for name in changes:
            require_choice("convention", name, CONVENTION_CHOICES)
        return replace(self, **changes)
