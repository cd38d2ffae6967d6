"""The `bench` command."""

from collections.abc import Callable
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Column, Table

from sparsecheck.bench import checking, contexts, judging, kernels, live_model, waiting
from sparsecheck.bench.figures import Figure
from sparsecheck.reports.terminal import plain, print_text
from sparsecheck.run.environment import describe_environment
from sparsecheck.spec.errors import UnavailableError, require_choice

PARTS: dict[str, Callable[[], list[Figure]]] = {
    "help": waiting.help_text,
    "assertion": judging.assertion,
    "oracle": judging.oracle,
    "finding": waiting.first_finding,
    "throughput": checking.default_check,
    "long": contexts.long_contexts,
    "nsa": partial(kernels.on_a_gpu, kernels.selected_attention),
    "mask2d": partial(kernels.on_a_gpu, kernels.masked_attention),
    "decode": partial(kernels.on_a_gpu, kernels.sparse_decoding),
    "mla": partial(kernels.on_a_gpu, kernels.latent_attention),
    "watch": live_model.watched_training,
    "ci": waiting.ci_profile,
}
_GROUPS = {"kernels": ("nsa", "mask2d", "decode")}
NAMES = *PARTS, *_GROUPS


def run_bench(names: list[str]) -> int:
    """A missed goal is a figure like any other. Only a wrong result is a finding."""
    given = [name.strip().lower() for name in names or PARTS]
    for name in given:
        require_choice("the part", name, NAMES)
    chosen = dict.fromkeys(part for name in given for part in _GROUPS.get(name, [name]))
    console, figures = Console(), []
    print_text(console, ", ".join(map(" ".join, describe_environment().items())), "dim")
    for name in chosen:
        try:
            with console.status(name):
                measured = PARTS[name]()
        except UnavailableError as error:
            print_text(console, f"\n{name}: not run: {error}", "yellow")
            continue
        console.print("", _table(name, measured))
        figures += measured
    if any(figure.is_wrong for figure in figures):
        return 1
    return 0 if figures else 3


def _table(part: str, figures: list[Figure]) -> Table:
    columns = (Column(name, overflow="fold") for name in (part, "ours", "peer", "goal", ""))
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    marks = {True: plain("reached", "green"), False: plain("missed", "yellow"), None: plain("")}
    for figure in figures:
        mark = plain("wrong", "bold red") if figure.is_wrong else marks[figure.reached]
        table.add_row(*map(plain, (figure.measure, figure.ours, figure.peer, figure.goal)), mark)
    return table
