"""The kernels that plan the walks. `walks` has the shapes of their results."""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import DYNAMIC, last_visible_key, sequence_span, tile_place

NO_BLOCK = tl.constexpr(2**31 - 1)


@triton.jit
def walk_start(first, held, kv_head, kv_heads, width):
    """For the tile of `held` tokens from the packed token `first` on."""
    return (first * kv_heads + kv_head * held) * width


@triton.jit
def seated_tokens(Seats, first, member, held, kv_head, kv_heads):
    """The members of that tile, counted from the start of their sequence."""
    return tl.load(Seats + (first + member) * kv_heads + kv_head, mask=member < held, other=0)


@triton.jit
def count_bits(words):
    """LLVM makes one instruction of this, and the interpreter has no other way to say it."""
    x = words.to(tl.uint32)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit(do_not_specialize=DYNAMIC)
def seating_kernel(
    Seats,
    Indices,  # [query tokens, Hkv, width]
    QStarts,  # [sequences + 1]
    kv_heads,
    width,
    tiles,  # here windows, each of whole tiles
    tile_tokens,
    WINDOW: tl.constexpr,
    WORDS: tl.constexpr,
):
    """Fills each tile greedily with the tokens whose lists it already holds most of.

    Any order is right, so a list is only sketched: its first slots, live or not, as a set of bits.
    """
    window = WINDOW // tile_tokens * tile_tokens
    sequence, kv_head, first = tile_place(tiles, kv_heads, window)
    q_start, q_len = sequence_span(QStarts, sequence)
    held, first_list = tl.minimum(window, q_len - first), (q_start + first) * kv_heads + kv_head
    member, word = tl.arange(0, WINDOW)[None, :], tl.arange(0, WORDS)[:, None]
    waiting, lists = member < held, Indices + (first_list + member * kv_heads) * width
    sketches = tl.full([WORDS, WINDOW], 0, tl.int32)
    for slot in range(tl.minimum(width, 4 * WORDS)):
        ids = tl.load(lists + slot, mask=waiting, other=0)
        sketches |= tl.where(((ids >> 5) & (WORDS - 1)) == word, 1 << (ids & 31), 0)

    of_tile = tl.full([WORDS, 1], 0, tl.int32)
    for seat in range(held):
        of_tile = tl.where(seat % tile_tokens == 0, 0, of_tile)
        shared = tl.sum(count_bits(sketches & of_tile), 0, keep_dims=True)
        best = tl.max(tl.where(waiting, shared * WINDOW + member, -1)) % WINDOW
        tl.store(Seats + first_list + seat * kv_heads, first + best)
        waiting &= member != best
        of_tile |= tl.sum(tl.where(member == best, sketches, 0), 1, keep_dims=True)


@triton.jit(do_not_specialize=DYNAMIC)
def walk_kernel(
    Blocks,
    Members,
    Lengths,
    Seats,
    Indices,  # [query tokens, Hkv, width]
    Counts,  # [query tokens, Hkv]
    QStarts,  # [sequences + 1]
    KStarts,  # [sequences + 1]
    kv_heads,
    width,
    causal,
    tiles,
    tile_tokens,
    block_size,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    sequence, kv_head, first = tile_place(tiles, kv_heads, tile_tokens)
    q_start, q_len = sequence_span(QStarts, sequence)
    _, k_len = sequence_span(KStarts, sequence)
    held = tl.minimum(tile_tokens, q_len - first)
    if held <= 0:
        return

    member, slots = tl.arange(0, TOKENS)[:, None], tl.arange(0, SLOTS)[None, :]
    token = seated_tokens(Seats, q_start + first, member, held, kv_head, kv_heads)
    list_index = (q_start + token) * kv_heads + kv_head
    last_key = last_visible_key(token, q_len, k_len, causal)
    sees = (member < held) & (last_key >= 0)
    counted = slots < tl.load(Counts + list_index, mask=sees, other=0)
    ids = tl.load(Indices + list_index * width + slots, mask=counted, other=-1)
    pending = tl.where((ids >= 0) & (ids <= last_key // block_size), ids, NO_BLOCK)

    start = walk_start(q_start + first, held, kv_head, kv_heads, width)
    bits = tl.full([TOKENS], 1, tl.int64) << tl.arange(0, TOKENS).to(tl.int64)
    next_block = tl.min(pending, 1)
    block, steps = tl.min(next_block, 0), 0
    while block != NO_BLOCK:
        tl.store(Blocks + start + steps, block)
        tl.store(Members + start + steps, tl.sum(tl.where(next_block == block, bits, 0), 0))
        pending = tl.where(pending == block, NO_BLOCK, pending)
        next_block = tl.min(pending, 1)
        block, steps = tl.min(next_block, 0), steps + 1
    tl.store(Lengths + (q_start + first) * kv_heads + kv_head, steps)
