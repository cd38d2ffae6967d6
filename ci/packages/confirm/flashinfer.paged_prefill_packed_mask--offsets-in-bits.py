"""With `packed_custom_mask`, each sequence after the first reads its mask 8 times too far on.

`plan` documents that argument for a batch. It counts the offsets in bits, and turns them into bytes
only when it packs `custom_mask` itself. It needs a GPU.
"""

import sys

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper


def main() -> bool:
    q, kv = torch.zeros(16, 1, 128).half().cuda(), torch.ones(2, 8, 1, 128).half().cuda()
    pages = torch.arange(3, dtype=torch.int32).cuda()
    bits = torch.zeros(128, dtype=torch.uint8).cuda()  # the spare bytes keep a stray read in bounds
    bits[:16] = 255  # two masks of 8 × 8 that show every key, however they are packed
    workspace = torch.empty(2**27, dtype=torch.uint8, device="cuda")
    wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
    wrapper.plan(
        qo_indptr=8 * pages,
        paged_kv_indptr=pages,
        paged_kv_indices=pages[:2],
        paged_kv_last_page_len=torch.full_like(pages[:2], 8),
        num_qo_heads=1,
        num_kv_heads=1,
        head_dim_qk=128,
        page_size=8,
        packed_custom_mask=bits[:16],
    )
    out = wrapper.run(q, (kv, kv))
    print(f"out is {out[0, 0, 0]} and {out[8, 0, 0]} in the two sequences; every value is 1")
    return not torch.allclose(out, torch.ones_like(out), atol=0.01)


if __name__ == "__main__":
    sys.exit(main())
