"""DeepSeek V3.2's indexer, in TileLang."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.presets.packed import dense, require_tileable
from sparsecheck.impls.presets.signatures import IndexerArguments, takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.indexer_kernels import indexer_kernel
from sparsecheck.impls.tilelang.operands import config_for, unchecked_operands
from sparsecheck.impls.tilelang.ranges import clipped_ranges

_FEWEST_CHANNELS = 64  # an fp8 product takes 32 at a time


@takes(IndexerArguments)
def tilelang_indexer(x: IndexerArguments) -> Tensor:
    require_tileable(x.q, x.k)
    q, k = unchecked_operands(_padded(x.q), _padded(x.k))
    logits = x.weights.new_full((len(q), len(k)), -torch.inf)
    if logits.numel():  # TileLang rejects empty tensors
        ranges = clipped_ranges(x.starts, x.ends, len(k))
        with torch.cuda.device_of(q):
            compiled(indexer_kernel, config_for(q, k))(
                q, k, dense(x.k_scale.detach()), dense(x.weights.detach()), ranges, logits
            )
    return logits


def _padded(tensor: Tensor) -> Tensor:
    """With zeros up to a power of two of channels, so that three kernels serve every size."""
    channels = tensor.shape[-1]
    missing = max(_FEWEST_CHANNELS, 1 << (channels - 1).bit_length()) - channels
    return pad(tensor.view(torch.uint8), (0, missing)).view(tensor.dtype) if missing else tensor
