"""For people with a training loop of their own."""

from dubito.optim.sgmcmc import SGMCMC, Temperatures
from dubito.optim.swag import SWAGCollector

__all__ = ["SGMCMC", "SWAGCollector", "Temperatures"]
