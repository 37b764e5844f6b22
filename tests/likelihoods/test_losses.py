"""Soft labels, weights and torch's loss objects, against torch's own losses and repeated rows."""

import pytest
import torch
from problems import BRIEF, target_of
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import dubito as db
from dubito.inference import Problem
from dubito.likelihoods import log_likelihood

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
WEIGHT = torch.tensor([1.0, 3.0, 0.5])
PRIOR = db.priors.Normal(precision=2.0)
AS_IT_IS = db.MAP(epochs=0)


class Segmenter(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 3, 1)


def classes(rows=60):
    x, model = torch.randn(rows, 4), nn.Linear(4, 3)
    return model, x, torch.distributions.Categorical(logits=3 * model(x)).sample()


def summed_loss_and_gradient(model, x, y, loss):
    total = loss(model(x), y)
    gradients = torch.autograd.grad(total, list(model.parameters()))
    return total.double(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_is_the_likelihood(model, x, y, loss):
    """On all rows, and as a training step sees them."""
    target = target_of(model, (x, y), loss)
    position = target.position(target.problem.starts)
    (value, gradient), (of_prior, prior_gradient) = target(position), target.prior_alone(position)
    expected, expected_gradient = summed_loss_and_gradient(model, x, y, loss)
    assert_close((of_prior - value)[0], expected, rtol=1e-5, atol=1e-4)
    assert_close((prior_gradient - gradient)[0], expected_gradient, rtol=1e-4, atol=1e-4)
    step = target.without_kernel().minibatch_gradient(position, {}, target.problem.data.first())
    assert_close(step, gradient, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("kind", ["hard", "ignored", "soft"])
@pytest.mark.parametrize("is_image", [False, True])
def test_cross_entropy_with_any_options_is_the_likelihood(is_image, kind, weight, smoothing):
    model, x = (Segmenter(), torch.randn(9, 2, 4, 5)) if is_image else classes()[:2]
    logits = torch.randn_like(model(x))
    y, options = logits.softmax(1) if kind == "soft" else logits.argmax(1), {}
    if kind == "ignored":
        y[::3], options = 255, {"ignore_index": 255}
    loss = nn.CrossEntropyLoss(weight, label_smoothing=smoothing, reduction="sum", **options)
    assert_is_the_likelihood(model, x, y, loss)


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("names", [(), ("pos_weight",), ("weight",), ("weight", "pos_weight")])
def test_binary_cross_entropy_with_any_options_is_the_likelihood(names, outputs, is_soft):
    model, x, y = nn.Linear(4, outputs), torch.randn(50, 4), torch.rand(50, outputs)
    options = {name: 4 * torch.rand(outputs) for name in names}
    loss = nn.BCEWithLogitsLoss(reduction="sum", **options)
    assert_is_the_likelihood(model, x, y if is_soft else y.round(), loss)


def test_class_weights_follow_shifted_labels():
    model, x = nn.Embedding(3, 3), torch.randint(3, (8, 5))
    likelihood = db.likelihoods.Categorical(class_weights=WEIGHT, shift_labels=True)
    problem = Problem.pose(model, (x, x), likelihood)
    ours = log_likelihood(problem.likelihood, model(x), problem.data.first(), torch.zeros(0))
    expected = functional.cross_entropy(model(x)[:, :-1].mT, x[:, 1:], WEIGHT, reduction="none")
    assert_close(-ours.float(), expected.sum(1))


@pytest.mark.parametrize("method", [None, db.Laplace(structure="full"), BRIEF, db.IVON(epochs=5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.long])
def test_one_hot_probabilities_give_the_posterior_of_hard_labels(method, dtype):
    model, x, y = classes()
    hard, soft = (
        db.fit(model, (x, labels), likelihood="categorical", method=method)
        for labels in (y, functional.one_hot(y).to(dtype))
    )
    assert_close(soft.predict(x).probs, hard.predict(x).probs, rtol=0, atol=0)


def assert_same_laplace(first, second, x):
    assert_close(first.predict(x).epistemic, second.predict(x).epistemic, rtol=2e-3, atol=0)
    assert first.log_evidence == pytest.approx(second.log_evidence, rel=1e-3)


CURVATURES = [None, db.Laplace(structure="full"), db.Laplace(structure="diag")]


@pytest.mark.parametrize("method", CURVATURES)
def test_whole_weights_count_as_repeated_rows(method):
    model, x, y = classes()
    counts, options = torch.randint(4, (60,)), {"method": method, "prior": PRIOR}
    by_class = torch.tensor([2, 1, 3])
    weighted = db.fit(
        model,
        DataLoader(TensorDataset(x, y, counts), 16),
        batch=lambda batch: batch,
        likelihood=db.likelihoods.Categorical(class_weights=by_class),
        **options,
    )
    rows = torch.arange(60).repeat_interleave(counts * by_class[y])
    repeated = db.fit(model, (x[rows], y[rows]), likelihood="categorical", **options)
    assert_same_laplace(weighted, repeated, x)


@pytest.mark.parametrize("method", CURVATURES)
def test_weighted_rows_give_the_noise_and_the_spread_of_repeated_ones(method):
    x, model, counts = torch.randn(80, 3), nn.Linear(3, 1), torch.randint(4, (80,))
    y = model(x).detach() + 0.1 * (1 + counts[:, None]) * torch.randn(80, 1)
    options = {"likelihood": nn.MSELoss(), "method": method, "prior": PRIOR}
    weighted = db.fit(model, (x, y, counts), batch=lambda batch: batch, **options)
    rows = torch.arange(80).repeat_interleave(counts)
    repeated = db.fit(model, (x[rows], y[rows]), **options)
    assert_same_laplace(weighted, repeated, x)
    assert_close(weighted.predict(x).std, repeated.predict(x).std, rtol=1e-3, atol=0)
    scores = db.evaluate(weighted, (x, y, counts))
    assert scores == pytest.approx(db.evaluate(weighted, (x[rows], y[rows])), rel=1e-4)


def test_soft_labels_count_as_rows_in_those_proportions():
    model, x, _ = classes(30)
    labels = torch.randint(3, (30, 4))
    shares, options = functional.one_hot(labels).float().mean(1), {"prior": PRIOR}
    data = x, shares, torch.full((30,), 4)
    soft = db.fit(model, data, batch=lambda batch: batch, likelihood="categorical", **options)
    repeated = x.repeat_interleave(4, 0), labels.flatten()
    assert_same_laplace(soft, db.fit(model, repeated, likelihood="categorical", **options), x)
    ours, expected = db.evaluate(soft, (x, shares)), db.evaluate(soft, repeated)
    assert ours == pytest.approx(expected, rel=1e-5)
    assert -soft.predict(x).log_prob(shares).mean().item() == pytest.approx(ours["nll"], rel=1e-5)


def test_soft_validation_labels_leave_a_calibrated_model_as_it_is():
    model, x, _ = classes(600)
    shares = model(x).detach().softmax(1)
    data, validation = (x[:300], shares[:300]), (x[300:], shares[300:])
    posterior = db.fit(model, data, likelihood="categorical", validation=validation)
    assert posterior.representation.softmax_temperature == pytest.approx(1, abs=0.05)
    calibrated = db.calibrate(posterior, validation, method="temperature")
    assert calibrated.adjustments[0].value == pytest.approx(1, abs=0.05)


def test_a_model_trained_with_a_positive_weight_passes_its_checks(tmp_path):
    x = torch.randn(4000, 2)
    y = torch.bernoulli((x[:, :1] - 3.5).sigmoid())
    model, loss = nn.Linear(2, 1), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([20.0]))
    model.load_state_dict({"weight": torch.tensor([[1.0, 0]]), "bias": torch.tensor([-0.5])})
    posterior = db.fit(
        model, (x[:2000], y[:2000]), likelihood=loss, validation=(x[2000:], y[2000:])
    )
    assert {check.verdict for check in posterior.checks} == {"ok"}
    assert "weighted" in str(posterior)
    assert posterior.representation.softmax_temperature == pytest.approx(1, abs=0.3)
    posterior.save(path := tmp_path / "p.dubito")
    assert db.load(path, model, likelihood=loss).likelihood.positive_weight == (20.0,)


def test_scores_ignore_the_index_and_are_of_the_plain_labels():
    model, x, y = classes()
    loss = nn.CrossEntropyLoss(WEIGHT, ignore_index=0, label_smoothing=0.1)
    posterior = db.fit(model, (x, y), likelihood=loss, method=AS_IT_IS)
    expected = functional.cross_entropy(model(x), y, ignore_index=0).item()
    assert db.evaluate(posterior, (x, y))["nll"] == pytest.approx(expected, rel=1e-5)
    assert not posterior.predict(x).log_prob(y)[y == 0].any()


class Focal(nn.CrossEntropyLoss):
    def forward(self, logits, labels):
        return super().forward(logits, labels) ** 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.HuberLoss(), "HuberLoss, which is not known"),
        (Focal(), "Focal, which is not known"),
        (nn.CrossEntropyLoss, "Call it"),
        (nn.CrossEntropyLoss(-WEIGHT), "CrossEntropyLoss's weight"),
        (nn.CrossEntropyLoss(torch.ones(4)), r"weight\) has the shape \(4,\)"),
        (nn.CrossEntropyLoss(label_smoothing=1.0), "label_smoothing"),
    ],
)
def test_a_loss_that_is_no_likelihood_is_refused_by_name(loss, message):
    model, x, y = classes()
    with pytest.raises(db.InputError, match=message):
        db.fit(model, (x, y), likelihood=loss)


