"""The suspects that every case so far bears out."""

import itertools
import time
from collections.abc import Iterable, Iterator

from sparsecheck.properties.diagnosis.key_loops import KEY_LOOPS, with_any_diagonal
from sparsecheck.properties.diagnosis.observations import Observation
from sparsecheck.properties.diagnosis.suspects import (
    OWN_SPLITS,
    Suspect,
    common_suspects,
    suspects_for,
)
from sparsecheck.properties.faults import Cause, Fault

_SECONDS = 30.0  # for all suspects on one case
_WITH_A_SECOND = 3  # suspects that are tried beside each common fault


class Lineup:
    """A suspect may be contradicted in a tensor, as long as it owes that one no explanation.

    So a fault in the kernel for dk and dv is matched by a model that would strike dq too.
    """

    def __init__(
        self, failure: Observation, suspects: Iterable[Suspect], hidden: Iterable[Observation] = ()
    ) -> None:
        """`hidden` are failures that a suspect must explain, but for a fault's side effects."""
        self._failure, self.owed, self._wrong = failure, failure.owed, failure.wrong
        reproducing = filter(failure.is_reproduced_by, _in_time(suspects))
        self._misses = {suspect: failure.contradicts(suspect) for suspect in reproducing}
        self._seconds: list[Fault] = []
        for seen in hidden:
            self._misses = self._after(seen.lenient)

    @property
    def suspects(self) -> list[Suspect]:
        return list(self._misses)

    @property
    def has_rivals(self) -> bool:
        return len({suspect.claim for suspect in self._misses}) > 1

    def hear(self, seen: Observation, *, may_be_another: bool = False) -> bool:
        """False if the case is set aside, because it shows only side effects or another fault."""
        is_strict = not (self._failure.is_lenient and seen.evidence)
        misses, owed = self._after(seen) if is_strict else {}, self.owed | seen.owed
        if not misses and seen.evidence and (excused := self._after(seen.lenient)):
            misses = {s: names for s, names in excused.items() if seen.lenient.is_reproduced_by(s)}
            if not misses:
                return False
        if not misses and seen.evidence:
            # A second fault adds errors. It does not excuse a suspect where the kernel is right.
            claims = {s.claim: s for s in self._misses if seen.fails_wherever(s, self.owed)}
            if claims and (may_be_another or self._shows_another(seen, [*claims.values()])):
                return False
        self._misses, self.owed, self._wrong = misses, owed, self._wrong | seen.wrong
        return True

    def _after(self, seen: Observation) -> dict[Suspect, frozenset[str]]:
        misses = {s: self._misses[s] | self._missed(seen, s) for s in _in_time(self._misses)}
        return {s: names for s, names in misses.items() if not names & (self.owed | seen.owed)}

    def _missed(self, seen: Observation, suspect: Suspect) -> frozenset[str]:
        """A kernel keeps its tiles with its sizes, and its count of splits with its shapes."""
        if suspect.splits and _shapes(seen) != _shapes(self._failure):
            return _fewest(seen.contradicts(suspect._replace(splits=n)) for n in OWN_SPLITS)
        if suspect.cause.any_tile and _sizes(seen) != _sizes(self._failure):
            return _fewest(map(seen.contradicts, suspects_for(suspect.cause)))
        if suspect.path in KEY_LOOPS and _sizes(seen) != _sizes(self._failure):
            loops = with_any_diagonal(suspect.path)
            return _fewest(seen.contradicts(suspect._replace(path=loop)) for loop in loops)
        return seen.contradicts(suspect)

    def _shows_another(self, seen: Observation, suspects: list[Suspect]) -> bool:
        if self._failure.is_finite and not seen.is_finite:
            return True
        common = dict.fromkeys(suspect.fault for suspect in common_suspects())
        for second in itertools.chain(self._seconds, common):
            if any(_change_one_value(suspect.fault, second) for suspect in suspects):
                continue
            if self._is_idle(self._failure, second) and not self._is_idle(seen, second):
                both = (
                    s._replace(fault=s.fault.joined_by(second)) for s in suspects[:_WITH_A_SECOND]
                )
                if any(map(seen.is_reproduced_by, both)):
                    self._seconds.insert(0, second)
                    return True
        return False

    @staticmethod
    def _is_idle(seen: Observation, fault: Fault) -> bool:
        predictions = seen.predictions
        tensors = predictions.of(Suspect(fault))
        return bool(tensors and not predictions.tell_apart(tensors, predictions.right))

    def causes(self, suspects: Iterable[Suspect]) -> tuple[Cause, ...]:
        """Of those among the suspects that miss in the fewest tensors."""
        misses = {suspect: self._misses[suspect] for suspect in suspects}
        least = min(map(len, misses.values()), default=0)
        causes: dict[object, Cause] = {}
        for suspect, names in misses.items():
            if len(names) == least:
                causes.setdefault(suspect.claim, self._placed(suspect.cause, names))
        return tuple(causes.values())

    def _placed(self, cause: Cause, misses: frozenset[str]) -> Cause:
        predictions = self._failure.predictions
        if predictions.case.has_gradients:  # a convention that the forward lacks is not intended
            cause = cause._replace(in_backward=True, advice="")
        if cause.path:
            cause = cause._replace(advice="")
        if misses - self._wrong:
            only = tuple(name for name in predictions.names if name in self._wrong - misses)
            cause = cause._replace(only=only, advice="")
        return cause


def _in_time(suspects: Iterable[Suspect]) -> Iterator[Suspect]:
    """One that is not reached is not proven."""
    deadline = time.monotonic() + _SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < deadline, suspects)


def _change_one_value(one: Fault, other: Fault) -> bool:
    """Such a pair is more likely one fault that neither models. A case holds many values."""
    return one.stage == other.stage != "case"


def _sizes(seen: Observation) -> tuple[int, ...]:
    """Packed sequences often have a launcher, and so tiles, of their own."""
    case, problem = seen.predictions.case, seen.predictions.case.problem
    sizes = problem.block_size, problem.head_dim, problem.value_dim, problem.group
    return *sizes, case.has_batch_axis


def _shapes(seen: Observation) -> tuple[object, ...]:
    case = seen.predictions.case
    lengths = case.problem.q_lens, case.problem.k_lens, case.capacity
    return *_sizes(seen), *lengths, case.problem.kv_heads, case.visited_blocks().width


def _fewest(misses: Iterable[frozenset[str]]) -> frozenset[str]:
    """Each costs a prediction, so it stops at the first that is empty."""
    seen = []
    for names in misses:
        seen.append(names)
        if not names:
            break
    return min(seen, key=len)
