"""Draw recipes inside a domain, and make those of a given size."""
