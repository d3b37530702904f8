"""The result of an estimator on Dask or Spark."""

import abc
import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .._checks import check_flag, check_level
from .._results.fit import Fit, is_of_some_fit
from .._results.rows.frames import beside_rows
from .._results.tables import build
from .._warnings import quietly


def _tidy(level: float, wide: bool, fit: Fit) -> Any:
    return fit.tidy(level, wide=wide)


def _intervals(level: float, fit: Fit) -> Any:
    description = fit._statistics.description
    bounds = fit.conf_int(level).reshape(-1, 2)
    return build(description, {"lower": bounds[:, 0], "upper": bounds[:, 1]}, fit.terms)


def _test(R: Any, q: Any, alternative: Any, fit: Fit) -> Any:
    return fit.test(R, q, alternative=alternative).tidy()


def check_prediction(options: dict) -> None:
    """The keywords of `predict` for a frame, whose rows are dealt to many tasks."""
    if options.get("by") is not None:
        raise TypeError(
            "A lazy prediction takes no by=. Give the frame the fit's keys, as columns with the "
            "same names."
        )
    for name, value in options.items():
        listed = value if isinstance(value, list | tuple) else [value]
        is_plain = value is None or isinstance(value, numbers.Real | np.bool_)
        if not is_plain and not all(isinstance(item, str) for item in listed):
            raise TypeError(f"In a lazy prediction, {name} must name one of the frame's columns.")


def with_predictions(options: dict, fit: Fit, frame: Any) -> Any:
    """A task's warning would speak of its part alone."""
    with quietly():
        return beside_rows(fit, frame, fit.predict(frame, **options))


class LazyFit(abc.ABC):
    """Fits that Dask or Spark has yet to compute. An estimator returns it for their data.

    Its tables are that engine's frames, whose rows come part by part, and nothing but `compute`
    brings the fits to this process.

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> rows = {"g": [1, 1, 1, 2, 2, 2], "x": [0, 1, 2, 0, 1, 2], "y": [1, 3, 2, 5, 4, 7]}
    >>> isinstance(mf.ols("y ~ x", dd.from_dict(rows, npartitions=2), by="g"), mf.LazyFit)
    True
    """

    _trial: Fit  # of a few rows or none

    @abc.abstractmethod
    def compute(self, **options: Any) -> Fit:
        """Bring all the fits to this process, and give their one warning.

        Parameters
        ----------
        **options
            For Dask, those of `dask.compute`.

        Returns
        -------
        Fit

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> mf.ols("y ~ x", frame).compute().coef.round(2)
        array([1.1, 1.1])
        """

    @abc.abstractmethod
    def persist(self, **options: Any) -> "LazyFit":
        """Keep the fits on the workers, so that several tables can share them.

        Parameters
        ----------
        **options
            Those of the engine's own `persist`.

        Returns
        -------
        LazyFit

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> kept = mf.ols("y ~ x", frame).persist()
        >>> len(kept.tidy()), len(kept.glance())
        (2, 1)
        """

    @abc.abstractmethod
    def predict(self, X: Any = None, **options: Any) -> Any:
        """The fitted mean at some rows, computed on the workers.

        Parameters
        ----------
        X : lazy frame, array or cube, optional
            By default the fitted frame.
        **options
            Those of `Fit.predict` but `by`. With a frame, any that goes with the rows must name
            one of its columns.

        Returns
        -------
        lazy frame or array
            The frame with a column "prediction". Its rows go to their groups' fits, so their
            order changes. For arrays and cubes, an array as from `Fit.predict`.

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> sorted(mf.ols("y ~ x", frame).predict().compute()["prediction"].round(2))
        [1.1, 2.2, 3.3, 4.4]
        """

    @abc.abstractmethod
    def score(self, X: Any = None, **options: Any) -> Any:
        """The table of `Fit.score` for the fits of a frame, computed on the workers.

        Parameters
        ----------
        X : frame, optional
            With the response. By default the fitted frame. Each group's rows go to one task.
        **options
            Those of `Fit.score` but `by`. Any that goes with the rows must name a column.

        Returns
        -------
        lazy frame

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> rows = {"g": [1, 1, 1, 2, 2, 2], "x": [0, 1, 2, 0, 1, 2], "y": [1, 3, 2, 5, 4, 7]}
        >>> fit = mf.ols("y ~ x", dd.from_dict(rows, npartitions=2), by="g")
        >>> sorted(fit.score().compute()["mae"].round(2))
        [0.67, 0.89]
        """

    @abc.abstractmethod
    def _cross_validate(self, folds: Any) -> Any:
        """The table of `cross_validate`, for the call that made these fits."""

    @abc.abstractmethod
    def to_parquet(
        self, path: Any, level: float = 0.95, *, wide: bool = False, **options: Any
    ) -> None:
        """Write `tidy` to a folder, from the workers.

        Parameters
        ----------
        path : str or Path
        level, wide
            As for `Fit.tidy`.
        **options
            Those of the engine's writer.

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> mf.ols("y ~ x", frame).to_parquet("coefficients")
        >>> dd.read_parquet("coefficients").compute()["term"].tolist()
        ['intercept', 'x']
        """

    @abc.abstractmethod
    def _table(self, make: Callable[[Fit], Any], needs_terms: bool = False) -> Any:
        """`needs_terms` if its columns, or whether it can be made, depend on them."""

    def tidy(self, level: float = 0.95, *, wide: bool = False) -> Any:
        """`Fit.tidy` with this `level` and `wide`, as a lazy frame.

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> mf.ols("y ~ x", frame).tidy().compute()[["term", "coef"]].round(2)
                term  coef
        0  intercept   1.1
        1          x   1.1
        """
        wide = check_flag(wide, "wide")
        return self._table(functools.partial(_tidy, check_level(level), wide), wide)

    def glance(self) -> Any:
        """`Fit.glance`, as a lazy frame.

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> mf.ols("y ~ x", frame).glance().compute()[["nobs", "r2"]].round(2)
           nobs    r2
        0     4  0.69
        """
        return self._table(Fit.glance)

    def conf_int(self, level: float = 0.95) -> Any:
        """Confidence intervals for the coefficients.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        lazy frame
            With a row for each fit and term, and the columns "lower" and "upper".

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> mf.ols("y ~ x", frame).conf_int().compute().round(2)
                term  lower  upper
        0  intercept  -3.08   5.28
        1          x  -1.14   3.34
        """
        return self._table(functools.partial(_intervals, check_level(level)))

    def test(self, R: Any, q: Any = 0, *, alternative: str = "two-sided") -> Any:
        """The table of `Fit.test` with this `R`, `q` and `alternative`, as a lazy frame.

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> frame = dd.from_dict({"x": [0, 1, 2, 3], "y": [1, 3, 2, 5]}, npartitions=2)
        >>> mf.ols("y ~ x", frame).test("x = 1").compute()[["stat", "pvalue"]].round(2)
           stat  pvalue
        0  0.19    0.87
        """
        return self._table(functools.partial(_test, R, q, alternative), True)

    def __getattr__(self, name: str) -> Any:
        if is_of_some_fit(name) and not name.startswith("_"):
            raise AttributeError(f"A lazy fit has no {name}; call compute() for a Fit.")
        raise AttributeError(f"A lazy fit has no {name}.")
