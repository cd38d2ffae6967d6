"""The best columns of each row, in Triton. `presets.signatures` has the arguments."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.signatures import TopkArguments, takes
from sparsecheck.impls.triton.operands import integers, runnable
from sparsecheck.impls.triton.topk_kernels import topk_kernel

# The rows and columns of a tile. Either is right for any size.
LONG_ROWS, SHORT_ROWS = (4, 1024), (64, 64)


@takes(TopkArguments)
def triton_topk(x: TopkArguments) -> Tensor:
    return best_columns(x, LONG_ROWS)


def best_columns(x: TopkArguments, tile: tuple[int, int]) -> Tensor:
    (scores,) = runnable(x.scores)
    rows, columns = scores.shape
    chosen = scores.new_full((rows, x.top_k), -1, dtype=torch.int32)
    if scores.numel():
        with torch.cuda.device_of(scores):
            topk_kernel[(triton.cdiv(rows, tile[0]),)](
                *(scores, integers(x.starts), integers(x.ends), chosen, rows, columns, x.top_k),
                *tile,
                num_warps=8,
            )
    return chosen
