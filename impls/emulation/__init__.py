"""Running GPU kernels, ours and other people's, on a machine without a GPU."""
