"""`db.optim.IVON`, against a step by hand, the authors' package and the mean-field optimum."""

import copy
import io

import ivon
import pytest
import torch
from problems import LINE, LINE_COVARIANCE, LINE_MEAN, LINE_X, LINE_Y, mlp, verdicts, wave
from torch import nn
from torch.testing import assert_close

import dubito as db


def test_one_step_is_that_of_the_formulas(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.ones)
    weight = nn.Parameter(torch.ones(1, dtype=torch.float64))
    settings = {"hess_init": 0.5, "weight_decay": 0.01, "beta2": 0.99, "rescale_lr": False}
    optimiser = db.optim.IVON([weight], lr=0.1, rows=100, **settings)
    with optimiser.sampled_params(train=True):
        assert weight.item() == pytest.approx(1.140028, abs=1e-6)
        weight.square().sum().backward()
    optimiser.step()
    assert optimiser.state[weight]["hessian"].item() == pytest.approx(0.682250, abs=1e-6)
    assert weight.item() == pytest.approx(0.669187, abs=1e-6)


def train(model, optimiser, data, steps, *, blocks=1, schedule=None):
    for _ in range(steps):
        for x, y in zip(*(part.chunk(blocks) for part in data), strict=True):
            with optimiser.sampled_params(train=True):
                optimiser.zero_grad()
                ((model(x)[:, 0] - y).square().mean() / 2).backward()
        optimiser.step()
        if schedule:
            schedule.step()


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("extra", [{}, {"clip_radius": 0.01}, {"rescale_lr": False, "beta1": 0.5}])
def test_it_follows_the_authors_package_step_for_step(extra, blocks):
    data, start, ends = [part.double() for part in wave(60)], mlp(3, 8, 1).double(), []
    for kind in (db.optim.IVON, ivon.IVON):
        model = copy.deepcopy(start)
        groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": model[2].parameters()}]
        optimiser = kind(
            groups, lr=0.2, ess=60, hess_init=0.5, beta2=0.99, weight_decay=0.01, **extra
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 50)
        torch.manual_seed(1)
        train(model, optimiser, data, 40, blocks=blocks, schedule=schedule)
        with optimiser.sampled_params():
            draw = copy.deepcopy(model.state_dict())
        ends.append((model.state_dict(), draw))
    assert_close(*ends, rtol=1e-9, atol=1e-9)


def test_it_reaches_the_mean_field_optimum_of_a_line():
    model = nn.Linear(1, 1)
    optimiser = db.optim.IVON(model, 0.02, rows=5, hess_init=5, beta2=0.998, weight_decay=3 / 5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 3000)
    for _ in range(3000):
        optimiser.step(lambda: (2 * (model(LINE_X)[:, 0] - LINE_Y).square().mean()).backward())
        schedule.step()
    posterior = optimiser.posterior((LINE_X, LINE_Y), likelihood=LINE["likelihood"])
    gaussian, sds = posterior.representation.gaussian, LINE_COVARIANCE.inverse().diagonal().rsqrt()
    # The Hessian is a mean over 500 steps, which leaves the sds a standard error of about 3%.
    assert_close(gaussian.sd.double(), sds, rtol=0.12, atol=0)
    assert ((gaussian.mean - LINE_MEAN) / sds).abs().max() < 0.2
    assert posterior.prior == LINE["prior"]
    assert set(verdicts(posterior).values()) == {"ok"}


def test_a_saved_state_goes_on_as_if_it_had_never_stopped():
    data, model = wave(40), mlp(3, 6, 1)
    optimiser = db.optim.IVON(model, rows=40, beta2=0.99)
    train(model, optimiser, data, 5)
    torch.save([model.state_dict(), optimiser.state_dict()], file := io.BytesIO())
    other = mlp(3, 6, 1)
    resumed = db.optim.IVON(other, rows=1)
    for holder, state in zip(
        (other, resumed), torch.load(io.BytesIO(file.getvalue())), strict=True
    ):
        holder.load_state_dict(state)
    for pair in ((model, optimiser), (other, resumed)):
        torch.manual_seed(1)
        train(*pair, data, 5)
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(db.InputError, match="parameter 0 differs"):
        db.optim.IVON(mlp(3, 5, 1), rows=40).load_state_dict(optimiser.state_dict())


