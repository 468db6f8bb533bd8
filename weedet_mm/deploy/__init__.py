"""Exporting a checkpoint as a bundle, and running either on images and video."""
