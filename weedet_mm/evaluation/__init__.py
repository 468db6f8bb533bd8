"""Detection metrics, spraying metrics and model complexity."""
