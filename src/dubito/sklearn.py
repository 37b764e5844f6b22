"""This module offers the model of `dubito fit` as scikit-learn estimators."""

import numbers
import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
import polars as pl
import scipy.sparse
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from dubito.errors import InputError
from dubito.loading import deserialise
from dubito.predictive import Predictive
from dubito.tables import limits
from dubito.tables.encoding import ClassOutcome, Task
from dubito.tables.fitting import fit_table
from dubito.tables.io import forks, frames
from dubito.tables.posterior import TablePosterior

__all__ = ["BayesianClassifier", "BayesianRegressor"]


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """An estimator fits a table model; the regressor and the classifier share this part."""

    posterior_: TablePosterior
    _frame_names: tuple[str, ...] | None

    def __init__(
        self,
        method: str = "auto",
        *,
        time: str | int | None = None,
        group: str | int | None = None,
        independent: bool = False,
        weight: str | int | None = None,
        effort: str = "normal",
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.method = method
        self.time = time
        self.group = group
        self.independent = independent
        self.weight = weight
        self.effort = effort
        self.random_state = random_state
        self.n_jobs = n_jobs

    def predictive(self, X: Any) -> Predictive:
        """Return the whole predictive distribution.

        It holds every draw's outputs, so pass many rows in parts.
        """
        columns = self._columns(X, fitting=False)
        return self.posterior_.predict(columns)

    def predict_frame(self, X: Any, **options: Any) -> Any:
        """Return the columns of X with those that `dubito predict` adds.

        The options are those of `TablePosterior.predict_frame`.
        """
        columns = self._columns(X, fitting=False)
        is_named = hasattr(X, "columns") and list(columns) == list(map(str, X.columns))
        frame = self.posterior_.predict_frame(X if is_named else columns, **options)
        if self.posterior_.classes is None or options.get("total"):
            return frame
        # The labels go back to the type that fit was given, so that they compare with y.
        places = {text: place for place, text in enumerate(self.classes_.astype(str))}
        names = [n for n in frame.columns[len(columns) :] if n.endswith(("prediction", "decision"))]
        labels = {
            name: self.classes_[[places[text] for text in frame[name]]]
            for name in names
            if not name.startswith("p_")
        }
        if hasattr(frame, "assign"):
            return frame.assign(**labels)
        return frame.with_columns(pl.Series(name, v.tolist()) for name, v in labels.items())

    def posterior_for(self, data: Any) -> tuple[TablePosterior, Any]:
        """Return the posterior, and an array X or a pair `(X, y)` as the table that it takes."""
        check_is_fitted(self)
        if isinstance(data, tuple | list) and len(data) == 2:
            columns, targets = self._columns(data[0], fitting=False), _one_column(data[1], None)
            check_consistent_length(next(iter(columns.values())), targets)
            targets = targets if self.posterior_.classes is None else targets.astype(str)
            data = columns | {self.posterior_.encoding.outcome.name: targets}
        elif isinstance(data, np.ndarray):
            data = self._columns(data, fitting=False)
        return self.posterior_, data

    def with_posterior(self, posterior: TablePosterior) -> Self:
        other = type(self).__new__(type(self))
        other.__dict__ = self.__dict__ | {"posterior_": posterior, "checks_": posterior.checks}
        return other

    def unfamiliar(self, X: Any) -> NDArray[np.bool_]:
        """Return a mask `(rows,)` of the rows that are unlike the training data."""
        columns = self._columns(X, fitting=False)
        return self.posterior_.unfamiliar(columns).numpy()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file for `dubito predict` and `dubito.load`.

        The columns of an array are named x0, x1 and so on.
        """
        check_is_fitted(self)
        self.posterior_.save(path)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def __getstate__(self) -> dict[str, Any]:
        """Store the posterior as a model file does, so that it also runs on another processor."""
        state = dict(super().__getstate__())
        if "posterior_" in state:
            state["posterior_"] = self.posterior_.serialise()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "posterior_" in state:
            state = state | {"posterior_": deserialise(*state["posterior_"])}
        super().__setstate__(type(self)().get_params() | state)

    def _fit(
        self, X: Any, y: NDArray[Any], name: Any, beside: dict[str, Any], **options: Any
    ) -> Self:
        self.__dict__.pop("posterior_", None)
        columns = self._columns(X, fitting=True)
        check_consistent_length(next(iter(columns.values())), y)
        if len(y) < limits.MIN_ROWS:
            raise InputError(
                f"X has n_samples={len(y)}, and fitting needs at least {limits.MIN_ROWS}."
            )
        target = name if isinstance(name, str) and name.strip() else "target"
        while target.casefold() in map(str.casefold, columns):
            target += " (y)"
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        options |= {"method": self.method, "effort": self.effort, "seed": seed, "progress": False}
        options |= {"n_jobs": self.n_jobs, "independent": self.independent}
        for role in ("time", "group", "weight", "event", "exposure"):
            options[role] = _name(getattr(self, role, None), columns)
        for role, cells in beside.items():
            # Groups of one row each are no groups.
            if cells is not None and (role != "group" or len(set(np.ravel(cells))) != len(y)):
                if options[role] is not None:
                    raise InputError(f"the setting {role} is given, so fit can take no other.")
                cells = np.asarray(cells)
                if role == "weight":
                    cells = np.full(len(y), cells) if cells.ndim == 0 else cells.astype(float)
                if cells.shape != y.shape:
                    raise InputError(
                        f"the {role}s have the shape {cells.shape}, and y has {y.shape}."
                    )
                options[role], columns[f"({role})"] = f"({role})", cells
        if beside["weight"] is not None and not columns["(weight)"].any():
            raise InputError("every sample weight is zero, so there is nothing to learn from.")
        model = fit_table(columns | {target: y}, target, **options)
        for role in (role for role in beside if options[role] == f"({role})"):
            model = replace(model, encoding=model.encoding.without_reading(f"({role})"))
        self.posterior_, self.scores_ = replace(model, held_out=None), model.scores
        self.checks_, self.notices_ = model.checks, model.notices
        return self

    def _columns(self, X: Any, *, fitting: bool) -> dict[str, Any]:
        """Return the columns of X by name.

        Frames keep their types, and are matched by name once a frame has been fitted. An array is
        matched by position.
        """
        if not fitting:
            check_is_fitted(self)
        forks.require_threads()
        X = X.collect() if hasattr(X, "collect_schema") and hasattr(X, "collect") else X
        if fitting:
            self._frame_names = None
        # scikit-learn records a frame's names only if they are strings.
        names = getattr(self, "_frame_names", None)
        if not fitting and names is None:
            names = getattr(self, "feature_names_in_", None)
        if hasattr(X, "columns"):
            headings, cells = frames.frame_cells(X)
            if len(set(headings)) < len(headings):
                raise InputError("X has two columns of one name.")
            if not (len(headings) and len(cells)):
                raise InputError(f"X has the shape {cells.shape}, so there is nothing in it.")
            are_strings = all(isinstance(name, str) for name in X.columns)
            if fitting:
                self._frame_names = names = headings
                validate_data(
                    self, X if are_strings else np.empty((0, len(names))), skip_check_array=True
                )
            if names is not None and (are_strings or not hasattr(self, "feature_names_in_")):
                return dict(zip(headings, cells, strict=True))
            validate_data(self, X, reset=False, skip_check_array=True)
            columns = cells.get_columns()
        else:
            if scipy.sparse.issparse(X):
                limits.require_shape("X", X.shape[0], X.shape[-1])
                X = X.toarray()
            X = validate_data(self, X, reset=fitting, dtype=None, ensure_all_finite="allow-nan")
            limits.require_shape("X", *X.shape)
            columns = list(X.T)
        names = [f"x{index}" for index in range(len(columns))] if names is None else names
        return dict(zip(names, columns, strict=True))

    def _by_piece(self, X: Any, *summaries: Any) -> list[NDArray[np.float64]]:
        """Return each summary of the predictive, from a piece of X at a time to bound memory."""
        columns = self._columns(X, fitting=False)
        posterior = self.posterior_
        values = posterior.encoding.values(posterior.read(columns))
        parts: list[list[Tensor]] = [
            [summary(predictive) for summary in summaries]
            for predictive, _ in posterior.predict_pieces(values, values)
        ]
        return [np.concatenate([p.cpu() for p in pieces]) for pieces in zip(*parts, strict=True)]


class BayesianRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """This estimator predicts a number with a sampled Bayesian network.

    X may hold text, dates and gaps.

    Args:
        method: As `dubito fit --method`.
        task, min, max: What kind of number y is, as for `fit_table`. None finds out.
        exposure, event, time, group, weight: Columns of X by name or position, as for `fit_table`.
        independent: The rows have neither. Otherwise the fit finds out what is not given.
        effort: "quick", "normal" or "thorough".
        random_state: A seed, a RandomState, or None for a new one each time.
        n_jobs: Cores, counted as scikit-learn does. None follows `joblib.parallel_config`, and
            otherwise takes as many as torch uses.

    Attributes:
        posterior_: What `dubito.load` gives for a table.
        scores_: On rows that the scored draws never saw.
        checks_: Any that is not "ok" was also issued as a `TrustWarning`.
        notices_: What was set aside or assumed.

    >>> X = torch.randn(100, 1).numpy()
    >>> y = 2 * X[:, 0] + 0.5 * torch.randn(100).numpy()
    >>> BayesianRegressor(method="linear").fit(X, y).predict_interval(X[:3]).shape
    (3, 2)
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        task: Task | None = None,
        min: float | None = None,
        max: float | None = None,
        exposure: str | int | None = None,
        event: str | int | None = None,
        time: str | int | None = None,
        group: str | int | None = None,
        independent: bool = False,
        weight: str | int | None = None,
        effort: str = "normal",
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(
            method,
            time=time,
            group=group,
            independent=independent,
            weight=weight,
            effort=effort,
            random_state=random_state,
            n_jobs=n_jobs,
        )
        self.task, self.min, self.max, self.exposure, self.event = task, min, max, exposure, event

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model to X, an array or a data frame with at least 8 rows.

        Args:
            sample_weight: A factor on each row's log-likelihood and scores.
            groups: A label for each row. All rows that are predicted then count as new groups'.
        """
        name, y = getattr(y, "name", None), _one_column(y, "numeric")
        if self.task == "classification":
            raise InputError("a regressor predicts numbers. Use BayesianClassifier.")
        beside, kind = (
            {"weight": sample_weight, "group": groups},
            {"min": self.min, "max": self.max},
        )
        return self._fit(X, y.astype(float), name, beside, task=self.task or "number", **kind)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean `(rows,)`, and if asked the sd, which includes the noise."""
        if return_std:
            return tuple(self._by_piece(X, lambda p: p.mean, lambda p: p.std))
        return self._by_piece(X, lambda p: p.mean)[0]

    def predict_interval(self, X: Any, level: float = 0.95) -> NDArray[np.float64]:
        """Return the ends of the central interval, of shape `(rows, 2)`."""
        return self._by_piece(X, lambda p: torch.stack(p.interval(level), dim=1))[0]


class BayesianClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """This estimator predicts a class with a sampled Bayesian network.

    Its arguments and its other attributes are those of `BayesianRegressor`, less those that
    describe a number.

    Attributes:
        classes_: The labels of the columns of `predict_proba`.

    >>> X = torch.randn(200, 1).numpy()
    >>> y = 2 * X[:, 0] + torch.randn(200).numpy() > 0
    >>> BayesianClassifier(method="logistic").fit(X, y).predict_proba(X[:3]).shape
    (3, 2)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model to X, an array or a data frame with at least 8 rows.

        Args:
            sample_weight: A factor on each row's log-likelihood and scores.
            groups: A label for each row. All rows that are predicted then count as new groups'.
        """
        name, y = getattr(y, "name", None), _one_column(y, None)
        if y.dtype == object and any(label is None for label in y):
            raise InputError("y holds None. Leave out the rows that have no class.")
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        counted = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight)
        if len(classes) < 2 or (counted.shape == y.shape and len(set(codes[counted != 0])) == 1):
            raise InputError("y has only one class, so there is nothing to learn.")
        # By number, since here "a" is not "A", and "NA" is a class like any other.
        beside = {"weight": sample_weight, "group": groups}
        encoding = self._fit(X, codes, name, beside, task="classification").posterior_.encoding
        assert isinstance(encoding.outcome, ClassOutcome)
        classes = classes[[int(code) for code in encoding.outcome.classes]]  # Some may weigh 0.
        outcome = replace(encoding.outcome, classes=tuple(map(str, classes.astype(str))))
        self.posterior_ = replace(self.posterior_, encoding=replace(encoding, outcome=outcome))
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the probabilities `(rows, classes)`, averaged over the draws."""
        return self._by_piece(X, lambda p: p.probs)[0]

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


def _name(column: Any, columns: dict[str, Any]) -> Any:
    """Return the name of a column that may be given by its position."""
    if not isinstance(column, numbers.Integral):
        return column
    if not -len(columns) <= int(column) < len(columns):
        raise InputError(f"X has {len(columns)} columns, so there is none at position {column}.")
    return list(columns)[int(column)]


def _one_column(y: Any, dtype: str | None) -> NDArray[Any]:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
