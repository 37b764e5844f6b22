"""Every method on every kind of model."""

import copy
import dataclasses
import functools
import itertools

import more_models
import pytest
import torch
import torch.nn.functional as F
import zoo
from problems import BRIEF, mlp, wave
from torch import nn
from torch.testing import assert_close

import dubito as db

brief = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
CASES = zoo.CASES | more_models.CASES
WITH_DROPOUT = [
    *("transformer", "hugging_face_style", "functional_dropout"),
    *("vision_transformer", "denoising_unet", "tabular_embeddings"),
]
LARGER = ["residual_cnn", "lstm_classifier", "tied_language_model", "transformer"]
SHORT = [
    db.Ensemble(db.MAP(epochs=1, learning_rate=1e-3), members=2, redraw=False),
    dataclasses.replace(
        BRIEF, warmup=0, step_size=0.01, epochs=1, learning_rate=1e-3, redraw=False
    ),
    db.NUTS(chains=2, draws=2, warmup=0, epochs=0, step_size=1e-4, max_depth=2, redraw=False),
]


def first_rows(inputs, count):
    if isinstance(inputs, dict):
        return {key: value[:count] for key, value in inputs.items()}
    return tuple(part[:count] for part in inputs) if isinstance(inputs, tuple) else inputs[:count]


@functools.cache
def trained(name):
    case = CASES[name]()
    zoo.train_map(case)
    return case


def assert_handled(name, method, folder, *, share=0.75, per_row=True):
    """It keeps the model's quality, leaves the model alone, and survives save and load."""
    case = trained(name)
    before = copy.deepcopy(case.model.state_dict())
    inputs, _ = zoo.split_batch(next(iter(case.test)))
    own, constant = zoo.mean_nll(case), zoo.constant_nll(case)

    posterior = db.fit(case.model, case.train, likelihood=case.likelihood, method=method)
    p = posterior.predict(inputs)
    assert_close(case.model.state_dict(), before, rtol=0, atol=0)
    assert not any(part.training or part._forward_hooks for part in case.model.modules())
    assert constant - db.evaluate(posterior, case.test)["nll"] > share * (constant - own)
    if per_row:
        alone = posterior.predict(first_rows(inputs, 1)).outputs
        assert_close(alone, p.outputs[:, :1], rtol=1e-4, atol=1e-4)

    posterior.save(folder / "model.dubito")
    loaded = db.load(folder / "model.dubito", CASES[name]().model)
    assert torch.equal(loaded.predict(inputs).outputs, p.outputs)
    assert (loaded.method, loaded.checks) == (method, posterior.checks)
    assert loaded.estimates == posterior.estimates
    return posterior, inputs, p


@brief
@pytest.mark.parametrize("name", zoo.CASES)
def test_short_runs_handle_the_model(name, tmp_path):
    for method in SHORT:
        posterior, inputs, p = assert_handled(name, method, tmp_path)
        sampled = copy.deepcopy(trained(name).model)
        sampled.load_state_dict(posterior.sample(1)[0])
        assert (p.outputs - zoo.call_model(sampled, inputs)).flatten(1).abs().amax(1).min() < 1e-4
        for parameter, own in zip(
            sampled.parameters(), trained(name).model.parameters(), strict=True
        ):
            assert parameter.requires_grad or torch.equal(parameter, own)
    assert p.epistemic.mean() > 0


@pytest.mark.parametrize(
    ("method", "name"),
    [
        *itertools.product(["Laplace"], CASES),
        *itertools.product(["SWAG"], zoo.CASES),
        *itertools.product(["Subspace"], [name for name in zoo.CASES if name not in LARGER]),
    ],
)
def test_defaults_handle_the_model_without_a_warning(method, name, tmp_path):
    """benchmarks/zoo_quality.py runs each of these on all the models."""
    method = getattr(db, method)()
    assert assert_handled(name, method, tmp_path)[2].epistemic.mean() > 1e-6


