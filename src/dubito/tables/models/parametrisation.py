"""A sampler moves standardised weights and log scales, from which the model's weights follow.

Each family of coefficients has a scale, and so have the network's last weights: one for the
location, and one for the noise. With little evidence those two stay small, and the model is then
linear with constant noise.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dubito.network.additive import AdditiveNetwork
from dubito.priors import Normal
from dubito.tables.encoding import ClassOutcome, Encoding
from dubito.tables.encoding.design import INPUTS, INTERCEPT
from dubito.tables.linear import MixedModel
from dubito.tables.linear.noise import balanced
from dubito.tables.models.network import TableNetwork, Weights, biases
from dubito.tables.models.principal_axes import PrincipalAxes

#: The terms' log scales have this prior sd, around the linear model's estimates.
_TERM_SPREAD = 1.0
#: Up to so many rows, the last weights' log scales have a prior sd of 1. It then falls to the
#: floor, since with more rows the evidence asks for a narrower network than predicts best.
_FEW_ROWS, _MIN_SPREAD = 100, 0.05
#: Their prior means lie so many of those sds below 0, for the location and for the noise.
_LOCATION_SHRINKAGE, _NOISE_SHRINKAGE = 0.7, 1.2
#: A standardised number has slopes of a larger sd only where collinear inputs cancel each other.
_MAX_SLOPE_SD = 3.0
#: A prior of this precision holds a log scale still.
_HELD = 1e8


class Parametrisation:
    """A parametrisation covers the inputs that are relevant, and the coefficients that have rows.

    Args:
        linear: The linear model of all the rows that will be sampled.
        encoded: Those rows, as `training_inputs` gives them.
        rows: How many rows the table is worth.
        relevance: A factor for each of the network's inputs, where they are screened.
    """

    def __init__(
        self,
        encoding: Encoding,
        network: TableNetwork,
        layer_priors: dict[str, Normal],
        linear: MixedModel,
        encoded: Tensor,
        rows: float,
        relevance: Tensor | None = None,
    ) -> None:
        layout, self._encoding, self._is_screened = encoding.layout, encoding, relevance is not None
        relevance = torch.ones(encoding.width) if relevance is None else relevance
        self._layer_priors = layer_priors
        self._spread = min(1.0, max(_MIN_SPREAD, (_FEW_ROWS / rows) ** 2))
        self._inputs = relevance.nonzero()[:, 0]
        self._axes = PrincipalAxes.of(encoded[:, self._inputs], relevance[self._inputs])
        self._network = replace(network, widths=(self._axes.axes.shape[1], *network.widths[1:]))
        self._families = torch.from_numpy(layout.families)
        self._sds = torch.from_numpy(linear.sds).float()[self._families]
        # Slopes that cancel make a narrow valley, which shortens the steps of every weight. So they
        # get a unit scale and start from 0, and the exact line is left to the linear member.
        is_slope, is_number = (
            self._families == INPUTS,
            not isinstance(encoding.outcome, ClassOutcome),
        )
        self._is_cancelling = is_number and bool((self._sds[is_slope] > _MAX_SLOPE_SD).any())
        if self._is_cancelling:
            self._sds[is_slope] = 1
        if self._is_screened:
            sources = torch.from_numpy(layout.sources)
            shares = relevance / relevance.square().mean().sqrt()
            self._sds[: layout.dense] *= torch.where(sources >= 0, shares[sources].clamp_max(4), 1)
        self._is_informed = torch.from_numpy(linear.is_informed)
        is_sampled = self._is_informed & (self._sds > 0)
        self._sampled = (is_sampled & (self._families != INTERCEPT)).nonzero()[:, 0]
        self._dense = self._sampled[self._sampled < layout.dense]
        used = [is_sampled[b.place].view(b.labels, b.width).any(0) for b in layout.blocks]
        self._look_ups = torch.cat([torch.zeros(0, dtype=torch.bool), *used]).nonzero()[:, 0]
        self._locations = self._network.locations
        self._factors, self._scale_of = self._factors_and_scales()
        self._module = self._built(0)

    def prior(self, *, is_held: bool) -> dict[str, Normal]:
        """Return the prior. A mode needs its scales held, since it would raise them without end."""
        spreads = {"terms.layer_scales": self._spread, "terms.family_scales": _TERM_SPREAD}
        scales = {n: Normal(precision=_HELD if is_held else s**-2) for n, s in spreads.items()}
        coefficients = {"terms.coefficients": Normal()} if len(self._sampled) else {}
        layers = {f"layers.{name}": prior for name, prior in self._layer_priors.items()}
        return scales | coefficients | layers

    def inputs(self, encoded: Tensor) -> Tensor:
        """Return the columns of encoded rows that the sampled module takes."""
        width, layout = self._encoding.width, self._encoding.layout
        indices = width + layout.dense + self._look_ups
        columns = torch.cat([width + self._dense, indices, indices + layout.look_ups])
        turned, count = self._network.widths[0], len(self._look_ups)
        inputs, step = (
            encoded.new_empty(len(encoded), turned + len(columns)),
            self._encoding.rows_per_piece,
        )
        for piece, given in zip(inputs.split(step), encoded.split(step), strict=True):
            piece[:, :turned] = self._axes(given[:, self._inputs])
            piece[:, turned:] = given[:, columns]
        if count:
            places = torch.zeros(len(self._families))
            places[self._sampled] = torch.arange(float(len(self._sampled)))
            inputs[:, -2 * count : -count] = places[inputs[:, -2 * count : -count].long()]
        return inputs

    @torch.no_grad()
    def start(self, linear: MixedModel, seed: int) -> AdditiveNetwork:
        """Return a module that predicts nearly as this linear model, or a draw of it, does."""
        module, mean = self._built(seed), torch.from_numpy(linear.mean).float()
        if len(self._look_ups):
            mean = torch.from_numpy(linear.draw(1, np.random.default_rng(seed))[0][0])
        if self._is_screened or self._is_cancelling:
            mean = mean * (self._families != INPUTS)[:, None]
        module.terms["coefficients"].copy_(mean[self._sampled] / self._sds[self._sampled, None])
        noise_sd = 1.0 if self._is_cancelling else max(linear.noise_sd, 0.1)
        noise = biases(self._encoding, torch.tensor([noise_sd]))
        *_, last = module.layers.parameters()
        last.copy_(self._locations.added(last + noise[0], mean[0]))
        return module

    def rewound(self, trained: Tensor, starts: Tensor) -> Tensor:
        """Return trained parameters, with the labels' effects and the noise as they started.

        At the mode, many effects fit their few rows by heart, and the noise shrinks to nothing.
        """
        if not len(self._look_ups):
            return trained
        module, size = self._module, len(self._factors)
        is_reset = torch.zeros(trained.shape[1], dtype=torch.bool)
        is_reset[:size] = self._scale_of == 2
        is_reset[module.layer_weights + len(self._dense) * self._locations.width : size] = True
        outcome = self._encoding.outcome
        if not isinstance(outcome, ClassOutcome):
            is_reset[
                module.layer_weights - outcome.width + outcome.components : module.layer_weights
            ] = True
        return torch.where(is_reset.to(trained.device), starts, trained)

    def weights(self, parameters: Tensor, rng: np.random.Generator) -> Weights:
        """Return the stored weights. Those that no row informs come from their prior."""
        module, draws, count = self._module, len(parameters), self._locations.width
        layers, sampled = module.weights(parameters).tensor_split([module.layer_weights], 1)
        coefficients = torch.zeros(draws, len(self._families), count)
        coefficients[:, self._sampled] = sampled.view(draws, -1, count)
        free = (~self._is_informed).nonzero()[:, 0]
        noise = torch.from_numpy(balanced(len(free) * count, draws, rng).T.copy()).float()
        sds = self._sds[free] * module.scales(parameters)[:, self._family_scales[free]]
        coefficients[:, free] = sds[..., None] * noise.view(draws, len(free), count)
        turned, units = self._network.widths[:2]
        first, bias, later = layers.tensor_split([units * turned, units * (turned + 1)], 1)
        prior_draws = first.new_zeros(draws, units, len(self._inputs))
        if turned < len(self._inputs):
            noise = torch.from_numpy(rng.standard_normal(prior_draws.shape, np.float32))
            prior_draws = noise * self._layer_priors["0.weight"].precision ** -0.5
        wide = first.new_zeros(draws, units, self._encoding.width)
        wide[:, :, self._inputs], bias = self._axes.layer(
            first.unflatten(1, (units, -1)), bias, prior_draws
        )
        return Weights(torch.cat([wide.flatten(1), bias, later], 1), coefficients)

    @property
    def _family_scales(self) -> Tensor:
        """Return each coefficient's log scale, counted from 1, after the two of the layers."""
        return self._families + 2

    def _factors_and_scales(self) -> tuple[Tensor, Tensor]:
        layers = self._network.layers(0)
        factors = [torch.ones_like(parameter) for parameter in layers.parameters()]
        scale_of = [torch.zeros_like(factor, dtype=torch.long) for factor in factors]
        outcome = self._encoding.outcome
        means = outcome.width if isinstance(outcome, ClassOutcome) else outcome.components
        factors[-2][:means] = math.exp(-_LOCATION_SHRINKAGE * self._spread)
        factors[-2][means:] = math.exp(-_NOISE_SHRINKAGE * self._spread)
        scale_of[-2][:means], scale_of[-2][means:] = 1, 2
        repeats = self._locations.width
        factors.append(self._sds[self._sampled].repeat_interleave(repeats))
        scale_of.append(self._family_scales[self._sampled].repeat_interleave(repeats))
        return _flat(factors), _flat(scale_of)

    def _built(self, seed: int) -> AdditiveNetwork:
        scales = {"layer_scales": 2, "family_scales": max(1, int(self._families.max()))}
        sizes = len(self._dense), len(self._look_ups)
        layers = self._network.layers(seed)
        return AdditiveNetwork(
            layers, self._locations, *sizes, self._factors, self._scale_of, scales
        )


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])
