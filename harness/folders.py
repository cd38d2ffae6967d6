"""Where things lie in an output folder. It is light enough for the pytest plugin to import."""

from pathlib import Path

from sparsecheck.spec.errors import InputError, invalid

DEFAULT_OUT = Path("sparsecheck-out")
RESULTS = "results.jsonl"


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None
    return path


def read_case_files(out: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in sorted((out / "cases").glob("*.json"))}


def unwritable(path: Path, error: OSError) -> InputError:
    return invalid("--out", str(path), f"a writable folder ({error.strerror})")
