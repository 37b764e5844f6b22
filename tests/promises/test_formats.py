"""Files of every format must open in every later release, and answer as they did when written.

Each folder format_N/ holds sample files and their answers, and none changes once it is released.
A new format adds its folder with `write(HERE / "format_N")`, and the tests find it there.
"""

import contextlib
import datetime
import functools
import io
import json
import math
import random
import tempfile
import warnings
from pathlib import Path
from statistics import NormalDist

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import dubito as db
from dubito.cli import main
from dubito.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = [
    pytest.mark.filterwarnings("ignore::dubito.TrustWarning"),
    # To stay small, some samples have fewer draws than chains.
    pytest.mark.filterwarnings("ignore:Found chain dimension"),
]

HERE = Path(__file__).parent
ANSWERS = "full_answers.json"
INPUTS = torch.tensor([[0.5, -1.0, 2.0], [0.0, 0.3, -0.7]])
TOKENS = torch.tensor([[1, 4, 0], [2, 0, 0]])
ROWS = {"size": [0.2, None], "kind": ["oak", "ash"], "day": ["2024-03-01", "2024-11-20"]}
#: A usual row, one with gaps, one whose numbers are an odd pair, and one with a new label.
HOUSES = {
    "size": [0.2, None, 1.6, -0.4],
    "rooms": [0.3, 0.1, -1.6, -0.5],
    "floor": [13, 4, 12, 20],
    "kind": ["oak", None, "elm", "ash"],
    "garden": ["yes", "no", "no", "yes"],
    "day": ["2024-03-01", "2023-11-20", "2023-06-04", "2024-07-14"],
}

#: The arguments of `dubito` that write each table model. Further samples derive from these.
COMMANDS = {
    "table_default": "fit --target price",
    "table_mixture": "fit --target price",
    "table_classes": "fit --target grade",
    "table_linear": "fit --target score --method linear",
    "table_gp": "fit --target score --method gp",
    "table_logistic": "fit --target grade --method logistic",
    "table_laplace": "fit --target score --method laplace",
    "table_dropout": "fit --target grade --method dropout",
    "table_stack": "compare --target price --method mclmc --method ensemble --method map",
    "table_headerless": "fit --target 7 --header 0 --method linear",
    "table_units": "fit --target score --method linear",
    "table_terms": "fit --target price --time day --group floor --method linear",
    "table_smooth": "fit --target bump --min 0 --max 1 --drop day --drop floor",
    "table_counts": "fit --target visits --exposure floor",
    "table_grades": "fit --target stars --task ordinal --method linear",
    "table_censored": "fit --target price --event garden --method linear",
}
CALIBRATED_TABLES = {"table_calibrated": "table_default", "table_calibrated_sets": "table_dropout"}
EXACT = [
    "linear", "logistic", "gp", "gp_features", "gp_per_column", "named_linear", "named_logistic",
    "named_gp", "calibrated_linear",
]  # fmt: skip


class Absolute(db.likelihoods.Likelihood):
    def distribution(self, outputs):
        return torch.distributions.Laplace(outputs, 0.5, validate_args=False)

    def __repr__(self):
        return "Absolute()"


class Softened(db.likelihoods.Categorical):
    def distribution(self, outputs):
        return super().distribution(outputs / 2)


class TwoAnswers(nn.Linear):
    def forward(self, inputs):
        return {"inputs": inputs, "answer": super().forward(inputs)}


def doubled_answer(returned):
    return 2 * returned["answer"]


#: The user's own code, which both `fit` and `load` are given.
USER_CODE = {
    "user_code": {"likelihood": Absolute(), "output": doubled_answer},
    "user_categorical": {"likelihood": Softened()},
}


def network(name):
    """Return the architecture of a sample, or None if its file needs none."""
    if name in EXACT or "table" in name:
        return None
    if name == "user_code":
        return TwoAnswers(3, 1)
    if name == "user_categorical":  # The logits are (rows, 4 classes, 3 positions).
        return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 1))
    if name == "embedding":
        layers = nn.Embedding(5, 2, padding_idx=0), nn.Flatten(), nn.Linear(6, 3), nn.Linear(3, 1)
        layers[2].requires_grad_(False)
        return nn.Sequential(*layers)
    if name == "without_base":
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
        nn.utils.vector_to_parameters(torch.arange(31.0) % 7 / 4 - 0.75, model.parameters())
        return model
    if name.startswith(("vi_", "ivon", "laplace_", "nuts", "stuck")):
        return nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))
    outputs = 3 if name in ("laplace", "calibrated", "default_classes") else 1
    first, last = nn.Sequential(nn.Linear(3, 4)), nn.Sequential(nn.Linear(4, outputs))
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.1), last)


