"""Finding the images that show the same scene, by content and by name."""
