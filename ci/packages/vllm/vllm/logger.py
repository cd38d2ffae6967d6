"""Stands in for vLLM's logging."""

import logging


class _Logger(logging.Logger):
    debug_once = logging.Logger.debug


def init_logger(name: str) -> logging.Logger:
    return _Logger(name)
