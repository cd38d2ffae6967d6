"""What a study of the compiler's options came to, in words."""

from collections.abc import Iterator

from sparsecheck.bisect.generated import code_diff
from sparsecheck.bisect.passes.change import Changes, spelled
from sparsecheck.bisect.passes.journal import FLAG_LINES
from sparsecheck.bisect.passes.search import Effect
from sparsecheck.bisect.passes.study import Study

_MOST_NAMED = 4
VERDICTS = {
    Effect.CURES: "cures it",
    Effect.STILL_FAILS: "no cure",
    Effect.FAILS_OTHERWISE: "no cure",
    Effect.DOES_NOT_COMPILE: "does not compile",
    Effect.UNKNOWN: "unknown",
}


def label(changes: Changes) -> str:
    return spelled(changes) if len(changes) <= _MOST_NAMED else f"{len(changes)} changes together"


def diffs(study: Study) -> dict[Changes, list[str]]:
    """For each cure. The shortest change to the code comes first, since it says most."""
    builds = {cure: build for cure in study.cures.sets if (build := study.outcomes[cure].build)}
    lines = {
        cure: code_diff(study.unchanged.code, build.code, (study.version, spelled(cure)))
        for cure, build in builds.items()
    }
    return dict(sorted(lines.items(), key=lambda item: (_only_flags(item[1]), len(item[1]))))


def _only_flags(diff: list[str]) -> bool:
    changed = [line[1:] for line in diff[2:] if line.startswith(("+", "-"))]
    return bool(changed) and all(line.startswith(FLAG_LINES) for line in changed)


def answers(study: Study) -> Iterator[str]:
    for cure, lines in diffs(study).items():
        added, removed = (sum(line.startswith(sign) for line in lines[2:]) for sign in "+-")
        places = " and ".join(dict.fromkeys(change.kind for change in cure))
        extent = "only the flags change" if _only_flags(lines) else f"+{added:,} -{removed:,} lines"
        yield f"cured by: {spelled(cure)} ({places}; {extent})"


def summary(study: Study) -> str:
    singles = [outcome.effect for changes, outcome in study.outcomes.items() if len(changes) == 1]
    same = "the compiler's error" if study.unchanged.errors else "the generated code"
    sentences = [
        f"Of {len(singles)} single changes, {singles.count(Effect.NONE)} left {same} as it was.",
        _conclusion(study),
        f"{unknown} could not be judged." if (unknown := _unknown(study)) else "",
        study.history.certainty("cure") if study.cures.sets else "",
    ]
    return " ".join(filter(None, sentences))


def _conclusion(study: Study) -> str:
    sets, tried_pairs = study.cures
    if not sets:
        pairs = ", or any pair of those with an effect" if tried_pairs else ""
        return f"None cures it, nor do the harmless ones together{pairs}."
    if len(sets[0]) == 1:
        return "One cures it." if len(sets) == 1 else f"Each of {len(sets)} cures it alone."
    if len(sets[0]) == 2:
        return "None cures it alone: it takes two."
    return f"None cures it alone. These {len(sets[0])} do together, and none can be left out."


def _unknown(study: Study) -> int:
    return sum(outcome.effect is Effect.UNKNOWN for outcome in study.outcomes.values())
