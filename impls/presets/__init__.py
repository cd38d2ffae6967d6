"""How a case becomes a call of a function with a known signature, ours among them."""
