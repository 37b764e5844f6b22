"""Every method in the registry, in settings quick enough for the tests that all must pass.

A new method needs no entry here. It is tested with its defaults, or with `SHORT_CHAINS` if it is a
`ChainMethod`. Add an entry to `QUICK` only to make it faster, or to test a variant.
"""

from problems import BRIEF

import dubito as db
from dubito.methods.base import all_methods
from dubito.methods.chains import ChainMethod

SHORT_CHAINS = {"chains": 2, "draws": 8, "warmup": 20, "epochs": 2, "learning_rate": 0.01}
QUICK = [
    BRIEF,
    db.HMC(**SHORT_CHAINS, steps=4),
    db.NUTS(**SHORT_CHAINS, max_depth=3),
    db.EllipticalSlice(**SHORT_CHAINS, thin=1),
    db.SMC(draws=16, moves=1),
    db.SGMCMC(chains=2, draws=8, thin=4, redraw=False),
    db.SGMCMC(chains=1, draws=8, epochs=10, momentum=0, cyclical=False),
    *(db.VI(family=family, epochs=20, draws=8, kl_weight=1) for family in ("diag", "full", "flow")),
    db.IVON(epochs=20, draws=8),
    db.Laplace(),
    db.Laplace(weights="last_layer", closed_form=True, widening=0.2),
    db.SWAG(epochs=4, learning_rate=0.01, draws=4),
    db.MCDropout(),
    db.Ensemble(db.VI(epochs=5, draws=4, kl_weight=1), members=2, redraw=False),
]


def class_name(method):
    return type(method).__name__


def unlisted_classes(listed):
    """Return the registered classes of which `listed` holds no instance."""
    covered = {type(method) for method in listed}
    return [cls for cls in all_methods() if cls not in covered]


def unlisted_methods(listed):
    """Return a method of each such class by name, with its defaults but for short chains."""
    return {
        cls.__name__: cls(**SHORT_CHAINS) if issubclass(cls, ChainMethod) else cls()
        for cls in unlisted_classes(listed)
    }


def unlisted_samplers(listed):
    """Return each such `ChainMethod` by name, with its defaults, which must reach a closed form."""
    return {cls.__name__: cls() for cls in unlisted_classes(listed) if issubclass(cls, ChainMethod)}


EVERY = [*QUICK, *unlisted_methods(QUICK).values()]
