"""Examples, targets and weights, as `fit` takes them."""
