import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from scipy.stats import multivariate_normal

import dubito as db
from dubito.tables.encoding.bases import Drift
from dubito.tables.encoding.design import Block
from dubito.tables.linear import BlockMatrix, MixedModel
from dubito.tables.linear.likelihoods import Classes, Exact
from dubito.tables.linear.matrix import Factor

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")


def random_matrix(rng, rows, dense, shapes):
    """A matrix with blocks of these (labels, width), written out in full, and its families."""
    columns = np.c_[np.ones(rows), rng.normal(size=(rows, dense - 1))]
    parts, blocks, codes, values, families = [columns], [], [], [], [0] + [1] * (dense - 1)
    for labels, width in shapes:
        blocks.append(Block(0, labels, width, len(families)))
        codes.append(rng.integers(0, labels - 1, rows))
        values.append(np.c_[np.ones(rows), rng.normal(size=(rows, width - 1))])
        parts.append((np.eye(labels)[codes[-1], :, None] * values[-1][:, None]).reshape(rows, -1))
        families += list(range(max(families) + 1, max(families) + 1 + width)) * labels
    return BlockMatrix(columns, blocks, codes, values), np.hstack(parts), np.array(families)


def test_the_closed_form_of_one_label():
    # With σ = 2 and τ = 1, four rows with a mean residual of 1 give the effect N(0.5, 0.5).
    block = Block(0, 2, 1, 1)
    matrix = BlockMatrix(np.zeros((4, 1)), [block], [np.zeros(4, int)], [np.ones((4, 1))])
    factor = Factor([block], matrix.gram(np.ones(4)), 1 / 4, np.ones(3))
    mean = factor.solve(matrix.transposed_times(np.ones((4, 1)) / 4)[:, 0])
    assert mean[1:] == pytest.approx([0.5, 0])
    assert factor.variances()[1:] == pytest.approx([0.5, 1])


@pytest.mark.parametrize(
    ("rows", "dense", "shapes"), [(80, 5, []), (80, 4, [(9, 3)]), (20, 60, []), (20, 50, [(5, 2)])]
)
def test_mean_covariance_and_evidence_match_dense_algebra(rows, dense, shapes):
    rng = np.random.default_rng(0)
    matrix, full, families = random_matrix(rng, rows, dense, shapes)
    y = 0.3 * full @ rng.normal(size=full.shape[1]) + 0.5 * rng.normal(size=rows)
    model = MixedModel.fit(matrix, families, Exact(y))
    prior, noise = model.sds[families] ** 2, model.noise_sd**2
    covariance = np.linalg.inv(full.T @ full / noise + np.diag(1 / prior))
    assert model.mean[:, 0] == pytest.approx(covariance @ full.T @ y / noise, abs=1e-7)
    marginal = multivariate_normal(cov=full * prior @ full.T + noise * np.eye(rows))
    assert model.log_evidence == pytest.approx(marginal.logpdf(y), abs=1e-5)
    draws, sds = model.draw(4000, rng)
    informed = model.is_informed
    drawn = np.cov(draws[:, informed, 0].T, bias=True) * noise / np.square(sds).mean()
    # The draws are whitened, so only a row space's two parts leave an error of sampling.
    tolerance = 1e-3 if dense < rows else 0.25
    scale = np.sqrt(np.outer(*[covariance.diagonal()[informed]] * 2))
    assert abs((drawn - covariance[np.ix_(informed, informed)]) / scale).max() < tolerance


def test_crossed_labels_get_their_exact_mean():
    rng = np.random.default_rng(0)
    matrix, full, families = random_matrix(rng, 600, 3, [(80, 1), (30, 2), (12, 1)])
    y = 0.5 * full @ rng.normal(size=full.shape[1]) + 0.5 * rng.normal(size=600)
    model = MixedModel.fit(matrix, families, Exact(y))
    precision = full.T @ full / model.noise_sd**2 + np.diag(model.sds[families] ** -2.0)
    exact = np.linalg.solve(precision, full.T @ y / model.noise_sd**2)
    assert full @ model.mean[:, 0] == pytest.approx(full @ exact, abs=0.01)
    assert model.sds[2] == pytest.approx(0.5, rel=0.25)
    assert model.noise_sd == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("classes", [2, 3])
