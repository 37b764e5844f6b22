"""As a network widens, its posterior approaches a Gaussian process (Neal 1994)."""

import common
import torch
from torch import nn

import dubito as db

options = common.options(__doc__, data=False, full=False)
x, grid = torch.tensor([[-1.5], [-1.0], [-0.7], [0.8], [1.0], [1.6]]), torch.linspace(-3, 3, 121)
y, NOISE_SD, WIDTHS = (2 * x).sin(), 0.2, (2, 8, 64, 512)
kernel = db.exact.InfiniteNetwork(variance=1, weight_sd=2, bias_sd=2)
limit = db.exact.gaussian_process(x, y, kernel=kernel, noise_sd=NOISE_SD).predict(grid[:, None])
centre, spread, rows = limit.mean.flatten(), limit.epistemic.sqrt().flatten(), []
for ax, width in zip(common.panels(1, 4, sharey=True), WIDTHS, strict=True):
    model = nn.Sequential(nn.Linear(1, width), nn.ReLU(), nn.Linear(width, 1, bias=False))
    prior = {"0.*": db.priors.Normal(precision=1 / 4), "2.*": db.priors.Normal(precision=width)}
    noise, method = db.likelihoods.Gaussian(noise_sd=NOISE_SD), db.NUTS(chains=8, draws=500)
    posterior = db.fit(model, (x, y), likelihood=noise, prior=prior, method=method)
    p = posterior.predict(grid[:, None])
    mean, sd = p.mean.flatten(), p.epistemic.sqrt().flatten()
    gaps = ((mean - centre) / spread).abs().mean().item(), (sd / spread - 1).abs().mean().item()
    rows.append([width, *gaps, common.doubts(posterior)])
    ax.fill_between(grid, mean - 2 * sd, mean + 2 * sd, alpha=0.3, label="network, ±2 sd")
    ax.plot(grid, mean, label="its mean")
    ends = ax.plot(grid, torch.stack([centre + k * spread for k in (-2, 0, 2)], 1), "k--", lw=1)
    ends[0].set_label("the process")
    ax.plot(x, y, "ko", markersize=4)
    ax.set(title=f"{width} hidden units", xlabel="x", ylabel="y")
ax.legend()
common.table(["Hidden units", "Gap in the mean, in sds", "Relative gap in the sd", "Doubts"], rows)
common.save(options.picture)
