"""Stands in for LightLLM's tuned tile sizes. Callers choose them themselves."""

MlaDecodeAttentionKernelConfig = None
