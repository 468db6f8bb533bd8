"""Loading a config, validating its settings and resolving the derived ones."""
