"""A kernel's limits as text that is ready to paste."""

from collections.abc import Sequence

from sparsecheck.properties.planning.narrowing import Limit
from sparsecheck.recipes.kernel import BACKWARD
from sparsecheck.recipes.key import format_options


def spelled(limit: Limit) -> str:
    if not limit.key:
        return "the backward never ran"
    subject = "the backward" if limit.of_backward else "it"
    return f"{subject} ran only with {limit.key}={format_options(limit.values)}"


def flags_for(limits: Sequence[Limit]) -> str:
    return " ".join(f"--domain {key}={values}" for key, values in _choices(limits).items())


def declaration(limits: Sequence[Limit], is_adapter: bool) -> str:
    """For `@sparsecheck.adapter`, or else for the `check_kernel` fixture."""
    choices = _choices(limits)
    if not is_adapter or not choices:
        return f"domain={choices!r}" if choices else ""
    forward = [f"{key}={text!r}" for key, text in choices.items() if not key.startswith(BACKWARD)]
    backward = [f"{key.partition('.')[2]}={text!r}" for key, text in choices.items() if "." in key]
    parts = [f"Domain(..., {', '.join(forward)})"] if forward else []
    if BACKWARD in choices or backward:
        parts.append(
            "backward=False" if BACKWARD in choices else f"backward=Domain({', '.join(backward)})"
        )
    return ", ".join(parts)


def _choices(limits: Sequence[Limit]) -> dict[str, str]:
    """A later limit of a key lies inside an earlier one."""
    has_backward = all(limit.key for limit in limits)
    choices = {
        f"{BACKWARD}." * limit.of_backward + limit.key: format_options(limit.values)
        for limit in limits
        if has_backward or not limit.of_backward
    }
    return choices if has_backward else choices | {BACKWARD: "false"}
