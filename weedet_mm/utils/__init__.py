"""File, text and thread utilities. They import neither torch nor NumPy."""
