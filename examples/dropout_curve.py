"""Dropout's band around a curve, from 20 points and from 200."""

import itertools

import common
import torch
from torch import nn

import dubito as db

options = common.options(__doc__, data=False, full=False)
grid, rows = torch.linspace(-3, 3, 301)[:, None], []
inside = grid.abs() <= 2


def curve(x):
    return (5 * x).cos() / (x.abs() + 1)


points = 4 * torch.rand(200, 1) - 2
values = curve(points) + 0.1 * torch.randn(200, 1)
cases = itertools.product(("bernoulli", "concrete"), (20, 200))
for ax, (kind, count) in zip(common.panels(2, 2, sharey=True).flat, cases, strict=True):
    x, y = points[:count], values[:count]
    hidden = [(nn.Linear(size, 100), nn.ReLU(), nn.Dropout(0.1)) for size in (1, 100)]
    model = nn.Sequential(*hidden[0], *hidden[1], nn.Linear(100, 1))
    method = db.MCDropout(kind=kind, epochs=1000, learning_rate=0.01, draws=500)
    noise = db.likelihoods.Gaussian(noise_sd=0.1)
    p = db.fit(model, (x, y), likelihood=noise, method=method, batch_size=200).predict(grid)
    error, sd = (p.mean - curve(grid))[inside].square().mean().sqrt(), p.epistemic.sqrt()
    rows.append([kind, count, error.item(), sd[inside].mean().item(), sd[~inside].mean().item()])
    ax.fill_between(grid[:, 0], *(end[:, 0] for end in p.interval()), alpha=0.3, label="95%")
    ax.plot(grid, p.mean, label="mean")
    ax.plot(grid, curve(grid), label="truth")
    ax.plot(x, y, ".", markersize=3, label="rows")
    ax.set(title=f"{kind.title()}, {count} points", xlabel="x", ylabel="y")
ax.legend(ncols=2)
common.table(
    ["Dropout", "Points", "Error of the mean", "Epistemic sd among them", "Beyond them"], rows
)
common.save(options.picture)
