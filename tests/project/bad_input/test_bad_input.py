import pytest
import torch
from problems import mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dubito as db

X, Y = torch.linspace(-1, 1, 900).reshape(300, 3), torch.arange(300) % 2


def spoiled(tensor, row, value):
    tensor = tensor.float().clone()
    tensor[row] = value
    return tensor


class Pair(nn.Linear):
    def forward(self, x):
        return x, super().forward(x)


class Unreached(db.MAP):
    def fit(self, problem, run):
        raise AssertionError("the long work started")


def diverged():
    model = mlp(3, 2)
    model[0].bias.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (spoiled(X, 217, torch.nan), Y)}, "inputs hold nan in row 217"),
        ({"data": (X, spoiled(Y, 299, torch.inf))}, "targets hold inf in row 299"),
        ({"data": (X, spoiled(Y, 7, 2))}, "2 in row 7.*labels are 0 to 1"),
        ({"data": (X, spoiled(Y, 7, 0.5))}, "0.5 in row 7"),
        ({"data": (X, torch.full((300,), -100))}, "only ignored labels"),
        ({"data": (X, 2 * nn.functional.one_hot(Y))}, "must sum to 1"),
        ({"data": (X, Y[:-1])}, "300 rows of inputs but 299"),
        ({"data": (X, ["a", "b"] * 150)}, "targets are a list that does not hold only numbers"),
        ({"data": (X[:0], Y[:0])}, "data is empty"),
        ({"data": []}, "data is empty"),
        ({"data": X}, r"Give an \(X, y\) pair"),
        ({"data": (batch for batch in [(X, Y)])}, "only once"),
        ({"data": [(X, X, Y)]}, "tuple of 3 items"),
        ({"data": [{"x": X, "y": Y}]}, 'no "labels"'),
        ({"data": list(zip(X, Y, strict=True))}, "looks like one row"),
        ({"data": (X[:, :2], Y)}, "cannot run on the inputs"),
        ({"validation": (spoiled(X, 200, torch.nan), Y)}, "in validation.*row 200"),
        ({"validation": (X[:, :2], Y)}, "cannot run on the inputs"),
        ({"likelihood": "normal"}, "Choose from .*'gaussian'"),
        ({"likelihood": "gaussian"}, r"shape \(100,\), but .* predicts \(100, 2\)"),
        ({"likelihood": "heteroscedastic", "model": mlp(3, 1)}, "two outputs per target"),
        ({"likelihood": "poisson", "model": mlp(3, 1), "data": (X, -Y)}, "counts"),
        ({"likelihood": "bernoulli", "model": mlp(3, 1), "data": (X, 2 * Y - 1)}, "0 or 1"),
        ({"model": mlp(3, 1)}, 'use "bernoulli"'),
        ({"model": mlp(3, 2).requires_grad_(False)}, "no trainable"),
        ({"model": mlp(3, 2).state_dict()}, "torch.nn.Module"),
        ({"model": nn.LazyLinear(2)}, "lazy"),
        ({"model": diverged()}, "0.bias holds NaN"),
        ({"model": Pair(3, 2)}, "output=0"),
        ({"model": Pair(3, 2), "output": 5}, "output=5 is not in a tuple of 2"),
        ({"model": [mlp(3, 2), mlp(3, 4, 2)]}, "one architecture"),
        ({"model": [mlp(3, 2)] * 2, "method": db.MCLMC(chains=3)}, "holds 2 models"),
        ({"model": nn.Linear(3, 2, dtype=torch.cfloat)}, "complex"),
        ({"data": [(X, Y)] * 9 + [(X[:, :2], Y)]}, "cannot run on the inputs"),
        ({"prior": 3.0}, "db.priors.Normal"),
        ({"prior": {"head.*": db.priors.Normal()}}, "matches no trainable parameter: 0.weight"),
        ({"method": db.MAP}, r"Call it: db.MAP\(\)"),
        ({"method": db.MCLMC(draws=10**12)}, "GiB"),
        ({"seed": -1}, "seed"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_fit_names_the_cause_before_the_long_work(change, message):
    given = {"model": mlp(3, 2), "data": (X, Y), "likelihood": "categorical", "method": Unreached()}
    with pytest.raises(db.InputError, match=message):
        db.fit(**given | change)


def test_predict_and_evaluate_name_the_cause():
    posterior = db.fit(mlp(3, 8, 2), (X, Y), likelihood="categorical", method=db.MAP(epochs=0))
    bad = spoiled(X, 40, torch.nan)
    with pytest.raises(db.InputError, match="row 40"):
        posterior.predict(DataLoader(TensorDataset(bad), batch_size=16))
    with pytest.raises(db.InputError, match="row 40"):
        db.evaluate(posterior, (bad, Y))
    with pytest.raises(db.InputError, match="cannot run"):
        posterior.predict(X[:, :2])
    with pytest.raises(db.InputError, match="labels are 0 to 1"):
        db.evaluate(posterior, (X, Y + 1))
    with pytest.raises(db.InputError, match="not a device"):
        posterior.to("abacus")
    assert posterior.predict(X[:0]).probs.shape == (0, 2)


def test_outputs_that_overflow_are_refused():
    model = nn.Linear(3, 1)
    nn.init.constant_(model.weight, 10)
    posterior = db.fit(model, (X, model(X)), likelihood="gaussian", method=db.MAP(epochs=0))
    for value in (1e38, -1e38):
        with pytest.raises(db.InputError, match="infinity for row 2"):
            posterior.predict(spoiled(X, 2, value))
