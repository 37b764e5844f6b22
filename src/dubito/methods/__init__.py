"""The methods: one file each."""

from dubito.methods.ensemble import Ensemble
from dubito.methods.laplace import Laplace
from dubito.methods.map import MAP
from dubito.methods.mclmc import MCLMC
from dubito.methods.method import Method

__all__ = ["MAP", "MCLMC", "Ensemble", "Laplace", "Method"]
