"""The steps of a start, one to a file."""
