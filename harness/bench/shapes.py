"""The shapes at which kernels are timed, and checked."""

LENGTHS = 8192, 32768
KV_HEADS, GROUP, SMALL_GROUP, DIM = 4, 16, 4, 128
BLOCK, PICKS = 64, 16
DENSITY = 0.1  # of a 2D mask's causal tiles, and of a cache's blocks
DECODE_BATCH, CACHE, DECODE_SPLITS = 64, 32768, 4
