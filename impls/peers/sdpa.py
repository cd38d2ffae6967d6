"""PyTorch's attention back ends. For `nsa` they get selections that hold every visible block.

They are right kernels that we did not write, and calibrate the pass rule.
"""

from typing import Any

import torch
from torch.nn.attention import SDPBackend

from sparsecheck.impls.adapter.adapters import Adapter, adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages.torch import only_backend
from sparsecheck.impls.presets.binding import bound
from sparsecheck.impls.presets.table import PRESETS
from sparsecheck.recipes.domain import Domain, override
from sparsecheck.spec.conventions import Conventions

_SHAPES: dict[str, Any] = {
    "causal": (True, False),
    "dead_memory": "plain",
    "static": "dtype,head_dim",
}
_FULL = Domain(selection="full", value_dim="same", **_SHAPES)
_DENSE = Domain(op="dense", value_dim="same", queries="same,fewer,one,more", **_SHAPES)
_CUDNN = {"head_dim": "16..128:8", "length": "2..2048"}
_SDPA = bound(PRESETS["sdpa"], torch.nn.functional.scaled_dot_product_attention)
_ON_GPU = torch.cuda.is_available()


def _through(backend: SDPBackend, domain: Domain) -> Adapter:
    # On the CPU, "flash" is another kernel, whose backward keeps its running sums of dk and dv in
    # half precision. On a GPU, dq is summed with atomics.
    has_backward = _ON_GPU or backend == SDPBackend.MATH
    alignment = "top-left" if domain.op == "dense" else "bottom-right"
    conventions = Conventions(repeats="budget", alignment=alignment)

    @adapter(domain, backward=has_backward, conventions=conventions)
    def attend(case: CaseView) -> Any:
        with only_backend(backend, case):
            return _SDPA(case)

    return attend


flash_nsa = _through(SDPBackend.FLASH_ATTENTION, _FULL)
cudnn_nsa = _through(SDPBackend.CUDNN_ATTENTION, override(_FULL, _CUDNN))
# On a GPU, flash refuses a causal mask with Tq unlike Tk, and the efficient kernel refuses groups.
flash_dense = _through(SDPBackend.FLASH_ATTENTION, override(_DENSE, {"queries": "same"}))
cudnn_dense = _through(SDPBackend.CUDNN_ATTENTION, override(_DENSE, _CUDNN))
_ANY_VALUES = {"value_dim": "same,16..256:8"}
efficient_dense = _through(
    SDPBackend.EFFICIENT_ATTENTION, override(_DENSE, _ANY_VALUES | {"group": "1"})
)
math_dense = _through(SDPBackend.MATH, override(_DENSE, _ANY_VALUES))
