"""Pose recipes to a kernel: one, a quota, or as many as the time allows. Shrink those that fail."""
