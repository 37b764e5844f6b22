"""Make a neural network say how sure it is, and say whether to believe it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubito import decisions, exact, geometry, likelihoods, optim, plots, priors, studies
    from dubito.base.shards import Shard
    from dubito.calibration import calibrate
    from dubito.checks import Check
    from dubito.comparison import compare
    from dubito.errors import FitError, InputError, TrustWarning
    from dubito.evaluation import evaluate
    from dubito.exporting import Exported, export
    from dubito.fitting import fit
    from dubito.inference.posterior import Posterior
    from dubito.inference.ranking import Comparison
    from dubito.loading import load
    from dubito.methods import (
        HMC,
        MAP,
        MCLMC,
        NUTS,
        SGMCMC,
        SMC,
        SWA,
        SWAG,
        VI,
        EllipticalSlice,
        Ensemble,
        Laplace,
        MCDropout,
        Method,
        Subspace,
    )
    from dubito.predictive import Predictive
    from dubito.reporting import report
    from dubito.tables.posterior import TablePosterior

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
    "Check",
    "Comparison",
    "EllipticalSlice",
    "Ensemble",
    "Exported",
    "FitError",
    "InputError",
    "Laplace",
    "MCDropout",
    "Method",
    "Posterior",
    "Predictive",
    "Shard",
    "Subspace",
    "TablePosterior",
    "TrustWarning",
    "calibrate",
    "compare",
    "decisions",
    "evaluate",
    "exact",
    "export",
    "fit",
    "geometry",
    "likelihoods",
    "load",
    "optim",
    "plots",
    "priors",
    "report",
    "studies",
]

# Names are imported on first use, so that `dubito --help` answers without torch.
_HOMES = {
    **dict.fromkeys(("HMC", "MAP", "MCLMC", "NUTS", "SGMCMC", "SMC", "SWA", "SWAG"), "methods"),
    **dict.fromkeys(("VI", "EllipticalSlice", "Ensemble", "Laplace", "MCDropout"), "methods"),
    **dict.fromkeys(("Method", "Subspace"), "methods"),
    "Comparison": "inference.ranking",
    "Exported": "exporting",
    "TablePosterior": "tables.posterior",
    "Check": "checks",
    "FitError": "errors",
    "InputError": "errors",
    "Posterior": "inference.posterior",
    "Predictive": "predictive",
    "TrustWarning": "errors",
    "evaluate": "evaluation",
    "calibrate": "calibration",
    "compare": "comparison",
    "report": "reporting",
    "export": "exporting",
    "Shard": "base.shards",
    "fit": "fitting",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"dubito.{_HOMES[name]}"), name)
    if name in (*__all__, "sklearn"):
        return import_module(f"dubito.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("dubito")
    raise AttributeError(f"module 'dubito' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
