"""How much a CI run checks, and how it is divided between machines."""

import re
from typing import NamedTuple

from sparsecheck.spec.errors import invalid, require_choice


class Profile(NamedTuple):
    """Counts, not seconds: a run then draws the same cases on any number of workers."""

    name: str
    parts: int  # tests into which a kernel's check is split
    all_specialisations: bool  # or one for each part
    cases: dict[str, int]  # for each specialisation, by device
    stressed: int  # specialisations that also get a case that fills the GPU
    large: bool = False

    @property
    def has_plan(self) -> bool:
        return self.all_specialisations


PROFILES = {
    "smoke": Profile("smoke", 2, False, {"cuda": 20, "cpu": 3}, stressed=1),
    "ci": Profile("ci", 16, True, {"cuda": 150, "cpu": 8}, stressed=2),
    "nightly": Profile("nightly", 16, True, {"cuda": 900, "cpu": 48}, stressed=16, large=True),
}


def read_profile(name: str) -> Profile:
    require_choice("the profile", name.strip().lower(), PROFILES)
    return PROFILES[name.strip().lower()]


class Shard(NamedTuple):
    number: int = 1
    shards: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise invalid("--shard", text, "I/N with I from 1 to N, such as 2/4")
        return cls(int(match[1]), int(match[2]))

    def positions(self, total: int) -> range:
        return range(self.number - 1, total, self.shards)


WHOLE = Shard()
