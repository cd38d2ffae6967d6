"""The tensors that operators take beside q, k and v, and those that they give."""

from typing import NamedTuple

TENSORS = ("out", "lse", "dq", "dk", "dv")
BRANCHES = ("cmp", "slc", "swa")  # of full NSA
MAPS = ("pool1d", "pool2d", "target")
APPENDED = ("k_appended", "v_appended")  # read back from the cache
GATES = tuple(f"g_{branch}" for branch in BRANCHES)


class Input(NamedTuple):
    """A tensor beside q, k and v."""

    rows: str | None = None  # "queries" follow the layout, and "sequences" are copied with a case
    is_float32: bool = False  # otherwise it has the case's dtype, or int32


class Output(NamedTuple):
    """A result is [rows, heads] or [rows, heads, columns]."""

    rows: str  # "queries", "keys", their "blocks", as many as the longest's "tiles", or "one"
    heads: str  # this and `columns` name sizes of a Problem
    columns: str | None = None
    gradient_of: str | None = None
    needs: str | None = None  # an input without which there is no such result
    is_float32: bool = False
    row_word: str = "token"
    column_word: str = "channel"


INPUTS = {
    **dict.fromkeys(("starts", "ends"), Input()),
    **dict.fromkeys(GATES, Input("queries")),
    "sinks": Input(),
    **dict.fromkeys(("columns", "diagonals"), Input("sequences")),
    **dict.fromkeys(("weights", "k_scale"), Input(is_float32=True)),
    "scores": Input(),
    **dict.fromkeys(("bias", "partial_out"), Input("queries")),
    **dict.fromkeys(("grad_lse", "partial_lse"), Input("queries", is_float32=True)),
    **dict.fromkeys(("tree_mask", "key_mask", "block_lengths"), Input("sequences")),
    "alibi_slopes": Input("sequences", is_float32=True),
    "v_scale": Input(is_float32=True),
    **dict.fromkeys(("k_new", "v_new"), Input("queries")),
    **dict.fromkeys(("k_rope", "index_q", "index_k"), Input()),
    "index_weights": Input("queries", is_float32=True),
}
_POOLED = Output("queries", "heads", "most_blocks", column_word="key block")
OUTPUTS = {
    "out": Output("queries", "heads", "value_dim"),
    "lse": Output("queries", "heads", is_float32=True),
    "dq": Output("queries", "heads", "head_dim", gradient_of="q"),
    "dk": Output("keys", "kv_heads", "head_dim", gradient_of="k"),
    "dv": Output("keys", "kv_heads", "value_dim", gradient_of="v"),
    "indices": Output("queries", "kv_heads", "top_k", column_word="slot"),
    "pool1d": _POOLED,
    "pool2d": _POOLED._replace(rows="tiles", row_word="query block"),
    "target": _POOLED._replace(heads="kv_heads"),
    "k_cmp": Output("blocks", "kv_heads", "head_dim", row_word="block"),
    "v_cmp": Output("blocks", "kv_heads", "value_dim", row_word="block"),
    **{f"o_{b}": Output("queries", "heads", "value_dim", needs=f"g_{b}") for b in BRANCHES},
    **{f"d{gate}": Output("queries", "heads", gradient_of=gate, needs=gate) for gate in GATES},
    "dsinks": Output("one", "heads", gradient_of="sinks", needs="sinks", row_word=""),
    "dbias": Output(
        "queries", "heads", "longest", gradient_of="bias", needs="bias", column_word="key"
    ),
    "k_appended": Output("queries", "kv_heads", "head_dim", needs="k_new"),
    "v_appended": Output("queries", "kv_heads", "value_dim", needs="v_new"),
    "dkv": Output("keys", "kv_heads", "head_dim", gradient_of="k"),
    "q_scales": Output("queries", "index_heads", is_float32=True),
    "q_fp8": Output("queries", "index_heads", "index_dim"),
    "k_scales": Output("keys", "kv_heads", is_float32=True),
    "k_fp8": Output("keys", "kv_heads", "index_dim"),
    "logits": Output("queries", "kv_heads", "keys", is_float32=True, column_word="key"),
    "top_scores": Output("queries", "kv_heads", "top_k", column_word="rank"),
}
GRADIENTS = tuple(name for name, output in OUTPUTS.items() if output.gradient_of)
