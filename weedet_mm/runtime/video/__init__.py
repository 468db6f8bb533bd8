"""Frames from video files, streams and cameras."""
