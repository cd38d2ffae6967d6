"""What the oracle needs for an operator beyond attention over selected blocks.

A module may have TRUTHS, which evaluate a case, and SIGHTS, which say what its queries see.
"""
