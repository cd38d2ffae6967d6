"""Results as a page, as Markdown and as JUnit XML. Each results line is read once, and dropped."""
