"""PyTorch's flash and cuDNN attention, on selections that hold every visible block.

They are right kernels that we did not write, and calibrate the pass rule.
"""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsecheck.impls.adapters import Adapter, adapter
from sparsecheck.impls.view import CaseView
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.domain import Domain, override
from sparsecheck.spec.errors import UnavailableError

_DOMAIN = Domain(
    selection="full",
    value_dim="same",
    causal=(True, False),
    dead_memory="plain",
    static="dtype,head_dim",
)


def _through(backend: SDPBackend, domain: Domain) -> Adapter:
    # On a GPU, dq is summed with atomics. On the CPU, "flash" is another kernel, whose backward
    # keeps its running sums of dk and dv in half precision.
    @adapter(domain, backward=torch.cuda.is_available(), conventions=Conventions(repeats="budget"))
    def attend(case: CaseView) -> Any:
        if backend == SDPBackend.CUDNN_ATTENTION and case.device.type != "cuda":
            raise UnavailableError("cuDNN needs a GPU")
        t = case.tensors("bhtd")
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                t.q, t.k, t.v, is_causal=case.causal, scale=case.scale, enable_gqa=True
            )

    return attend


flash = _through(SDPBackend.FLASH_ATTENTION, _DOMAIN)
cudnn = _through(
    SDPBackend.CUDNN_ATTENTION, override(_DOMAIN, {"head_dim": "16..128:8", "length": "2..2048"})
)
