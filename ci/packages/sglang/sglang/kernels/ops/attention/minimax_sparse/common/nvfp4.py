"""Stands in for SGLang's 4-bit cache, of which its kernels' files name only a type."""


class Nvfp4Cache:
    pass
