"""The running maximum starts at -50,000, so parts with LSEs below that merge to 0.

It is the Triton twin of `flashinfer.merge_states`, which sets no limit on LSEs, and whose kernel
has since given up the same floor for -inf (`math.cuh`). It needs a Hopper GPU.
"""

import sys

import torch
from flashinfer.triton.cascade import merge_states


def main() -> bool:
    v, s = torch.ones(1, 2, 1, 16, device="cuda").half(), torch.full((1, 2, 1), -6e4, device="cuda")
    out, lse = merge_states(v, s)
    print(f"out is {out.max()} and the LSE {lse.item()}; they should be 1 and -59999")
    return not torch.allclose(out, torch.ones_like(out), atol=0.01)


if __name__ == "__main__":
    sys.exit(main())
