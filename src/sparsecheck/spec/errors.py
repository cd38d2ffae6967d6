"""Errors that sparsecheck raises on purpose, and the checks behind most of them."""

import difflib
import numbers
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200
_SHORT.maxlist = _SHORT.maxtuple = 12


class InputError(ValueError):
    """A case, domain, adapter or file is malformed. It is never a finding about a kernel."""


class ShapeError(InputError):
    """A kernel's result has the wrong shape."""


class UnavailableError(RuntimeError):
    """A kernel cannot run on this machine. The message says why."""


def invalid(
    field: str, value: object, expected: str, kind: type[InputError] = InputError
) -> InputError:
    return kind(f"{field} is {_SHORT.repr(value)}; expected {expected}")


def one_of(options: Iterable[object], given: object) -> str:
    """List the options, and name the one nearest to a misspelling."""
    names = [str(option) for option in options]
    nearest = difflib.get_close_matches(str(given), names, n=1)
    hint = f" (did you mean {nearest[0]}?)" if nearest else ""
    return f"one of {', '.join(names)}{hint}"


def require_choice(field: str, value: Any, options: Collection[object]) -> None:
    if not any(value == option for option in options):
        raise invalid(field, value, one_of(options, value))


def require_integer(field: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise invalid(field, value, f"an integer of at least {minimum}")
    return int(value)


def require_flag(field: str, value: object) -> None:
    if not isinstance(value, bool):
        raise invalid(field, value, "true or false")


def require_positive(field: str, value: Any) -> float:
    if not (_is_number(value) and 0 < value < float("inf")):
        raise invalid(field, value, "a finite number above 0")
    return float(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def require_scale(value: Any) -> float:
    if not _is_number(value) or not 0 < abs(value) < float("inf"):
        raise invalid("scale", value, "a finite, non-zero number")
    return float(value)
