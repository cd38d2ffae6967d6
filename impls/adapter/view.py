"""A case as an adapter sees it: sizes as plain numbers, and torch tensors on request."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsecheck.impls.adapter.guards import Guards
from sparsecheck.impls.adapter.placing import Placer
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, require_choice
from sparsecheck.spec.lay_out import tables_of
from sparsecheck.spec.operators import GRADIENTS, INPUTS, OUTPUTS

Array = NDArray[Any]
TENSOR_LAYOUTS = ("bthd", "bhtd", "thd")
_SELECTIONS = "block_indices", "block_mask", "block_table"


@dataclass(frozen=True)
class Tensors:
    """A case's inputs. In "bthd" these are their shapes; "bhtd" and "thd" follow suit.

    q: [B, Tq, Hq, D]; k: [B, Tk, Hkv, D]; v: [B, Tk, Hkv, Dv]; grad_out: [B, Tq, Hq, Dv];
    block_indices: [B, Tq, Hkv, S]; block_counts: [B, Tq, Hkv]; cu_seqlens: [sequences + 1].
    A packed case has B = 1. A batched one has no cu_seqlens, except in "thd".

    These have one shape in every layout. block_mask: [sequences, Hkv, Tq, key blocks] in mask1d,
    [sequences, Hq, query blocks, key blocks] in mask2d and [sequences, Hkv, key blocks] in decode;
    cache_seqlens: [sequences]; block_table: [sequences, pages for each].

    In decode, B counts sequences, and k and v are [B, capacity, ...] or [pages, page size, ...],
    also in "thd". In MLA, k is the latent tensor and v a view of it.

    An operator's other inputs are attributes too, and None where the case lacks them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor | None
    block_indices: Tensor
    block_counts: Tensor | int | None
    cu_seqlens: Tensor | None
    cu_seqlens_k: Tensor | None
    block_mask: Tensor | None = None
    cache_seqlens: Tensor | None = None
    block_table: Tensor | None = None
    _extras: dict[str, Tensor] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        if name not in INPUTS:
            raise AttributeError(f"a case has no tensor {name!r}")
        return self._extras.get(name)


