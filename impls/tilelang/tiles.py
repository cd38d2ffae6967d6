"""Loads, stores and the softmax step that the tiled TileLang kernels share."""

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
