"""The methods: one file each."""

from dubito.methods.dropout import MCDropout
from dubito.methods.ensemble import Ensemble
from dubito.methods.laplace import Laplace
from dubito.methods.map import MAP
from dubito.methods.mclmc import MCLMC
from dubito.methods.method import Method
from dubito.methods.swag import SWA, SWAG

__all__ = ["MAP", "MCLMC", "SWA", "SWAG", "Ensemble", "Laplace", "MCDropout", "Method"]
