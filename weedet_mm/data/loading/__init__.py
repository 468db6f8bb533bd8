"""Finding, matching and validating a dataset's images and annotations."""
