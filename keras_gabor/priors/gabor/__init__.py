"""The Gabor prior: its formula, sampler, density, fit and joint distribution."""
