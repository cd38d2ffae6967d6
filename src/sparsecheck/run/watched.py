"""What one process saw of a watched function, as `runs.jsonl` records it."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Watched:
    process: str  # tells the records of one run apart
    rank: int | None = None
    ranks: int = 1
    calls: int = 0
    judged: int = 0
    in_part: int = 0  # of those, on some of their sequences, heads or rows
    not_judged: Counter[str] = field(default_factory=Counter)  # calls, by the reason
    seconds: float = 0.0  # that the block took
    spent: float = 0.0  # of those, on watching
    is_finished: bool = False


def watched_lines(processes: list[Watched]) -> list[tuple[str, str]]:
    """Labels and texts, which every form of report shows."""
    if not processes:
        return []
    calls, judged, in_part, seconds, spent = (
        sum(getattr(process, name) for process in processes)
        for name in ("calls", "judged", "in_part", "seconds", "spent")
    )
    part = f", {in_part:,} of them in part" if in_part else ""
    ranks = {process.rank for process in processes} - {None}
    where = f" on {len(ranks):,} ranks" if len(ranks) > 1 else ""
    cost = f"that took {spent:,.1f} of {seconds:,.1f} s"
    reasons = sum((process.not_judged for process in processes), Counter[str]())
    return [
        ("watched", f"{judged:,} of {calls:,} calls were judged{where}{part}; {cost}"),
        *(("not judged", f"{times:,} × {reason}") for reason, times in reasons.most_common()),
    ]
