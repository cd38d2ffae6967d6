"""Stands in for LightLLM's queries of a GPU. Callers choose the number of programs themselves."""

get_device_sm_count = calcu_kernel_best_vsm_count = None
