"""Faults inside our real Triton and TileLang kernels. Each is applied to a copy of the source."""

from typing import NamedTuple


class Patch(NamedTuple):
    name: str  # kebab-case, starting with the language
    kind: str
    language: str  # "triton" or "tilelang"
    file: str  # such as "forward.py"
    old: str  # occurs exactly once in the file
    new: str
    mistake: str  # what the kernel now computes, in a few plain words


PATCHES = (
    Patch(
        "triton-accumulator-not-rescaled",
        "softmax range",
        "triton",
        "forward.py",
        "out * decay[:, None])",
        "out)",
        "earlier values keep their old weight when the maximum rises",
    ),
    Patch(
        "triton-empty-row-divides-by-zero",
        "empty rows",
        "triton",
        "forward.py",
        "tl.where(total == 0, 1.0, total)",
        "tl.where(present, total, 1.0)",
        "a row that sees no key gives 0 / 0",
    ),
    Patch(
        "triton-counts-ignored",
        "index lists",
        "triton",
        "tiles.py",
        "tl.load(counts + index, mask=present & (last_key >= 0), other=0)",
        "tl.where(present & (last_key >= 0), width, 0)",
        "ids behind a row's count are attended to",
    ),
    Patch(
        "triton-values-read-past-the-end",
        "ragged tails",
        "triton",
        "forward.py",
        "load_vectors(V, key_index, exists,",
        "load_vectors(V, key_index, within < BLOCK,",
        "values past the last key are multiplied by zero, so a NaN there spreads",
    ),
    Patch(
        "triton-key-tile-overruns-block",
        "ragged tails",
        "triton",
        "forward.py",
        "(within < BLOCK) & (key < k_len)",
        "key < k_len",
        "a block that does not fill its last tile takes in the keys after it",
    ),
    Patch(
        "triton-causal-mask-top-left",
        "varlen and offsets",
        "triton",
        "tiles.py",
        "k_len - 1 - causal * (q_len - 1 - token)",
        "tl.minimum(k_len - 1, k_len - 1 - causal * (k_len - 1 - token))",
        "the causal diagonal starts at the first key, whatever the two lengths",
    ),
    Patch(
        "triton-lists-without-sequence-offset",
        "varlen and offsets",
        "triton",
        "forward.py",
        "Indices, Counts, list_index,",
        "Indices, Counts, token * kv_heads + kv_head,",
        "every sequence reads its index lists from the start of the batch",
    ),
    Patch(
        "triton-heads-interleaved",
        "heads and dims",
        "triton",
        "forward.py",
        "list_index * group + rows % group",
        "((q_start + token) * group + rows % group) * kv_heads + kv_head",
        "query head h uses KV head h % Hkv, not h // group",
    ),
    Patch(
        "triton-lse-mixes-bases",
        "lse",
        "triton",
        "forward.py",
        "tl.log(total)",
        "tl.log2(total)",
        "the LSE adds a base 2 logarithm to a natural maximum",
    ),
    Patch(
        "triton-unselected-gradient-unwritten",
        "backward",
        "triton",
        "backward.py",
        "GradV, key_index, exists,",
        "GradV, key_index, exists & (readers > 0),",
        "dV of a block that no row selects is never written",
    ),
    Patch(
        "triton-key-gradient-skips-diagonal",
        "backward",
        "triton",
        "backward.py",
        "key[:, None] <= last_key[None, :]",
        "key[:, None] < last_key[None, :]",
        "dK and dV leave out each row's last visible key",
    ),
    Patch(
        "tilelang-maximum-per-tile",
        "softmax range",
        "tilelang",
        "forward.py",
        # The decay matches the new maximum, so the result is right until it overflows.
        "T.min(largest[h] - of_tile[h], 0) * LOG2_E)\n"
        "                            largest[h] = T.max(largest[h], of_tile[h])",
        "(largest[h] - of_tile[h]) * LOG2_E)\n                            largest[h] = of_tile[h]",
        "the maximum is the latest tile's, so a steep fall overflows the sums",
    ),
    Patch(
        "tilelang-only-adjacent-repeats-dropped",
        "index lists",
        "tilelang",
        "forward.py",
        "repeats[0] += ",
        "repeats[0] = ",
        "a repeated block counts again unless it is in the very next slot",
    ),
    Patch(
        "tilelang-values-cut-to-head-dim",
        "heads and dims",
        "tilelang",
        "forward.py",
        "j < left and d < DV,",
        "j < left and d < min(D, DV),",
        "output channels from D up are zero when Dv is larger",
    ),
    Patch(
        "tilelang-padding-rows-add-gradient",
        "backward",
        "tilelang",
        "backward.py",
        "T.if_then_else(step * ROWS + r < rows, in_reach, 0)",
        "T.if_then_else(row[r] < rows, in_reach, 0)",
        "a block's last reader adds to dK and dV again for each padding row",
    ),
)
