"""Stands in for vLLM's compiling ahead of time."""

WarmupChoices = None
