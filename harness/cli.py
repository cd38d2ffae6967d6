"""The command line. It imports the rest only once a command runs, so that --help is quick."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparsecheck.spec.errors import InputError, UnavailableError, invalid, require_choice

if TYPE_CHECKING:
    from sparsecheck.session import Settings
    from sparsecheck.spec.kernel import KernelRef

app = typer.Typer(
    help="Differential testing for block-sparse attention kernels.",
    epilog="Exit status: 0 all passed, 1 a finding, 2 bad usage or input, 3 nothing was checked.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


_KERNEL = "torch, triton, tilelang, fla, path.py:name or module:name."
Like = Annotated[str | None, _option("PRESET", "Call a plain function as this preset does: nsa.")]
DomainKeys = Annotated[list[str] | None, _option("KEY=VALUE", "Set a domain key: group=16,32.")]
ConventionKeys = Annotated[list[str] | None, _option("KEY=VALUE", "Declare one: lse_base=2.")]
Ops = Annotated[list[str] | None, _option("NAME", "The operator to check: nsa.")]
Device = Annotated[str | None, _option("cpu|cuda", "Default: the GPU if there is one.")]
Budget = Annotated[float, _option("SECONDS", "Search time for each kernel, without compiling.")]
Seed = Annotated[int, _option("N", "Another seed draws other cases.")]
Timeout = Annotated[float | None, _option("SECONDS", "For one launch. Default: 60, CPU 300.")]
CompileTimeout = Annotated[float, _option("SECONDS", "For a signature's first launch.")]
_OUT = _option("DIR", "Receives results.jsonl and cases/. Earlier contents stay.")


@app.command()
def check(
    kernels: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KERNEL]...", help=f"{_KERNEL} Default: the first three."),
    ] = None,
    like: Like = None,
    domain: DomainKeys = None,
    convention: ConventionKeys = None,
    op: Ops = None,
    device: Device = None,
    budget: Budget = 30.0,
    seed: Seed = 0,
    timeout: Timeout = None,
    compile_timeout: CompileTimeout = 120.0,
    out: Annotated[Path, _OUT] = Path("sparsecheck-out"),
    known_failures: Annotated[Path | None, _option("FILE", "Findings to expect, as TOML.")] = None,
    large: Annotated[bool, _flag("--large", "Also pass 2^31 elements and 65,535 heads.")] = False,
    beyond_domain: Annotated[
        bool, _flag("--beyond-domain", "Ask instead whether unsupported input is refused.")
    ] = False,
) -> None:
    """Check kernels against the float64 oracle on generated cases."""
    from sparsecheck import commands
    from sparsecheck.spec.catalogue import DEFAULT_KERNELS
    from sparsecheck.spec.known_failures import read_known_failures

    with _clear_errors():
        names = dict.fromkeys(kernels or DEFAULT_KERNELS)
        refs = [_reference(name, like, domain, convention) for name in names]
        settings = _settings(op, device, budget, seed, timeout, compile_timeout)
        known = read_known_failures(known_failures) if known_failures else ()
        command = commands.beyond_domain if beyond_domain else commands.check
        raise typer.Exit(command(refs, replace(settings, known=known, large=large), out))


@app.command()
def replay(
    case_file: Annotated[Path, typer.Argument(help="A file from cases/.")],
    kernel: Annotated[str, typer.Argument(help=f"{_KERNEL} Default: the file's.")] = "",
    like: Like = None,
    domain: DomainKeys = None,
    convention: ConventionKeys = None,
    op: Ops = None,
    device: Device = None,
    budget: Budget = 30.0,
    seed: Seed = 0,
    timeout: Timeout = None,
    compile_timeout: CompileTimeout = 120.0,
    out: Annotated[Path | None, _OUT] = None,
    sanitize: Annotated[bool, _flag("--sanitize", "Run it under compute-sanitizer.")] = False,
) -> None:
    """Run one saved case again."""
    from sparsecheck import commands

    with _clear_errors():
        changes = _reference(kernel, like, domain, convention)
        settings = _settings(op, device, budget, seed, timeout, compile_timeout)
        raise typer.Exit(commands.replay(case_file, changes, settings, out, sanitized=sanitize))


@app.command()
def mutants(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...", help="Starts of names, or model, wrapper, triton, tilelang."
        ),
    ] = None,
    device: Device = None,
    budget: Annotated[float, _option("SECONDS", "Search time for each mutant.")] = 120.0,
    seed: Seed = 0,
) -> None:
    """Score the checker, and three common rules, on seeded faults."""
    from sparsecheck.scoreboard import run_mutants

    with _clear_errors():
        raise typer.Exit(run_mutants(names or [], _settings(None, device, budget, seed, None, 300)))


@app.command("list")
def list_names() -> None:
    """Show the built-in kernels, the domain keys and the conventions."""
    from sparsecheck import commands

    raise typer.Exit(commands.list_names())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # findings hold ±, × and σ
    app(prog_name="sparsecheck")


@contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except UnavailableError as error:
        print(f"not run: {error}", file=sys.stderr)
        raise typer.Exit(3) from None


def _reference(
    name: str, like: str | None, domain: list[str] | None, conventions: list[str] | None
) -> "KernelRef":
    from sparsecheck.spec.conventions import Conventions
    from sparsecheck.spec.domain import Domain, override
    from sparsecheck.spec.kernel import KernelRef

    preset = like and like.lower()
    ref = KernelRef(name, preset, _pairs("--domain", domain), _pairs("--convention", conventions))
    # A mistake should not have to wait for a kernel to be imported.
    override(Domain(), ref.domain)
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


def _settings(
    ops: list[str] | None,
    device: str | None,
    budget: float,
    seed: int,
    timeout: float | None,
    compile_timeout: float,
) -> "Settings":
    from sparsecheck.session import Settings
    from sparsecheck.spec.case import OPS

    for op in ops or ():
        require_choice("--op", op.lower(), OPS)
    if device is not None:
        require_choice("--device", device.lower(), ("cpu", "cuda"))
    if not 0 <= budget < float("inf"):
        raise invalid("--budget", budget, "seconds, from 0")
    if seed < 0:
        raise invalid("--seed", seed, "an integer of at least 0")
    for flag, seconds in (("--timeout", timeout), ("--compile-timeout", compile_timeout)):
        if seconds is not None and not 0 < seconds <= 10**6:
            raise invalid(flag, seconds, "seconds, above 0 and at most 1000000")
    return Settings(device and device.lower(), budget, seed, timeout, compile_timeout)
