"""This module draws the plots of the report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dubito.data import as_tensor
from dubito.errors import InputError
from dubito.plots import style

#: Beyond so many intervals, dots or classes, a plot is too crowded to read.
_MAX_BARS, _MAX_DOTS, _MAX_CLASSES = 200, 1000, 12
#: More bins give a reliability diagram more detail, and fewer rows in each make it noisier.
_MAX_BINS, _MIN_BIN_ROWS = 10, 20


def predictions(
    truth: Any,
    mean: Any,
    lower: Any,
    upper: Any,
    *,
    name: str = "value",
    ax: "style.Axes | None" = None,
) -> "style.Axes":
    """Plot predictions with their intervals against the truth, for 200 rows at most.

    Each of the four arrays holds a value for each row.
    """
    truth, mean, lower, upper = (_thin(a, _MAX_BARS) for a in _flat(truth, mean, lower, upper))
    ax = style.axis(ax, f"True {name}", f"Predicted {name}")
    ax.vlines(truth, lower, upper, color=style.GREY, alpha=0.5, linewidth=0.8, label="interval")
    held = (lower <= truth) & (truth <= upper)
    ax.plot(truth[held], mean[held], "o", color=style.BLUE, markersize=3, label="held the truth")
    ax.plot(truth[~held], mean[~held], "x", color=style.ORANGE, label="missed it")
    low, high = min(truth.min(), mean.min()), max(truth.max(), mean.max())
    ax.plot([low, high], [low, high], "--", color=style.INK, linewidth=1, label="perfect")
    if low > 0 and high > 100 * low:
        ax.set(xscale="log", yscale="log", ylim=(low / 3, 3 * high))
    elif high > low:
        ax.set_ylim(low - (high - low) / 4, high + (high - low) / 4)
    return style.legend(ax, loc="upper left")


def coverage(cdf_values: Any, *, ax: "style.Axes | None" = None) -> "style.Axes":
    """Plot how often central intervals held the truth, against how often they claim to.

    `cdf_values` are `p.cdf(targets)`. The grey band is two standard errors to each side.
    """
    (cdf_values,), claimed = _flat(cdf_values), np.linspace(0, 1, 101)
    needed = np.sort(2 * np.abs(cdf_values - 0.5))
    held = np.searchsorted(needed, claimed, side="right") / len(cdf_values)
    ax = style.axis(ax, "Interval's claim (%)", "Share that held the truth (%)")
    margin = 2 * np.sqrt(claimed * (1 - claimed) / len(cdf_values))
    return _against_the_claim(ax, claimed, held, margin, marked=False)


def reliability(probs: Any, labels: Any, *, ax: "style.Axes | None" = None) -> "style.Axes":
    """Plot how often the likeliest class was right, against its stated probability.

    This is a reliability diagram (Guo et al. 2017, https://arxiv.org/abs/1706.04599), in up to 10
    groups of equal size. `probs` has the shape `(rows, classes)`, and `labels` `(rows,)`.
    """
    probs, labels = _classes(probs, labels)
    confidence, correct = probs.max(1), probs.argmax(1) == labels
    count = np.clip(len(labels) // _MIN_BIN_ROWS, 1, _MAX_BINS)
    bins = np.array_split(np.argsort(confidence, kind="stable"), count)
    claimed = np.array([confidence[rows].mean() for rows in bins])
    right = np.array([correct[rows].mean() for rows in bins])
    variance = confidence * (1 - confidence)
    margin = np.array([2 * np.sqrt(variance[rows].sum()) / len(rows) for rows in bins])
    ax = style.axis(ax, "Stated confidence (%)", "Share that was right (%)")
    return _against_the_claim(ax, claimed, right, margin, marked=True)


def confusion(
    probs: Any, labels: Any, *, names: Sequence[str] | None = None, ax: "style.Axes | None" = None
) -> "style.Axes":
    """Count rows by their true and their likeliest class, for the 12 most common classes.

    `probs` has the shape `(rows, classes)`, and `labels` `(rows,)`.
    """
    probs, labels = _classes(probs, labels)
    class_sizes = np.bincount(labels, minlength=probs.shape[1])
    common = np.sort(np.argsort(-class_sizes, kind="stable")[:_MAX_CLASSES])
    counts = (labels == common[:, None]).astype(int) @ (probs.argmax(1)[:, None] == common)
    ax = style.axis(ax, "Predicted class", "True class", "Number of rows")
    shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else style.INK
        size = "medium" if len(common) < 7 else "x-small"
        ax.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=size)
    ticks = [style.short(str(i if names is None else names[i])) for i in common]
    slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if sum(map(len, ticks)) > 30 else {}
    ax.set_xticks(range(len(common)), ticks, **slant)
    ax.set_yticks(range(len(common)), ticks)
    return ax


def gains(
    rows: Any, cases: Any, *, name: str = "cases", ax: "style.Axes | None" = None
) -> "style.Axes":
    """Plot the share of a class's cases among the likeliest rows, against those rows' share."""
    rows, cases = _flat(rows, cases)
    shares = np.linspace(0, 1, 201)
    ax = style.axis(ax, "Likeliest rows (%)", f"Share of all {name} among them (%)")
    ax.plot(100 * shares, 100 * np.interp(shares, rows, cases), label="this model", **style.line(0))
    ax.plot([0, 100], [0, 100], "--", color=style.INK, linewidth=1, label="guessing")
    ax.plot(10, 100 * np.interp(0.1, rows, cases), "o", color=style.ORANGE, label="the top tenth")
    return style.legend(ax, loc="lower right")


def uncertainty(
    aleatoric: Any, epistemic: Any, *, unit: str = "", ax: "style.Axes | None" = None
) -> "style.Axes":
    """Plot each row's epistemic uncertainty against its aleatoric uncertainty.

    For a numeric target, give the square roots of the two variances.
    """
    aleatoric, epistemic = (_thin(values, _MAX_DOTS) for values in _flat(aleatoric, epistemic))
    unit = unit and f" ({unit})"
    ax = style.axis(ax, f"Noise in the data{unit}", f"Doubt about the model{unit}")
    ax.plot(aleatoric, epistemic, "o", color=style.BLUE, markersize=3, alpha=0.5, label="a row")
    top = min(aleatoric.max(), 1.2 * epistemic.max())
    ax.plot([0, top], [0, top], "--", color=style.INK, linewidth=1, label="both equal")
    return style.legend(ax, loc="upper left")


def effect(
    values: Any,
    mean: Any,
    lower: Any,
    upper: Any,
    *,
    name: str = "Input",
    of: str = "Prediction",
    ax: "style.Axes | None" = None,
) -> "style.Axes":
    """Plot the prediction and its band as one input takes `values`: numbers, dates or labels."""
    mean, lower, upper = _flat(mean, lower, upper)
    if len(values) and isinstance(values[0], str):
        ax, rows = style.axis(ax, of, name), np.arange(len(values))[::-1]
        ax.hlines(rows, lower, upper, color=style.BLUE, alpha=0.3, linewidth=7, label="95% band")
        ax.plot(mean, rows, "o", color=style.BLUE, label="average")
        ax.set_yticks(rows, [style.short(value) for value in values])
        ax.set_ylim(-0.6, len(values) + 0.3)
        return style.legend(ax, loc="upper center", ncols=2)
    is_dated = str(getattr(values, "dtype", None)).startswith("datetime")
    values, ax = values if is_dated else _flat(values)[0], style.axis(ax, name, of)
    _line_in_band(ax, values, mean, lower, upper, label="average")
    ax.tick_params(axis="x", labelrotation=30 * is_dated)
    return style.legend(ax)


def forecast(
    past: Any,
    truth: Any,
    times: Any,
    mean: Any,
    lower: Any,
    upper: Any,
    *,
    name: str = "Time",
    of: str = "Value",
    ax: "style.Axes | None" = None,
) -> "style.Axes":
    """Plot the `truth` at `past` times, and a forecast with its band at other `times`."""
    (mean, lower, upper), ax = _flat(mean, lower, upper), style.axis(ax, name, of)
    ax.plot(
        past, *_flat(truth), color=style.GREY, marker=".", markersize=3, lw=0.8, label="observed"
    )
    _line_in_band(ax, times, mean, lower, upper, label="forecast")
    return style.legend(ax, ncols=3)


def spread(
    effects: Any,
    new: Any,
    *,
    name: str = "Labels",
    unit: str = "Effect",
    ax: "style.Axes | None" = None,
) -> "style.Axes":
    """Plot a histogram of the known labels' effects, and the range of draws for a `new` one."""
    (effects,), ax = _flat(effects), style.axis(ax, unit, f"Labels of {name}")
    ends = np.quantile(_flat(new)[0], [0.025, 0.975])
    ax.axvspan(*ends, color=style.BLUE, alpha=0.2, lw=0, label="a new one, 95%")
    ax.hist(effects, bins=min(30, 2 + len(effects) // 5), color=style.BLUE, label="known")
    ax.margins(y=0.25)
    return style.legend(ax, ncols=2, loc="upper center")


def survival(
    times: Any, observed: Any, predicted: Any, *, name: str = "Time", ax: "style.Axes | None" = None
) -> "style.Axes":
    """Plot the shares beyond each time, `(groups, times)`, observed and predicted."""
    ax, times = style.axis(ax, name, "Share with no event yet (%)"), _flat(times)[0]
    pairs = zip(
        *(100 * np.atleast_2d(np.asarray(t, float)) for t in (observed, predicted)), strict=True
    )
    for index, (steps, curve) in enumerate(pairs):
        ax.step(
            times,
            steps,
            where="mid",
            color=style.line(index)["color"],
            alpha=0.4,
            lw=2.5,
            label=None if index else "observed",
        )
        ax.plot(times, curve, label=f"model, group {index + 1}", **style.line(index))
    ax.set_ylim(0, 102)
    return style.legend(ax, loc="lower left")


def frequencies(
    values: Any,
    observed: Any,
    expected: Any,
    *,
    name: str = "Count",
    ax: "style.Axes | None" = None,
) -> "style.Axes":
    """Plot how many rows have each of some named values, and how many were expected to."""
    (observed, expected), ax = _flat(observed, expected), style.axis(ax, name, "Rows")
    places = np.arange(len(values))
    ax.bar(places, observed, color=style.GREY, alpha=0.5, label="observed")
    ax.plot(places, expected, label="expected", **style.line(0, marked=True))
    ax.set_xticks(
        places, [style.short(str(value)) for value in values], rotation=45 * (len(values) > 7)
    )
    return style.legend(ax)


def chains(
    values: Any, *, of: str = "Fit to the rows", ax: "style.Axes | None" = None
) -> "style.Axes":
    """Plot a quantity of shape `(chains, draws)` along the first four chains."""
    ax = style.axis(ax, "Draw", of)
    for index, series in enumerate(np.atleast_2d(_array(values))[:4]):
        ax.plot(series, label=f"chain {index + 1}", linewidth=1, **style.line(index))
    return style.legend(ax, ncols=2)


def _against_the_claim(
    ax: "style.Axes", claimed: Any, observed: Any, margin: Any, *, marked: bool
) -> "style.Axes":
    """Draw observed shares against claimed ones, with a band of `margin` around the diagonal."""
    band = (100 * (claimed + side * margin).clip(0, 1) for side in (-1, 1))
    ax.fill_between(100 * claimed, *band, color=style.GREY, alpha=0.3, lw=0, label="within chance")
    ax.plot(100 * claimed, 100 * observed, label="this model", **style.line(0, marked=marked))
    ax.plot(100 * claimed, 100 * claimed, "--", color=style.INK, linewidth=1, label="perfect")
    return style.legend(ax, loc="upper left")


def _array(values: Any) -> NDArray[np.float64]:
    return as_tensor(values, "the values to plot").double().cpu().numpy()


def _flat(*arrays: Any) -> list[NDArray[np.float64]]:
    """Flatten the arrays, and raise unless all have the same positive length."""
    flat = [_array(values).ravel() for values in arrays]
    if len({len(values) for values in flat}) > 1 or not len(flat[0]):
        raise InputError(f"the arrays hold {[len(v) for v in flat]} values. Give one for each row.")
    return flat


def _classes(probs: Any, labels: Any) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return probabilities `(rows, classes)` and labels, without the rows that have no label."""
    probs, (labels,) = _array(probs), _flat(labels)
    probs = np.stack([1 - probs, probs], -1) if probs.size == labels.size else probs
    probs = probs.reshape(-1, probs.shape[-1])
    if len(probs) != len(labels) or not (labels >= 0).any():
        raise InputError(f"there are {len(probs)} rows of probabilities and {len(labels)} labels.")
    return probs[labels >= 0], labels[labels >= 0].astype(int)


def _thin(values: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """Return evenly spaced values, no more than `most` of them."""
    return values[:: -(-len(values) // most)]


def _line_in_band(
    ax: "style.Axes", places: Any, mean: Any, lower: Any, upper: Any, *, label: str
) -> None:
    ax.fill_between(places, lower, upper, color=style.BLUE, alpha=0.2, lw=0, label="95% band")
    ax.plot(places, mean, label=label, **style.line(0))
