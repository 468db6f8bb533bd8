"""Matplotlib helpers. They do not import torch."""
