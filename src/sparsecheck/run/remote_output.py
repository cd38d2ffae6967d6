"""Carry a remote worker's results to the output folder, which is on another machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from sparsecheck.run.results import OutputFolder


class Parcel(TypedDict):
    lines: list[tuple[str, str]]  # each with the name of its file
    files: dict[str, str]  # by name, inside cases/


class RemoteFolder(OutputFolder):
    """Writes nothing. Its paths are those that the files will have once they are delivered."""

    def __init__(self, path: Path, seed: int, started: str, earlier: Mapping[str, bytes]) -> None:
        super().__init__(path, seed, started, earlier)
        self._parcel = Parcel(lines=[], files={})

    def take_parcel(self) -> Parcel | None:
        parcel, self._parcel = self._parcel, Parcel(lines=[], files={})
        return parcel if parcel["lines"] or parcel["files"] else None

    def append(self, name: str, line: str) -> None:
        self._parcel["lines"].append((name, line))

    def write(self, name: str, text: str) -> Path:
        self._parcel["files"][name] = text
        return self.cases / name

    def read(self, case_file: Path) -> str:
        return self._parcel["files"][case_file.name]

    def discard(self, case_file: Path) -> None:
        self._parcel["files"].pop(case_file.name, None)

    def _prepare(self) -> None:
        pass


def deliver(parcel: Parcel, folder: OutputFolder) -> None:
    for name, text in parcel["files"].items():
        folder.write(Path(name).name, text)
    for name, line in parcel["lines"]:
        folder.append(Path(name).name, line)
