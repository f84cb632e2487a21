"""Data sets, the order in which they are read, and image files."""
