"""This module measures how well a posterior predicts."""

from typing import Any, Literal, overload

from dubito.posterior import with_data
from dubito.predictive import guessing, scores


@overload
def evaluate(posterior: Any, data: Any, *, by_output: Literal[False] = ...) -> dict[str, float]: ...
@overload
def evaluate(posterior: Any, data: Any, *, by_output: Literal[True]) -> list[dict[str, float]]: ...
def evaluate(posterior: Any, data: Any, *, by_output: bool = False) -> Any:
    """Score the posterior on data in any form that `fit` takes, or a table model on a table.

    The rows are scored a piece at a time, so the memory does not grow with their number.

    Args:
        posterior: Or a fitted estimator, whose data are `(X, y)` or a table with the target.
        by_output: Return a list, with the scores of each output. This keeps a few numbers for
            every value.

    Returns:
        Means over the observed target elements, in the targets' units. For numbers: "nll",
        "rmse", "crps" and "coverage", that of the central 95% interval. For classes: "nll",
        "perplexity", "accuracy", "brier" (from 0 to 2) and "ece" (15 bins of equal width). If there
        are two and both occur, also "auroc" and "average_precision".

    >>> x = torch.randn(200)
    >>> y = 2 * x + 0.5 * torch.randn(200)
    >>> posterior = db.exact.linear_regression(x[:100], y[:100])
    >>> 0.4 < db.evaluate(posterior, (x[100:], y[100:]))["rmse"] < 0.7
    True
    """
    posterior, data = with_data(posterior, data, "evaluate")
    if not by_output:
        return posterior.summary_scores(data)[0]
    values = posterior.pointwise(data)
    columns = guessing.by_column(values).values()
    return [scores.summarise(scores.of_column(values, places)) for places in columns]
