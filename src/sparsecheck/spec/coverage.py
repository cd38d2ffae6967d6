"""What a check has covered of its plan. A pass needs all of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sparsecheck.spec.verdict import Status, gravest

PARTIAL, KNOWN = "partial", "known"


@dataclass(frozen=True)
class Coverage:
    plan: str = ""  # equal for all shares of one plan
    share: tuple[int, int] = (1, 1)
    profile: str = ""
    forward: str = ""  # the domain that a pass holds for
    backward: str | None = None  # the keys in which it is narrower; None if there is none
    has_gradients: bool = True  # the operator has any
    gaps: tuple[str, ...] = ()  # why a part of the plan was not judged
    unreached: tuple[str, ...] = ()  # that part
    narrower: str = ""  # flags that declare the domain in which the kernel ran
    declaration: str = ""  # the same in Python
    real_size: str = ""  # what came of the plan's longest case

    @property
    def is_whole(self) -> bool:
        return not self.gaps

    @property
    def qualified_pass(self) -> str:
        notes = ["smoke"] * (self.profile == "smoke")
        notes += ["forward only"] * (self.has_gradients and self.backward is None)
        notes += ["this shard"] * (self.share[1] > 1)
        return f"pass ({', '.join(notes)})" if notes else "pass"

    def lines(self, verdict: str) -> list[tuple[str, str]]:
        """Labels and texts, which every form of report shows."""
        if verdict not in (Status.PASS, PARTIAL):  # a finding says enough, but for the limits
            return [("declare", self.narrower)] * bool(self.narrower)
        if verdict == PARTIAL:
            lines = [("why", gap) for gap in self.gaps]
            lines += [("not reached", "; ".join(self.unreached))] * bool(self.unreached)
            lines += [("declare", self.narrower)] * bool(self.narrower)
            return lines + [("or in Python", self.declaration)] * bool(self.declaration)
        lines = [("holds for" if self.plan else "no plan, in", self.forward)]
        if self.has_gradients:
            lines.append(
                ("backward", "none" if self.backward is None else self.backward or "the same")
            )
        return lines + [("real size", self.real_size)] * bool(self.real_size)


def kernel_verdict(
    failures: list[Status], has_known: bool, statuses: Counter[Status], is_whole: bool
) -> str:
    """`failures` are those of its unexpected findings, and `statuses` those of all its cases."""
    if failures:
        return gravest(failures)
    if +statuses and not has_known and not any(status.is_judged for status in +statuses):
        return Status.REFUSED if statuses[Status.REFUSED] else Status.NOT_RUN
    return PARTIAL if not is_whole else KNOWN if has_known else Status.PASS


def exit_status_of(verdicts: Iterable[str]) -> int:
    """Without a finding. A kernel that cannot run here at all does not count against the others."""
    given = set(verdicts) - {Status.NOT_RUN}
    return 0 if given and given <= {Status.PASS, KNOWN} else 3
