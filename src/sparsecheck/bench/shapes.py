"""The shapes at which kernels are timed, and checked."""

from dataclasses import replace

from sparsecheck.recipes.catalogue import OUR_CONVENTIONS, our_conventions
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe

LANGUAGES = "triton", "tilelang"
LENGTHS = 8192, 32768
KV_HEADS, GROUP, SMALL_GROUP, DIM = 4, 16, 4, 128
BLOCK, PICKS = 64, 16
DENSITY = 0.1  # of a 2D mask's causal tiles, and of a cache's blocks
DECODE_BATCH, CACHE, DECODE_SPLITS = 64, 32768, 4
_LAUNCHED_COPIES = 32  # of a decode's sequences, made on the device: its cache has 2³¹ values
# DeepSeek V3.2's, in bf16. A prefill's query attends TOP_K of the keys.
MLA_HEADS, LATENT, ROPE, PAGE = 128, 512, 64, 64
MLA_QUERIES, MLA_KEYS, TOP_K = 4096, 8192, 2048


def recipe_of(op: str, tokens: int, group: int = GROUP) -> Recipe:
    """A case with the timed call's sizes, and so its compiled kernels and its grid."""
    nsa = Recipe(
        head_dim=DIM,
        value_dim=DIM,
        group=group,
        kv_heads=KV_HEADS,
        block_size=BLOCK,
        q_lens=(tokens,),
        k_lens=(tokens,),
        pattern="nsa",
        picks=PICKS,
        grad_values="normal" if group == GROUP else None,
        grad_tokens=1024,
        encoding=Encoding(width=PICKS),
        conventions=OUR_CONVENTIONS,
    )
    if op == "nsa":
        return nsa
    picks = round(DENSITY * tokens / BLOCK)
    stored = Encoding(layout="packed", width=picks, splits=DECODE_SPLITS)
    sparse = replace(nsa, op=op, picks=picks, grad_values=None, encoding=stored)
    if op == "mask2d":  # from 1 to `picks` blocks in a row, as under a causal mask
        return replace(sparse, varied_picks=True)
    sequences = DECODE_BATCH // _LAUNCHED_COPIES
    q_lens, k_lens = (1,) * sequences, (tokens,) * sequences
    return replace(sparse, pattern="random", q_lens=q_lens, k_lens=k_lens, copies=_LAUNCHED_COPIES)


def latent_recipe_of(op: str) -> Recipe:
    """Likewise for `sparse-mla` and `mla-decode`."""
    prefill = Recipe(
        op="sparse-mla",
        dtype="bfloat16",
        value_dim=LATENT,
        group=MLA_HEADS,
        q_lens=(MLA_QUERIES // _LAUNCHED_COPIES,),
        k_lens=(MLA_KEYS,),
        causal=False,
        picks=TOP_K,
        encoding=Encoding(layout="packed", width=TOP_K),
        conventions=our_conventions(op),
        options=(("rope_dim", ROPE),),
        copies=_LAUNCHED_COPIES,
    )
    if op == "sparse-mla":
        return prefill
    sequences = DECODE_BATCH // _LAUNCHED_COPIES
    q_lens, k_lens = (1,) * sequences, (MLA_KEYS,) * sequences
    paged = Encoding(layout="packed", cache="paged", page_size=PAGE, page_order="shuffled")
    return replace(
        prefill, op=op, causal=True, picks=1, q_lens=q_lens, k_lens=k_lens, encoding=paged
    )
