"""The indexer's logits, from fp8 matrix products."""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import DYNAMIC, load_ranges, load_vectors, within

# Hopper adds fp8 products in a short accumulator. Each instruction's sum moves to float32.
FP8_DEPTH = tl.constexpr(32)


@triton.jit(do_not_specialize=DYNAMIC)
def indexer_kernel(
    Q,  # [queries, heads, D]
    K,  # [keys, D]
    KScale,  # [keys]
    Weights,  # [queries, heads]
    Starts,  # [queries]
    Ends,  # [queries]
    Logits,  # [queries, keys]
    queries,
    keys,
    heads,
    tiles,  # of keys
    D: tl.constexpr,
    D_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns a tile of the logits, and adds up the heads one after another."""
    query = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_key = tl.program_id(0) % tiles * KEYS
    key = first_key + tl.arange(0, KEYS)
    present, exists = query < queries, key < keys
    start, end, low, high = load_ranges(Starts, Ends, query, present)
    k = load_vectors(K, key.to(tl.int64), exists, D, D_TILE)

    logits = tl.full([ROWS, KEYS], 0.0, tl.float32)
    is_wanted = (first_key < high) & (first_key + KEYS > low)
    for head in range(tl.where(is_wanted, heads, 0)):
        q = load_vectors(Q, query * heads + head, present, D, D_TILE)
        weight = tl.load(Weights + query * heads + head, mask=present, other=0.0)
        products = tl.dot(q, tl.trans(k), max_num_imprecise_acc=FP8_DEPTH)
        logits += weight[:, None] * tl.maximum(products, 0.0)

    logits *= tl.load(KScale + key, mask=exists, other=0.0)[None, :]
    logits = tl.where(within(key, start, end), logits, float("-inf"))
    places = Logits + query[:, None] * keys + key[None, :]
    tl.store(places, logits, mask=present[:, None] & exists[None, :])
