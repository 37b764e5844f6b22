"""The parts of the Laplace approximation."""
