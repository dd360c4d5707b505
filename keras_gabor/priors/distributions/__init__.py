"""TFP distributions as priors, and how they are saved."""
