"""Every method follows the model to a GPU. These skip where there is none."""

import copy

import polars as pl
import pytest
import torch
import zoo
from every_method import EVERY, class_name, unlisted_samplers
from problems import LINE, LINE_COVARIANCE, LINE_MEAN, LINE_X, LINE_Y, labelled, mlp, wave
from torch import nn
from torch.testing import assert_close
from trained_models import CASES, trained

import dubito as db

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning"),
]
SHORT = {"chains": 2, "draws": 8, "epochs": 1, "learning_rate": 1e-4, "redraw": False}
METHODS = {
    "laplace": db.Laplace(),
    "last layer": db.Laplace(structure="diag", weights="last_layer", linearised=False),
    "swag": db.SWAG(epochs=6, draws=6),
    "subspace": db.Subspace(epochs=8),
    "dropout": db.MCDropout(kind="concrete", add=0.01, epochs=1, learning_rate=1e-4),
    "vi": db.VI(epochs=3, kl_weight=0.01, learning_rate=0.003, draws=8),
    "sgmcmc": db.SGMCMC(chains=1, draws=8, thin=5),
    "ensemble": db.Ensemble(db.MAP(epochs=1, learning_rate=1e-4), members=2, redraw=False),
    "mclmc": db.MCLMC(warmup=0, thin=1, step_size=0.01, **SHORT),
    "nuts": db.NUTS(warmup=0, step_size=1e-4, max_depth=2, **SHORT),
}
EXACT = [
    db.MCLMC(chains=32, draws=30, thin=5, warmup=300, epochs=100),
    db.NUTS(chains=32, draws=30, warmup=100, epochs=100),
    db.HMC(chains=32, draws=30, warmup=100, epochs=100),
    db.EllipticalSlice(chains=32, draws=30, thin=1, warmup=5, epochs=100),
    db.SMC(),
    db.SGMCMC(chains=8, draws=80, thin=50, redraw=False),
    db.VI(family="full", epochs=500),
    db.VI(family="flow", epochs=300),
    db.Laplace(structure="full", curvature="hessian", refits=1),
]


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CASES)
def test_a_fit_on_the_gpu_keeps_the_models_quality_and_loads_on_the_cpu(name, method, tmp_path):
    if (name, method) == ("float64_collinear", "dropout"):
        pytest.skip("a single linear layer has no inputs to drop but the data")
    case = trained(name)
    model, state = copy.deepcopy(case.model).cuda(), torch.cuda.get_rng_state()
    inputs, _ = zoo.split_batch(next(iter(case.test)))
    options = {"likelihood": case.likelihood, "method": METHODS[method], "validation": case.test}
    posterior = db.fit(model, case.train, **options)
    p = posterior.predict(inputs)
    assert p.outputs.is_cuda
    assert p.epistemic.mean() > 0
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_close(model.state_dict(), case.model.state_dict(), rtol=0, atol=0, check_device=False)
    model_nll, constant = zoo.mean_nll(case), zoo.constant_nll(case)
    assert constant - db.evaluate(posterior, case.test)["nll"] > 0.6 * (constant - model_nll)
    posterior.save(tmp_path / "m.dubito")
    loaded = db.load(tmp_path / "m.dubito", case.model)
    if method != "dropout":  # Attention draws its masks on the device.
        assert_close(loaded.predict(inputs).outputs, p.outputs.cpu(), rtol=0.01, atol=0.01)
    assert loaded.to("cuda").predict(inputs).outputs.is_cuda


@pytest.mark.parametrize("method", EVERY, ids=class_name)
def test_every_method_follows_the_model_to_the_gpu(method, tmp_path, short_training):
    model, (x, y) = nn.Sequential(mlp(3, 4), nn.Tanh(), nn.Dropout(0.1), mlp(4, 1)), wave(48)
    options = {"likelihood": "gaussian", "batch_size": 16}
    point = db.fit(model, (x, y), method=db.MAP(epochs=100, learning_rate=0.03), **options)
    model.load_state_dict(point.sample(1)[0])
    on_gpu, state = copy.deepcopy(model).cuda(), torch.cuda.get_rng_state()
    posterior = db.fit(on_gpu, (x, y), method=method, **options)
    p = posterior.predict(x)
    assert p.outputs.is_cuda
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_close(on_gpu.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)
    posterior.save(tmp_path / "m.dubito")
    loaded = db.load(tmp_path / "m.dubito", model)
    assert not loaded.predict(x).outputs.is_cuda
    assert_close(loaded.to("cuda").predict(x).outputs, p.outputs)


