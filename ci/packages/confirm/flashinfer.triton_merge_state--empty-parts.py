"""Two empty parts merge to NaN.

FlashInfer's attention gives an out of 0 and an LSE of -inf to a row without keys, and the CUDA twin
of this function merges two such states on purpose (`state.cuh`). It needs a Hopper GPU.
"""

import sys

import torch
from flashinfer.triton.cascade import merge_state


def main() -> bool:
    v, s = (
        torch.zeros(1, 1, 16, device="cuda").half(),
        torch.full((1, 1), -torch.inf, device="cuda"),
    )
    out, lse = merge_state(v, s, v, s)
    print(f"out is {out.max()} and the LSE {lse.item()}; they should be 0 and -inf")
    return bool(out.isnan().any() or lse.isnan().any())


if __name__ == "__main__":
    sys.exit(main())
