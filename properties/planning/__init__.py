"""The fixed plan that a domain implies, and how much of it a run has judged."""
