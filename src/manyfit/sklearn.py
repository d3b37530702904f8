"""Regressors for scikit-learn's pipelines and searches."""

import warnings
from typing import Any

import numpy as np

from ._estimators.ols import ols
from ._extras import require
from ._inputs import frames
from ._status import FitWarning, Status

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, validate_data  # noqa: E402

__all__ = ["GroupedRegression", "LinearRegression"]


def _read_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; it must be ({rows},).")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must be 0 or more, and the weights cannot all be zero.")
    return weights


class LinearRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """scikit-learn's `LinearRegression`, with inference.

    Attributes
    ----------
    coef_, intercept_
        As in scikit-learn: where terms depend on each other, the solution of least norm.
    result_ : Fit
        With standard errors, p-values and the rest.
    """

    def __init__(
        self, fit_intercept: bool = True, cov: Any = "classical", threads: int | None = None
    ) -> None:
        self.fit_intercept, self.cov, self.threads = fit_intercept, cov, threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LinearRegression":
        given, (X, y) = X, validate_data(self, X, y, multi_output=True, y_numeric=True)
        named = frames.library_of(given) == "pandas" and hasattr(self, "feature_names_in_")
        design = type(given)(X, columns=given.columns, copy=False) if named else X
        weights = _read_weights(sample_weight, len(X))
        with warnings.catch_warnings():  # scikit-learn takes a dependent design in its stride
            warnings.simplefilter("ignore", FitWarning)
            fit = ols(
                design,
                y,
                intercept=self.fit_intercept,
                weights=weights,
                min_obs=1,
                cov=self.cov,
                threads=self.threads,
            )
        self.result_, self.coef_ = fit, np.array(fit.coef[..., -X.shape[1] :])
        self.intercept_ = fit.coef[..., 0].copy()[()] if self.fit_intercept else 0.0
        if np.any(fit.status & Status.ALIASED):
            self._take_least_norm(X, np.ones(len(X)) if weights is None else weights)
        return self

    def _take_least_norm(self, X: np.ndarray, weights: np.ndarray) -> None:
        """Drop the part of the solution that lies along the dependences."""
        mean = np.average(X, 0, weights) * self.fit_intercept
        rank = int(np.max(self.result_.rank)) - self.fit_intercept
        span = np.linalg.svd((X - mean) * np.sqrt(weights)[:, None], full_matrices=False)[2][:rank]
        basic = np.nan_to_num(self.coef_)
        self.coef_ = basic @ span.T @ span
        self.intercept_ = self.intercept_ + (basic - self.coef_) @ mean

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_


class GroupedRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A linear model for each group of rows. A row of an unseen group is predicted as NaN.

    Parameters
    ----------
    by : column name or position, or a list of them
        The columns of X that hold the keys. The others are the regressors.
    fit_intercept, min_obs, cov, threads
        As for `ols`.

    Attributes
    ----------
    keys_, coef_, intercept_
        With a first axis over the groups.
    result_ : Fit
    """

    def __init__(
        self,
        by: Any = 0,
        fit_intercept: bool = True,
        min_obs: int | None = None,
        cov: Any = "classical",
        threads: int | None = None,
    ) -> None:
        self.by, self.fit_intercept, self.min_obs = by, fit_intercept, min_obs
        self.cov, self.threads = cov, threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _split(self, X: Any, reset: bool) -> tuple[Any, list[Any]]:
        """The regressors and the keys."""
        tabular = frames.is_tabular(X)
        X = (
            X
            if tabular
            else check_array(
                np.array(X, object) if isinstance(X, list) else X,
                dtype=None,
                ensure_all_finite=False,
            )
        )
        validate_data(self, X, reset=reset, skip_check_array=True)
        table = frames.wrap(X, "X") if tabular else X
        names = table.columns if tabular else list(range(X.shape[1]))
        by = self.by if isinstance(self.by, list | tuple) else [self.by]
        if not by or not all(key in names or key in range(-len(names), len(names)) for key in by):
            raise ValueError(f"by is {self.by!r}, and X has the columns {names[:12]}.")
        keys = [key if key in names else names[key] for key in by]
        others = [name for name in names if name not in keys]
        columns = [table.get_column(key) if tabular else X[:, key] for key in keys]
        if not others:
            return np.empty((len(table), 0)), columns
        regressors = table[:, [names.index(name) for name in others]]
        return regressors.to_native() if tabular else regressors, columns

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "GroupedRegression":
        regressors, keys = self._split(X, reset=True)
        weights = _read_weights(sample_weight, len(keys[0]))
        self.result_ = fit = ols(
            regressors,
            np.asarray(y),
            by=keys,
            intercept=self.fit_intercept,
            weights=weights,
            min_obs=self.min_obs,
            cov=self.cov,
            threads=self.threads,
        )
        self.keys_, self.coef_ = fit.keys, fit.coef[..., int(self.fit_intercept) :]
        self.intercept_ = fit.coef[..., 0] if self.fit_intercept else np.zeros(fit.shape)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        regressors, keys = self._split(X, reset=False)
        return self.result_.predict(regressors, by=keys)
