"""`sparsecheck bench`: the speed of the harness and of our kernels, each beside its peer."""
