"""The one default for all tables: a network, a prior, and a budget of steps."""

import itertools
from dataclasses import dataclass

from dubito.methods import MAP, MCLMC, Ensemble, Method
from dubito.priors import Normal
from dubito.tables.encoding import Encoding

FOLDS = 4

#: For each effort: its share of the steps, and their energy variance. That is far above MCLMC's
#: own default: such steps are biased, but they move further and predict better.
_EFFORTS = {"quick": (0.25, 0.1), "normal": (1.0, 0.1), "thorough": (4.0, 0.01)}
_LEARNING_RATE = 0.01
_DRAWS = 400


@dataclass(frozen=True)
class Recipe:
    """Steps are set by rows, weights and effort, never by the clock, so that runs repeat.

    Attributes:
        method: None for the two-part run of MCLMC that `on_folds` and `on_all_rows` describe.
        steps: Of each chain, over both parts.
        epochs: Of each chain's warm start.
    """

    hidden: tuple[int, ...]
    prior: dict[str, Normal]
    method: Method | None
    chains: int
    steps: int
    epochs: int
    energy_variance: float

    @classmethod
    def choose(cls, rows: int, encoding: Encoding, method: str, effort: str) -> "Recipe":
        hidden = (32, 32) if rows >= 20_000 or encoding.outcome.width > 4 else (16, 16)
        widths = [encoding.width, *hidden, encoding.outcome.width]
        work = rows * sum((a + 1) * b for a, b in itertools.pairwise(widths))
        step_share, energy_variance = _EFFORTS[effort]
        # So time grows a little faster than the root of a gradient's cost.
        steps = round(step_share * min(16_000, max(2000, 11_000 * (work / 5e5) ** -0.4)))
        trained = MAP(learning_rate=_LEARNING_RATE)
        return cls(
            hidden=hidden,
            # However many columns there are, a unit's input varies as much as with 16.
            prior={
                "0.weight": Normal(precision=max(1, len(encoding.features) / 16)),
                "*": Normal(),
            },
            method={"mclmc": None, "map": trained, "ensemble": Ensemble(trained)}[method],
            # On few rows, one chain alone is overconfident about its fold; two are not.
            chains=2 * FOLDS if rows < 5000 else FOLDS,
            steps=steps,
            # Many rows pin the weights down sharply, and Adam gets there sooner than a sampler.
            epochs=min(3 * steps, max(1500, min(12_000, rows))),
            energy_variance=energy_variance,
        )

    @property
    def on_folds(self) -> MCLMC:
        return self._part(warmup=0.2, sampling=0.3, epochs=self.epochs)

    @property
    def on_all_rows(self) -> MCLMC:
        return self._part(warmup=0.1, sampling=0.4, epochs=0)

    @property
    def summary(self) -> str:
        if self.method is None:
            return f"MCLMC, {self.chains} chains of about {round(self.steps, -2):,} steps"
        return f"{type(self.method).__name__}, stopped early"

    def _part(self, *, warmup: float, sampling: float, epochs: int) -> MCLMC:
        draws = _DRAWS // self.chains
        return MCLMC(
            chains=self.chains,
            draws=draws,
            thin=max(1, round(sampling * self.steps / draws)),
            warmup=max(100, round(warmup * self.steps)),
            epochs=epochs,
            learning_rate=_LEARNING_RATE,
            energy_variance=self.energy_variance,
        )