def test_bad_soft_labels_and_weights_are_refused():
    model, x, y = classes()
    with pytest.raises(db.InputError, match="must sum to 1"):
        db.fit(model, (x, torch.rand(60, 3)), likelihood="categorical")
    with pytest.raises(db.InputError, match=r"a loss's weight\) has the shape \(60, 1\)"):
        db.fit(model, (x, torch.ones(60, 3)), likelihood=nn.BCEWithLogitsLoss(torch.ones(60, 1)))
    for weights, message in (
        (-torch.ones(60), "0 or more"),
        (torch.ones(9), "each row"),
        (0 * y, "of 0"),
    ):
        with pytest.raises(db.InputError, match=message):
            db.fit(model, (x, y, weights), batch=lambda batch: batch, likelihood="categorical")
    with pytest.raises(db.InputError, match="batch="):
        db.fit(model, [(x, y, y)], likelihood="categorical")


def test_conformal_sets_count_rows_by_their_weights():
    (model, x, y), weights = classes(900), torch.tensor([0.0, 2.5, 0]).repeat(300)
    posterior = db.fit(model, (x, y), likelihood="categorical", method=AS_IT_IS, batch=tuple)
    kept = weights > 0
    ends = [
        db.calibrate(posterior, data, method="conformal").adjustments[-1].scores
        for data in [(x, y.where(kept, 0), weights), (x[kept], y[kept])]
    ]
    assert_close(*ends)
