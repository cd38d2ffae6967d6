"""Hypothesis strategies, the pass rule, and the search that joins them."""