class CaseView:
    """What an adapter receives. `q_len` and `k_len` are those of the longest sequence.

    The operator's own domain keys, such as `window`, are attributes too, with None for "none".
    """

    def __init__(
        self, case: Case, device: str, dtype: str, guards: Guards, requires_grad: bool
    ) -> None:
        self.device, self.dtype = torch.device(device), getattr(torch, dtype)
        self.sequences, self.knobs = len(case.q_lens) * case.copies, dict(case.knobs)
        self.q_len, self.k_len = max(case.q_lens), max(case.k_lens)
        self.heads, self.kv_heads, self.group = case.heads, case.kv_heads, case.group
        self.head_dim, self.value_dim = case.head_dim, case.value_dim
        self.block_size, self.width = case.selection.block_size, case.width
        self.scale, self.causal = case.scale, case.causal
        self.cache, self.capacity, self.splits = None, self.k_len, 1
        if cache := case.cache:
            self.cache, self.capacity, self.splits = cache.kind, cache.capacity, cache.splits
        self._case, self._guards, self._requires_grad = case, guards, requires_grad
        self.packed, self.layout = case.layout == "packed", ""  # the latter once it is asked for
        self._placer = Placer(self.device, guards, case.strided, case.past_end)
        self._tensors: Tensors | None = None
        self.before_backward: Callable[[], object] = lambda: None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._case.options:
            raise AttributeError(f"a case has no size {name!r}")
        return self._case.options[name]

    def tensors(self, layout: str = "bthd") -> Tensors:
        """The inputs in one layout, which is also the layout of what the adapter returns."""
        layout = str(layout).lower()
        require_choice("layout", layout, TENSOR_LAYOUTS)
        if self._tensors is None:
            self._tensors, self.layout = self._make_tensors(layout), layout
            self._guards.remember()
        if self.layout != layout:
            raise InputError(f"layout is {layout!r}; expected {self.layout!r}, as before")
        return self._tensors

    def refill(self, other: "CaseView") -> None:
        """Give this view's tensors the values of another's, in place."""
        if self._tensors is not None:
            fresh = other.tensors(self.layout)
            for old, new in zip(_every(self._tensors), _every(fresh), strict=True):
                if isinstance(old, Tensor):
                    old.detach().copy_(new.detach())
                    old.grad = None
        self._case = other._case
        self._guards.remember()

    def _floats(self, layout: str) -> dict[str, Tensor]:
        """q, k, v unless it is a part of k, and any grad_out."""
        case = self._case
        is_fused = case.strided == "interleaved"
        order = "bthd" if is_fused and layout == "bhtd" else layout

        def arranged(name: str) -> Tensor:
            if case.cache is None or name not in ("k", "v"):
                return arrange(self._copied(getattr(case, name)), case, order)
            cache = self._copied(
                case.cache.holding(getattr(case, name), case.k_lens, case.past_end)
            )
            return cache.transpose(1, 2) if order == "bhtd" else cache

        keys = ["k"] if case.operator.is_latent else ["k", "v"]
        rows = ["q"] if case.grad_out is None else ["q", "grad_out"]
        if not is_fused:
            heads = dict.fromkeys(keys, case.kv_heads) | dict.fromkeys(rows, case.heads)
            return {n: self._placer.alone(n, arranged(n), self.dtype, heads[n]) for n in heads}
        placed: dict[str, Tensor] = {}
        for names in (keys, *([name] for name in rows)):
            tensors = {name: arranged(name) for name in names}
            # In a cache, a page of keys is followed by its values.
            axes = 1 if case.cache and names is keys else tensors[names[0]].ndim - 2
            placed |= dict(
                zip(names, self._placer.interleaved(tensors, self.dtype, axes), strict=True)
            )
        return {name: t if order == layout else t.transpose(1, 2) for name, t in placed.items()}

    def _make_tensors(self, layout: str) -> Tensors:
        case = self._case

        def ids(name: str, array: Array) -> Tensor:
            return self._integers(name, arrange(self._copied(array), case, layout))

        def offsets(lengths: tuple[int, ...]) -> Tensor | None:
            if case.cache or (case.layout == "batched" and layout != "thd"):
                return None
            bounds = list(itertools.accumulate(lengths * case.copies, initial=0))
            return torch.tensor(bounds, dtype=torch.int32, device=self.device)

        counts, floats = case.selection.counts, self._floats(layout)
        for name in floats.keys() - {"grad_out"}:
            floats[name].requires_grad_(self._requires_grad)
        return Tensors(
            q=floats["q"],
            k=floats["k"],
            v=floats["k"][..., : case.value_dim] if case.operator.is_latent else floats["v"],
            grad_out=floats.get("grad_out"),
            block_indices=ids("block_indices", case.selection.indices),
            block_counts=ids("block_counts", counts) if isinstance(counts, np.ndarray) else counts,
            cu_seqlens=offsets(case.q_lens),
            cu_seqlens_k=offsets(case.k_lens),
            **{name: self._table(name, array) for name, array in tables_of(case).items()},
            _extras={name: self._extra(name, array, layout) for name, array in case.extras.items()},
        )

    def _extra(self, name: str, array: Array, layout: str) -> Tensor:
        rows, is_float32 = INPUTS[name]
        tensor = self._copied(array) if rows else torch.from_numpy(array.copy())
        tensor = arrange(tensor, self._case, layout) if rows == "queries" else tensor
        if not tensor.is_floating_point():
            return self._integers(name, tensor)
        # A user's own sinks or gates may be wider than q.
        rounded = self._case.precision.round(array)
        is_float32 = is_float32 or not np.array_equal(rounded, array, equal_nan=True)
        by_row = tensor.reshape(math.prod(tensor.shape[:-1]), 1, tensor.shape[-1])
        placed = self._placer.alone(name, by_row, torch.float32 if is_float32 else self.dtype, 1)
        is_leaf = any(OUTPUTS[gradient].gradient_of == name for gradient in GRADIENTS)
        return placed.view(tensor.shape).detach().requires_grad_(self._requires_grad and is_leaf)

    def _copied(self, array: Array) -> Tensor:
        """As many times along the first axis as the case has copies."""
        tensor = torch.from_numpy(np.require(array, requirements="W"))
        if self._case.copies == 1:
            return tensor
        narrow = {"f": self.dtype, "i": torch.int32, "b": torch.bool}[array.dtype.kind]
        return tensor.to(self.device, narrow).repeat(self._case.copies, *[1] * (tensor.ndim - 1))

    def _table(self, name: str, array: Array) -> Tensor:
        table = self._copied(array)
        if name == "block_table":  # each copy has pages of its own
            assert self._case.cache is not None
            copy = torch.arange(len(table), device=table.device) // len(array)
            table = table + self._case.cache.pages(self._case.k_lens) * copy[:, None]
        return self._integers(name, table)

    def _integers(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype is not torch.bool:
            tensor = tensor.clamp(-(2**31), 2**31 - 1).int()
        tensor = tensor.to(self.device).contiguous()
        if name in _SELECTIONS:
            return self._placer.selection(name, tensor)
        self._guards.watch(name, tensor)
        return tensor


def _every(t: Tensors) -> list[Any]:
    return [*vars(t).values(), *t._extras.values()]


def cu_seqlens_argument(t: Tensors) -> Tensor | tuple[Tensor, Tensor] | None:
    """One tensor, or a (queries, keys) pair where the two differ."""
    if t.cu_seqlens is None or t.cu_seqlens_k is None or t.cu_seqlens.equal(t.cu_seqlens_k):
        return t.cu_seqlens
    return t.cu_seqlens, t.cu_seqlens_k


def arrange(packed: Tensor, case: Case, layout: str) -> Tensor:
    """[tokens, heads, ...] in the given layout."""
    if layout == "thd":
        return packed
    batch = len(case.q_lens) * case.copies if case.layout == "batched" or case.cache else 1
    batched = packed.reshape(batch, len(packed) // batch, *packed.shape[1:])
    return batched.transpose(1, 2) if layout == "bhtd" else batched


def repack(arranged: Tensor, layout: str) -> Tensor:
    """The inverse of `arrange`."""
    if layout == "thd":
        return arranged
    return (arranged.transpose(1, 2) if layout == "bhtd" else arranged).flatten(0, 1)
