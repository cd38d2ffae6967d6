"""The processes that kernels run in, and the GPUs and compile caches that they share."""
