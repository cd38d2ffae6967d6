"""The fp8 indexer, in Triton. `presets.signatures` has the arguments."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import IndexerArguments, takes
from sparsecheck.impls.triton.indexer_kernels import FP8_DEPTH, indexer_kernel
from sparsecheck.impls.triton.operands import integers, operands
from sparsecheck.impls.triton.sizes import ROWS, padded

KEYS = 64  # in one tile


@takes(IndexerArguments)
def triton_indexer(x: IndexerArguments) -> Tensor:
    q, k = operands(x.q, x.k)
    (queries, heads, head_dim), keys = q.shape, len(k)
    logits, tiles = q.new_empty(queries, keys, dtype=torch.float32), triton.cdiv(keys, KEYS)
    if programs := triton.cdiv(queries, ROWS) * tiles:
        with torch.cuda.device_of(q):
            indexer_kernel[(programs,)](
                *(q, k, dense(x.k_scale), dense(x.weights), integers(x.starts), integers(x.ends)),
                *(logits, queries, keys, heads, tiles),
                *(head_dim, padded(head_dim, least=FP8_DEPTH.value), KEYS, ROWS),
                num_stages=2,
            )
    return logits
