"""Where things lie in an output folder. It is light enough for the pytest plugin to import."""

import os
from pathlib import Path

from sparsecheck.spec.errors import InputError, invalid

DEFAULT_OUT, MERGED_OUT = Path("sparsecheck-out"), Path("sparsecheck-report")
RESULTS, FINDINGS, RUNS = "results.jsonl", "findings.jsonl", "runs.jsonl"
PAGE, SUMMARY, JUNIT = "report.html", "report.md", "junit.xml"


def rank_folder(out: Path, rank: int | None) -> Path:
    return out if rank is None else out / f"rank-{rank}"


def rank_folders(out: Path) -> list[Path]:
    return sorted(file.parent for file in out.glob(f"rank-*/{RESULTS}"))


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None
    return path


def write_whole(path: Path, text: str) -> Path:
    """Or not at all, if the process is killed."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    return partial.replace(path)


def append_line(path: Path, line: str) -> None:
    # Unbuffered, it is one write, which another process's cannot split.
    with path.open("ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def end_cut_line(path: Path) -> None:
    """A killed run may have left half a line, which must not swallow the next."""
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            file.write(b"" if file.read(1) == b"\n" else b"\n")


def read_case_files(out: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in sorted((out / "cases").glob("*.json"))}


def unwritable(path: Path, error: OSError) -> InputError:
    return invalid("--out", str(path), f"a writable folder ({error.strerror})")
