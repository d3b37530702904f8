"""The one type of whatever is computed from a fit's parameters."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..._checks import check_level
from ..._engine.pvalues import critical_values, tails
from ..._engine.runner import Runner
from ..._status import UnavailableError
from .. import selection, tables
from ..description import Description
from ..inference.multiple import adjust_pvalues
from ..inference.ranking import least_pvalues
from ..lookup import NameIndex
from ..records import Keyed
from ..statistics import Statistics
from .quantities import Quantity

# From a confidence level to the lower and the upper limits, as (2, fits, terms).
Limits = Callable[[float], np.ndarray]


class Cell(NamedTuple):
    """A variable that tells an estimate's terms apart, and is a column of its tables."""

    values: Any  # a column of keys
    codes: np.ndarray  # each term's place among them


def _selected(limits: Limits, fits: Any, terms: Any, level: float) -> np.ndarray:
    return limits(level)[:, fits][:, :, terms]


def _some_limits(limits: Limits | None, fits: Any, terms: Any) -> Limits | None:
    return limits and functools.partial(_selected, limits, fits, terms)


def _symmetric_limits(estimate: Any, stderr: Any, df: Any, level: float) -> np.ndarray:
    margin = stderr * critical_values(Runner(), np.ascontiguousarray(df), level)[:, None]
    return np.stack([estimate - margin, estimate + margin])


@np.errstate(all="ignore")
def wald_fields(
    description: Description, shape: tuple, estimate: np.ndarray, stderr: np.ndarray, df: np.ndarray
) -> dict[str, Any]:
    """Those of an `Estimate` of this shape, from arrays of (fits, terms) and each fit's `df`."""
    each = np.repeat(df[:, None], estimate.shape[1], axis=1)
    pvalue = tails(Runner(), (estimate / stderr).ravel(), each.ravel())
    arrays = {"estimate": estimate, "stderr": stderr, "df": each, "pvalue": pvalue}
    return {name: flat.reshape(shape)[()] for name, flat in arrays.items()} | {
        "_description": description,
        "_limits": functools.partial(_symmetric_limits, estimate, stderr, df),
    }


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimate(Keyed):
    """Quantities that are computed from the parameters of one fit or of millions.

    Means, their pairs, marginal effects, tests of contrasts, `Fit.derive` and `Fit.shrink` all
    return one. It prints as a table, and goes into `mf.table`, `mf.adjust_pvalues` and the plots.

    Attributes
    ----------
    terms : tuple of str, or None
        The quantities' names. A lone quantity has no axis of terms, and may have no name.
    estimate, stderr : (*shape, terms) arrays
        What the estimator does not define, or the data do not identify, is NaN.
    pvalue, df : (*shape, terms) arrays
        Of the test that the true value is `null`, which is calibrated as the fit's own are.
    null : float
        Zero, unless `Fit.derive` was told otherwise.

    Examples
    --------
    >>> frame = {"y": [1, 3, 2, 5, 4, 7], "arm": list("ababab")}
    >>> mf.ols("y ~ arm", frame).marginal_effects(frame)
    term        estimate   stderr  df    pvalue     lower    upper
    arm[b - a]   2.66667  1.45297   4  0.140357  -1.36741  6.70075
    """

    terms: tuple[str, ...] | None = None
    estimate: Any
    stderr: Any
    df: Any
    pvalue: Any
    null: float = 0.0
    _description: Description
    _limits: Limits | None  # None for a joint test
    _cells: Mapping[str, Cell] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the fits."""
        return self._description.shape

    @property
    def _has_axis(self) -> bool:
        return np.ndim(self.pvalue) > len(self.shape)

    def _terms(self) -> tuple[str, ...] | None:
        return self.terms

    def _values(self, level: float) -> dict[str, Any]:
        lower, upper = np.moveaxis(self.conf_int(level), -1, 0)
        return {
            "estimate": self.estimate,
            "stderr": self.stderr,
            "df": self.df,
            "pvalue": self.pvalue,
            "lower": lower,
            "upper": upper,
        }

    def _columns(self) -> dict[str, Any]:
        return self._values(0.95)

    def _flat(self, values: Any) -> np.ndarray:
        """With one axis for the fits."""
        return np.reshape(values, (math.prod(self.shape), *np.shape(values)[len(self.shape) :]))

    def _changed(self, change: Callable, **fields: Any) -> Self:
        """With each array that goes with the fits changed."""
        arrays = {
            name: change(values)
            for name, values in vars(self).items()
            if isinstance(values, np.ndarray | np.generic) and not name.startswith("_")
        }
        return dataclasses.replace(self, **arrays, **fields)

    def _of_fits(self, fits: np.ndarray, description: Description) -> Self:
        def take(values: Any) -> Any:
            chosen = self._flat(values)[fits]
            return chosen.reshape((*description.shape, *chosen.shape[1:]))[()]

        limits = _some_limits(self._limits, fits, slice(None))
        return self._changed(take, _description=description, _limits=limits)

    def __getitem__(self, index: Any) -> Self:
        """Select fits as from an array of their shape."""
        return self._of_fits(*selection.select(self._description, index))

    def group(self, key: Any) -> Self:
        """As `Fit.group`: the estimates of the fits with this `key`.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb"))
        >>> print(fit.derive(lambda x1: 10 * x1).group("a").estimate.round(3))
        5.0
        """
        return self[NameIndex(self._description).find(key)]

    def _number(self, term: str | int | None) -> int:
        if self.terms is None:
            if term is not None:
                raise ValueError(f"term is {term!r}, but this is a lone quantity; leave it out.")
            return 0
        named = self._description.replace(terms=self.terms, intercept=False)
        return selection.term_number(named, 0 if term is None else term)

    def term(self, term: str | int | None = None) -> Self:
        """One of the quantities, with no axis of terms.

        Parameters
        ----------
        term : str or int, optional
            Its name or place. By default the first.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> frame = {"y": [1, 3, 2, 5, 4, 7], "arm": list("ababab")}
        >>> print(mf.ols("y ~ arm", frame).means(frame, "arm").term("arm[b]").estimate.round(3))
        5.0
        """
        k = self._number(term)
        return self._of_term(k) if self._has_axis else self

    def _of_term(self, k: int) -> Self:
        assert self.terms is not None
        return self._changed(
            lambda values: values[..., k][()],
            terms=(self.terms[k],),
            _limits=_some_limits(self._limits, slice(None), [k]),
            _cells={name: own._replace(codes=own.codes[[k]]) for name, own in self._cells.items()},
        )

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Confidence intervals, which agree with `pvalue` about zero.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        array
            Of the shape of `estimate`, with a last axis of the two limits.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7])
        >>> fit.derive(lambda a, b: a + 10 * b).conf_int().round(2)
        array([ 5.78, 16.98])
        """
        if self._limits is None:
            raise UnavailableError("A joint test has no interval; test one contrast at a time.")
        limits = self._limits(check_level(level))
        return np.moveaxis(limits.reshape(2, *np.shape(self.estimate)), 0, -1)

    def _table(self, columns: dict[str, Any], cells: np.ndarray) -> Any:
        """With a row for each of these places among the fits' terms."""
        fits, terms = np.divmod(cells, len(self.terms or [None]))
        named: dict[Any, Any] = {}
        if self.terms is not None:
            named["term"] = np.array(self.terms, object), terms
        for name, cell in self._cells.items():
            named[tables.free_name(name, [*named, *columns])] = cell.values, cell.codes[terms]
        named |= {name: np.ravel(values)[cells] for name, values in columns.items()}
        return tables.build(self._description, named, fits=fits)

    def tidy(self, level: float = 0.95) -> Any:
        """A table with a row for each fit and term.

        Parameters
        ----------
        level : float
            The confidence level of the columns "lower" and "upper".

        Returns
        -------
        frame
            In the input's frame library, with the fits' keys, and a column for each variable that
            tells the terms apart.

        Examples
        --------
        >>> frame = {"y": [1, 3, 2, 5, 4, 7], "arm": list("ababab")}
        >>> mf.ols("y ~ arm", frame).means(frame, "arm").tidy().round(2)
             term arm  estimate  stderr   df  pvalue  lower  upper
        0  arm[a]   a      2.33    1.03  4.0    0.09  -0.52   5.19
        1  arm[b]   b      5.00    1.03  4.0    0.01   2.15   7.85
        """
        return self._table(self._values(level), np.arange(np.size(self.pvalue)))

    def top(self, n: int = 10, term: str | int | None = None) -> Any:
        """The rows of `tidy` with the least p-values.

        Parameters
        ----------
        n : int
            How many.
        term : str or int, optional
            By default they may be of any term.

        Returns
        -------
        frame
            With a column "fdr", as from `mf.adjust_pvalues`.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb"))
        >>> fit.test("x1 = 1.2").top(1)[["estimate", "pvalue", "fdr"]].round(2)
           estimate  pvalue   fdr
        0       0.5    0.57  0.89
        """
        if term is not None:
            return self.term(term).top(n)
        cells = least_pvalues(np.ravel(self.pvalue), n)
        return self._table(self._columns() | {"fdr": adjust_pvalues(self)}, cells)

    def to_xarray(self, level: float = 0.95) -> Any:
        """The columns of `tidy` at this confidence `level`, with the input's coordinates.

        Returns
        -------
        xarray.Dataset

        Examples
        --------
        >>> list(mf.ols([0, 1, 2], [1, 3, 2]).derive(lambda a, b: a / b).to_xarray())
        ['estimate', 'stderr', 'df', 'pvalue', 'lower', 'upper']
        """
        terms = self.terms if self._has_axis else None
        return tables.as_dataset(self._description, self._values(level), terms)


