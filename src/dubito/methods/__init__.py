"""The methods: one file each."""

from dubito.methods.dropout import MCDropout
from dubito.methods.elliptical import EllipticalSlice
from dubito.methods.ensemble import Ensemble
from dubito.methods.hamiltonian import HMC, NUTS
from dubito.methods.laplace import Laplace
from dubito.methods.map import MAP
from dubito.methods.mclmc import MCLMC
from dubito.methods.method import Method
from dubito.methods.sgmcmc import SGMCMC
from dubito.methods.smc import SMC
from dubito.methods.subspace import Subspace
from dubito.methods.swag import SWA, SWAG
from dubito.methods.vi import VI

__all__ = [
    "HMC",
    "MAP",
    "MCLMC",
    "NUTS",
    "SGMCMC",
    "SMC",
    "SWA",
    "SWAG",
    "VI",
    "EllipticalSlice",
    "Ensemble",
    "Laplace",
    "MCDropout",
    "Method",
    "Subspace",
]
