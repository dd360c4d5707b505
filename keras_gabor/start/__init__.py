"""A start for a whole model: priors, and steps that fit them to its data."""