@functools.cache
def houses(rows, seed):
    """Return a table, from the only random stream that Python promises to keep."""
    uniform, records = random.Random(seed).random, []
    for _ in range(rows):
        size, spread, noise = (NormalDist().inv_cdf(uniform()) for _ in range(3))
        floor, kind, garden = int(30 * uniform()), ["oak", "elm"][uniform() < 0.5], uniform() < 0.4
        # The thirteenth floor is unlike its neighbours, which earns it an indicator.
        score = size + 0.5 * (kind == "oak") + 0.5 * garden - 3 * (floor == 13) + 0.4 * noise
        records.append(
            {
                "size": round(size, 3) if uniform() > 0.08 else None,
                "rooms": round(size + 0.2 * spread, 3),
                "floor": floor,
                "kind": kind,
                "garden": "yes" if garden else "no",
                "day": str(datetime.date(2023, 1, 1) + datetime.timedelta(int(700 * uniform()))),
                "score": round(score, 3),
                "price": round(1000 * math.exp(score), 1),
                "bump": round(math.exp(-((size + 0.2 * spread) ** 2)), 3),
                "visits": int(floor * math.exp(score) / 10),
                "stars": 1 + (score > 0) + (score > 1),
                "grade": ["low", "mid", "high"][(score > 0) + (score > 1)],
            }
        )
    return pl.DataFrame(records)


def table_text(name, seed=0):
    """Return a table as the CSV that a sample reads. Seed 0 gives its training rows."""
    name = CALIBRATED_TABLES.get(name, name)
    target = COMMANDS[name].split()[2].replace("7", "score")
    table = houses(2000 if name == "table_mixture" and not seed else 80, seed)
    table = table.select(*HOUSES, target)
    if name == "table_units":
        table = table.with_columns(
            pl.col("size").cast(str).str.replace(".", ",", literal=True) + " kg",
            pl.col("score").cast(str).str.replace(".", ",", literal=True) + " €",
            pl.col("day").str.to_date().dt.strftime("%d/%m/%Y"),
        )
        return table.write_csv(separator=";", decimal_comma=True)
    return table.write_csv(include_header=name != "table_headerless")


@contextlib.contextmanager
def csv_file(text):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "houses.csv")
        path.write_text(text, encoding="utf-8")
        yield path


@contextlib.contextmanager
def new_inputs(name):
    if name == "table_headerless":
        with csv_file(pl.DataFrame(HOUSES).write_csv(include_header=False)) as path:
            yield path
    elif name == "table_units":
        # Only the training table says that 03/04 is in April.
        yield HOUSES | {"size": ["0,25 kg"] * 4, "day": ["03/04/2024"] * 4}
    elif name.startswith("table_"):
        yield HOUSES
    elif name.endswith("_table"):
        yield ROWS
    elif name.startswith("named_"):
        yield named(INPUTS).select("c", "a", "b")
    else:
        yield TOKENS if name == "embedding" else INPUTS


def named(inputs):
    return pl.DataFrame(inputs.numpy(), schema=["a", "b", "c"], orient="row")


def wave(rows):
    inputs = torch.randn(rows, 3)
    return inputs, torch.sin(2 * inputs[:, 0]) + 0.5 * inputs[:, 1] + 0.2 * torch.randn(rows)


def labelled(rows):
    inputs = torch.randn(rows, 3)
    return inputs, torch.distributions.Categorical(logits=2 * inputs).sample()


