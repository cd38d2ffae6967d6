"""Stands in for LightLLM's logging."""

import logging

init_logger = logging.getLogger
