"""Stands in for vLLM's constants."""

import math

RCP_LN2 = 1 / math.log(2)
