"""A case as an adapter sees it: sizes as plain numbers, and torch tensors on request."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsecheck.impls.adapter.guards import Guards
from sparsecheck.impls.adapter.operands import arrange, copied, place_operands, take_new_keys
from sparsecheck.impls.adapter.placing import Placer
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, require_choice
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.lay_out import keys_of, tables_of
from sparsecheck.spec.mods import Mod
from sparsecheck.spec.tensors import APPENDED, GRADIENTS, INPUTS, OUTPUTS

Array = NDArray[Any]
TENSOR_LAYOUTS = ("bthd", "bhtd", "thd")
_SELECTIONS = "block_indices", "block_mask", "block_table"


class UnknownNameError(InputError, AttributeError):
    """A slip in an adapter, which says nothing of its kernel."""


class Tensors:
    """A case's inputs. In "bthd" these are their shapes; "bhtd" and "thd" follow suit.

    q: [B, Tq, Hq, D]; k: [B, Tk, Hkv, D]; v: [B, Tk, Hkv, Dv]; grad_out: [B, Tq, Hq, Dv];
    block_indices: [B, Tq, Hkv, S]; block_counts: [B, Tq, Hkv]; cu_seqlens: [sequences + 1].
    A packed case has B = 1. A batched one has no cu_seqlens, except in "thd".

    These have one shape in every layout. block_mask: [sequences, Hkv, Tq, key blocks] in mask1d,
    [sequences, Hq, query blocks, key blocks] in mask2d and [sequences, Hkv, key blocks] in decode;
    cache_seqlens: [sequences]; block_table: [sequences, pages for each].

    A cache is [sequences, capacity, ...] or [pages, page size, ...], also in "thd". In decode, B
    counts sequences. In MLA, k is the latent tensor and v a view of it.

    The inputs of features and of other operators are attributes too. All are None where the case
    lacks them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor | None
    block_indices: Tensor
    block_counts: Tensor | int | None
    cu_seqlens: Tensor | None
    cu_seqlens_k: Tensor | None
    block_mask: Tensor | None
    cache_seqlens: Tensor | None
    block_table: Tensor | None

    def __init__(self, present: Mapping[str, Tensor | int | None]) -> None:
        vars(self).update(dict.fromkeys((*Tensors.__annotations__, *INPUTS)), **present)

    def __getattr__(self, name: str) -> Any:
        raise UnknownNameError(f"a case has no tensor {name!r}")


