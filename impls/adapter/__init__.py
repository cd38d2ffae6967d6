"""Hand a case to any kernel, guard its memory, and read what it returns."""
