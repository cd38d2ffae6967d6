"""Stands in for SGLang's exchanges between GPUs."""

_blockwise_barrier = _local_ld_128 = _multimem_st_128 = _sync_threads = None
