"""laplace-torch's side of laplace_speed.py: answers each JSON request on standard input."""

import json
import resource
import sys
import time
from importlib.metadata import version

import digits
import torch
from laplace import Laplace

# Its Jacobians can exhaust a machine's memory, so fail before they do.
resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))

given = torch.load(sys.argv[1])
torch.set_num_threads(given["threads"])
model = digits.MODELS[given["model"]]().eval()
model.load_state_dict(given["weights"])
loader, queries = digits.training_loader(given["images"], given["labels"]), given["queries"]


def fitted():
    laplace = Laplace(
        model,
        "classification",
        subset_of_weights="all",
        hessian_structure="kron",
        prior_precision=given["precision"],
    )
    laplace.fit(loader)
    return laplace


def fit_seconds():
    started = time.perf_counter()
    fitted()
    return time.perf_counter() - started


def predict_seconds(rows_a_call):
    started = time.perf_counter()
    torch.cat([posterior(part, pred_type="glm") for part in queries.split(rows_a_call)])
    return time.perf_counter() - started


def variances(rows):
    """Of the logits. No public method gives them for classes."""
    covariances = [posterior._glm_predictive_distribution(row[None])[1] for row in queries[:rows]]
    return torch.cat(covariances).diagonal(dim1=1, dim2=2).tolist()


posterior = fitted()
answers = {
    "version": lambda: version("laplace-torch"),
    "fit": fit_seconds,
    "predict": predict_seconds,
    "variances": variances,
}
for line in sys.stdin:
    request, *arguments = json.loads(line)
    print(json.dumps(answers[request](*arguments)), flush=True)
