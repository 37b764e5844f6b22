"""Elliptical slice sampling, around a Gaussian that is fitted to the posterior."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

from torch import Tensor

from dubito.base.run import Run
from dubito.inference.target import Target
from dubito.methods.chains import ChainMethod, Sampled
from dubito.samplers.elliptical import Elliptical
from dubito.samplers.frames import Frame
from dubito.samplers.kernel import chain_noise

_DEFAULT_STEPS, _DEFAULT_WARMUP = 2000, 200
#: Beyond so many coordinates the curvature is too costly, and the prior shapes the ellipses.
_MAX_CURVED = 1000


@dataclass(frozen=True, kw_only=True)
class EllipticalSlice(ChainMethod):
    """An exact sampler with no step size (Murray et al. 2010), for up to some dozens of weights.

    Its ellipses follow the curvature at each chain's start, so it takes any prior. It shares
    `MCLMC`'s chain settings, and by default takes 2,000 steps after 200 of warm-up.
    """

    def _sample(self, target: Target, position: Tensor, draws: int, run: Run) -> Sampled:
        warmup = _DEFAULT_WARMUP if self.warmup is None else self.warmup
        thin = self.thin or math.ceil(_DEFAULT_STEPS / draws)
        frame = Frame(position, target.prior_precision.rsqrt().expand_as(position))
        if target.size <= _MAX_CURVED:
            rounds = 4 if target.size <= 100 else 1
            frame = Frame.at_mode(target, position, target.prior_precision, rounds)
        frames = [frame]
        if target.problem.region is not None:
            # Every other ellipse is the prior's, which reaches all parts of a bent valley.
            frames.append(Frame(0 * position, target.prior_precision.rsqrt().expand_as(position)))
        kernels = [Elliptical(lambda z, own=own: target.value(own(z))) for own in frames]  # type: ignore[misc]
        noise = chain_noise(run.seeds("chain", len(position)), position.device)
        own = SimpleNamespace(
            state=kernels[0].init(0 * position, noise),
            kept=position.new_zeros(len(position), draws, target.size),
            tries=position.new_zeros(len(position), draws),
            noise=noise,
        )
        with run.stage("Sampling", warmup + draws * thin) as show:
            for index in show.loop(warmup + draws * thin, own):
                frame, kernel = frames[index % len(frames)], kernels[index % len(frames)]
                if index and len(frames) > 1:
                    position = frames[(index - 1) % 2](own.state.position)
                    own.state = kernel.init(frame.coordinates(position), noise)
                own.state, count = kernel.step(own.state, noise)
                if (step := index - warmup) >= 0:
                    own.kept[:, step // thin] = frame(own.state.position)
                    own.tries[:, step // thin] += count
                show(1)
        return Sampled(own.kept, statistics={"n_steps": own.tries})