def _limits_of_each(quantities: Sequence[Quantity], level: float) -> np.ndarray:
    limits = np.stack([own.limits(level) for own in quantities], axis=-1)
    return np.where(np.stack([np.isnan(own.value) for own in quantities], -1), np.nan, limits)


@np.errstate(all="ignore")
def estimate_fields(
    statistics: Statistics, quantities: Sequence[Quantity], terms: Sequence[str] | None
) -> dict[str, Any]:
    """Those of an `Estimate` of these quantities. Without `terms` there is just one."""
    description = statistics.description
    values = np.column_stack([own.value for own in quantities])
    errors = np.column_stack([own.stderr for own in quantities])
    df = np.column_stack([own.df for own in quantities])
    pvalue = np.full(values.shape, np.nan)
    if not description.lacks("test"):
        roots = np.column_stack([own.root for own in quantities])
        roots[~np.isfinite(values)] = np.nan
        pvalue = tails(statistics.runner(), roots.ravel(), df.ravel())
    errors[~np.isfinite(values)] = np.nan
    shape = description.shape if terms is None else (*description.shape, len(terms))
    arrays = {"estimate": values, "stderr": errors, "df": df, "pvalue": pvalue}
    return {name: flat.reshape(shape)[()] for name, flat in arrays.items()} | {
        "terms": None if terms is None else tuple(terms),
        "_description": description,
        "_limits": functools.partial(_limits_of_each, quantities),
    }


def as_estimate(result: Any) -> Any:
    """Of a record that has estimates and intervals, as a bootstrap does. Anything else stays."""
    return result._as_estimate() if hasattr(type(result), "_as_estimate") else result
