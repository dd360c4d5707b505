"""Distributions over one layer's weights. They know nothing of models."""
