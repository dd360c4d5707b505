"""The Gabor prior: its formula, sampler, density and joint distribution."""
