"""Whether two forms are of one fault, where no model reproduces both.

Two faults need different paths through a kernel. One fault needs the same path in all its forms,
and only shows more, or otherwise, under some numbers.
"""

from sparsecheck.properties.diagnosis.conditions import SEVERAL_BLOCKS, Condition, Role
from sparsecheck.properties.diagnosis.forms import Form

_TANGLED = 2  # needs


def are_one_fault(old: Form, new: Form, is_strict: bool) -> bool:
    """If `is_strict`, the old one may be excused, and weaker signs do not count."""
    if old.core.manner == new.core.manner and " at " in old.core.error:
        return True  # the same words, from the same line
    if old.core.is_slight and new.core.is_slight and set(old.core.wrong) & set(new.core.wrong):
        return True  # whatever a loss of precision needs is a matter of degree
    if old.core.is_fatal and not is_strict:  # it seems to need whatever moves the allocations
        spoils = new.core.writes_astray and new.can_strike(old.core.trial.recipe)
        if spoils or new.core.is_fatal:
            return True
    details = {form.core.trial.verdict.detail.partition(" of shape")[0] for form in (old, new)}
    if old.core.writes_astray and len(details) == 1 and not is_strict:
        return True  # at the same end of a tensor of one dtype
    if not is_strict and (_is_by_chance(old, new) or _is_seen_by_a_property(old, new)):
        return True
    if old.core.manner != new.core.manner:
        return _take_one_path(old, new) and Role.FEATURE in _shared(old, new)
    if not is_strict and _have_a_trait_in_common(old, new):
        return True
    # Lists and lengths are two ways to several blocks, so beside another need that says little.
    vague = {SEVERAL_BLOCKS} if _shared_paths(old, new) else set()
    general, special = sorted((old, new), key=lambda form: len(form.needs - vague))
    if _goes_beyond(general, special, is_strict):
        return False
    if general.needs - vague <= special.needs:
        return _is_a_case_of(general, special, is_strict)
    return _are_two_ways_in(old, new, is_strict)


def _have_a_trait_in_common(one: Form, other: Form) -> bool:
    """Two faults seldom do. A model often misses some detail of a kernel's, so none is asked."""
    own, others = (
        {need.trait for need in _telling(form.needs) if need.role is not Role.NUMBERS}
        for form in (one, other)
    )
    return bool(own & others or one.core.narrow_places & other.core.narrow_places)


def _is_by_chance(one: Form, other: Form) -> bool:
    """A fault that strikes only some values seems to need whatever the case happened to have."""
    fewest, most = sorted(len(_telling(form.needs)) for form in (one, other))
    if one.core.trial.symptom != other.core.trial.symptom or not one.core.has_values:
        return False
    if most < _TANGLED or (not fewest and one.is_proven):
        return False
    return not (one.spares(other.core) or other.spares(one.core))


def _is_seen_by_a_property(one: Form, other: Form) -> bool:
    """A property launches a second case, which a fault may strike although it spared the first."""
    wrong, broken = sorted((one, other), key=lambda form: not form.core.has_values)
    return wrong.core.has_values and broken.core.trial.symptom.startswith("breaks")


def _goes_beyond(general: Form, special: Form, is_strict: bool) -> bool:
    """A model is exact on ordinary numbers. On extreme ones, it still knows what is finite."""
    is_refuted = general.is_refuted_by(special.core)
    is_exceeded = general.is_exceeded_by(special.core)
    if not is_strict:
        # One case may fit a model, or have its errors in few places, by chance. And a second
        # fault that needed no more than the first would have shown in the first one's case.
        is_telling = bool(general.is_proven or special.models) and general.needs != special.needs
        is_refuted &= is_telling
        is_exceeded &= is_telling or general.core.is_slight
    extremes = {need.name for need in special.needs - general.needs if need.role is Role.NUMBERS}
    has_one_symptom = general.core.trial.symptom == special.core.trial.symptom
    if not extremes or (is_strict and has_one_symptom):  # another must be listed itself
        return is_refuted or is_exceeded
    is_infinite = special.core.trial.symptom.startswith("non-finite")
    return is_refuted and is_infinite and "dead_memory" not in extremes


def _is_a_case_of(general: Form, special: Form, is_strict: bool) -> bool:
    if general.core.trial.symptom == special.core.trial.symptom:
        return not (is_strict and general.spares_what_fails_in(special.core))
    is_finite = special.core.trial.symptom.startswith("wrong")
    if is_finite and set(special.core.wrong) <= set(general.core.wrong):
        return True  # it shows in fewer of the same tensors
    more = special.needs - general.needs
    has_feature = any(need.role is Role.FEATURE for need in general.needs)
    return has_feature or not more or not all(need.is_a_path for need in more)


def _are_two_ways_in(one: Form, other: Form, is_strict: bool) -> bool:
    """Each needs something that the other does not, as a row can be empty for several reasons."""
    has_one_symptom = one.core.trial.symptom == other.core.trial.symptom
    if one.core.narrow_places & other.core.narrow_places:
        return True
    if is_strict:
        return has_one_symptom and _take_one_path(one, other) and bool(one.needs & other.needs)
    return has_one_symptom and (_take_one_path(one, other) or Role.NUMBERS in _shared(one, other))


def _take_one_path(one: Form, other: Form) -> bool:
    return not any(need.is_a_path for need in one.needs ^ other.needs)


def _telling(needs: frozenset[Condition]) -> set[Condition]:
    """Without those that nearly any fault has."""
    return {need for need in needs if need.name not in (SEVERAL_BLOCKS.name, "gradients")}


def _shared_paths(one: Form, other: Form) -> set[Condition]:
    return {need for need in _telling(one.needs & other.needs) if need.is_a_path}


def _shared(one: Form, other: Form) -> set[Role]:
    return {need.role for need in one.needs & other.needs}
