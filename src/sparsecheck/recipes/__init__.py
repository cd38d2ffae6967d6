"""A case in a few words, the domains that such recipes lie in, and how each becomes tensors."""
