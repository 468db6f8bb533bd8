"""Studies: a grid of runs, the statistics over them, and their report."""
