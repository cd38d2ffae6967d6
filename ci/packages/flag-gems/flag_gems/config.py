"""Stands in for FlagGems' settings."""

use_c_extension = False
