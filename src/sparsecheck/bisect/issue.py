"""The answer as Markdown, ready to paste into an upstream issue."""

import bisect
import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from sparsecheck.bisect.generated import code_diff, generated_code
from sparsecheck.bisect.history import History
from sparsecheck.bisect.observation import Observation
from sparsecheck.bisect.search import Edge, edges
from sparsecheck.bisect.subjects import Command, Replay
from sparsecheck.bisect.workspace import Workspace, fingerprint
from sparsecheck.files.case_file import format_case
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.reports import markdown
from sparsecheck.run.environment import describe_environment

_DIFF_LENGTH = 20_000  # GitHub takes 65,536 characters in an issue
_CASE_LENGTH = 4000


@dataclass(frozen=True)
class Issue:
    history: History
    subject: Replay | Command
    workspace: Workspace

    def write(self, out: Path) -> tuple[Path, str]:
        """The Markdown file and its text. What belongs attached to it lies beside it."""
        versions, package = self.history.versions, self.workspace.setup.package
        name = f"{package}-{versions[0]}-to-{versions[-1]}-{fingerprint(self.subject)}"
        folder = out / "bisect" / name
        folder.mkdir(parents=True, exist_ok=True)
        parts = [*self._range(), *self._environment(), *self._reproducer(folder)]
        for edge in edges(self.history.marks):
            parts += self._diff(edge, folder)
        text = "\n\n".join(filter(None, parts)) + "\n"
        (folder / "issue.md").write_text(text, encoding="utf-8", errors="backslashreplace")
        return folder / "issue.md", text

    @property
    def _bad_release(self) -> str:
        """The one at the first edge, which is what a maintainer would install."""
        edge = edges(self.history.marks)[0]
        return self.history.versions[edge.after if edge.is_break else edge.before]

    @property
    def _failure(self) -> Observation:
        return self.history.seen[self._bad_release]

    def _range(self) -> Iterator[str]:
        history, failure = self.history, self._failure
        changes = (
            f"{'breaks' if edge.is_break else 'works again'} in "
            + " or ".join(history.suspects(edge))
            for edge in edges(history.marks)
        )
        what = "The command"
        if isinstance(self.subject, Replay):
            kernel = markdown.code(self.subject.saved.kernel.name)
            what = f"{kernel} ({markdown.text(failure.symptom)})"
        yield f"## {self.workspace.setup.package}: {what} {', '.join(changes)}"
        tried = (version for version in history.versions if version in history.seen)
        rows = [(v, str(history.mark(v)), history.evidence(v)) for v in tried]
        yield markdown.table(("Release", "Verdict", "Evidence"), rows)
        yield history.certainty()
        yield f"On {self._bad_release}:"
        causes = [f"matches: {cause}" for cause in failure.causes[:1]]
        yield markdown.block("\n".join([failure.detail, *causes]))

    def _environment(self) -> Iterator[str]:
        failure = self._failure
        swapped = {pin.partition("==")[0] for pin in failure.pins}
        facts: Mapping[str, str] = {"ran on": failure.ran_on, **describe_environment()}
        yield "### Environment"
        rows = [(key, value) for key, value in facts.items() if value and key not in swapped]
        yield markdown.table(("", "Version"), rows)

    def _reproducer(self, folder: Path) -> Iterator[str]:
        failure, setup = self._failure, self.workspace.setup
        install = shlex.join(["pip", "install", *failure.pins])
        yield "### Reproducer"
        if isinstance(self.subject, Command):
            yield markdown.block(f"{install}\n{self.subject.text}", "sh")
            return
        saved = self.subject.saved
        case = format_case(saved)
        (folder / "case.json").write_text(case, encoding="utf-8")
        commands = [
            install,
            "sparsecheck replay case.json" + " --compile-only" * setup.compile_only,
        ]
        if failure.script and not setup.compile_only:
            (folder / "reproduce.py").write_text(failure.script, encoding="utf-8")
            commands.append("python reproduce.py  # the same, as a script that holds its data")
        yield f"{markdown.text(describe_recipe(saved.recipe))}."
        yield markdown.block("\n".join(commands), "sh")
        if len(case) <= _CASE_LENGTH:
            yield markdown.folded("case.json", markdown.block(json.dumps(json.loads(case)), "json"))

    def _diff(self, edge: Edge, folder: Path) -> Iterator[str]:
        old, new = (self.history.versions[position] for position in (edge.before, edge.after))
        before, after = (
            generated_code(self.workspace.kernels(self.subject, v)) for v in (old, new)
        )
        yield f"### Generated code, {old} to {new}"
        if not (before and after):
            without = " or ".join(v for v, code in ((old, before), (new, after)) if not code)
            yield f"No kernel was compiled under {without}."
        elif lines := code_diff(before, after, (old, new)):
            name = f"{old}-to-{new}.diff"
            (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
            shown = lines[: bisect.bisect(list(accumulate(map(len, lines))), _DIFF_LENGTH)]
            title = (
                name if shown == lines else f"The start of {name}, which has {len(lines):,} lines"
            )
            yield markdown.folded(title, markdown.block("\n".join(shown), "diff"))
        else:
            yield "It is the same, so the change lies in the headers, the flags or the run time."
