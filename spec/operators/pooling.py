"""The attention map, pooled by blocks."""

from sparsecheck.spec.operators.base import NO_SELECTION, PACKED, Operator, Output

_BY_TOKEN = Output("queries", "heads", "most_blocks", column_word="key block")
OUTPUTS = {
    "pool1d": _BY_TOKEN,
    "pool2d": _BY_TOKEN._replace(rows="tiles", row_word="query block"),
    "target": _BY_TOKEN._replace(heads="kv_heads"),
}
MAPS = tuple(OUTPUTS)

OPERATORS = {
    "pooling": Operator(
        "the causal attention map, max-pooled by blocks",
        MAPS,
        selects="all",
        fixed=NO_SELECTION | {"queries": "same", "causal": True, "value_dim": "same"},
        defaults=PACKED,
    )
}
