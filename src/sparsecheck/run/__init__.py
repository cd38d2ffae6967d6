"""Check a kernel in a worker, and record what comes of it."""
