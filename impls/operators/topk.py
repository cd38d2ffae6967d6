"""The best columns in each row's range."""

from typing import NamedTuple

from torch import Tensor


class TopkArguments(NamedTuple):
    """Our functions return int32 columns [rows, top_k], with -1 where a range has no more."""

    scores: Tensor  # [rows, columns]
    starts: Tensor  # [rows]: the first column of each range
    ends: Tensor  # [rows]: past its last; the start itself if it is empty
    top_k: int
