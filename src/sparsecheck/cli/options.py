"""The flags that commands share, and how their text becomes settings."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparsecheck.spec.errors import invalid, require_choice, require_integer

if TYPE_CHECKING:
    from sparsecheck.recipes.kernel import KernelRef
    from sparsecheck.run.session import Settings


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


_LEAST_TIME = 5  # seconds; starting and reporting take about half of that
KERNEL = "torch, triton, tilelang, another from `list`, path.py:name or module:name."
OUT = option("DIR", "Receives results and case files. Earlier contents stay.")

Like = Annotated[
    str | None, option("PRESET", "Call a plain function so: nsa, sdpa or another from `list`.")
]
DomainKeys = Annotated[list[str] | None, option("KEY=VALUE", "Set a domain key: group=16,32.")]
ConventionKeys = Annotated[list[str] | None, option("KEY=VALUE", "Declare one: lse_base=2.")]
Ops = Annotated[
    list[str] | None, option("NAME", "One from `list`, or all. Default: nsa, or an adapter's own.")
]
Device = Annotated[str | None, option("cpu|cuda", "Default: the GPU if there is one.")]
Budget = Annotated[float, option("SECONDS", "Random search after the plan, without compiling.")]
Seed = Annotated[int, option("N", "Another seed draws other cases.")]
Timeout = Annotated[float | None, option("SECONDS", "For one launch. Default: 60, CPU 300.")]
CompileTimeout = Annotated[
    float | None, option("SECONDS", "For a first launch. Default: 120, or 1800 in a compiler.")
]
OtherKernel = Annotated[str, typer.Argument(help=f"{KERNEL} Default: the case file's.")]
CompileOnly = Annotated[bool, flag("--compile-only", "Only compile, for sm_90a. Needs no GPU.")]
ProfileName = Annotated[
    str | None, option("smoke|ci|nightly", "Fixed counts of cases, in place of --budget.")
]
Old = Annotated[str, option("VERSION", "The older release, or: installed.")]
New = Annotated[str, option("VERSION", "The newer release, or: latest.")]
Package = Annotated[str, option("NAME", "Whose releases: tilelang, triton or fla-core.")]


def read_ops(ops: list[str] | None) -> list[str]:
    from sparsecheck.spec.operators import OPERATORS

    words = [word.strip().lower() for text in ops or () for word in text.split(",")]
    for word in words:
        require_choice("--op", word, (*OPERATORS, "all"))
    return list(dict.fromkeys(words))


def for_each_op(ref: "KernelRef", ops: list[str] | None) -> list["KernelRef"]:
    """`all` stands for those that the kernel has."""
    from sparsecheck.recipes.catalogue import BUILT_IN

    names = read_ops(ops)
    if "all" in names:
        names = list(BUILT_IN[ref.name].sources) if ref.name in BUILT_IN else []
    return [replace(ref, op=name) for name in names] or [ref]


def chosen_profile(context: typer.Context, profile: str | None) -> str | None:
    """A --budget that is typed beats a profile from the config."""
    budget, named = (context.get_parameter_source(name) for name in ("budget", "profile"))
    is_typed = [source is not None and source.name == "COMMANDLINE" for source in (budget, named)]
    return None if is_typed == [True, False] else profile


def read_settings(
    ops: list[str] | None,
    device: str | None,
    budget: float,
    seed: int,
    timeout: float | None,
    compile_timeout: float | None,
    profile: str | None = None,
) -> "Settings":
    from sparsecheck.run.session import Settings
    from sparsecheck.spec.profiles import read_profile

    read_ops(ops)
    if device is not None:
        require_choice("--device", device.lower(), ("cpu", "cuda"))
    if not 0 <= budget < float("inf"):
        raise invalid("--budget", budget, "seconds, from 0")
    if seed < 0:
        raise invalid("--seed", seed, "an integer of at least 0")
    for flag, seconds in (("--timeout", timeout), ("--compile-timeout", compile_timeout)):
        if seconds is not None and not 0 < seconds <= 10**6:
            raise invalid(flag, seconds, "seconds, above 0 and at most 1000000")
    counts = read_profile(profile) if profile else None
    return Settings(
        device and device.lower(), budget, seed, timeout, compile_timeout, profile=counts
    )


def read_deadline(began: float, max_time: float | None) -> float | None:
    """When checking must stop, on the monotonic clock, for the reports to be written in time."""
    if max_time is None:
        return None
    if not _LEAST_TIME <= max_time <= 10**8:
        raise invalid("--max-time", max_time, f"seconds, from {_LEAST_TIME}")
    return began + max_time - (_LEAST_TIME / 2 + max_time / 40)


def read_package(name: str) -> str:
    from packaging.utils import InvalidName, canonicalize_name

    try:
        package = canonicalize_name(name.strip(), validate=True)
    except InvalidName:
        raise invalid("--package", name, "a package's name, such as tilelang") from None
    return {"fla": "fla-core"}.get(package, package)


def read_jobs(jobs: int | None) -> int | None:
    return None if jobs is None else require_integer("--jobs", jobs, 1)
