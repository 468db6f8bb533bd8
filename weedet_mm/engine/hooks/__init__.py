"""One registered hook per module."""