def test_classes_match_a_long_chain(classes):
    rng = np.random.default_rng(0)
    matrix, full, families = random_matrix(rng, 120, 3, [])
    y = (2 * full @ rng.normal(size=(3, classes)) + rng.gumbel(size=(120, classes))).argmax(1)
    model = MixedModel.fit(matrix, families, Classes(y, None, classes))

    def log_probs(coefficients):
        logits = torch.tensor(full) @ torch.as_tensor(coefficients).double()
        return torch.nn.functional.pad(logits, (classes - logits.shape[-1], 0)).log_softmax(-1)

    def log_joint(w):
        prior = (w / torch.tensor(model.sds[families])[:, None]).square().sum((1, 2)) / 2
        return log_probs(w)[:, range(120), y].sum(1) - prior

    chains = torch.tensor(model.mean).repeat(400, 1, 1)
    for _ in range(600):  # Metropolis
        proposed = chains + 0.25 * torch.randn_like(chains)
        accept = torch.rand(400).log() < log_joint(proposed) - log_joint(chains)
        chains[accept] = proposed[accept]
    ours, theirs = (log_probs(w).exp() for w in (model.draw(400, rng)[0], chains))
    assert (ours.mean(0) - theirs.mean(0)).abs().max() < 0.03
    assert ours.std(0).mean().item() == pytest.approx(theirs.std(0).mean().item(), rel=0.2)


@pytest.mark.parametrize("method", ["linear", "auto"])
def test_effects_match_statsmodels(method):
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 150, 600)
    frame = pd.DataFrame({"x": rng.normal(size=600), "shop": [f"s{i}" for i in shop]})
    frame["y"] = frame["x"] + rng.normal(size=150)[shop] + 2 * rng.normal(size=600)
    peer = smf.mixedlm("y ~ x", frame, groups="shop").fit()
    model = db.fit_table(frame, "y", method=method, group="shop", effort="quick")
    names = list(peer.random_effects)
    p = model.predict({"x": np.zeros(len(names) + 1), "shop": [*names, "new"]})
    effects = np.array([effect.iloc[0] for effect in peer.random_effects.values()])
    # The effects have a posterior sd of 0.7, and a sampler's mean of 400 draws errs by 0.05.
    misses = (p.mean[:-1] - p.mean[-1]).numpy() - effects
    assert np.sqrt(np.square(misses).mean()) < (0.04 if method == "linear" else 0.12)
    assert p.variance[-1].item() == pytest.approx(peer.scale + peer.cov_re.iloc[0, 0], rel=0.1)
    variances = np.mean([cov.iloc[0, 0] for cov in peer.random_effects_cov.values()])
    assert p.epistemic[:-1].mean().item() == pytest.approx(variances, rel=0.25)


def test_a_drift_has_the_covariance_of_its_process():
    times = np.arange(21.0)

    def columns(kind, at, memory=0.0):
        return Drift(0, kind, 40, memory).over(times)(torch.tensor(at)[:, None]).numpy()

    at = np.array([-3.0, 2, 7, 20, 20.3, 23, 61])
    level = columns("level", at)
    variances = np.square(level - level[3]).sum(1)
    assert variances == pytest.approx(abs(at - 20) / 20)
    shock = columns("shock", at, 0.1)
    assert np.square(shock).sum(1) == pytest.approx(1)
    assert shock[1] @ shock[2] == pytest.approx(np.exp(-5 / 20 / 0.1))
    # An integrated walk has the variance t³/3, here from the middle of the times.
    assert np.square(columns("slope", at)[3]).sum() == pytest.approx(0.5**3 / 3, rel=0.01)