@pytest.mark.parametrize("method", [*EXACT, *unlisted_samplers(EXACT).values()], ids=class_name)
def test_the_line_on_the_gpu(method):
    posterior = db.fit(nn.Linear(1, 1).cuda(), (LINE_X, LINE_Y), method=method, **LINE)
    p, at = posterior.predict(torch.tensor([[4.0]])), torch.tensor([4.0, 1]).double()
    # 4 standard errors at 400 effective draws.
    assert p.mean.item() == pytest.approx((at @ LINE_MEAN).item(), abs=0.1)
    assert p.epistemic.item() == pytest.approx((at @ LINE_COVARIANCE @ at).item(), rel=0.28)
    assert posterior.sample(2)[0]["weight"].is_cuda
    assert p.interval()[0] < p.sample(500).median() < p.interval()[1]


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [("student_t", 2), ("poisson", 1), (db.likelihoods.GaussianMixture(), 6)],
)
@pytest.mark.parametrize("prior", [db.priors.Uniform(low=-3, high=3), db.priors.ScaleMixture()])
def test_other_likelihoods_and_priors_on_the_gpu(likelihood, outputs, prior):
    x, y = wave(50)
    data = x.cuda(), y.abs().round().cuda()
    method = db.MCLMC(chains=2, draws=8, thin=2, warmup=20, epochs=20)
    posterior = db.fit(
        mlp(3, 4, outputs).cuda(), data, likelihood=likelihood, method=method, prior=prior
    )
    assert db.evaluate(posterior, data) == pytest.approx(
        db.evaluate(posterior.to("cpu"), data), rel=1e-3
    )


@pytest.mark.parametrize("name", ["cnn_batchnorm", "lstm_classifier", "transformer"])
def test_the_spectrum_is_that_on_the_cpu(name):
    case = trained(name)
    cpu, gpu = (
        db.geometry.spectrum(model, case.train, likelihood=case.likelihood, steps=12, starts=1)
        for model in (case.model, copy.deepcopy(case.model).cuda())
    )
    assert gpu.largest == pytest.approx(cpu.largest, rel=1e-3)


def test_studies_and_decisions_on_the_gpu(tmp_path, short_training):
    data, (x, y) = labelled(200), labelled(100)
    options, models = {"likelihood": "categorical"}, [mlp(3, 6, 3).cuda() for _ in range(2)]
    for model in models:
        model.load_state_dict(
            db.fit(model, data, method=db.MAP(epochs=100), **options).sample(1)[0]
        )
    model, sgd = models[0], {"learning_rate": 0.1, "batch_size": 20, **options}
    posterior = db.fit(models, data, method=db.Subspace(basis="curve", epochs=20), **options)
    quick = db.SGMCMC(chains=1, draws=8, thin=10)
    comparison = db.compare(model, data, (x, y), methods=[db.Laplace(), quick], **options)
    results = [
        db.geometry.surface(
            model, data, points=3, posterior=db.fit(model, data, **options), **options
        ),
        db.geometry.slices(model, data, along="trajectory", points=3, **options),
        db.geometry.curve(models, data, epochs=20, **options),
        db.geometry.posterior_map(posterior, data, points=3, others={"itself": posterior}),
        db.studies.sgd_noise(model, data, **sgd),
        db.studies.polyak_average(model, data, steps=200, **sgd),
        db.studies.sweep(model, data, (x, y), values=[0.1], runs=2, method=quick, **options),
        db.studies.shift(posterior, x, 5 * x),
        db.studies.adversarial(posterior, (x, y)),
        db.decisions.deferral(posterior, (x, y)),
        comparison,
    ]
    for result in results:
        result.plot().figure.canvas.draw()
    assert not comparison.failures
    scaled = db.calibrate(comparison.stacked, (x, y), method="temperature")
    sets = db.calibrate(scaled, (x, y)).predict(x).prediction_set(0.9).cpu()
    assert sets[torch.arange(100), y].sum() == 91
    assert len(db.decisions.to_label(posterior, x, 3).rows.unique()) == 3
    assert len(db.decisions.to_try(posterior, x, 3, label=0).rows.unique()) == 3
    db.report(posterior, (x, y), tmp_path / "r.html")


