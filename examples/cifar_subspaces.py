"""Three subspaces on CIFAR-10 (Izmailov et al. 2019), and whether SGD samples as theory says."""

import common
import pictures

import dubito as db

options = common.options(__doc__)
epochs, more = (160, 140) if options.full else (30, 20)
train, validation, test = pictures.cifar(options.data)
batches = common.loader(*train, collate_fn=pictures.augmented)
models = [pictures.vgg(options.full).to(options.device) for _ in range(2)]
for model in models:
    common.sgd(model, batches, common.falling(0.05, 0.002, epochs))
shared = {"likelihood": "categorical", "prior": db.priors.Normal(precision=5e-4 * len(train[1]))}
sampler = db.EllipticalSlice(chains=1, draws=30, thin=1, warmup=5)
inside = {"infer": sampler, "likelihood_temperature": len(train[1]) / 10}
methods = {
    "SGD": db.MAP(epochs=0),
    "Random": db.Subspace(basis="random", **inside),
    "PCA": db.Subspace(epochs=more, learning_rate=0.02, **inside),
    "Curve": db.Subspace(basis="curve", epochs=more, learning_rate=0.003, **inside),
}
fits = {
    name: db.fit(models if name == "Curve" else models[0], batches, method=method, **shared)
    for name, method in methods.items()
}
rows = []
for name, posterior in fits.items():
    scores = db.evaluate(posterior, test)
    rows.append([name, scores["accuracy"], scores["nll"], scores["ece"], common.doubts(posterior)])
common.table(["Subspace", "Accuracy", "NLL", "ECE", "Doubts"], rows)

study = db.studies.sgd_noise(
    models[0], train, learning_rate=0.01, momentum=0.9, batch_size=128, **shared
)
findings = [[f"`{check.name}`", check.verdict, check.advice] for check in study.assumptions]
common.table(["Assumption", "Verdict", "Finding"], findings)
print(f"The best rate for sampling would be {study.best_learning_rate:.2g}, where 0.01 is used.")
left, right = common.panels(1, 2)
db.geometry.posterior_map(fits["Curve"], train, points=9).plot(left).set_title("The curve's plane")
study.plot(right).set_title("Along the Hessian's eigenvectors")
common.save(options.picture)
