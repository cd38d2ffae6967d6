"""Several output folders as one. One that is named twice, or merged again, counts once."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from sparsecheck.reports.reading import read_lines, text_lines
from sparsecheck.run.folders import FINDINGS, RESULTS, RUNS, end_cut_line, make_folder, rank_folders
from sparsecheck.spec.errors import invalid

Parsed = TypeVar("Parsed")


def results_file(source: Path) -> Path:
    """A source is an output folder, or a results file under any name."""
    file = source if source.is_file() else source / RESULTS
    if not file.is_file():
        raise invalid("the folder", str(source), f"one that holds {RESULTS}")
    return file


def with_ranks(source: Path) -> list[Path]:
    """A folder stands for those of its ranks too, and need hold nothing else."""
    ranks = rank_folders(source)
    return [source, *ranks] if (source / RESULTS).is_file() or not ranks else ranks


def gather_ranks(out: Path, started: str) -> None:
    """Add what the ranks of one run wrote to the folder above theirs."""
    for name in (RESULTS, FINDINGS, RUNS):
        lines = (text for rank in rank_folders(out) for _, text in text_lines(rank / name))
        with (out / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{x}\n" for x in lines if started in x)
    copy_case_files(rank_folders(out), out)


def merged_lines(
    files: Iterable[Path], parse: Callable[[Any], Parsed], warnings: list[str]
) -> Iterator[tuple[str, Parsed]]:
    """Equal lines in one file are separate results: each counts as often as any file has it."""
    most: Counter[int] = Counter()
    for file in files:
        here: Counter[int] = Counter()
        for text, parsed in read_lines(file, parse, warnings):
            key = hash(text)
            here[key] += 1
            if here[key] > most[key]:
                most[key] += 1
                yield text, parsed


class Additions:
    """The lines that a file lacks, held back until all sources have been read."""

    def __init__(self, target: Path, spool: IO[str]) -> None:
        self._target, self._spool = target, spool
        self._present = Counter(hash(text) for _, text in text_lines(target))

    def offer(self, text: str) -> None:
        if self._present[hash(text)]:
            self._present[hash(text)] -= 1
        else:
            self._spool.write(text + "\n")

    def append(self) -> None:
        if self._spool.tell():
            self._spool.seek(0)
            end_cut_line(self._target)
            with self._target.open("a", encoding="utf-8") as file:
                shutil.copyfileobj(self._spool, file)


def copy_case_files(sources: Iterable[Path], out: Path) -> None:
    for file in (file for source in sources for file in (source / "cases").glob("[!.]*")):
        if file.is_file() and not (out / "cases" / file.name).exists():
            shutil.copyfile(file, make_folder(out / "cases") / file.name)
