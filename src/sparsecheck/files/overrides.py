"""A kernel with its KEY=VALUE overrides, as both the flags and the config give them."""

from typing import TYPE_CHECKING, Any

from sparsecheck.spec.errors import invalid

if TYPE_CHECKING:  # --help reads the config too, and must not wait for numpy
    from sparsecheck.recipes.kernel import KernelRef


def read_reference(
    name: str,
    like: str | None,
    domain: list[str] | None,
    conventions: list[str] | None,
    config: dict[str, Any] | None = None,
) -> "KernelRef":
    """A key on the command line replaces that key of the `config`, and leaves the others."""
    from sparsecheck.recipes.domain import read_choices
    from sparsecheck.recipes.kernel import KernelRef, split_backward
    from sparsecheck.spec.conventions import Conventions

    config = config or {}
    like = like or config.get("like")
    ref = KernelRef(
        name,
        like and like.strip().lower(),
        _pairs("domain", config.get("domain")) | _pairs("--domain", domain),
        _pairs("convention", config.get("convention")) | _pairs("--convention", conventions),
    )
    # A mistake should not have to wait for a kernel to be imported.
    for choices in split_backward(ref.domain)[1:]:
        read_choices(choices)
    Conventions().override(ref.conventions)
    return ref


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    """A key that is given twice gets both values."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise invalid(flag, text, "KEY=VALUE")
        key = key.strip()
        key = key if key.startswith("knob.") else key.lower().replace("-", "_")
        pairs[key] = f"{pairs[key]},{value}" if key in pairs else value
    return pairs
