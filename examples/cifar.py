"""SWAG and its rivals on CIFAR-10, and on classes that they have not seen (Maddox et al. 2019)."""

import copy

import common
import pictures

import dubito as db

options = common.options(__doc__)
before, averaged, draws = (160, 140, 30) if options.full else (30, 20, 20)


def posteriors(train, validation, classes):
    batches = common.loader(*train, collate_fn=pictures.augmented)
    prior = db.priors.Normal(precision=5e-4 * len(train[1]))  # The weight decay of training.

    def fit(model, method, **more):
        return db.fit(model, batches, likelihood="categorical", method=method, **more)

    model = pictures.vgg(options.full, classes).to(options.device)
    common.sgd(model, batches, common.falling(0.05, 0.01, before))
    rates = common.falling(0.01, 0.0005, averaged)
    baseline = common.sgd(copy.deepcopy(model), batches, rates)
    yield "SGD", fit(baseline, db.MAP(epochs=0))
    steady = {"epochs": averaged, "start": 0, "learning_rate": 0.01}
    yield "SWA", (swa := fit(model, db.SWA(**steady), prior=prior))
    yield "SWAG-diagonal", fit(model, db.SWAG(rank=0, draws=draws, **steady), prior=prior)
    yield "SWAG", fit(model, db.SWAG(draws=draws, **steady), prior=prior)
    yield "KFAC Laplace", fit(baseline, db.Laplace(), validation=validation)
    dropping = db.MCDropout(db.SWA(**steady), add=0.02, epochs=0, draws=draws)
    yield "SWA with dropout", fit(model, dropping, prior=prior)
    yield "SWA with temperature", db.calibrate(swa, validation, method="temperature")


train, validation, test = pictures.cifar(options.data)
axes, rows = common.panels(2, 4, sharex=True, sharey=True).flatten(), {}
for ax, (name, posterior) in zip(axes, posteriors(train, validation, 10), strict=False):
    scores = db.evaluate(posterior, test)
    rows[name] = [name, scores["accuracy"], scores["nll"], scores["ece"], common.doubts(posterior)]
    db.plots.reliability(posterior.predict(test[0]).probs, test[1], ax=ax).set_title(name)
axes[-1].remove()
common.save(options.picture)

five = [(images[labels < 5], labels[labels < 5]) for images, labels in (train, validation)]
for name, posterior in posteriors(*five, 5):
    found = db.studies.shift(posterior, test[0][test[1] < 5], test[0][test[1] >= 5])
    rows[name][-1:-1] = [found.auroc, f"{found.symmetric_kl:.2f}"]
headings = ["Method", "Accuracy", "NLL", "ECE", "Unseen classes: AUROC", "Symmetric KL", "Doubts"]
common.table(headings, rows.values())
