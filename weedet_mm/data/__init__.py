"""From annotation files on disk to `ImageRecord`s and their splits, without torch."""
