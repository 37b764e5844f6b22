"""Joins networks, data and samplers: the problem, its density, and the posterior."""
