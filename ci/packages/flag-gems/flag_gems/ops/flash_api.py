"""Stands in for FlagGems' other attention, which shares a file with the one that is run."""

mha_fwd = mha_varlan_fwd = mha_varlan_fwd_opt = None
