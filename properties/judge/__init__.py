"""The pass rule: a result against its truth, under one style of rounding."""
