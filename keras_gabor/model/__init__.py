"""Calls that act on a whole model."""
