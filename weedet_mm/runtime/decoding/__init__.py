"""The parts of image decoding that depend on the file format."""
