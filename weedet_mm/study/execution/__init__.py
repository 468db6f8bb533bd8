"""Running a study's experiments in worker processes."""
