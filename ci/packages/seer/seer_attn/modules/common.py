"""Stands in for the models' helpers. Only the reference in `oracle_sparse.py` calls one."""

repeat_kv = None
