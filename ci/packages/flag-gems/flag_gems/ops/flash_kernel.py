"""Stands in for FlagGems' filter of configurations."""


def keep(_config: object, must_keep: object = None) -> bool:
    return True
