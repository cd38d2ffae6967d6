"""NSA's selected attention."""

from sparsecheck.spec.operators.base import Operator

OPERATORS = {"nsa": Operator("NSA's selected attention: a list of key blocks for each token")}
