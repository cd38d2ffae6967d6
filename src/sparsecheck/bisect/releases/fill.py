"""`sparsecheck wheelhouse`: download what a bisect on a host with no network will need."""

from pathlib import Path

from packaging.version import Version
from rich.console import Console

from sparsecheck.bisect.releases.dependencies import bundles
from sparsecheck.bisect.releases.sources import Host, Index
from sparsecheck.bisect.releases.span import releases_between
from sparsecheck.reports.terminal import print_text
from sparsecheck.spec.errors import UnavailableError, invalid


def fill_wheelhouse(folder: Path, package: str, old: str, new: str, host: Host) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise invalid("the folder", str(folder), f"a writable one ({error.strerror})") from None
    console, index, fetched = Console(), Index(folder, host), 0
    for version in releases_between(index, package, old, new):
        try:
            likeliest, *_ = bundles(index, package, Version(version))
        except UnavailableError as error:
            print_text(console, f"{package} {version}: skipped: {error}", "yellow")
            continue
        fetched += 1
        missing = f"; no wheel for {', '.join(likeliest.missing)}" if likeliest.missing else ""
        print_text(console, f"{package} {version}: {len(likeliest.wheels)} wheels{missing}")
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    python = "{}.{}".format(*host.python)
    print_text(console, f"{folder} holds {size / 1e6:,.0f} MB, for Python {python}, {host.machine}")
    return 0 if fetched else 3
