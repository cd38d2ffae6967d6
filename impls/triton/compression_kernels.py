"""NSA's compression: the mean of each block, its gradient, and each block's importance.

The means treat all heads of a token as one vector of `width` channels.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    load_vectors,
    probabilities,
    sequence_span,
    tile_place,
)


@triton.jit(do_not_specialize=DYNAMIC)
def block_mean_kernel(
    Tokens,  # [key tokens, width]
    Means,  # [blocks of all sequences, width]
    Bounds,  # [blocks of all sequences + 1]: each one's first token
    width,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    block = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    start, held = sequence_span(Bounds, block)
    sums = tl.full([KEYS, CHANNELS], 0.0, tl.float32)
    for done in range(0, held, KEYS):
        key = done + tl.arange(0, KEYS)[:, None]
        exists = (key < held) & (channel[None, :] < width)
        places = Tokens + (start + key) * width + channel[None, :]
        sums += tl.load(places, mask=exists, other=0.0).to(tl.float32)
    mean = tl.sum(sums, 0) / held
    tl.store(Means + block * width + channel, mean.to(Means.dtype.element_ty), mask=channel < width)


@triton.jit(do_not_specialize=DYNAMIC)
def block_mean_gradient_kernel(
    GradTokens, GradMeans, Bounds, width, KEYS: tl.constexpr, CHANNELS: tl.constexpr
):
    """Each token of a block gets an equal share."""
    block = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    start, held = sequence_span(Bounds, block)
    grad = tl.load(GradMeans + block * width + channel, mask=channel < width, other=0.0)
    share = (grad.to(tl.float32) / held).to(grad.dtype)
    for done in range(0, held, KEYS):
        key = done + tl.arange(0, KEYS)[:, None]
        exists = (key < held) & (channel < width)
        tl.store(GradTokens + (start + key) * width + channel, share, mask=exists)


@triton.jit(do_not_specialize=DYNAMIC)
def importance_kernel(
    Q,  # [query tokens, Hq, D]
    KMeans,  # [blocks of all sequences, Hkv, D]
    Lse,  # [query tokens, Hq], of the attention over them
    Importance,  # [query tokens, Hkv, blocks]: written up to each token's own block
    QStarts,  # [sequences + 1]
    KStarts,  # [sequences + 1]
    BlockStarts,  # [sequences + 1]
    scale,
    kv_heads,
    group,
    blocks,  # in the longest sequence
    block_size,
    tiles,
    D: tl.constexpr,
    D_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some tokens and blocks of one KV head, and adds up the heads of its group."""
    sequence, kv_head, first = tile_place(tiles, kv_heads, ROWS)
    q_start, q_len = sequence_span(QStarts, sequence)
    _, k_len = sequence_span(KStarts, sequence)
    block_start, block_count = sequence_span(BlockStarts, sequence)
    first_block = tl.program_id(1) * KEYS
    if (first >= q_len) | (first_block * block_size >= first + ROWS + k_len - q_len):
        return

    token, block = first + tl.arange(0, ROWS), first_block + tl.arange(0, KEYS)
    position, list_index = token + k_len - q_len, (q_start + token) * kv_heads + kv_head
    present = (token < q_len) & (position >= 0)
    mean_index = (block_start + block) * kv_heads + kv_head
    k = load_vectors(KMeans, mean_index, block < block_count, D, D_TILE)
    # Only earlier blocks compete, and those are complete.
    current = (position // block_size)[:, None]
    is_earlier = block[None, :] < current

    importance = tl.full([ROWS, KEYS], 0.0, tl.float32)
    for member in range(group):
        q = load_vectors(Q, list_index * group + member, present, D, D_TILE)
        lse = tl.load(Lse + list_index * group + member, mask=present, other=0.0)
        importance += probabilities(tl.dot(q, tl.trans(k)), scale, lse[:, None], is_earlier)

    is_forced = (block[None, :] == 0) | (block[None, :] >= current - 1)
    importance = tl.where(is_forced, float("inf"), importance)
    places = Importance + list_index[:, None] * blocks + block[None, :]
    tl.store(places, importance, mask=present[:, None] & (block[None, :] <= current))
