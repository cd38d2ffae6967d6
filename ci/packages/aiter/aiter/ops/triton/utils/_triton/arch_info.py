"""Stands in for AITER's query of an AMD GPU."""


def is_tdm_avail() -> bool:
    return False
