"""Attention over one latent tensor, whose first channels are also the values."""

from sparsecheck.spec.key import by_name, sizes
from sparsecheck.spec.operators.base import NO_SELECTION, TENSORS, Operator, Output
from sparsecheck.spec.operators.decode import BATCHES, ONE_TOKEN
from sparsecheck.spec.precision import WIDE_TYPES

_SHAPES = "dtype,value_dim,rope_dim,group,kv_heads"
_SIZES = {"value_dim": "32,64,128,256,512", "group": "1..32,64,128", "kv_heads": 1}
_OURS = {
    "value_dim": "16..512",
    "rope_dim": "none,1..64",
    "kv_heads": "1..3",
    "block_size": "16,32,64",
    "static": "dtype,value_dim,rope_dim",
}
_LATENT = Operator(
    "",
    is_latent=True,
    options=("rope_dim",),
    limits={"dtype": WIDE_TYPES, "value_dim": "1..4096"},
    derived={"head_dim": lambda recipe: recipe.value_dim + (recipe.option("rope_dim") or 0)},
)

OPTIONS = by_name(
    sizes("rope_dim", "the latent's channels that are no values", (16, 32, 64), "none", paired=True)
)
OUTPUTS = {"dkv": Output("keys", "kv_heads", "head_dim", gradient_of="k")}
OPERATORS = {
    "sparse-mla": _LATENT._replace(
        summary="a list of keys for each token, over one latent KV",
        tensors=(*TENSORS[:3], "dkv"),
        by_token=True,
        fixed={"selection": "sparse"},
        defaults=_SIZES
        | {"rope_dim": "16,32,64", "width": "1..8,16,31,32,33,64,65,100,128,192"}
        | {"block_size": "16,32,64", "static": f"{_SHAPES},width,layout"},
        ours=_OURS | {"counts": "none"},
        our_conventions={"duplicates": "twice", "repeats": "budget"},
    ),
    "mla-decode": _LATENT._replace(
        summary="one token for each sequence, over all of a latent cache",
        tensors=TENSORS[:2],
        selects="all",
        is_cached=True,
        fixed=NO_SELECTION | ONE_TOKEN | {"blocks_as": "indices"},
        defaults=_SIZES
        | BATCHES
        | {"rope_dim": "16,32,64"}
        | {"static": f"{_SHAPES},cache,page_size"},
        ours=_OURS,
    ),
}
