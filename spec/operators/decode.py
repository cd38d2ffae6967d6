"""Block-sparse decoding."""

from sparsecheck.spec.operators.base import SHAPES, TENSORS, Operator

ONE_TOKEN = {"queries": "one", "causal": True, "layout": "packed"}
BATCHES = {"empty_sequences": False}

OPERATORS = {
    "decode": Operator(
        "one token for each sequence, over some blocks of a cache",
        TENSORS[:2],
        is_cached=True,
        fixed=ONE_TOKEN | {"counts": "none", "duplicates": False, "future_blocks": False},
        defaults=BATCHES | {"static": f"{SHAPES},width,cache,blocks_as,page_size"},
    )
}
