"""vLLM's masks and scores that no domain key has, as FlexAttention's functions with Tq = Tk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FIRST, _LAST = 5, 70  # tokens of an image
_WINDOW, _PROMPT, _CHUNK = 24, 19, 40


def image(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) | _in_image(i, j)


def image_over_window(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return ((j <= i) & (i - j < _WINDOW)) | _in_image(i, j)


def image_in_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return image(b, h, i, j) & (i - j < _WINDOW)


def prompt_and_window(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & ((j < _PROMPT) | (i - j < _WINDOW))


def two_chunks(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i // _CHUNK - j // _CHUNK <= 1)


def root_alibi(score: Tensor, _b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score - slopes(h) * (i - j).clamp(min=0).to(score.dtype).sqrt()


def slopes(heads: Tensor) -> Tensor:
    return 0.5 ** (1 + heads % 8)


def _in_image(i: Tensor, j: Tensor) -> Tensor:
    return (torch.minimum(i, j) >= _FIRST) & (torch.maximum(i, j) <= _LAST)


def _ranges(lengths: Tensor) -> dict[str, Any]:
    """[sequences, 1, 2], with both ends inside the range and the sequence."""
    ends = torch.full_like(lengths, _FIRST), (lengths - 1).clamp(max=_LAST)
    return {"mm_prefix_range": torch.stack(ends, 1)[:, None]}


_WINDOWED = {"window_size": (_WINDOW - 1, 0)}
# The arguments that ask for each mask, from the sequences' lengths.
MASKS: dict[Callable[..., Tensor], Callable[[Tensor], dict[str, Any]]] = {
    image: _ranges,
    image_over_window: lambda lengths: _ranges(lengths) | _WINDOWED,
    image_in_window: lambda lengths: (
        _ranges(lengths) | _WINDOWED | {"mm_prefix_clamp_sliding_window": True}
    ),
    prompt_and_window: lambda lengths: {
        "rswa_prefix_lens": lengths.clamp(max=_PROMPT),
        "rswa_window": _WINDOW,
    },
    two_chunks: lambda _: {"window_size": (2 * _CHUNK - 1, 0), "chunk_lookback": 1},
}
