"""From finished runs to a study's results."""
