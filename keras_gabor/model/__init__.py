"""Priors on whole models: finding the layers, reading the data, and setting the weights."""
