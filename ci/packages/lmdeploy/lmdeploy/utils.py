"""Stands in for LMDeploy's logging."""

import logging

get_logger = logging.getLogger
