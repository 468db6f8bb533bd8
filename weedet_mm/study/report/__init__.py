"""A study's tables, figures and HTML page, from its results. Loads no torch."""
