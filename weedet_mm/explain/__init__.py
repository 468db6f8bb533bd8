"""Grad-CAM heat maps."""
