"""Faults in chunks, trees, key masks, blocks of variable size, strides and `mask_mod`."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.spec.masks import BlockLengths, Chunks

CHUNKS, TREES, KEY_MASKS = "chunks", "tree masks", "key masks"
VARIABLE, STRIDES, MASK_MODS = "variable blocks", "strided keys", "mask_mod"


def _chunk(at: HeadModel) -> int:
    chunks = at.problem.mask(Chunks)
    assert chunks is not None
    return chunks.size


@fault(CHUNKS, "own_chunk", "a query's chunk ignores Tk - Tq", needs=("chunk",))
def chunk_of_query_index(chunk: Any, at: HeadModel) -> Any:
    return np.arange(at.span.q_len)[:, None] // _chunk(at)


@fault(CHUNKS, "in_chunk", "a chunk is taken for a sliding window", needs=("chunk",))
def chunk_slides(shown: Any, at: HeadModel) -> Any:
    return abs(at.position[:, None] - at.keys) < _chunk(at)


@fault(CHUNKS, "in_chunk", "the last key of the chunk before is attended too", needs=("chunk",))
def chunk_one_key_early(shown: Any, at: HeadModel) -> Any:
    return shown | np.roll(shown, -1, axis=1)


@fault(CHUNKS, "own_chunk", "16 queries share the chunk of the first of them", needs=("chunk",))
def chunk_of_tile(chunk: Any, at: HeadModel) -> Any:
    return chunk[np.arange(len(chunk)) // 16 * 16]


@fault(TREES, "tree", "the tree mask is transposed", needs=("tree",))
def tree_transposed(tree: Any, at: HeadModel) -> Any:
    return tree.T


@fault(TREES, "tree", "a tree's queries see all earlier ones", needs=("tree",))
def tree_ignored(tree: Any, at: HeadModel) -> Any:
    return np.tri(len(tree), dtype=bool)


@fault(TREES, "first_new_key", "the tree mask's columns count from key 0", needs=("tree",))
def tree_from_first_key(first: Any, at: HeadModel) -> Any:
    return 0


@fault(TREES, "tree_sequence", "every sequence uses the first one's tree", needs=("tree",))
def tree_of_first_sequence(number: Any, at: HeadModel) -> Any:
    return 0


@fault(KEY_MASKS, "key_mask_row", "every head uses the key mask of head 0", needs=("key_mask",))
def key_mask_of_first_head(row: Any, at: HeadModel) -> Any:
    return row[0], 0


@fault(
    KEY_MASKS, "key_mask_row", "every sequence uses the first one's key mask", needs=("key_mask",)
)
def key_mask_of_first_sequence(row: Any, at: HeadModel) -> Any:
    return 0, row[1]


@fault(
    KEY_MASKS,
    "key_mask",
    "the key mask is not applied to the ragged last block",
    needs=("key_mask",),
)
def key_mask_skips_the_tail(shown: Any, at: HeadModel) -> Any:
    return shown | (at.keys >= at.span.k_len // at.size * at.size)


@fault(
    KEY_MASKS,
    "key_mask",
    "a block counts whole if the key mask shows any of it",
    needs=("key_mask",),
)
def key_mask_by_tiles(shown: Any, at: HeadModel) -> Any:
    return shown.reshape(-1, at.size).any(axis=1).repeat(at.size)


@fault(VARIABLE, "lengths", "one key past a block's length counts", needs=("variable_blocks",))
def block_length_inclusive(lengths: Any, at: HeadModel) -> Any:
    return lengths + 1


@fault(
    VARIABLE,
    "lengths_sequence",
    "every sequence uses the first one's block lengths",
    needs=("variable_blocks",),
)
def lengths_of_first_sequence(number: Any, at: HeadModel) -> Any:
    return 0


@fault(VARIABLE, "lengths", "a block's length is rounded up to 8", needs=("variable_blocks",))
def block_lengths_round_up(lengths: Any, at: HeadModel) -> Any:
    return -(-lengths // 8) * 8


@fault(
    VARIABLE,
    "p",
    "a key block is masked by the length of the query's block",
    needs=("variable_blocks",),
)
def backward_uses_another_length(p: Any, at: HeadModel) -> Any:
    if not at.problem.mask(BlockLengths):
        return p
    of_query = at.lengths.take(at.position // at.size, mode="clip")[:, None]
    return p * (at.keys % at.size < of_query)


@fault(STRIDES, "position", "a strided key is visible from its first token on", needs=("offset",))
def strided_key_shows_early(position: Any, at: HeadModel) -> Any:
    return (np.arange(at.span.q_len) + at.span.shift) // at.span.stride


@fault(STRIDES, "position", "the query offset is ignored", needs=("offset",))
def query_offset_ignored(position: Any, at: HeadModel) -> Any:
    return at.span._replace(shift=at.span.stride * at.span.k_len - at.span.q_len).positions


@fault(
    STRIDES, "position", "the query offset is taken to count keys, not tokens", needs=("offset",)
)
def query_offset_counts_keys(position: Any, at: HeadModel) -> Any:
    return at.span._replace(shift=0).positions + at.span.shift


@fault(STRIDES, "position", "a query offset of 0 is taken for none", needs=("offset",))
def query_offset_zero_is_none(position: Any, at: HeadModel) -> Any:
    return position if at.span.shift else query_offset_ignored(position, at)


@fault(MASK_MODS, "mask_mod_at", "mask_mod is given the KV head", needs=("mask_mod",))
def mask_mod_gets_kv_head(pairs: Any, at: HeadModel) -> Any:
    return pairs[0], pairs[1] // at.problem.group, *pairs[2:]


@fault(MASK_MODS, "mask_mod_at", "mask_mod is always given b = 0", needs=("mask_mod",))
def mask_mod_gets_first_sequence(pairs: Any, at: HeadModel) -> Any:
    return 0, *pairs[1:]


@fault(
    MASK_MODS, "mask_mod_at", "mask_mod is given a key's place in its block", needs=("mask_mod",)
)
def mask_mod_gets_keys_of_a_tile(pairs: Any, at: HeadModel) -> Any:
    return *pairs[:3], pairs[3] % at.size
