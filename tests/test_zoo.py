"""Every method on every kind of model. Runs are short: this is about handling, not quality."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import zoo
from problems import BRIEF, mlp, wave
from torch import nn
from torch.testing import assert_close

import dubito as db

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")

METHODS = [
    db.Ensemble(db.MAP(epochs=1, learning_rate=1e-3), members=2, redraw=False),
    dataclasses.replace(
        BRIEF, warmup=0, step_size=0.01, epochs=1, learning_rate=1e-3, redraw=False
    ),
]


def first_rows(inputs, count):
    if isinstance(inputs, dict):
        return {key: value[:count] for key, value in inputs.items()}
    return tuple(part[:count] for part in inputs) if isinstance(inputs, tuple) else inputs[:count]


@pytest.mark.parametrize("name", zoo.CASES)
def test_methods_handle_the_model(name, tmp_path):
    case = zoo.CASES[name]()
    zoo.train_map(case, steps=100)
    before = copy.deepcopy(case.model.state_dict())
    inputs, _ = zoo.split_batch(next(iter(case.test)))
    own, constant = zoo.mean_nll(case), zoo.constant_nll(case)

    for method in METHODS:
        posterior = db.fit(case.model, case.train, likelihood=case.likelihood, method=method)
        p = posterior.predict(inputs)
        assert_close(case.model.state_dict(), before, rtol=0, atol=0)
        assert constant - db.evaluate(posterior, case.test)["nll"] > 0.75 * (constant - own)
        assert_close(
            posterior.predict(first_rows(inputs, 1)).outputs, p.outputs[:, :1], rtol=1e-4, atol=1e-5
        )

        posterior.save(tmp_path / "model.dubito")
        loaded = db.load(tmp_path / "model.dubito", zoo.CASES[name]().model)
        assert torch.equal(loaded.predict(inputs).outputs, p.outputs)
        assert (loaded.method, loaded.checks) == (method, posterior.checks)

        sampled = copy.deepcopy(case.model)
        sampled.load_state_dict(posterior.sample(1)[0])
        assert (p.outputs - zoo.call_model(sampled, inputs)).flatten(1).abs().amax(1).min() < 1e-4
        for key, parameter in sampled.named_parameters():
            assert parameter.requires_grad or torch.equal(parameter, before[key])
    assert p.epistemic.mean() > 0


@pytest.mark.parametrize("name", zoo.CASES)
def test_scores_of_the_model_as_it_is_match_the_zoos_own(name):
    case = zoo.CASES[name]()
    case.model.eval()
    known = db.likelihoods.Gaussian(noise_sd=zoo.NOISE_SD)
    likelihood = known if case.likelihood == "gaussian" else case.likelihood
    posterior = db.fit(case.model, case.train, likelihood=likelihood, method=db.MAP(epochs=0))
    assert db.evaluate(posterior, case.test)["nll"] == pytest.approx(zoo.mean_nll(case), rel=1e-5)


@pytest.mark.parametrize(
    "name", ["mlp_regression", "multi_output", "heteroscedastic", "binary_logit"]
)
@pytest.mark.parametrize("method", [db.MAP(), db.Ensemble(), db.MCLMC()])
def test_defaults_keep_a_trained_models_quality(name, method):
    case = zoo.CASES[name]()
    zoo.train_map(case)
    own, constant = zoo.mean_nll(case), zoo.constant_nll(case)
    posterior = db.fit(case.model, case.train, likelihood=case.likelihood, method=method)
    assert constant - db.evaluate(posterior, case.test)["nll"] > 0.75 * (constant - own)
    assert all(check.verdict == "ok" for check in posterior.checks)


def test_each_member_has_its_own_batchnorm_statistics():
    model, (x, y) = nn.Sequential(mlp(3, 4), nn.BatchNorm1d(4), mlp(4, 1)), wave(64)
    method = db.Ensemble(db.MAP(epochs=300, learning_rate=0.01), members=2)
    for state in db.fit(model, (x + 2, y), likelihood="gaussian", method=method).sample(2):
        model.load_state_dict(state)
        assert_close(model[1].running_mean, model[0](x + 2).mean(0), rtol=0, atol=0.01)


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


@pytest.mark.parametrize("shift", [0, 1])
def test_labels_are_shifted_where_the_models_own_loss_shifts_them(shift):
    model, tokens = Causal(shift), torch.randint(6, (9, 6))
    batch = {"input_ids": tokens, "labels": tokens}
    posterior = db.fit(model, [batch], likelihood="categorical", method=db.MAP(epochs=0))
    assert db.evaluate(posterior, [batch])["nll"] == pytest.approx(model(**batch)["loss"].item())


def test_a_loss_that_nothing_reproduces_draws_a_warning():
    batch = {"input_ids": torch.randint(6, (9, 4)), "labels": torch.randint(6, (9, 4))}
    with pytest.warns(db.TrustWarning, match="own loss"):
        db.fit(Causal(1, factor=3), [batch], likelihood="categorical", method=db.MAP(epochs=0))