class CaseView:
    """What an adapter receives. `q_len` and `k_len` are those of the longest sequence.

    The domain's keys, such as `head_dim` and `window`, are attributes too, with None for "none".
    """

    def __init__(
        self, case: Case, device: str, dtype: str, guards: Guards, requires_grad: bool
    ) -> None:
        problem, layout = case.problem, case.layout
        keys = dict.fromkeys(FEATURES) | keys_of(case)
        vars(self).update({n: x.function if isinstance(x, Mod) else x for n, x in keys.items()})
        self.device, self.dtype = torch.device(device), getattr(torch, dtype)
        self.sequences, self.knobs = len(problem.q_lens) * layout.copies, dict(case.knobs)
        self.q_len, self.k_len, self.heads = max(problem.q_lens), max(problem.k_lens), problem.heads
        self.width, self.capacity = case.visited_blocks().width, case.capacity
        self.cache = layout.cache.kind if layout.cache else None
        self.splits, self.query_block = layout.splits, case.visited_blocks().query_block
        self.op = case.op
        self._case, self._guards, self._requires_grad = case, guards, requires_grad
        self.packed, self.layout = layout.tokens == "packed", ""  # the latter once it is asked for
        self._placer = Placer(self.device, guards, layout, is_fp8=bool(keys["fp8"]))
        self._tensors: Tensors | None = None
        self.before_backward: Callable[[], object] = lambda: None

    def __getattr__(self, name: str) -> Any:
        raise UnknownNameError(f"a case has no size {name!r}")

    def tensors(self, layout: str = "bthd") -> Tensors:
        """The inputs in one layout, which is also the layout of what the adapter returns."""
        layout = str(layout).lower()
        require_choice("layout", layout, TENSOR_LAYOUTS)
        if self._tensors is None:
            self._tensors, self.layout = self._make_tensors(layout), layout
            self.take_appended()  # so that those places hold the very bits that it leaves there
            self._guards.remember()
        if self.layout != layout:
            raise InputError(f"layout is {layout!r}; expected {self.layout!r}, as before")
        return self._tensors

    def refill(self, other: "CaseView") -> None:
        """Give this view's tensors the values of another's, in place."""
        if self._tensors is not None:
            fresh = other.tensors(self.layout)
            for old, new in zip(vars(self._tensors).values(), vars(fresh).values(), strict=True):
                if isinstance(old, Tensor):
                    old.detach().copy_(new.detach())
                    old.grad = None
        self._case = other._case
        self._guards.remember()

    def take_appended(self) -> dict[str, Tensor]:
        """What the cache now holds at the new keys' places, which are then dead again."""
        problem, t = self._case.problem, self.tensors(self.layout)
        if not isinstance(problem, Attention) or not problem.appends:
            return {}
        caches = [x.transpose(1, 2) if self.layout == "bhtd" else x for x in (t.k, t.v)]
        return dict(zip(APPENDED, take_new_keys(self._case, caches), strict=True))

    def _make_tensors(self, layout: str) -> Tensors:
        case, inputs = self._case, self._case.problem.inputs()

        def ids(name: str, array: Array | int | None) -> Tensor | int | None:
            if not isinstance(array, np.ndarray):
                return array
            return self._integers(name, arrange(self._copied(array), case, layout))

        def offsets(lengths: tuple[int, ...]) -> Tensor:
            bounds = list(itertools.accumulate(lengths * case.layout.copies, initial=0))
            return torch.tensor(bounds, dtype=torch.int32, device=self.device)

        operands = place_operands(case, inputs, layout, self._placer, self.dtype)
        for name in operands.keys() & {"q", "k", "v"}:
            operands[name].requires_grad_(self._requires_grad)
        if case.operator.is_latent:
            operands["v"] = operands["k"][..., : self.value_dim]
        present: dict[str, Tensor | int | None] = {**operands}
        if case.selection and case.has_lists:
            present["block_indices"] = ids("block_indices", case.selection.indices)
            present["block_counts"] = ids("block_counts", case.selection.counts)
        if not case.operator.is_cached and (self.packed or layout == "thd"):
            present["cu_seqlens"] = offsets(case.problem.q_lens)
            present["cu_seqlens_k"] = None if self.cache else offsets(case.problem.k_lens)
        present |= {name: self._table(name, array) for name, array in tables_of(case).items()}
        extras = (name for name in inputs if name not in present)
        present |= {name: self._extra(name, inputs[name], layout) for name in extras}
        return Tensors(present)

    def _extra(self, name: str, array: Array, layout: str) -> Tensor:
        rows, is_float32 = INPUTS[name]
        rows = rows if array.ndim > 1 else None  # one slope for each head serves all sequences
        if array.dtype.kind == "f":  # a user's own sinks or gates may be wider than q
            rounded = self._case.problem.precision.round(array)
            is_float32 = is_float32 or not np.array_equal(rounded, array, equal_nan=True)
        dtype = torch.float32 if is_float32 else self.dtype
        tensor = copied(array, self._case, self.device, dtype) if rows else torch.tensor(array)
        tensor = arrange(tensor, self._case, layout) if rows == "queries" else tensor
        if not tensor.is_floating_point():
            return self._integers(name, tensor)
        by_row = tensor.reshape(math.prod(tensor.shape[:-1]), 1, tensor.shape[-1])
        placed = self._placer.alone(name, by_row, dtype, 1)
        is_leaf = any(OUTPUTS[gradient].gradient_of == name for gradient in GRADIENTS)
        return placed.view(tensor.shape).detach().requires_grad_(self._requires_grad and is_leaf)

    def _copied(self, array: Array) -> Tensor:
        return copied(array, self._case, self.device, self.dtype)

    def _table(self, name: str, array: Array) -> Tensor:
        table = self._copied(array)
        if name == "block_table":  # each copy has pages of its own
            cache = self._case.layout.cache
            assert cache is not None
            copy = torch.arange(len(table), device=table.device) // len(array)
            table = table + cache.pages(self._case.problem.k_lens) * copy[:, None]
        return self._integers(name, table)

    def _integers(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype is not torch.bool:
            tensor = tensor.clamp(-(2**31), 2**31 - 1).int()
        tensor = tensor.to(self.device).contiguous()
        if name in _SELECTIONS:
            return self._placer.selection(name, tensor)
        self._guards.watch(name, tensor)
        return tensor


def cu_seqlens_argument(t: Tensors) -> Tensor | tuple[Tensor, Tensor] | None:
    """One tensor, or a (queries, keys) pair where the two differ."""
    if t.cu_seqlens is None or t.cu_seqlens_k is None or t.cu_seqlens.equal(t.cu_seqlens_k):
        return t.cu_seqlens
    return t.cu_seqlens, t.cu_seqlens_k
