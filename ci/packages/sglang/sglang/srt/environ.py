"""Stands in for SGLang's settings. Its attention kernels read them only on AMD's GPUs."""

envs = None
