# This is the one list of what `dubito` exports. `as` tells type checkers that a name is public.
from . import decisions as decisions
from . import exact as exact
from . import geometry as geometry
from . import likelihoods as likelihoods
from . import optim as optim
from . import plots as plots
from . import priors as priors
from . import sklearn as sklearn
from . import studies as studies
from .calibration import calibrate as calibrate
from .checks import Check as Check
from .comparison.networks import compare as compare
from .comparison.ranking import Comparison as Comparison
from .data.shards import Shard as Shard
from .errors import FitError as FitError
from .errors import InputError as InputError
from .errors import TrustWarning as TrustWarning
from .evaluation import evaluate as evaluate
from .exporting.exported import Exported as Exported
from .exporting.exported import export as export
from .fitting import fit as fit
from .loading import load as load
from .methods.base import Method as Method
from .methods.dropout.method import MCDropout as MCDropout
from .methods.elliptical import EllipticalSlice as EllipticalSlice
from .methods.ensemble.method import Ensemble as Ensemble
from .methods.hamiltonian.method import HMC as HMC
from .methods.hamiltonian.method import NUTS as NUTS
from .methods.ivon import IVON as IVON
from .methods.laplace.method import Laplace as Laplace
from .methods.map import MAP as MAP
from .methods.mclmc.method import MCLMC as MCLMC
from .methods.sgmcmc.method import SGMCMC as SGMCMC
from .methods.smc import SMC as SMC
from .methods.subspace.method import Subspace as Subspace
from .methods.swag.method import SWA as SWA
from .methods.swag.method import SWAG as SWAG
from .methods.vi.method import VI as VI
from .posterior.base import Posterior as Posterior
from .predictive import Predictive as Predictive
from .reporting.page import report as report
from .tables.fitting import fit_table as fit_table
from .tables.posterior import TablePosterior as TablePosterior

__all__: list[str]
__version__: str
