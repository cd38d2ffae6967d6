"""The text of a reproducer script."""

from string import Template

# Whatever came from a user enters as a Python literal, never as code or a comment.
SCRIPT = Template('''\
"""Shows a fault in an attention kernel. Needs numpy, torch and the kernel; exits 1 if it fails.

DATA holds the inputs, the float64 truth, and each element's allowance for rounding.
"""

from __future__ import annotations

import base64, importlib, inspect, io, pathlib, runpy, sys, types

import numpy as np
import torch

FINDING = $finding
SOURCE, NAME = $source, $name
DTYPE, LAUNCHES = torch.$dtype, $launches
SIZES = $sizes
INPUTS, GRADIENTS, AS_THEY_ARE = $inputs, $gradients, $as_they_are
DATA = """
$data
"""

data = np.load(io.BytesIO(base64.b64decode(DATA)), allow_pickle=False)
device = "cuda" if torch.cuda.is_available() else "cpu"
sys.path[:0] = [str(pathlib.Path(SOURCE).parent), "."]
names = runpy.run_path(SOURCE) if SOURCE.endswith(".py") else vars(importlib.import_module(SOURCE))
kernel = names[NAME]


def load(name, layout):
    if name not in data:
        return None
    tensor = torch.from_numpy(data[name]).to(device)
    if tensor.ndim < 2:
        return tensor if tensor.ndim else int(tensor)
    if name in AS_THEY_ARE:
        return tensor
    if SIZES["cache"] and name in ("k", "v") and layout == "thd":
        return tensor
    if layout == "bhtd":
        tensor = tensor.transpose(1, 2)
    return (tensor.flatten(0, 1) if layout == "thd" else tensor).contiguous()


$definitions
def launch():
    t = types.SimpleNamespace()

    def tensors(layout="bthd"):
        t.layout = layout
        for name, has_dtype in INPUTS.items():
            tensor = load(name, layout)
            setattr(t, name, tensor.to(DTYPE) if has_dtype and name in data else tensor)
        for name in GRADIENTS.values():
            getattr(t, name).requires_grad_()
        if SIZES["latent"]:
            t.v = t.k[..., : SIZES["value_dim"]]
        is_packed = SIZES["packed"] or layout == "thd"
        t.cu_seqlens = load("cu_q", layout) if is_packed else None
        t.cu_seqlens_k = load("cu_k", layout) if is_packed else None
        return t

$call
$read
    failed = False
    for name, tensor in got.items():
        if tensor is not None and f"expected_{name}" in data:
            expected, budget = (load(f"{part}_{name}", t.layout) for part in ("expected", "budget"))
            tensor = tensor.detach().double()
            right = ((tensor - expected).abs() <= budget) | (tensor == expected) | budget.isinf()
            if not right.all():
                where = tuple((~right).nonzero()[0].tolist())
                print(f"{name}{list(where)} is {tensor[where]:.6g}; expected {expected[where]:.6g}")
                failed = True
    return failed


print(FINDING)
failures = sum(launch() for _ in range(LAUNCHES))
print(f"{failures} of {LAUNCHES} launches are wrong")
sys.exit(1 if failures else 0)
''')

_CALL_NSA = """\
    tensors()
    extras = {"block_counts": t.block_counts, "cu_seqlens": t.cu_seqlens, **SIZES["knobs"]}
    if not SIZES["causal"]:
        extras["causal"] = False
    got = kernel(
        q=t.q, k=t.k, v=t.v, block_indices=t.block_indices,
        block_size=SIZES["block_size"], scale=SIZES["scale"],
        **{name: value for name, value in extras.items() if value is not None},
    )"""
_CALL_MASKED = Template("""\
    tensors("thd")
    k, v, mask = $inputs
    got = kernel(
        t.q, k, v, t.cu_seqlens_k, t.cu_seqlens, max(SIZES["q_len"], SIZES["k_len"]),
        SIZES["scale"], mask, SIZES["block_size"],
        **SIZES["knobs"], **({} if SIZES["causal"] else {"causal": False}),
    )""")
_AS_GIVEN = "t.k, t.v, t.block_mask"
_REPEATED = f'(x.repeat_interleave(SIZES["group"], 1) for x in ({_AS_GIVEN}))'
_CALL_DECODE = """\
    tensors("thd")
    offered = dict(
        cache_seqlens=t.cache_seqlens, block_size=SIZES["block_size"], block_table=t.block_table,
        block_indices=t.block_indices if t.block_mask is None else None, block_mask=t.block_mask,
        scale=SIZES["scale"], sm_scale=SIZES["scale"], num_splits=SIZES["splits"],
        left_padded=SIZES["cache"] == "left",
        max_cache_seqlen=SIZES["capacity"], max_selected_blocks=SIZES["width"],
    )
    named = {"cache_seqlens", "block_size", *inspect.signature(kernel).parameters} & set(offered)
    got = kernel(t.q, t.k, t.v, **{name: offered[name] for name in named}, **SIZES["knobs"])"""
_CALL_POOLING = """\
    tensors("thd")
    got = kernel(
        t.q, t.k, t.cu_seqlens, SIZES["k_len"], SIZES["scale"], SIZES["block_size"],
        **SIZES["knobs"],
    )"""
CALL_PRESET = {
    "nsa": _CALL_NSA,
    "mask1d": _CALL_MASKED.substitute(inputs=_AS_GIVEN),
    "mask1d-simulate": _CALL_MASKED.substitute(inputs=_REPEATED),
    "mask2d": _CALL_MASKED.substitute(inputs=_AS_GIVEN),
    "decode": _CALL_DECODE,
    "pooling": _CALL_POOLING,
}
_CASE = """\
    case = types.SimpleNamespace(**SIZES, tensors=tensors, dtype=DTYPE, device=torch.device(device))
"""
CALL_ADAPTER = _CASE + "    got = kernel(case)  # the adapter's own file imports sparsecheck"
CALL_COPIED = Template(_CASE + "    got = $function(kernel, case)")

READ_NAMED = Template("""\
    if not isinstance(got, dict):
        got = dict(zip($names, got if isinstance(got, (tuple, list)) else [got]))
    if GRADIENTS and "dq" not in got and "out" in got and got["out"].requires_grad:
        leaves = [getattr(t, name) for name in GRADIENTS.values()]
        gradients = torch.autograd.grad(got["out"], leaves, t.grad_out, materialize_grads=True)
        got.update(zip(GRADIENTS, gradients))""")
READ_CHOICE = """\
    got = got["indices"] if isinstance(got, dict) else got[1] if isinstance(got, tuple) else got
    columns = got.long().where((got >= 0) & (got < t.scores.shape[1]), t.scores.shape[1])
    chosen = torch.nn.functional.pad(t.scores.float(), (0, 1), value=-torch.inf).gather(1, columns)
    got = {"top_scores": chosen.sort(descending=True).values}"""
READ_MAPS = """\
    maps = got if isinstance(got, dict) else dict(zip(("pool2d", "pool1d", "target"), got))
    got, t.layout = {}, "bthd"
    for name, given in maps.items():
        for number, one in enumerate([] if given is None else given):
            _, rows, blocks = data[f"expected_{name}_{number}"].shape
            got[f"{name}_{number}"] = one[:, :rows, :blocks]"""
