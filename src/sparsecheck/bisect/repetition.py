"""Repeat a try until its failure rate is measured, or until enough launches have been clean."""

import time
from collections.abc import Callable

from sparsecheck.bisect.observation import Observation

_ENOUGH_FAILURES = 10
_STEADY_AFTER = 3
_USUAL_TRIES, _USUAL_SECONDS = 20, 30.0
_MOST_TRIES = 200


def survey(attempt: Callable[[], Observation], least_launches: int = 1) -> Observation:
    """While no rate is known. A pass is tried again for as long as that is cheap."""
    deadline, seen = time.monotonic() + _USUAL_SECONDS, attempt()
    for tries in range(1, max(_MOST_TRIES, least_launches)):
        if seen.skipped or seen.symptom == "hang":
            break
        is_cheap = tries < _USUAL_TRIES and time.monotonic() < deadline
        wants_more = is_cheap
        if seen.failures:
            is_doubtful = tries < _STEADY_AFTER or not seen.rate.is_steady
            wants_more = seen.failures < _ENOUGH_FAILURES and (is_cheap or is_doubtful)
        if not wants_more and seen.launches >= least_launches:
            break
        seen = seen.then(attempt())
    return seen


def until_failure(attempt: Callable[[], Observation], launches: int) -> Observation:
    seen = attempt()
    while seen.launches < launches and not (seen.symptom or seen.skipped):
        seen = seen.then(attempt())
    return seen
