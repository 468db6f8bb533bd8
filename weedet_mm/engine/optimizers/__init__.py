"""Optimizers, their wrappers and constructors, and EMA."""
