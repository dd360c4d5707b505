"""The parts of `FitHead`: its two solvers, and putting a solution in its layer."""
