"""This package serves people who have a training loop of their own."""

from dubito.optim.ivon import IVON
from dubito.optim.sgmcmc import SGMCMC, Temperatures
from dubito.optim.swag import SWAGCollector

__all__ = ["IVON", "SGMCMC", "SWAGCollector", "Temperatures"]
