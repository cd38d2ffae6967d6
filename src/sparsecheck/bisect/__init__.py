"""Name the release in which a failure came or went."""
