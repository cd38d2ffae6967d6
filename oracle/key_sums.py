"""dk and dv of one KV head, and their errors. Every tile that sees a key has a share in them."""

from typing import NamedTuple

from sparsecheck.oracle.rounding import accumulation_growth, sigmas_of
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.portable import add_at, namespace, zeros_beside
from sparsecheck.spec.precision import Precision

Tensors = dict[str, Floats]


class Shares(NamedTuple):
    """A gradient's values, and then the fields of its `KeyShare`. Each is [tiles, m, ...]."""

    keys: Integers
    dk: tuple[Floats, ...]
    dv: tuple[Floats, ...]


class KeySums:
    def __init__(self, k: Floats, v: Floats) -> None:
        self._dk, self._dv = (
            (*zeros_beside(x, 3, *x.shape), zeros_beside(x, len(x), 1)) for x in (k, v)
        )

    def add(self, shares: Shares) -> None:
        keys = shares.keys.reshape(-1)
        for total, term in zip((*self._dk, *self._dv), (*shares.dk, *shares.dv), strict=True):
            add_at(total, keys, term.reshape(len(keys), total.shape[1]))

    def totals(
        self, readers: Floats, underflow: float, precision: Precision, v_in_k: bool
    ) -> tuple[Tensors, Tensors]:
        """Values and deviations [Tk, channels]. readers: [Tk]. It uses the sums up."""
        values, sigmas = {}, {}
        growth = (accumulation_growth(readers, precision) * (readers > 0))[:, None]
        for name, (total, variance, drift, underflows) in (("dk", self._dk), ("dv", self._dv)):
            variance += drift**2
            variance += precision.underflow**2 * underflows
            variance += (precision.roundoff * total) ** 2
            values[name], sigmas[name] = total, sigmas_of(variance, underflow, growth)
        if not v_in_k:
            return values, sigmas
        latent = slice(None), slice(values["dv"].shape[1])
        values["dk"][latent] += values["dv"]
        sigmas["dk"][latent] = namespace(readers).hypot(sigmas["dk"][latent], sigmas["dv"])
        return {"dkv": values["dk"]}, {"dkv": sigmas["dk"]}
