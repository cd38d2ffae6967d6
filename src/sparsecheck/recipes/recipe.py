"""A case in a few words. Strategies draw recipes, and case files store them."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.operator_domains import (
    DOMAINS,
    LIST_KEYS,
    OPTIONS,
    SELECTION_KEYS,
    has_key,
)
from sparsecheck.recipes.selection_patterns import PATTERNS
from sparsecheck.recipes.value_families import GRADIENT_FAMILIES, VALUE_FAMILIES
from sparsecheck.spec.cache import Cache
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import (
    invalid,
    require_choice,
    require_flag,
    require_integer,
    require_scale,
)
from sparsecheck.spec.operators import OPERATORS, Operator
from sparsecheck.spec.precision import PRECISIONS, canonical_dtype
from sparsecheck.spec.span import Span, spans
from sparsecheck.spec.styles import PLAIN, Rounding

Knob = int | float | str | bool


@dataclass(frozen=True, kw_only=True)
class Recipe:
    op: str = "nsa"
    dtype: str = "float16"
    head_dim: int = 16
    value_dim: int = 16
    group: int = 1
    kv_heads: int = 1
    block_size: int = 16
    q_lens: tuple[int, ...] = (16,)
    k_lens: tuple[int, ...] = (16,)
    causal: bool = True
    scale: float | None = None  # None is head_dim ** -0.5
    pattern: str = "random"
    picks: int = 1  # the most blocks that one query selects
    varied_picks: bool = False  # each query selects from 1 to `picks` blocks
    future_blocks: bool = False  # lists also name blocks that causality hides
    duplicates: bool = False
    empty_rows: bool = False
    values: str = "normal"
    grad_values: str | None = None  # None is a forward-only case
    grad_tokens: int | None = None  # dO is 0 but at the boundaries and this many other tokens
    seed: int = 0
    encoding: Encoding = field(default_factory=Encoding)
    conventions: Conventions = field(default_factory=Conventions)
    knobs: tuple[tuple[str, Knob], ...] = ()  # the kernel's own settings, such as stages
    options: tuple[tuple[str, Knob], ...] = ()  # the domain keys of only some operators
    copies: int = 1  # of the whole case along the batch, made on the device
    rounding: str = field(default=str(PLAIN), compare=False)  # of the kernel that it was judged on
    tensors: str | None = field(default=None, repr=False)  # a user's own, in place of built ones

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", canonical_dtype(self.dtype, allowed=PRECISIONS))
        require_choice("op", self.op, OPERATORS)
        for name in ("head_dim", "value_dim", "group", "kv_heads", "block_size", "picks", "copies"):
            require_integer(name, getattr(self, name), 1)
        object.__setattr__(self, "options", self._read_options())
        for name, derive in DOMAINS[self.op].derived.items():
            object.__setattr__(self, name, derive(self))
        for name in ("causal", "varied_picks", "future_blocks", "duplicates", "empty_rows"):
            require_flag(name, getattr(self, name))
        for name in ("q_lens", "k_lens"):
            lengths = getattr(self, name)
            if not isinstance(lengths, tuple | list) or not lengths:
                raise invalid(name, lengths, "a list with one length for each sequence")
            object.__setattr__(self, name, tuple(require_integer(name, n, 0) for n in lengths))
        if len(self.q_lens) != len(self.k_lens):
            raise invalid("k_lens", self.k_lens, f"as many lengths as q_lens, {len(self.q_lens)}")
        if self.picks > self.encoding.width:
            raise invalid("picks", self.picks, f"at most the width, {self.encoding.width}")
        if self.scale is not None:
            require_scale(self.scale)
        try:
            object.__setattr__(self, "knobs", tuple(dict(self.knobs).items()))
            hash(self.knobs)
        except (TypeError, ValueError):
            raise invalid("knobs", self.knobs, "a list of [name, value] pairs") from None
        if self.grad_tokens is not None:
            require_integer("grad_tokens", self.grad_tokens, 0)
        require_integer("seed", self.seed, 0)
        object.__setattr__(self, "rounding", str(Rounding.parse(self.rounding)))
        require_choice("pattern", self.pattern, PATTERNS)
        require_choice("values", self.values, VALUE_FAMILIES)
        require_choice("grad_values", self.grad_values, (None, *GRADIENT_FAMILIES))

    def _read_options(self) -> tuple[tuple[str, Knob], ...]:
        """In the operator's order. One that is left out has its plainest value, as do features."""
        try:
            given = dict(self.options)
        except (TypeError, ValueError):
            raise invalid("options", self.options, "a list of [name, value] pairs") from None
        operator = OPERATORS[self.op]
        for name in given.keys() - operator.keys:
            its_own = ", ".join(operator.keys) or "none"
            raise invalid("an option", name, f"one that {self.op} has: {its_own}")
        values = {name: OPTIONS[name].default[0] for name in operator.options}
        values |= {name: OPTIONS[name].read_one(value) for name, value in given.items()}
        return tuple(
            (name, values[name])
            for name in filter(values.__contains__, operator.keys)
            if name in operator.options or values[name] != OPTIONS[name].default[0]
        )

    def option(self, name: str) -> Any:
        """None if it is off, or not the operator's."""
        value = dict(self.options).get(name)
        if value == "window":  # a window of 1 looks no further either way
            return (window := self.option("window")) and window - 1
        return None if value == "none" else value

    def value_of(self, key: str) -> Any:
        """Of a domain key that is stored, not worked out from the lengths."""
        if key in OPTIONS:
            plainest = OPTIONS[key].default[0] if key in OPERATORS[self.op].features else None
            return dict(self.options).get(key, plainest)
        return getattr(self.encoding if hasattr(self.encoding, key) else self, key)

    def heeds(self, key: str) -> bool:
        """Whether the kernel is handed anything that the key's value decides."""
        if key in SELECTION_KEYS and self.operator.is_general:
            return self.has_lists if key in LIST_KEYS else self.operator.selects != "all"
        if key in ("pad", "holes", "filled"):
            return self.has_lists
        if key == "order":
            return self.has_lists or self.operator.selects == "all"
        if key in ("page_size", "page_order"):
            return self.encoding.cache == "paged"
        if key in ("slack", "page_layout"):
            return self.has_cache
        if key == "grad_lse":
            return self.grad_values is not None
        return key != "lookahead" or not self.causal

    def having(self, key: str, value: Any) -> "Recipe":
        """With another value of such a key."""
        if key in OPTIONS:
            return self.opting(**{key: value})
        if hasattr(self.encoding, key):
            return self.stored(**{key: value})
        return replace(self, **{key: value})

    def opting(self, **changes: Knob) -> "Recipe":
        return replace(self, options=tuple((dict(self.options) | changes).items()))

    def stored(self, **changes: Any) -> "Recipe":
        """The same problem in another encoding."""
        return replace(self, encoding=replace(self.encoding, **changes))

    @property
    def operator(self) -> Operator:
        """A general one, with the kind of selection that this case has."""
        return _selecting(self.op, self.option("blocks"))

    @property
    def list_heads(self) -> int:
        return self.kv_heads * (self.group if self.operator.per_query_head else 1)

    @property
    def has_lists(self) -> bool:
        is_mask = has_key(self.op, "blocks_as") and self.encoding.blocks_as == "mask"
        return self.operator.selects == "lists" and not is_mask

    @property
    def has_cache(self) -> bool:
        return has_key(self.op, "cache") and self.encoding.cache != "none"

    @property
    def splits(self) -> int:
        return self.encoding.splits if has_key(self.op, "splits") else 1

    @property
    def cache(self) -> Cache | None:
        if not self.has_cache:
            return None
        stored, capacity = self.encoding, max(1, *self.k_lens)
        if stored.slack:
            capacity = (self.blocks_spanned + 1) * self.block_size
        if stored.cache == "paged":
            capacity += -capacity % stored.page_size
        return Cache(
            kind=stored.cache,
            capacity=capacity,
            page_size=stored.page_size,
            page_seed=self.seed if stored.page_order == "shuffled" else None,
            page_layout=self.value_of("page_layout"),
        )

    def spans(self) -> Iterator[Span]:
        origins = cache.origins(self.k_lens) if (cache := self.cache) else ()
        is_top_left = self.conventions.alignment == "top-left"
        placing = self.option("key_stride"), self.option("query_offset")
        return spans(self.q_lens, self.k_lens, origins, is_top_left, *placing)

    @property
    def effective_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim) if self.scale is None else self.scale

    @property
    def blocks_spanned(self) -> int:
        return -(-max(self.k_lens) // self.block_size)

    @property
    def grain(self) -> int:
        """The keys that one id names."""
        return 1 if self.operator.by_token else self.block_size

    @property
    def choices(self) -> int:
        """The ids that the longest sequence has."""
        return -(-max(self.k_lens) // self.grain)


@functools.cache
def _selecting(op: str, blocks: str | None) -> Operator:
    if not OPERATORS[op].is_general:
        return OPERATORS[op]
    by_tile, selects = blocks == "tiles", "lists" if blocks else "all"
    return OPERATORS[op]._replace(selects=selects, per_query_head=by_tile, per_query_block=by_tile)
