"""Assigners and prior generators."""
