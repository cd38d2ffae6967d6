"""The pooled attention maps in Triton.

exp is monotonic, so a block's largest probability follows from its largest logit and the row's
LSE. Only those are kept, and never the T × T matrix.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import DYNAMIC, load_vectors, sequence_span, softmax_step


@triton.jit(do_not_specialize=DYNAMIC)
def block_maxima_kernel(
    Q,  # [tokens, Hq, D]
    K,  # [tokens, Hkv, D]
    Maxima,  # [tokens, Hq, blocks], filled with -inf
    Lse,  # [tokens, Hq]
    Starts,  # [sequences + 1]
    scale,
    kv_heads,
    group,
    blocks,
    tiles,
    D: tl.constexpr,
    D_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some tokens of one query head."""
    plane, token = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    sequence, head = plane // (kv_heads * group), plane % (kv_heads * group)
    start, length = sequence_span(Starts, sequence)
    present = token < length
    row_index = (start + token) * kv_heads * group + head
    q = load_vectors(Q, row_index, present, D, D_TILE)

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    block, furthest = 0, tl.max(tl.where(present, token + 1, 0), 0)
    while block * BLOCK < furthest:
        of_block = tl.full([ROWS], float("-inf"), tl.float32)
        for step in range(0, BLOCK, KEYS):
            key = block * BLOCK + step + tl.arange(0, KEYS)
            exists = key < tl.minimum(length, (block + 1) * BLOCK)
            k = load_vectors(K, (start + key) * kv_heads + head // group, exists, D, D_TILE)
            visible = exists[None, :] & (key[None, :] <= token[:, None])
            logits = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
            _, _, largest, total = softmax_step(logits, largest, total)
            of_block = tl.maximum(of_block, tl.max(logits, 1))
        tl.store(Maxima + row_index * blocks + block, of_block, mask=present)
        block += 1
    tl.store(Lse + row_index, largest + tl.log(tl.maximum(total, 1.0)), mask=present)


@triton.jit
def pooled_tile(Maxima, Lse, first, count, stride, column, blocks):
    """[n, columns]: each output's largest probability over its `count` rows."""
    log_p = tl.full([first.shape[0], column.shape[0]], float("-inf"), tl.float32)
    step, most = 0, tl.max(count, 0)
    while step < most:
        row, counted = first + step * stride, step < count
        lse = tl.load(Lse + row, mask=counted, other=0.0)
        mask = counted[:, None] & (column[None, :] < blocks)
        place = row[:, None] * blocks + column[None, :]
        maxima = tl.load(Maxima + place, mask=mask, other=float("-inf"))
        log_p = tl.maximum(log_p, maxima - lse[:, None])
        step += 1
    return tl.exp(log_p)


@triton.jit(do_not_specialize=DYNAMIC)
def pool_rows_kernel(
    Maxima,
    Lse,
    Firsts,  # [outputs]: the first (token, head) row that each output pools
    Counts,  # [outputs]: how many, at `stride` from each other
    Map,  # [outputs, blocks]
    outputs,
    stride,
    blocks,
    normalises,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    output = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = output < outputs
    first = tl.load(Firsts + output, mask=present, other=0)
    count = tl.load(Counts + output, mask=present, other=0)

    divisor = tl.full([ROWS], 0.0, tl.float32) + tl.where(normalises == 1, 1e-6, 1.0)
    done = 0
    while done < blocks * normalises:
        column = done + tl.arange(0, COLUMNS)
        divisor += tl.sum(pooled_tile(Maxima, Lse, first, count, stride, column, blocks), 1)
        done += COLUMNS
    done = 0
    while done < blocks:
        column = done + tl.arange(0, COLUMNS)
        shares = pooled_tile(Maxima, Lse, first, count, stride, column, blocks) / divisor[:, None]
        mask = present[:, None] & (column[None, :] < blocks)
        place = output[:, None] * blocks + column[None, :]
        tl.store(Map + place, shares.to(Map.dtype.element_ty), mask=mask)
        done += COLUMNS
