"""One module per annotation format, each with its reader and its writer."""
