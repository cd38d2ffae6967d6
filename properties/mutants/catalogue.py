"""Every mutant: a changed model, a patched kernel, or a misbehaving wrapper."""

from collections.abc import Hashable
from typing import NamedTuple

from sparsecheck.properties.diagnosis.inference import STRIDES
from sparsecheck.properties.diagnosis.rivals import UNWRITTEN
from sparsecheck.properties.faults import FAULTS, Fault
from sparsecheck.properties.faults.model import run_model
from sparsecheck.properties.mutants.patches import PATCHES
from sparsecheck.spec.case import Case
from sparsecheck.spec.catalogue import OUR_CONVENTIONS, OUR_DOMAIN
from sparsecheck.spec.domain import override
from sparsecheck.spec.kernel import ONCE, Claims, KernelRef, Launch, Repeats
from sparsecheck.spec.verdict import Backend, Result

# One domain for all, so that no mutant's hints at its fault. Few sizes keep compiles few.
_DOMAIN = override(
    OUR_DOMAIN, {"head_dim": "24,32", "value_dim": "same,136", "block_size": "16,24,32"}
)
CLAIMS = Claims(_DOMAIN, _DOMAIN, OUR_CONVENTIONS)

# The patches were written without sight of the diagnosis, and model-labelled afterwards with the
# known fault that each amounts to. One that is missing here has no right diagnosis.
_CAUSE_OF_PATCH = {
    "triton-accumulator-not-rescaled": FAULTS["output-not-rescaled"].cause,
    "triton-empty-row-divides-by-zero": FAULTS["empty-row-is-nan"].cause,
    "triton-counts-ignored": FAULTS["ignores-counts"].cause,
    "triton-values-read-past-the-end": FAULTS["loads-dead-memory"].cause,
    "triton-key-tile-overruns-block": FAULTS["block-rounds-up"].cause,
    "triton-causal-mask-top-left": FAULTS["top-left"].cause,
    "triton-lists-without-sequence-offset": FAULTS["selection-without-offset"].cause,
    "triton-heads-interleaved": FAULTS["heads-interleaved"].cause,
    "triton-lse-mixes-bases": FAULTS["lse-sum-in-base-two"].cause,
    "triton-unselected-gradient-unwritten": UNWRITTEN,
    "triton-key-gradient-skips-diagonal": FAULTS["hides-own-key"].cause,
    "tilelang-maximum-per-tile": FAULTS["maximum-not-running"].cause,
    "tilelang-only-adjacent-repeats-dropped": FAULTS["repeats-count-twice"].cause,
    "tilelang-values-cut-to-head-dim": FAULTS["value-dim-is-head-dim"].cause,
    "tilelang-padding-rows-add-gradient": "overcounts selected keys; only for the last row",
}
_WRAPPERS = {
    "writes-past-output": ("memory", "out-of-bounds write"),
    "scales-q-in-place": ("memory", "input modified"),
    "last-token-unwritten": ("memory", UNWRITTEN),
    "scratch-uninitialised": ("memory", UNWRITTEN),
    "ignores-strides": ("heads and dims", STRIDES),
    "races": ("races", "flaky"),
    "segfaults": ("crashes and hangs", "crash"),
    "hangs": ("crashes and hangs", "hang"),
}


class Mutant(NamedTuple):
    name: str
    kind: str
    where: str  # "model", "wrapper", "triton" or "tilelang"
    cause: str | None  # the words that a right diagnosis or symptom holds

    @property
    def ref(self) -> KernelRef:
        module = "wrappers" if self.where == "wrapper" else "patched"
        return KernelRef(f"{__package__}.{module}:{self.name.replace('-', '_')}")


MUTANTS = (
    *(Mutant(f.name, f.kind, "model", f.cause) for f in FAULTS.values()),
    *(Mutant(name, kind, "wrapper", cause) for name, (kind, cause) in _WRAPPERS.items()),
    *(Mutant(p.name, p.kind, p.language, _CAUSE_OF_PATCH.get(p.name)) for p in PATCHES),
)


class ModelRunner:
    """Runs the numpy model in this process, with one fault or none."""

    device = "cpu"
    claims = CLAIMS

    def __init__(self, fault: Fault | None) -> None:
        self._fault = fault

    def launch(self, case: Case, signature: Hashable = None, repeats: Repeats = ONCE) -> Launch:
        return Launch(Result(run_model(case, self._fault)), Backend("cpu", "numpy model"))
