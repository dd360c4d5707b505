"""Steps that fit priors to a model and its data, and their solvers."""
