"""This module approximates the evidence, and finds the prior and noise that maximise it.

It follows MacKay (1992, https://doi.org/10.1162/neco.1992.4.3.448).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

#: More bins pool eigenvalues more finely, and make each step of the tuning slower.
_BINS = 4096
#: Where residuals vanish, so would the noise and then all spread. It stops at this γ per target.
_MAX_SHARE = 6
#: MacKay's updates are cheap, so they go on until the log precisions all but stop moving.
_MAX_UPDATES, _TOLERANCE = 500, 1e-8


class EigenvalueHistogram(NamedTuple):
    """A histogram holds the curvature's eigenvalues and how often each occurs, both `(bins,)`."""

    values: Tensor
    counts: Tensor

    @classmethod
    def of(cls, eigenvalues: Tensor) -> "EigenvalueHistogram":
        """Pool many eigenvalues in narrow logarithmic bins, which makes the tuning cheap."""
        values = eigenvalues.flatten()
        if len(values) <= _BINS:
            return cls(values.double().cpu(), torch.ones(len(values), dtype=torch.float64))
        sums, counts = torch.zeros(2, _BINS, dtype=torch.float64)
        for piece in values.split(2**22):
            bins = ((piece.clamp(1e-15, 1e15).log10() + 15) * ((_BINS - 1) / 30)).long().cpu()
            sums += bins.bincount(piece.double().cpu(), _BINS)
            counts += bins.bincount(minlength=_BINS)
        return cls((sums / counts)[counts > 0], counts[counts > 0])


class Hyperparameters(NamedTuple):
    """The hyperparameters are what can be tuned without computing the curvature again.

    Attributes:
        precisions: The prior's precision for each block, shape `(blocks,)`.
        noise_precision: The factor on the noise precision at which the curvature was computed.
    """

    precisions: Tensor
    noise_precision: float


@dataclass(frozen=True)
class Evidence:
    """The evidence is a function of the hyperparameters, at fixed weights θ₀.

    `log Z = log p(data | θ₀) - Σ λ‖θ₀ - mean‖²/2 - Σ log(1 + eigenvalue/λ)/2`

    Attributes:
        squares: ‖θ₀ - mean‖² for each block.
        misfit: Σ (residual/sd)² over the `elements` targets where the noise is inferred, else 0.
        exact: The spectra are the true curvature's, and not those of blocks or a diagonal.
        excess: What the log determinant of the posterior's precision over the prior's has beyond
            the spectra's.
    """

    spectra: Sequence[EigenvalueHistogram]
    squares: Tensor
    log_likelihood: float
    misfit: float
    elements: float
    exact: bool
    excess: float = 0.0

    def log_occam_factor(self, hyperparameters: Hyperparameters) -> float:
        """Return -Σ log(1 + eigenvalue/λ)/2, the log of the posterior's volume over the prior's."""
        precisions, noise_precision = hyperparameters
        pairs = zip(self.spectra, precisions, strict=True)
        terms = (s.counts @ (noise_precision * s.values / p).log1p() for s, p in pairs)
        return -0.5 * (float(sum(terms)) + self.excess)

    def log_evidence(self, hyperparameters: Hyperparameters) -> float:
        precisions, noise_precision = hyperparameters
        rescaling = self.elements * math.log(noise_precision) - (noise_precision - 1) * self.misfit
        fit, penalty = self.log_likelihood + rescaling / 2, float(precisions @ self.squares) / 2
        return fit - penalty + self.log_occam_factor(hyperparameters)

    def determined(self, hyperparameters: Hyperparameters) -> float:
        """Return γ, the number of directions that the data determine, for each target."""
        precisions, noise_precision = hyperparameters
        pairs = zip(self.spectra, precisions / noise_precision, strict=True)
        return float(sum(s.counts @ (s.values / (s.values + p)) for s, p in pairs)) / self.elements

    def maximised(
        self, start: Hyperparameters, groups: Tensor | None, *, noise: bool
    ) -> Hyperparameters:
        """Return the hyperparameters that maximise the evidence, by MacKay's updates.

        Blocks with the same number in `groups` share a precision, and None keeps the precisions.

        With γ = Σ eigenvalue/(eigenvalue + λ), the number of directions that the data
        determine, λ = γ/‖θ₀‖² and the noise variance is ‖residuals‖²/(targets - γ). Blocks count
        a direction once each, so that their γ can pass the number of targets; they get the first
        order of that formula, ‖residuals‖² (1 + γ/targets)/targets.
        """
        precisions, noise_precision = start
        values = torch.cat([spectrum.values for spectrum in self.spectra])
        counts = torch.cat([spectrum.counts for spectrum in self.spectra])
        blocks = torch.repeat_interleave(torch.tensor([len(s.values) for s in self.spectra]))
        for _ in range(_MAX_UPDATES):
            before = Hyperparameters(precisions, noise_precision)
            determined = counts * values / (values + precisions[blocks] / noise_precision)
            if groups is not None:
                gamma, squares = groups[blocks].bincount(determined), groups.bincount(self.squares)
                # The evidence is indifferent to a layer that is unused, or all zero.
                best = (gamma / squares).clamp(1e-8, 1e10)[groups]
                precisions = best.where(((gamma > 0) & (squares > 0))[groups], precisions)
            if noise:
                share, error = float(determined.sum()) / self.elements, self.misfit / self.elements
                variance = error + share / noise_precision if self.exact else error * (1 + share)
                noise_precision = 1 / max(variance, share / _MAX_SHARE / noise_precision, 1e-8)
            prior_change = (precisions / before.precisions).log().abs().max()
            if prior_change + abs(math.log(noise_precision / before.noise_precision)) < _TOLERANCE:
                break
        return Hyperparameters(precisions, noise_precision)