def network_samples():
    """Yield the name and the posterior of each sample that has a network of the user's."""
    numbers, brief = wave(30), {"draws": 8, "epochs": 2, "learning_rate": 0.01}
    slices = db.EllipticalSlice(chains=1, draws=8, thin=1, warmup=2)
    methods = {
        "chains": db.MCLMC(chains=2, thin=2, warmup=20, **brief),
        "swag": db.SWAG(epochs=6, draws=4, rank=2),
        "subspace": db.Subspace(basis="random", rank=2, infer=slices),
        "dropout": db.MCDropout(kind="concrete", epochs=2, draws=6),
        "members": db.Ensemble(db.Laplace(weights="last_layer"), members=2, redraw=False),
        "dropout_members": db.Ensemble(db.MCDropout(draws=4), members=2, redraw=False),
        "vi_diag": db.VI(kl_weight=1, epochs=20, draws=8),
        "vi_full": db.VI(family="full", kl_weight=1, epochs=20, draws=8),
        "vi_flow": db.VI(family="flow", kl_weight=1, epochs=20, draws=8),
        "ivon": db.IVON(epochs=20, draws=8),
        "nuts": db.NUTS(chains=2, warmup=20, max_depth=3, **brief),
        # Chains that never move have an infinite R-hat, which JSON has no number for.
        "stuck": db.HMC(chains=2, warmup=2, steps=1, step_size=1e-20, **brief),
        "laplace_last_layer": db.Laplace(weights="last_layer", draws=8),
        "laplace_full": db.Laplace(structure="full", draws=8),
        "laplace_sampled": db.Laplace(structure="diag", linearised=False, draws=8),
    }
    for name, method in methods.items():
        yield name, db.fit(network(name), numbers, likelihood="gaussian", method=method)
    yield "default", db.fit(network("default"), numbers, likelihood="gaussian", validation=wave(30))
    yield (
        "default_classes",
        db.fit(network("default_classes"), labelled(30), likelihood="categorical"),
    )
    model, loss = network("without_base"), nn.CrossEntropyLoss(torch.arange(1.0, 4), ignore_index=7)
    earlier = db.fit(model, labelled(30), likelihood=loss)
    yield "without_base", db.fit(model, labelled(30), likelihood=loss, prior=earlier).without_base()
    options = {"likelihood": "categorical", "method": db.Laplace()}
    laplace = db.fit(network("laplace"), labelled(30), **options)
    yield "laplace", laplace
    scaled = db.calibrate(laplace, labelled(30), method="temperature")
    yield "calibrated", db.calibrate(scaled, labelled(30))
    rivals = [methods["chains"], methods["swag"]]
    ranking = db.compare(network("stack"), numbers, wave(30), likelihood="gaussian", methods=rivals)
    yield "stack", ranking.stacked
    priors = {"*.bias": db.priors.StudentT(dof=5), "0.*": db.priors.Laplace(scale=0.5)}
    tokens = torch.randint(5, (30, 3)), numbers[1]
    options = {"likelihood": "gaussian", "method": db.MAP(epochs=5), "prior": priors}
    yield "embedding", db.fit(network("embedding"), tokens, **options)
    pair = db.Ensemble(db.MAP(epochs=5), members=2)
    positions = numbers[0], torch.randint(4, (30, 3))
    for name, data in {"user_code": numbers, "user_categorical": positions}.items():
        yield name, db.fit(network(name), data, method=pair, **USER_CODE[name])


def exact_samples():
    (inputs, targets), exact = wave(30), db.exact
    yield "linear", (linear := exact.linear_regression(inputs, targets))
    yield (
        "calibrated_linear",
        db.calibrate(db.calibrate(linear, wave(30), method="temperature"), wave(30)),
    )
    yield "logistic", exact.logistic_regression(inputs, targets > 0, draws=64)
    kernels = {
        "gp": exact.RBF(),
        "gp_features": exact.RandomFeatures(exact.InfiniteNetwork(), width=16, seed=2),
        "gp_per_column": exact.RBF(per_column=True),
    }
    for name, kernel in kernels.items():
        yield name, exact.gaussian_process(inputs, targets, kernel=kernel)
    frame, labels = named(inputs), inputs.argmax(1)
    yield "named_linear", exact.linear_regression(frame, targets, intercept=False)
    yield "named_logistic", exact.logistic_regression(frame, labels, classes=3, draws=64)
    yield "named_gp", exact.gaussian_process(frame, targets, kernel=exact.Linear())


