"""Dropout's masks as the draws of a posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubito.base.batches import Inputs
from dubito.base.randomness import seeded
from dubito.errors import InputError
from dubito.inference.beliefs import Belief, Outputs
from dubito.inference.draws import Draws
from dubito.network import Network, dropout
from dubito.network.dropout import Kind, Site

_BUDGET = 2**24


@dataclass(frozen=True)
class Masks(Belief):
    """A draw has one mask for all rows, so it is one function of the inputs.

    Attributes:
        added: The rate of the dropout that the model does not have of its own.
        sites: With the learned rates, for concrete dropout.
        folds: Each mask can be written into the weights.
    """

    kind = "dropout"
    noise: Kind
    added: float | None
    sites: Sequence[Site]
    folds: bool
    draws: int
    seed: int

    @torch.no_grad()
    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        # Rows are cut rather than draws, so what comes before the first dropout runs only once.
        per_row = network.activations(inputs) // max(1, inputs.rows or 1) + 1
        rows = max(1, _BUDGET // (per_row * self.draws))
        cuts = [slice(i, i + rows) for i in range(0, inputs.rows or 0, rows)] or [slice(None)]
        together = per_row * self.draws <= _BUDGET and network.torch_engine(inputs) == "vmap"
        masks: dict[tuple[int, tuple[int, ...]], Tensor] = {}

        def one(draw: Tensor, part: Inputs) -> Tensor:
            def masker(
                site: int, values: Tensor, rate: float, shape: tuple[int, ...]
            ) -> Tensor | None:
                if (key := (site, self._shared(site, shape))) not in masks:
                    masks[key] = self.of_site(site, rate, shape).to(values.device, values.dtype)
                return values * masks[key].index_select(0, draw[None])[0]

            with dropout.Intercepting(masker):
                return network.run(part)

        def all_draws(part: Inputs) -> Tensor:
            index = torch.arange(self.draws, device=network.placement.device)
            if together:
                try:
                    return torch.func.vmap(lambda draw: one(draw, part), randomness="different")(
                        index
                    )
                except RuntimeError:
                    pass  # A layer that vmap does not cover in training mode; the loop does.
            return torch.stack([one(draw, part) for draw in index])

        with (
            seeded(self.seed, network.placement.device),
            dropout.active(network, points.weights[0], points.buffers_of(0), self.added),
        ):
            return Outputs(torch.cat([all_draws(inputs.take(cut)) for cut in cuts], dim=1))

    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws:
        """Each mask is folded into the columns of the linear layer that it feeds."""
        if not self.folds:
            raise InputError(
                "this dropout cannot be written as weights, since not all of it acts just on the "
                "features that enter a linear layer. Use predict(inputs).outputs for its draws."
            )
        drawn = points[torch.zeros(count, dtype=torch.long)]
        masks = [
            self._masks(index, (1, *site.shape), site.rate, count, seed)
            for index, site in enumerate(self.sites)
        ]
        dropout.fold(network.layout, drawn.weights, self.sites, masks)
        return drawn

    def of_site(self, site: int, rate: float, shape: tuple[int, ...]) -> Tensor:
        """The masks of all draws, for a call of dropout with this rate and shape."""
        if self.noise == "concrete" and site < len(self.sites):
            rate = self.sites[site].rate
        return self._masks(site, self._shared(site, shape), rate, self.draws, self.seed)

    def _shared(self, site: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one mask for all rows."""
        axis = self.sites[site].row_axis if site < len(self.sites) else None
        return tuple(1 if at == axis else size for at, size in enumerate(shape))

    def _masks(
        self, site: int, shape: tuple[int, ...], rate: float, count: int, seed: int
    ) -> Tensor:
        # From numpy, whose noise vmap leaves alone.
        uniform = np.random.default_rng([seed, site]).random((count, *shape), np.float32)
        return dropout.mask(self.noise, torch.from_numpy(uniform), torch.tensor(rate))

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return asdict(self), {}

    @classmethod
    def restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        sites = [Site(**{**one, "shape": tuple(one["shape"])}) for one in header["sites"]]
        return cls(**{**header, "sites": sites})
