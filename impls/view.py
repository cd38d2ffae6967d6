"""A case as an adapter sees it: sizes as plain numbers, and torch tensors on request."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsecheck.impls.guards import Guards
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, require_choice
from sparsecheck.spec.operators import GRADIENTS, INPUTS, OUTPUTS
from sparsecheck.spec.tables import tables_of

Array = NDArray[Any]
TENSOR_LAYOUTS = ("bthd", "bhtd", "thd")
_CHANNEL_GAP = 8  # between the rows of a strided tensor; keeps them 16-byte aligned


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
        self._tensors: Tensors | None = None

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
        if self.layout != layout:
            raise InputError(f"layout is {layout!r}; expected {self.layout!r}, as before")
        return self._tensors

    def _make_tensors(self, layout: str) -> Tensors:
        case = self._case

        def values(name: str, array: Array) -> Tensor:
            return self._place(name, arrange(self._copied(array), case, layout), layout)

        def keys(name: str, array: Floats) -> Tensor:
            if case.cache is None:
                return values(name, array)
            cache = self._copied(case.cache.holding(array, case.k_lens, case.past_end))
            return self._place(name, cache.transpose(1, 2) if layout == "bhtd" else cache, layout)

        def ids(name: str, array: Array) -> Tensor:
            return self._integers(name, arrange(self._copied(array), case, layout))

        def offsets(lengths: tuple[int, ...]) -> Tensor | None:
            if case.cache or (case.layout == "batched" and layout != "thd"):
                return None
            bounds = list(itertools.accumulate(lengths * case.copies, initial=0))
            return torch.tensor(bounds, dtype=torch.int32, device=self.device)

        counts = case.selection.counts
        k = keys("k", case.k).requires_grad_(self._requires_grad)
        v = k[..., : case.value_dim] if case.operator.is_latent else keys("v", case.v)
        return Tensors(
            q=values("q", case.q).requires_grad_(self._requires_grad),
            k=k,
            v=v if case.operator.is_latent else v.requires_grad_(self._requires_grad),
            grad_out=None if case.grad_out is None else values("grad_out", case.grad_out),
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
        by_row = tensor.reshape(math.prod(tensor.shape[:-1]), 1, tensor.shape[-1])
        placed = self._place(name, by_row, "thd", torch.float32 if is_float32 else None)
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
        self._guards.watch(name, tensor)
        return tensor

    def _place(
        self, name: str, values: Tensor, layout: str, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Copy into the middle of a buffer, so that a read past either end meets known values."""
        dtype = dtype or self.dtype
        if not self._guards.enabled and not self._case.strided:
            return values.to(self.device, dtype, copy=values.is_cpu).contiguous()
        shape = list(values.shape)
        if self._case.strided:
            shape = [*shape[:-3], shape[-2], shape[-3], shape[-1] + _CHANNEL_GAP]
        heads = values.shape[-3 if layout == "bhtd" else -2]
        margin = 128 * heads * shape[-1]
        size = int(np.prod(shape))
        buffer = torch.full(
            (size + 2 * margin,), self._case.past_end, dtype=dtype, device=self.device
        )
        placed = buffer[margin : margin + size].view(shape)
        if self._case.strided:
            placed = placed.transpose(-3, -2)[..., :-_CHANNEL_GAP]
        placed.copy_(values.to(self.device))  # narrowing it here would take the host a copy
        self._guards.watch(name, buffer)
        return placed.detach()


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