def estimator_samples():
    table = houses(80, 0)
    inputs, prices = table.select(*ROWS), table["price"].to_numpy()
    yield "number_table", BayesianRegressor("ensemble").fit(inputs, prices).posterior_
    people = inputs.with_columns(
        kind=pl.Series(["oak", *(f"tree {i}" for i in range(19))] * 4, dtype=pl.Categorical),
        day=pl.col("day") + "T00:00+09:00",
    )
    yield "hashed_and_zoned_table", BayesianRegressor("linear").fit(people, prices).posterior_
    yield "class_table", BayesianClassifier("ensemble").fit(inputs, prices > 1500).posterior_


def write(folder):
    """Write the samples that the folder lacks, in the current format, and their answers."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", db.TrustWarning)
        torch.manual_seed(0)
        for name, posterior in (*network_samples(), *exact_samples(), *estimator_samples()):
            if not (path := folder / f"{name}.dubito").exists():
                posterior.save(path)
        for name, command in COMMANDS.items():
            if not (path := folder / f"{name}.dubito").exists():
                with csv_file(table_text(name)) as data, contextlib.redirect_stdout(io.StringIO()):
                    options = ["--effort", "quick", "--out", str(path)]
                    assert main([*command.split(), str(data), *options]) == 0
        for name, source in CALIBRATED_TABLES.items():
            if not (path := folder / f"{name}.dubito").exists():
                posterior = db.load(folder / f"{source}.dubito")
                for seed, method in enumerate(["temperature", "conformal"], start=2):
                    with csv_file(table_text(name, seed)) as data:
                        posterior = db.calibrate(posterior, data, method=method)
                posterior.save(path)
        fresh = {p.stem: answers(opened(p), p.stem) for p in sorted(folder.glob("*.dubito"))}
    kept = frozen(folder) if (folder / ANSWERS).exists() else {}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in (fresh | kept).items()]
    (folder / ANSWERS).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def opened(path):
    return db.load(path, network(path.stem), **USER_CODE.get(path.stem, {}))


def frozen(folder):
    return json.loads((folder / ANSWERS).read_text())


def listed(*arrays):
    """Return all the values as one list, with the digits of a float32."""
    values = np.concatenate([np.asarray(array, dtype=float).ravel() for array in arrays])
    return [float(f"{value:.7g}") for value in values]


def fingerprint(array):
    """Return the size, the norm and the two ends, which stand in for a long array."""
    values = np.asarray(array, dtype=float).ravel()
    return listed(values.size, np.linalg.norm(values), values[0], values[-1])


def described(posterior):
    """Return the stored settings and checks, in the layout in which their answers were frozen.

    A stored setting that is no longer the default is printed, where it was left out.
    """
    checks = (f"{check.verdict:<5} {check.advice}" for check in posterior.checks)
    return [*db.Posterior._heading(posterior), *checks]


def answers(posterior, name):
    """Return all that a posterior shows in public, apart into inexact numbers and the rest."""
    numbers = {f"estimate {key}": listed(value) for key, value in posterior.estimates.items()}
    facts = {
        "repr": [line.replace(", prior_sd=1.0)", ")") for line in described(posterior)],
        "checks": [[c.name, repr(float(c.value)), c.verdict] for c in posterior.checks],
    }
    with new_inputs(name) as inputs:
        predictive = posterior.predict(inputs)
        if isinstance(posterior, db.TablePosterior):
            facts["classes"] = posterior.classes
            facts["unfamiliar"] = posterior.unfamiliar(inputs).tolist()
        if isinstance(posterior, db.exact.GaussianProcessPosterior):
            numbers["functions"] = listed(posterior.functions(inputs, 2))
        with contextlib.suppress(db.InputError):
            numbers["novelty"] = listed(posterior.novelty(inputs))
            facts["flagged"] = posterior.unfamiliar(inputs, false_alarms=0.5).tolist()
    facts["shape"] = list(predictive.outputs.shape)
    if predictive.is_classes:
        numbers["probs"] = listed(predictive.probs)
        numbers["set"] = listed(predictive.prediction_set(0.8))
    else:
        numbers["mean"] = listed(predictive.mean)
        numbers["interval"] = listed(*predictive.interval(0.8))
    numbers["aleatoric"] = listed(predictive.aleatoric)
    numbers["epistemic"] = listed(predictive.epistemic)
    for coefficients in ("mean", "map", "mle", "covariance"):
        if name in EXACT and hasattr(posterior, coefficients):
            numbers[f"coefficients' {coefficients}"] = fingerprint(getattr(posterior, coefficients))
    # Not every kind of posterior has these. Those that had them must keep them.
    with contextlib.suppress(db.InputError):
        states = posterior.sample(2, seed=1)
        facts["state"] = sorted(states[0])
        numbers["sample"] = fingerprint(
            listed(*(state[key] for state in states for key in facts["state"]))
        )
        numbers["log_density"] = listed(posterior.log_density(states[0]))
    with contextlib.suppress(db.InputError):
        tree = posterior.to_arviz()
        facts["chains"] = [tree["posterior"].sizes[axis] for axis in ("chain", "draw")]
        drawn = tree["posterior"].data_vars
        numbers["arviz"] = fingerprint(listed(*(drawn[key] for key in sorted(drawn))))
        if "sample_stats" in tree.children:
            for key, values in tree["sample_stats"].data_vars.items():
                numbers[f"statistic {key}"] = fingerprint(values)
                facts[f"type of {key}"] = values.dtype.kind
    if name.startswith("table_"):
        with csv_file(table_text(name, seed=1)) as data:
            scores = db.evaluate(posterior, data)
        numbers |= {f"score {key}": listed(value) for key, value in scores.items()}
    return {"numbers": numbers, "facts": facts}


def close_to(numbers):
    # The weights are float32, and another processor rounds their products differently.
    return pytest.approx(numbers, rel=1e-4, abs=1e-6)


def assert_answers_as_it_did(posterior, path):
    actual, expected = answers(posterior, path.stem), frozen(path.parent)[path.stem]
    for key, fact in expected["facts"].items():
        assert actual["facts"].get(key) == fact, key
    for key, numbers in expected["numbers"].items():
        assert actual["numbers"].get(key) == close_to(numbers), key


def each_sample(pattern="*"):
    paths = sorted(HERE.glob(f"format_*/{pattern}.dubito"))
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


@pytest.mark.parametrize("folder", sorted(HERE.glob("format_*/")), ids=lambda folder: folder.name)
def test_no_sample_is_missing(folder):
    assert {path.stem for path in folder.glob("*.dubito")} == set(frozen(folder))


@each_sample()
def test_opens_and_answers_as_it_did(path):
    assert_answers_as_it_did(opened(path), path)


@each_sample()
def test_answers_the_same_once_saved_again(path, tmp_path):
    opened(path).save(tmp_path / path.name)
    assert_answers_as_it_did(opened(tmp_path / path.name), path)


@each_sample("table_*")
def test_a_table_model_still_knows_its_training_rows(path, tmp_path):
    opened(path).save(tmp_path / path.name)
    for posterior in (opened(path), opened(tmp_path / path.name)):
        with csv_file(table_text(path.stem)) as data, pytest.raises(db.InputError, match="rows"):
            db.calibrate(posterior, data)


@each_sample("table_linear")
def test_a_table_model_can_be_calibrated_on_new_rows(path):
    with csv_file(table_text(path.stem, seed=1)) as data:
        assert "conformal" in [check.name for check in db.calibrate(opened(path), data).checks]


@each_sample("user_*")
def test_the_users_code_must_be_given_again(path):
    with pytest.raises(db.InputError, match=r"likelihood|output"):
        db.load(path, network(path.stem))


FIRST_ANSWERS = json.loads((HERE / "format_1" / "answers.json").read_text())


@pytest.mark.parametrize("name", FIRST_ANSWERS)
def test_the_first_samples_give_the_answers_recorded_with_them(name):
    posterior = opened(HERE / "format_1" / f"{name}.dubito")
    numbers = answers(posterior, name)["numbers"]
    keys = ["probs", "set", "mean", "interval", "aleatoric", "epistemic"]
    assert [check.name for check in posterior.checks] == FIRST_ANSWERS[name]["checks"]
    actual = [value for key in keys for value in numbers.get(key, ())]
    assert actual == close_to(FIRST_ANSWERS[name]["numbers"])
