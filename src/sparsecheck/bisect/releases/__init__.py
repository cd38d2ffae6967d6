"""Any release of a package, installed apart from the user's environment."""
