"""The checkpoint format, and building or initializing a model from stored weights."""
