"""Curvature of the negative log-likelihood, and linearised networks."""
