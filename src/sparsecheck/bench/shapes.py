"""The shapes at which kernels are timed."""

LANGUAGES = "triton", "tilelang"
LENGTHS = 8192, 32768
KV_HEADS, GROUP, SMALL_GROUP, DIM = 4, 16, 4, 128
BLOCK, PICKS = 64, 16
DENSITY = 0.1  # of a 2D mask's causal tiles, and of a cache's blocks
DECODE_BATCH, CACHE = 64, 32768
DECODE_SPLITS = 3  # which make a whole number of waves on 132 multiprocessors, or nearly
# DeepSeek V3.2's, in bf16. A prefill's query attends TOP_K of the keys.
MLA_HEADS, LATENT, ROPE, PAGE = 128, 512, 64, 64
MLA_QUERIES, MLA_KEYS, TOP_K = 4096, 8192, 2048