@pytest.mark.parametrize("method", ["mclmc", "nuts", "sgmcmc", "vi", "swag"])
def test_a_checkpoint_on_the_gpu(method, tmp_path):
    model, data = mlp(3, 8, 1).cuda(), wave(40)
    options = {"likelihood": "gaussian", "method": METHODS[method], "checkpoint": tmp_path}
    whole = db.fit(model, data, **options)
    max(tmp_path.glob("*.state"), key=lambda path: path.stat().st_mtime_ns).unlink()
    assert torch.equal(db.fit(model, data, **options).draws.weights, whole.draws.weights)


def test_exact_models_and_optimisers_on_the_gpu():
    x, y = (part.cuda() for part in wave(60))
    for fit in (db.exact.linear_regression, db.exact.gaussian_process):
        assert fit(x, y).log_evidence == pytest.approx(fit(x.cpu(), y.cpu()).log_evidence, abs=0.01)
        assert len(db.decisions.to_try(fit(x, y), x, 2).rows) == 2
    assert db.exact.logistic_regression(x, y > 0).predict(x).probs.is_cuda
    model = nn.Linear(3, 1).cuda()
    sampler = db.optim.SGMCMC(model.parameters(), lr=0.01, rows=60)
    collector = db.optim.SWAGCollector(model)
    for _ in range(30):
        sampler.zero_grad()
        (model(x)[:, 0] - y).square().mean().backward()
        sampler.step()
        collector.collect()
    assert collector.posterior((x, y), likelihood="gaussian").predict(x).epistemic.min() > 0


@pytest.mark.parametrize("method", ["mclmc", "laplace", "gp"])
def test_the_command_on_the_gpu(method, tmp_path, capsys, monkeypatch):
    from dubito.cli import main
    from dubito.tables.models import recipe

    monkeypatch.setitem(recipe._EFFORTS, "quick", (0.03, 0.1))
    monkeypatch.chdir(tmp_path)
    x, y = wave(200)
    rows = [",".join(map(str, row)) for row in torch.column_stack([x, y]).tolist()]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,y", *rows]))
    line = f"fit t.csv --target y --method {method} --effort quick --report t.html --device cuda"
    assert main(line.split()) == 0
    assert "engine: fused" not in capsys.readouterr().out
    assert main(["predict", "t.dubito", "t.csv", "--device", "cuda", "--out", "p.csv"]) == 0
    others = ["evaluate t.dubito t.csv", "report t.dubito t.csv --out r.html"]
    others += ["suggest t.dubito t.csv", "suggest t.dubito t.csv --goal max"]
    others += [f"compare t.csv --target y --method {method} --method linear --effort quick"]
    others += ["export t.dubito --out t.onnx --draws 20 --data t.csv"] * (method == "mclmc")
    for other in others:
        assert main([*other.split(), "--device", "cuda"]) == 0
    assert main([*line.split()[:-4], "--out", "cpu.dubito"]) == 0
    gpu, cpu = (db.evaluate(db.load(f"{name}.dubito"), "t.csv")["rmse"] for name in ("t", "cpu"))
    # One network's error varies fourfold with its random numbers, which differ between devices.
    assert gpu < (y.std() if method == "laplace" else 1.3 * cpu)
    on_gpu = torch.tensor(pl.read_csv("p.csv")["prediction"], dtype=torch.float64)
    on_cpu = db.load("t.dubito").predict("t.csv").mean.flatten().double()
    assert_close(on_gpu, on_cpu, rtol=0, atol=0.05)
