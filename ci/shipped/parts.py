"""What the models share: a call's arguments, plain attention, and memory as a kernel sees it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

LN2 = math.log(2)
strays: set[str] = set()  # "read" and "write", once `load` or `store` has left its tensor


class Sequence(NamedTuple):
    number: int
    rows: slice  # its queries
    tq: int
    tk: int


@dataclass
class Call:
    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D], or [pages, page size, Hkv, D] with a `block_table`
    v: Tensor  # likewise, with Dv
    q_lens: list[int]
    k_lens: list[int]
    scale: float
    causal: bool = True
    top_left: bool = False  # the first query is token 0
    is_packed: bool = True  # otherwise the real kernel gets a batch
    key_stride: int | None = None
    window: int | None = None
    softcap: float | None = None
    splits: int = 1
    # These are tensors, or None.
    block_table: Any = None  # [sequences, pages for each]
    sinks: Any = None  # [Hq]
    bias: Any = None  # [query tokens, Hq, Tk]
    indices: Any = None  # [query tokens, 1, slots]
    grad_out: Any = None  # [query tokens, Hq, Dv]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[-2]

    def sequences(self) -> Iterator[Sequence]:
        """Those that have queries."""
        starts = itertools.accumulate(self.q_lens, initial=0)
        for number, (start, tq, tk) in enumerate(
            zip(starts, self.q_lens, self.k_lens, strict=False)
        ):
            if tq:
                yield Sequence(number, slice(start, start + tq), tq, tk)

    def key_rows(self, sequence: Sequence) -> slice:
        start = sum(self.k_lens[: sequence.number])
        return slice(start, start + sequence.tk)

    def keys(self, sequence: Sequence, places: int | None = None) -> tuple[Tensor, Tensor]:
        """k and v as float32 [keys, Hkv, channels]. Of pages, more `places` may be asked for."""
        if self.block_table is None:
            where: Any = self.key_rows(sequence)
        else:
            j, size = self.count(places or sequence.tk), self.k.shape[1]
            where = self.block_table[sequence.number, j // size].long(), j % size
        return self.k[where].float(), self.v[where].float()

    def live_keys(self, sequence: Sequence) -> tuple[Tensor, Tensor]:
        """With zeros for the V that no query sees, since a page behind the window may be reused."""
        k, v = self.keys(sequence)
        return k, v.where(self.shown(sequence).any(0)[:, None, None], 0)

    def shown(self, sequence: Sequence, places: int | None = None) -> Tensor:
        """[Tq, places]"""
        offset = 0 if self.top_left else sequence.tk - sequence.tq
        p = (offset + self.count(sequence.tq)[:, None] + 1) // (self.key_stride or 1) - 1
        j = self.count(places or sequence.tk)
        shown = (j < sequence.tk) & ((j <= p) | (not self.causal))
        return shown & (j > p - self.window) if self.window else shown

    def logits(self, rows: slice, k: Tensor) -> Tensor:
        """[Hq, rows, keys]"""
        q = self.q[rows].float().unflatten(1, (-1, self.group))
        return torch.einsum("ihgd,jhd->hgij", q, k).flatten(0, 1) * self.scale

    def capped(self, logits: Tensor) -> Tensor:
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits

    def count(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self.q.device)

    def new_out(self) -> Tensor:
        return self.q.new_empty(*self.q.shape[:2], self.v.shape[-1])


def round_up(number: Any, multiple: int) -> Any:
    return -(-number // multiple) * multiple


def softmax(logits: Tensor, shown: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Weights [Hq, Tq, Tk] and LSE [Tq, Hq]. `sinks` broadcasts to [Hq, Tq, 1]."""
    spare = logits.new_full((*logits.shape[:2], 1), -math.inf)
    spare = spare if sinks is None else sinks.float().expand_as(spare)
    logits = torch.cat([logits.masked_fill(~shown, -math.inf), spare], -1)
    top = logits.amax(-1, keepdim=True)
    weights = (logits - top.masked_fill(top.isneginf(), 0)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights[..., :-1] / total.clamp(min=1), (top + total.log())[..., 0].T


def weighted(weights: Tensor, v: Tensor) -> Tensor:
    """[Hq, Tq, Tk] and [Tk, Hkv, Dv] give [Tq, Hq, Dv]. As in a kernel, 0 × NaN is NaN."""
    return torch.einsum("hgij,jhd->ihgd", weights.unflatten(0, (v.shape[1], -1)), v).flatten(1, 2)


def attend(logits: Tensor, shown: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
    return weighted(softmax(logits, shown, sinks)[0], v)


def merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """[Tq, Hq, parts, Dv] and [Tq, Hq, parts] give out and LSE."""
    weights, lse = softmax(lses, lses != -math.inf)
    return (weights[..., None] * outs).sum(2), lse.T


def offsets(shape: tuple[int, ...], strides: tuple[int, ...], device: torch.device) -> Tensor:
    """Each element's distance from the first."""
    total = torch.zeros((), dtype=torch.long, device=device)
    for size, stride in zip(shape, strides, strict=True):
        total = total[..., None] + torch.arange(size, device=device) * stride
    return total


def load(tensor: Tensor, distances: Tensor) -> Tensor:
    """Through a pointer to the first element. Beyond the allocation it finds NaN."""
    memory, addresses, is_allocated = _addressed(tensor, distances, "read")
    return memory[addresses.clamp(0, len(memory) - 1)].masked_fill(~is_allocated, math.nan)


def store(tensor: Tensor, distances: Tensor, values: Tensor) -> None:
    """Likewise. What falls beyond the allocation is lost unseen."""
    memory, addresses, is_allocated = _addressed(tensor, distances, "write")
    memory[addresses[is_allocated]] = values[is_allocated].to(memory.dtype)


def as_if_contiguous(tensor: Tensor) -> Tensor:
    return load(tensor, torch.arange(tensor.numel(), device=tensor.device)).view(tensor.shape)


def _addressed(tensor: Tensor, distances: Tensor, access: str) -> tuple[Tensor, Tensor, Tensor]:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if ((distances < 0) | (distances > last)).any():
        strays.add(access)
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    addresses = distances + tensor.storage_offset()
    return tensor.as_strided((size,), (1,), 0), addresses, (addresses >= 0) & (addresses < size)
