import math
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from torch.testing import assert_close

import dubito as db
from dubito.cli import main
from dubito.posterior import Outputs
from dubito.sklearn import BayesianClassifier, BayesianRegressor
from dubito.tables import weighting
from dubito.tables.encoding import CountOutcome, GradeOutcome, Observations
from dubito.tables.models import recipe

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch, short_training):
    monkeypatch.setitem(recipe._EFFORTS, "normal", (0.05, 0.1))


def table(kind, rows=400, seed=0):
    """A table whose target is of this kind, the options that say so, and its range."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    latent = frame["a"] + rng.normal(size=rows)
    if kind == "count":
        years = rng.uniform(0.2, 3, rows)
        y = rng.poisson(years * np.exp(0.6 * frame["a"]) * rng.gamma(2, 0.5, rows))
        return frame.assign(years=years, y=y), {"exposure": "years"}, (0, math.inf)
    if kind == "censored":
        times, ends = np.exp(0.6 * latent), rng.uniform(0, 2, rows)
        return (
            frame.assign(dead=times < ends, y=times.clip(upper=ends)),
            {"event": "dead"},
            (0, math.inf),
        )
    y, options, ends = {
        "cost": (np.sinh(latent.clip(0)), {}, (0, math.inf)),
        "percent": ((85 + 12 * latent).clip(0, 100), {}, (0, 100)),
        "declared": ((0.1 * latent).clip(-0.1, 0.3), {"min": -0.1, "max": 0.3}, (-0.1, 0.3)),
        "grade": (1 + np.searchsorted([-2, -1.5, 0, 1.5], latent), {"task": "ordinal"}, (1, 5)),
    }[kind]
    return frame.assign(y=y), options, ends


KINDS = ["count", "censored", "cost", "percent", "declared", "grade"]
OTHERS = ["nuts", "sgmcmc", "smc", "vi", "laplace", "swag", "swa", "dropout", "ensemble", "map"]
CASES = [(kind, method) for kind in KINDS for method in ("auto", "linear")]
CASES += [(KINDS[(i + j) % 6], method) for i, method in enumerate(OTHERS) for j in (0, 3)]


@pytest.mark.parametrize(("kind", "method"), [*CASES, ("percent", "gp"), ("cost", "gp")])
def test_no_answer_leaves_the_range(kind, method):
    (frame, options, (low, high)), rng = table(kind, 240), np.random.default_rng(1)
    frame["w"] = rng.uniform(0.5, 1.5, 240)
    model = db.fit_table(frame[:160], "y", method=method, weight="w", **options)
    rows = frame[:40].assign(a=rng.normal(size=40) * np.geomspace(1, 1e3, 40))
    rows.loc[0, "b"] = np.nan
    scaled = db.calibrate(model, frame[160:], method="temperature")
    for each in (model, scaled, db.calibrate(scaled, frame[160:])):
        p = each.predict(rows)
        answers = torch.cat(
            [p.sample(20), p.quantile([0.001, 0.5, 0.999]), torch.stack(p.interval())]
        )
        assert low <= min(answers.min(), p.mean.min())
        assert max(answers.max(), p.mean.max()) <= high
        assert torch.stack([answers.sum(), p.std.sum()]).isfinite().all()
        assert kind not in ("count", "grade") or (answers % 1 == 0).all()
        assert p.cdf(low - 1e-9).max() == 0


@pytest.mark.parametrize(
    ("kind", "method"), [*((kind, "auto") for kind in KINDS), ("count", "dropout")]
)
def test_a_file_and_onnx_give_the_same_answers(kind, method, tmp_path):
    frame, options, _ = table(kind, 200)
    db.fit_table(frame, "y", method=method, **options).save(tmp_path / "m")
    names = db.export(model := db.load(tmp_path / "m"), tmp_path / "m.onnx").inputs
    feed = {name: 2 * abs(frame[name].to_numpy()) for name in names}
    served = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["mean", "std"], feed)
    p = model.predict(feed)
    assert_close(torch.tensor(np.stack(served)), torch.stack([p.mean, p.std]), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "linear", "map"])
def test_counts_match_a_glm_and_add_up(method):
    frame, options, _ = table("count", 1500)
    model, x = (
        db.fit_table(frame, "y", method=method, **options),
        sm.add_constant(frame[["a", "b"]]),
    )
    peer = sm.NegativeBinomial(frame["y"], x, exposure=frame["years"]).fit(disp=False)
    means = model.predict(frame).mean
    assert means.sum().item() == pytest.approx(frame["y"].sum(), rel=1e-4)
    assert np.median(abs(means.numpy() / peer.predict() - 1)) < (
        0.02 if method == "linear" else 0.1
    )
    assert model.scores["nll"] == pytest.approx(-peer.llf / 1500, abs=0.03)
    assert_close(model.predict(frame.assign(years=frame["years"] / 2)).mean, means / 2)
    assert model.predict(frame[:1].assign(years=0.0)).interval()[1].item() == 0


@pytest.mark.parametrize("method", ["auto", "linear"])
def test_survival_follows_the_truth_beyond_the_censoring(method):
    frame, options, _ = table("censored", 1200)
    model = db.fit_table(frame, "y", method=method, **options)
    p = model.predict(frame.drop(columns="dead"))
    for time in (0.3, 0.8, 1.5):
        truth = stats.norm.sf(math.log(time) / 0.6 / math.sqrt(2))
        assert 1 - p.cdf(time).mean().item() == pytest.approx(truth, abs=0.04)
    assert all(
        check.verdict == "ok" for check in model.checks if check.name in ("skill", "coverage")
    )
    assert db.evaluate(model, table("censored", 1200, 1)[0])["nll"] == pytest.approx(
        model.scores["nll"], abs=0.08
    )


def test_survival_in_whole_months_follows_kaplan_meier():
    rng, months = np.random.default_rng(0), np.arange(1, 7)
    x, ends = rng.normal(size=900), rng.integers(1, 7, 900)
    times = np.ceil(rng.exponential(3 * np.exp(0.7 * x)))
    frame = pd.DataFrame({"x": x, "left": times <= ends, "y": np.minimum(times, ends)})
    p = db.fit_table(frame, "y", event="left", method="linear").predict(frame)
    peer = sm.SurvfuncRight(frame["y"], frame["left"]).surv_prob
    assert [1 - p.cdf(month).mean().item() for month in months] == pytest.approx(peer, abs=0.04)


def test_a_growing_series_gets_no_ceiling():
    rng, time = np.random.default_rng(0), np.arange(120)
    for name, y in {"share_price": 20 + 0.6 * time, "rooms": (1 + time / 17).round()}.items():
        frame = {"t": time, name: y + (name != "rooms") * rng.normal(size=120)}
        assert db.fit_table(frame, name).predict({"t": [170]}).mean.item() > 1.2 * y.max()


def test_what_flatters_a_fit_is_a_warning(tmp_path):
    frame = table("percent")[0]
    model = db.fit_table(frame, "y", method="linear")
    db.report(
        model, table("percent", seed=1)[0].assign(y=lambda f: f["y"] + 9), tmp_path / "r.html"
    )
    assert "lie outside the range that the fit guessed" in (tmp_path / "r.html").read_text()
    rng = np.random.default_rng(0)
    claims = {"x": rng.normal(size=9000), "y": rng.lognormal(0, 1, 9000) * (rng.random(9000) < 0.6)}
    assert "total" in [c.name for c in db.fit_table(claims, "y", method="linear").checks]


@pytest.mark.parametrize("kind", ["percent", "grade"])
def test_values_outside_a_guessed_range_keep_their_whole_error(kind):
    frame = table(kind)[0]
    model = db.fit_table(frame, "y", method="linear")
    y = frame["y"].to_numpy()[:40] + np.repeat([200, -150, 0.25, 0], 10)
    new = frame[:40].assign(y=y)
    with pytest.warns(db.TrustWarning, match="outside the range"):
        scores = db.evaluate(model, new)
    p = model.predict(new)
    torch.manual_seed(0)
    first, second = p.sample(20_000).numpy().reshape(2, -1, 40)
    crps = abs(first - y).mean() - abs(first - second).mean() / 2
    assert scores["crps"] == pytest.approx(crps, abs=0.01 * first.std())
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((p.mean.numpy() - y) ** 2)))
    assert 0.3 < scores["coverage"] <= 0.5


def test_cut_points_and_a_pile_are_recovered():
    frame, options, _ = table("grade", 3000)
    p = db.fit_table(frame, "y", method="linear", **options).predict({"a": [1.0], "b": [0.0]})
    cdfs = [p.cdf(grade).item() for grade in (1, 2, 3, 4)]
    # 3,000 rows leave each an error of up to 0.012.
    assert cdfs == pytest.approx(stats.norm(1).cdf([-2, -1.5, 0, 1.5]), abs=0.036)
    p = db.fit_table(table("cost", 3000)[0], "y").predict({"a": [-1.0, 1], "b": [0.0, 0]})
    assert p.cdf(0).tolist() == pytest.approx(stats.norm.cdf([1, -1]), abs=0.04)


def test_weighted_linear_regression_matches_its_closed_form():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(2000, 2)), rng.gamma(1, 3, 2000)
    y = x[:, 0] + np.where(weights > 3, x[:, 1], -x[:, 1]) + rng.normal(size=2000)
    model = BayesianRegressor("linear").fit(x, y, sample_weight=weights)
    peer = sm.GLM(y, sm.add_constant(x), freq_weights=weights).fit()
    p, expected = model.predictive(x[:9]), peer.get_prediction(sm.add_constant(x)[:9])
    # The prior shrinks the slopes by a part in 2,000.
    assert p.mean.numpy() == pytest.approx(expected.predicted_mean, abs=3e-3)
    assert p.epistemic.numpy() == pytest.approx(expected.var_pred_mean, rel=0.01)
    assert p.aleatoric.numpy() == pytest.approx(peer.scale, rel=0.01)
    assert model.scores_["rmse"] == pytest.approx(math.sqrt(peer.scale), rel=0.01)
    assert "weights have a mean of 2.92" in model.notices_[-1]


@pytest.mark.parametrize("mean", [1e-3, 2000])
def test_weights_that_cannot_be_numbers_of_rows_only_say_which_rows_matter(mean):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(200, 2)), rng.integers(1, 9, 200)
    y, shares = x[:, 0] + rng.normal(size=200), weights / weights.mean()
    given = weights * 500 if mean > 1 else shares * mean
    scaled, plain = (BayesianRegressor("linear").fit(x, y, w) for w in (given, shares))
    assert_close(scaled.predictive(x).epistemic, plain.predictive(x).epistemic, rtol=1e-3, atol=0)
    assert "divided by that mean" in scaled.notices_[-1]


@pytest.mark.parametrize("ages", [2, 10, 60, 600])
@pytest.mark.parametrize("answers", [2, 1000])
def test_a_survey_of_few_kinds_of_people_is_no_tally(ages, answers):
    people = torch.stack([torch.randint(count, (1500,)) for count in (ages, 2, 5)], 1)
    rows = Observations(torch.randint(answers, (1500,)), torch.randint(500, 3000, (1500,)).double())
    assert weighting.as_counts(people, rows)[0].weights.mean().item() == pytest.approx(1)


def test_the_large_weights_of_a_tally_are_numbers_of_rows():
    cases = np.array([3000, 1000, 2000, 2000, 1000, 3000, 400, 3600])
    tally = {"ward": [*"aabbccdd"], "n": cases, "y": ["no", "yes"] * 4}
    model = db.fit_table(tally, "y", weight="n", method="logistic")
    chances = model.predict({"ward": ["b"]}).outputs.softmax(-1)[:, 0, 1]
    assert chances.std().item() == pytest.approx(math.sqrt(0.25 / 4000), rel=0.15)


def test_a_few_wild_draws_do_not_decide_the_sd_of_a_count():
    outcome = db.fit_table(table("count")[0], "y", task="count", method="linear").encoding.outcome
    draws = torch.tensor([math.log(4) - outcome.log_rate, math.log(2)]).repeat(120, 2, 1)
    draws += 0.1 * torch.randn(draws.shape)
    usual = outcome.predictive(Outputs(draws), None).std
    assert usual.tolist() == pytest.approx([math.sqrt(4 + 16 / 2)] * 2, rel=0.05)
    draws[0, 0, 1], draws[0, 1, 0] = -15, 20
    assert (outcome.predictive(Outputs(draws), None).std < 1.3 * usual).all()


def test_whole_weights_in_a_process_are_repeated_rows():
    x, weights = torch.randn(30, 1).double(), torch.randint(1, 4, (30,))
    y, rows = x[:, 0].sin() + 0.3 * torch.randn(30), torch.arange(30).repeat_interleave(weights)
    weighted = db.exact.gaussian_process(x, y, weights=weights)
    repeated = db.exact.gaussian_process(x[rows], y[rows])
    assert_close(weighted.predict(x).mean, repeated.predict(x).mean, rtol=0, atol=1e-3)
    assert_close(weighted.predict(x).std, repeated.predict(x).std, rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("method", "rows"), [("auto", 400), ("sgmcmc", 5000), ("gp", 200), *((m, 400) for m in OTHERS)]
)
def test_every_method_follows_the_heavy_rows(method, rows):
    rng, is_heavy = np.random.default_rng(0), np.arange(rows) % 2 == 0
    x, weights = rng.normal(size=(rows, 1)), np.where(is_heavy, 1.95, 0.05)
    if method == "gp":
        model = BayesianRegressor(method).fit(x, is_heavy + 0.1 * rng.normal(size=rows), weights)
        assert model.predict(x).mean() == pytest.approx(0.975, abs=0.05)
        return
    model = BayesianClassifier(method).fit(x, is_heavy, sample_weight=weights)
    assert model.predict_proba(x)[:, 1].mean() > 0.85
    assert model.scores_["accuracy"] > 0.95


def outcome_of(y, x):
    model = BayesianRegressor("linear").fit(x, y)
    return model.posterior_.encoding.outcome, " ".join(model.notices_)


def test_kinds_are_recognised_in_arrays():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 2))
    latent = x[:, 0] + rng.normal(size=500)
    for mean in (0.5, 20):
        outcome, notice = outcome_of(rng.poisson(mean * np.exp(0.5 * x[:, 0])), x)
        assert isinstance(outcome, CountOutcome)
        assert "--task regression --min=-inf --max=inf" in notice
    assert isinstance(outcome_of((4 + latent).round().clip(1, 5), x)[0], GradeOutcome)
    for y, bounds in [
        (1 / (1 + np.exp(-latent)), (0, 1)),
        (100 / (1 + np.exp(-2 - latent)), (0, 100)),
        (np.exp(latent), (0, math.inf)),
        (latent.clip(max=1.5), (-math.inf, 1.5)),
        (latent, (-math.inf, math.inf)),
        # Whole numbers with far less noise than a count has.
        ((40 + 9 * x[:, 0] + rng.normal(size=500)).round(), (0, math.inf)),
    ]:
        outcome, notice = outcome_of(y, x)
        assert (outcome.bounds, hasattr(outcome, "transform")) == (bounds, True)
        assert ("never" in notice) == any(map(math.isfinite, bounds))
    free = BayesianRegressor("linear", task="regression", min=-math.inf, max=math.inf)
    assert free.fit(x, rng.poisson(0.5, 500)).predict_interval(x).min() < 0


@pytest.mark.parametrize(
    ("kind", "column", "value", "more", "message"),
    [
        (
            "declared",
            "y",
            0.4,
            {},
            'line 7, column "y": "0.4" is outside the range from -0.1 to 0.3',
        ),
        ("count", "y", 1.5, {}, "line 7.*is no count"),
        ("count", "years", -1, {}, "line 7.*is negative"),
        ("count", "years", np.nan, {}, "line 7.*is no exposure"),
        ("count", ["years", "y"], [0, 2], {}, "line 7.*leaves no room"),
        ("censored", "dead", 2, {}, "line 7.*neither true nor false"),
        ("cost", "w", -1, {"weight": "w"}, "line 7.*is negative"),
        ("cost", "w", 1, {"min": 2, "max": 1}, "is empty"),
        ("count", "w", 1, {"event": "w"}, "--event does not go with --exposure"),
        ("count", "w", 1, {"max": 5, "task": "count"}, "--max does not go with --task count"),
        ("grade", "w", 1, {"method": "gp"}, "--method gp cannot"),
    ],
)
def test_bad_input_is_refused_with_its_line(kind, column, value, more, message, tmp_path):
    frame, options, _ = table(kind, 40)
    frame = frame.assign(w=1).astype(float)
    frame.loc[5, column] = value
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(db.InputError, match=message):
        db.fit_table(tmp_path / "t.csv", "y", **options | more)


def run(command):
    return main(command.split())


def test_the_command_skips_empty_rows_and_counts_the_whole_error_of_strays(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    frame = table("count", 60)[0]
    frame.loc[:2, ["years", "y"]] = 0
    frame.to_csv("c.csv", index=False)
    assert run("fit c.csv --target y --exposure years --method linear --report c.html") == 0
    assert (
        "Skipped 3 of 60 rows, which have an exposure and a count of 0" in capsys.readouterr().err
    )
    assert 'alt="Observed against expected counts"' in (tmp_path / "c.html").read_text()
    table("censored", 90)[0].to_csv("s.csv", index=False)
    assert run("fit s.csv --target y --event dead --method linear --report s.html") == 0
    assert 'alt="Survival curves"' in (tmp_path / "s.html").read_text()

    (frame := table("percent")[0]).to_csv("p.csv", index=False)
    assert run("fit p.csv --target y --method linear --min=-inf") == 0
    assert '"y" is taken to be never above 100.' in capsys.readouterr().err
    outputs = []
    for value in (100, 130):
        frame.assign(y=frame["y"].where(frame.index > 1, value)).to_csv("new.csv", index=False)
        assert main(["evaluate", "p.dubito", "new.csv"]) == 0
        outputs.append(capsys.readouterr())
    nlls, errors = zip(*(re.findall(r"(?:nll|rmse) +(\S+)", o.out) for o in outputs), strict=True)
    assert nlls[0] == nlls[1]
    assert float(errors[0]) < float(errors[1])
    assert "2 of 400 values" in outputs[1].err
    assert "2 of 400 values" not in outputs[0].err
