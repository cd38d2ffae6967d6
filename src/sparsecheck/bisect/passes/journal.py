"""What a process compiled: written there as it happens, and read here after it has ended.

The compilers' own caches will not do. A kernel may turn them off, and they do not hold the flags,
which are all that an option such as fast math changes.
"""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sparsecheck.bisect.generated import joined
from sparsecheck.bisect.passes.change import Change, Changes, read_changes

_ASSEMBLERS = "nvcc", "ptxas"
FLAG_LINES = tuple(f"// {name}" for name in _ASSEMBLERS)  # how they start in the code of a build
_PASSING_DETAIL = re.compile(r"\S*/\S*|0x[0-9a-f]+|\[\d\d:\d\d:\d\d\]")  # paths, addresses, times


@dataclass
class Compile:
    source: str = ""  # for the device
    flags: str = ""
    host: str = ""  # how it is launched
    error: str = "the compiler's process died"
    changes: list[Change] = field(default_factory=list)  # that its compiler offers
    defaults: list[Change] = field(default_factory=list)  # said to be in force already


_running: ContextVar[Compile | None] = ContextVar("compile", default=None)


@contextmanager
def written_down(folder: str) -> Iterator[Compile]:
    """Nothing is written without a `folder`."""
    entry, name = Compile(), f"{uuid.uuid4()}.json"

    def write() -> None:
        if folder:
            Path(folder, f"{name}.partial").write_text(json.dumps(asdict(entry)))
            Path(folder, f"{name}.partial").replace(Path(folder, name))

    write()
    token = _running.set(entry)
    try:
        yield entry
        entry.error = ""
    except Exception as error:
        entry.error = _gist(error)
        raise
    finally:
        _running.reset(token)
        write()


def note_assembler(event: str, details: tuple[Any, ...]) -> None:
    """An audit hook. It gets the source even if that then does not compile."""
    if event != "subprocess.Popen" or not (entry := _running.get()):
        return
    program, *words = map(str, details[1])
    sources = [Path(word) for word in words if word.endswith((".cu", ".ptx"))]
    if sources and Path(program).name.startswith(_ASSEMBLERS):
        entry.flags = " ".join([Path(program).name, *(word for word in words if "/" not in word)])
        with suppress(OSError):
            entry.source = sources[0].read_text(errors="replace")


def _gist(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    telling = next((line for line in lines if re.search(r"\berror\b.*: *\S", line)), lines[-1])
    return " ".join(f"{type(error).__name__}: {_PASSING_DETAIL.sub('', telling)}".split())[:200]


@dataclass(frozen=True)
class Build:
    """All of one process's compiles. Equal builds behave alike."""

    code: str  # for the device, under the flags that it was assembled with
    hosts: frozenset[str]
    errors: frozenset[str]
    compiles: int
    changes: Changes = field(compare=False)
    defaults: Changes = field(compare=False)

    @classmethod
    def read(cls, folder: Path) -> "Build":
        entries = [json.loads(file.read_text()) for file in folder.glob("*.json")]
        flags = sorted({f"// {entry['flags']}" for entry in entries if entry["flags"]})
        changes, defaults = (
            {change for entry in entries for change in read_changes(entry[key])}
            for key in ("changes", "defaults")
        )
        return cls(
            "\n".join([*flags, joined(entry["source"] for entry in entries)]).strip(),
            frozenset(entry["host"] for entry in entries),
            frozenset(entry["error"] for entry in entries) - {""},
            len(entries),
            tuple(sorted(changes)),
            tuple(sorted(defaults - changes)),
        )
