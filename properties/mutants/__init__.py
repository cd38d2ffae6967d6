"""Seeded faults, and the score of the checker and its peers on them."""
