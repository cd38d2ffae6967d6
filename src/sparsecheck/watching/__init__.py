"""Judge the calls that a live model makes of one function."""