@brief
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "method",
    [
        db.VI(epochs=6, kl_weight=0.01, learning_rate=0.003, draws=8),
        db.SGMCMC(chains=1, draws=8, thin=10),
    ],
    ids=lambda m: type(m).__name__,
)
def test_short_stochastic_runs_handle_the_model(name, method, tmp_path):
    """Their defaults take minutes on all of these, so benchmarks/zoo_quality.py runs those."""
    assert assert_handled(name, method, tmp_path)[2].epistemic.mean() > 1e-6


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_dropout_handles_the_model_without_a_warning(name, tmp_path):
    # Dropout inside attention gives a row the same answer only in distribution.
    p = assert_handled(name, db.MCDropout(), tmp_path, per_row=name != "transformer")[2]
    assert p.epistemic.mean() > 1e-6


@brief
@pytest.mark.parametrize("name", zoo.CASES)
def test_scores_of_the_model_as_it_is_match_the_zoos_own(name):
    case = zoo.CASES[name]()
    case.model.eval()
    known = db.likelihoods.Gaussian(noise_sd=zoo.NOISE_SD)
    likelihood = known if case.likelihood == "gaussian" else case.likelihood
    posterior = db.fit(case.model, case.train, likelihood=likelihood, method=db.MAP(epochs=0))
    assert db.evaluate(posterior, case.test)["nll"] == pytest.approx(zoo.mean_nll(case), rel=1e-5)


@pytest.mark.parametrize("name", ["multi_output", "heteroscedastic", "binary_logit"])
@pytest.mark.parametrize("method", [db.MAP(), db.Ensemble(), db.MCLMC(), db.VI(), db.SGMCMC()])
def test_defaults_keep_a_trained_models_quality(name, method, tmp_path):
    assert_handled(name, method, tmp_path)


@brief
def test_each_member_has_its_own_batchnorm_statistics():
    model, (x, y) = nn.Sequential(mlp(3, 4), nn.BatchNorm1d(4), mlp(4, 1)), wave(64)
    method = db.Ensemble(db.MAP(epochs=300, learning_rate=0.01), members=2)
    for state in db.fit(model, (x + 2, y), likelihood="gaussian", method=method).sample(2):
        model.load_state_dict(state)
        assert_close(model[1].running_mean, model[0](x + 2).mean(0), rtol=0, atol=0.01)


@brief
def test_a_frozen_batchnorm_keeps_its_statistics():
    model = nn.Sequential(nn.BatchNorm1d(3).requires_grad_(False), nn.Dropout(), mlp(3, 1))
    posterior = db.fit(model, wave(64), likelihood="gaussian", method=db.MAP(epochs=3))
    assert posterior.sample(1)[0]["0.running_mean"].tolist() == [0, 0, 0]


class Causal(nn.Module):
    def __init__(self, shift, factor=1):
        super().__init__()
        self.table, self.shift, self.factor = nn.Embedding(6, 6), shift, factor

    def forward(self, input_ids, labels=None):
        result = {"logits": self.table(input_ids)}
        if labels is not None:
            logits = result["logits"][:, : labels.shape[1] - self.shift].flatten(0, 1)
            result["loss"] = self.factor * F.cross_entropy(
                logits, labels[:, self.shift :].flatten()
            )
        return result


@brief
@pytest.mark.parametrize("shift", [0, 1])
def test_labels_are_shifted_where_the_models_own_loss_shifts_them(shift):
    model, tokens = Causal(shift), torch.randint(6, (9, 6))
    batch = {"input_ids": tokens, "labels": tokens}
    posterior = db.fit(model, [batch], likelihood="categorical", method=db.MAP(epochs=0))
    assert db.evaluate(posterior, [batch])["nll"] == pytest.approx(model(**batch)["loss"].item())


@brief
def test_a_loss_that_nothing_reproduces_draws_a_warning():
    batch = {"input_ids": torch.randint(6, (9, 4)), "labels": torch.randint(6, (9, 4))}
    with pytest.warns(db.TrustWarning, match="own loss"):
        db.fit(Causal(1, factor=3), [batch], likelihood="categorical", method=db.MAP(epochs=0))
