"""The vocabulary: cases, recipes, domains, results and verdicts. Needs numpy only."""
