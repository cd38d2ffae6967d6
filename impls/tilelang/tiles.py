"""Loads, stores and the softmax step that the tiled TileLang kernels share."""

from typing import Any

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, Config


def tile_macros(config: Config):
    _, _, parallel = config.dialect

    @T.macro
    def load(tile, source, first, head, count):
        """source: [tokens, heads, channels]. Rows from `count` on are zero."""
        for i, d in parallel(tile.shape[0], tile.shape[1]):
            tile[i, d] = T.if_then_else(
                i < count and d < source.shape[2], source[first + i, head, d], 0
            )

    @T.macro
    def store(tile, factor, target, first, head, count):
        for i, d in parallel(tile.shape[0], tile.shape[1]):
            if i < count and d < target.shape[2]:
                target[first + i, head, d] = tile[i, d] * factor

    @T.macro
    def softmax_step(logits, largest, total, decay, of_tile):
        """Turns logits, LOWEST where masked, into weights. `decay` is due on earlier sums."""
        T.reduce_max(logits, of_tile, dim=1, clear=True)
        for i in parallel(logits.shape[0]):
            decay[i] = T.exp2(T.min(largest[i] - of_tile[i], 0) * LOG2_E)
            largest[i] = T.max(largest[i], of_tile[i])
        for i, j in parallel(logits.shape[0], logits.shape[1]):
            logits[i, j] = T.if_then_else(
                logits[i, j] <= LOWEST, 0, T.exp2((logits[i, j] - largest[i]) * LOG2_E)
            )
        T.reduce_sum(logits, of_tile, dim=1)
        for i in parallel(logits.shape[0]):
            total[i] = total[i] * decay[i] + of_tile[i]

    return load, store, softmax_step


def weights_macro(config: Config):
    """For the tuned kernels, whose logits are in base 2 and whose maximum starts at LOWEST / 2.

    That is above a masked logit, whose weight is then 0 without a test.
    """
    _, _, parallel = config.dialect

    @T.macro
    def into_weights(logits, largest, decay, of_tile):
        T.reduce_max(logits, of_tile, dim=1, clear=True)
        for r in parallel(logits.shape[0]):
            decay[r] = T.exp2(T.min(largest[r] - of_tile[r], 0))
            largest[r] = T.max(largest[r], of_tile[r])
        for r, j in parallel(logits.shape[0], logits.shape[1]):
            logits[r, j] = T.exp2(logits[r, j] - largest[r])

    return into_weights


def gather_macro(config: Config):
    _, _, parallel = config.dialect

    @T.macro
    def gather(tile, source, cell, channel):
        """The rows `cell` of source [cells, channels], from `channel` on. -1 gives zeros."""
        for j, d in parallel(tile.shape[0], tile.shape[1]):
            tile[j, d] = T.if_then_else(
                cell[j] >= 0 and channel + d < source.shape[1], source[cell[j], channel + d], 0
            )

    return gather


def walk_symbols() -> list[Any]:
    names = "queries", "keys", "kv_heads", "group", "parts", "tiles", "steps"
    return [T.dynamic(name) for name in names]


def walk_macros(config: Config):
    """For NSA's tiles. `walks` explains Places, Tiles and Steps."""
    _, _, parallel = config.dialect
    KEYS = config.wide_tiles[2]
    PARTS = -(-config.block_size // KEYS)

    def first_key(Steps, t, kv, step):
        return Steps[t, kv, step // PARTS, 0] + step % PARTS * KEYS

    def key_at(Steps, t, kv, step, j):
        return T.min(first_key(Steps, t, kv, step) + j, Steps[t, kv, step // PARTS, 1])

    @T.macro
    def load_rows(tile, source, Places, part, first, held, kv):
        """source: [tokens, Hkv, group, channels]"""
        for r, d in parallel(tile.shape[0], tile.shape[1]):
            tile[r, d] = T.if_then_else(
                Places[part, r, 0] < held and d < source.shape[3],
                source[first + Places[part, r, 0], kv, Places[part, r, 1], d],
                0,
            )

    @T.macro
    def load_keys(tile, source, Steps, t, kv, step):
        """TileLang pipelines only plain copies without named values. So the rows past a block's
        end are not masked, but repeat its last key."""
        if config.whole_tiles:
            T.copy(
                source[first_key(Steps, t, kv, step) : first_key(Steps, t, kv, step) + KEYS, kv, :],
                tile,
            )
        else:
            for j, d in parallel(KEYS, tile.shape[1]):
                tile[j, d] = T.if_then_else(
                    d < source.shape[2], source[key_at(Steps, t, kv, step, j), kv, d], 0
                )

    @T.macro
    def find_seen(seen, member, end, Steps, t, kv, step):
        """How many of a step's keys each row sees. `end` is past the last key in its reach."""
        for r in parallel(seen.shape[0]):
            seen[r] = ((Steps[t, kv, step // PARTS, 2] >> member[r]) & 1) * (
                T.min(end[r], Steps[t, kv, step // PARTS, 1] + 1) - first_key(Steps, t, kv, step)
            )

    return load_rows, load_keys, find_seen, PARTS