def test_backward_passes_within_a_block_add_up_and_can_be_clipped_or_unscaled():
    (x, y), start, ends = wave(40), mlp(3, 6, 1), []
    for parts, scale in ((1, 1), (4, 1), (1, 1024)):
        model = copy.deepcopy(start)
        optimiser, scaler = db.optim.IVON(model, rows=40), torch.amp.GradScaler("cpu", scale)
        torch.manual_seed(1)
        with optimiser.sampled_params(train=True):
            for rows in torch.arange(40).chunk(parts):
                scaler.scale((model(x[rows])[:, 0] - y[rows]).square().mean() / parts).backward()
        scaler.step(optimiser)
        ends.append(model.state_dict())
    assert_close(ends[1], ends[0])
    assert_close(ends[2], ends[0])


def test_frozen_weights_padding_rows_and_the_means_are_left_alone():
    model = nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 1).requires_grad_(False))
    before, optimiser = copy.deepcopy(model.state_dict()), db.optim.IVON(model, rows=10)

    def interrupted():
        with optimiser.sampled_params(train=True):
            assert torch.equal(model[1].weight, before["1.weight"])
            assert not model[0].weight[0].any()
            assert (model[0].weight[1:] != before["0.weight"][1:]).all()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_mistakes_in_the_loop_are_named():
    model, (x, y) = mlp(3, 4, 1), wave(20)
    optimiser, before = db.optim.IVON(model, rows=20), copy.deepcopy(model.state_dict())
    model(x).sum().backward()
    with pytest.raises(db.InputError, match="inside `with"):
        optimiser.step()
    with pytest.raises(db.FitError, match="no step was taken"):
        train(model, optimiser, (x, y * torch.nan), 1)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(db.InputError, match="has moved none"):
        optimiser.posterior((x, y), likelihood="gaussian")
    with pytest.raises(db.InputError, match="needs rows"):
        db.optim.IVON(model)
    with pytest.raises(db.InputError, match="bfloat16"):
        db.optim.IVON(model.bfloat16(), rows=20).step(lambda: None)


def test_each_draw_of_the_posterior_has_its_own_batch_norm_statistics():
    data = wave(256)
    model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    optimiser = db.optim.IVON(model.parameters(), 0.3, rows=256, ess=5000)
    train(model, optimiser, data, 300)
    posterior = optimiser.posterior(data, likelihood="gaussian", draws=6)
    assert posterior.draws.buffers["1.running_mean"].std(0).min() > 0
    assert db.evaluate(posterior, wave(500))["rmse"] < 0.5 * data[1].std()


def test_clipping_after_several_blocks_bounds_the_whole_step():
    (x, y), model = wave(40), mlp(3, 6, 1)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimiser = db.optim.IVON(model, lr=0.1, rows=40)
    for rows in torch.arange(40).chunk(3):
        with optimiser.sampled_params(train=True):
            (1e4 * (model(x[rows])[:, 0] - y[rows]).square().mean()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimiser.step()
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.1, rel=0.01)


def test_a_loop_on_the_squared_error_gives_the_spread_of_the_inferred_noise():
    x = torch.randn(400, 2)
    y, model = x.sum(1, keepdim=True) + 0.1 * torch.randn(400, 1), nn.Linear(2, 1)
    optimiser = db.optim.IVON(model, rows=400, hess_init=2.0)  # This is the loss's curvature.
    for step in range(300):
        optimiser.param_groups[0]["lr"] = 0.1 * (1 - step / 300) ** 2
        with optimiser.sampled_params(train=True):
            nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
    optimiser = copy.deepcopy(optimiser)
    p = optimiser.posterior((x, y), likelihood=nn.MSELoss(), draws=200).predict(x)
    assert p.epistemic.mean().item() == pytest.approx(3 * 0.1**2 / 400, rel=0.4)
