"""Train, val and test splits that share no scene, and leak checks."""
