"""From a study file to resolved experiments."""
