"""`mf.best`, and what it returns."""

from __future__ import annotations

import dataclasses
import functools
import html
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ..._checks import check_level
from .. import display, selection, tables
from ..fit import Fit
from ..lookup import NameIndex
from ..saving import schema, storage
from .by_scores import by_scores
from .candidates import Candidates, check_candidates
from .choice import choose, why_none
from .criteria import Judged, by_information
from .routing import Router
from .serving import AtNewRows


@dataclasses.dataclass(repr=False, eq=False)
class Best(AtNewRows):
    """What `mf.best` returns: for each key, the fit of the candidate that was chosen.

    Attributes
    ----------
    chosen : array of the fits' shape
        The names of the candidates, with None for a key that has none.
    criterion : str
        "aic", "bic", "deviance" or "rmse".
    status : array of the fits' shape
        That of the chosen fit. A key with none is `TOO_FEW_ROWS`, `NOT_CONVERGED` or
        `INVALID_DATA`, which also marks candidates that could not be compared.

    Examples
    --------
    >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": list("aaaabbbb")}
    >>> mf.best({"flat": mf.ols("y ~ 1", frame, by="g"), "line": mf.ols("y ~ x", frame, by="g")})
    Best by bic, of 2: 1 flat, 1 line
    g  chosen  bic_flat  bic_line  nobs  status
    a    line   13.4837  -7.49061     4  OK
    b    flat   7.19263   8.57892     4  OK
    """

    _matched: Candidates
    _judged: Judged

    def __post_init__(self) -> None:
        matched = self._matched
        self._description = matched.description
        self._choices = choose(self._judged.values, matched.sizes)
        if self._judged.defaults is not None:
            self._choices = np.maximum(self._choices, self._judged.defaults)
        statistics = [*matched.statistics.values()]
        self._router = Router(matched.description, statistics, matched.numbers, self._choices)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the candidates, with all their keys."""
        return self._description.shape

    @property
    def keys(self) -> Any:
        """As a fit's. They are in the first candidate's order, unless it lacks some."""
        return selection.keys(self._description)

    @property
    def candidates(self) -> dict[str, Fit]:
        """The fits that were given."""
        return dict(self._matched.fits)

    @property
    def criterion(self) -> str:
        return self._judged.name

    @property
    def _names(self) -> np.ndarray:
        return np.array([*self._matched.fits, None], object)

    @functools.cached_property
    def _groups(self) -> NameIndex:
        return NameIndex(self._description)

    @functools.cached_property
    def chosen(self) -> Any:
        return self._shaped(self._names[self._choices])

    @functools.cached_property
    def status(self) -> Any:
        own = self._of_chosen([fit.status for fit in self._matched.fits.values()], 0)
        status = np.where(self._choices < 0, why_none(self._judged.status), own)
        return self._shaped(status.astype(np.uint16))

    def group(self, key: Any) -> Fit:
        """The fit that was chosen for one key.

        Parameters
        ----------
        key
            As for `Fit.group`.

        Returns
        -------
        Fit

        Examples
        --------
        >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": [*"aaaabbbb"]}
        >>> fits = {text: mf.ols(text, frame, by="g") for text in ("y ~ 1", "y ~ x")}
        >>> mf.best(fits).group("a").terms
        ('intercept', 'x')
        """
        names = set(np.ravel(self.chosen[self._groups.find(key)]).tolist())
        if len(names) > 1 or None in names:
            raise KeyError(f"No one candidate was chosen for {key!r}; see glance().")
        return self._matched.fits[names.pop()].group(key)

    def forecast(self, steps: int | None = None, X: Any = None, *, weights: Any = None) -> Any:
        """Each key's forecast by its chosen fit. The intervals do not allow for that choice.

        Parameters
        ----------
        steps, X, weights
            As for `SeriesFit.forecast`. X goes to the candidates that have regressors.

        Returns
        -------
        Forecast

        Examples
        --------
        >>> y = [4, 6, 7, 6, 8, 9, 7, 6, 7, 8]
        >>> fits = {trend: mf.autoregression(y, 1, trend=trend) for trend in ("c", "ct")}
        >>> mf.best(fits).forecast(2).estimate.round(2)
        array([7.47, 7.33])
        """
        fits: list[Any] = [*self._matched.fits.values()]
        for fit in fits:
            if not hasattr(fit, "_forecast_chosen"):
                raise fit._statistics.description.unavailable("forecast")
        is_chosen = self._choices == np.arange(len(fits))[:, None]
        numbers = np.where(is_chosen, self._matched.numbers, -1)
        candidates = [fit._statistics for fit in fits]
        return fits[0]._forecast_chosen(self._description, candidates, numbers, steps, X, weights)

    def tidy(self, level: float = 0.95) -> Any:
        """The chosen fits' coefficients, as a table with a row for each key and term.

        Their errors and tests do not allow for their having been chosen.

        Parameters
        ----------
        level : float
            The confidence level of the columns "lower" and "upper".

        Returns
        -------
        frame
            With the columns of `Fit.tidy`, and "chosen". A key with no fit has no row.

        Examples
        --------
        >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": [*"aaaabbbb"]}
        >>> fits = {text: mf.ols(text, frame, by="g") for text in ("y ~ 1", "y ~ x")}
        >>> mf.best(fits).tidy()[["g", "chosen", "term", "coef"]].round(2)
           g chosen       term  coef
        0  a  y ~ x  intercept  0.05
        1  a  y ~ x          x  0.98
        2  b  y ~ 1  intercept  4.50
        """
        level = check_level(level)
        candidates = [*self._matched.statistics.values()]
        terms: list[str] = []
        parts = []
        for k in self._router.used:
            keys = np.flatnonzero(self._choices == k)
            own = candidates[k].description.terms
            columns = tables.estimate_columns(candidates[k], level)
            places = np.arange(len(terms), len(terms) + len(own))
            part = {"key": np.repeat(keys, len(own)), "term": np.tile(places, len(keys))}
            fits = self._matched.numbers[k, keys]
            parts.append(part | {name: values[fits].ravel() for name, values in columns.items()})
            terms += own
        order = np.argsort(np.concatenate([part["key"] for part in parts]), kind="stable")

        def joined(name: str) -> np.ndarray:
            own = [part.get(name, np.full(len(part["key"]), np.nan)) for part in parts]
            return np.concatenate(own)[order]

        keys = joined("key")
        table: dict[str, Any] = {"chosen": (self._names, self._choices[keys])}
        table["term"] = np.array(terms, object), joined("term")
        names = dict.fromkeys(n for part in sorted(parts, key=len, reverse=True) for n in part)
        table |= {name: joined(name) for name in names if name not in ("key", "term")}
        return tables.build(self._description, table, fits=keys)

    def _numbers(self) -> dict[str, np.ndarray]:
        pairs = zip(self._matched.fits, self._judged.values, strict=True)
        nobs = self._of_chosen([fit.nobs for fit in self._matched.fits.values()], 0)
        numbers = {f"{self.criterion}_{name}": values for name, values in pairs} | {"nobs": nobs}
        defaults = self._judged.defaults
        return numbers if defaults is None else numbers | {"by_default": defaults >= 0}

    def glance(self) -> Any:
        """A table with a row for each key: the choice, and each candidate's criterion.

        Returns
        -------
        frame
            A criterion is NaN where its candidate could not be compared. A choice by scores has the
            column "by_default", which is true for a key that had none to be judged by.

        Examples
        --------
        >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": [*"aaaabbbb"]}
        >>> fits = {text: mf.ols(text, frame, by="g") for text in ("y ~ 1", "y ~ x")}
        >>> list(mf.best(fits).glance())
        ['g', 'chosen', 'bic_y ~ 1', 'bic_y ~ x', 'nobs', 'status']
        """
        chosen = self._names, self._choices % len(self._names)
        status = tables.status_column(np.ravel(self.status))
        columns = {"chosen": chosen, **self._numbers(), "status": status}
        return tables.build(self._description, columns)

    def save(self, path: str | os.PathLike) -> None:
        """Write the candidates and the choice to one file for `mf.load`, as `Fit.save` does.

        Parameters
        ----------
        path : str or Path

        Examples
        --------
        >>> x, y = [1, 2, 3, 4], [1, 2.1, 2.9, 4]
        >>> mf.best({"line": mf.ols(x, y), "curve": mf.polynomial(x, y, 2)}).save("best.mf")
        >>> mf.load("best.mf").chosen
        'line'
        """
        fits = self._matched.statistics.items()
        candidates = {name: schema.of_fit(own.tables, own.description) for name, own in fits}
        storage.write(path, "Best", {"candidates": candidates, **self._judged._asdict()})

    def __reduce__(self) -> tuple:
        return restore_best, (self._matched.fits, self._judged._asdict())

    def _heading(self) -> str:
        counts = np.bincount(self._choices % len(self._names), minlength=len(self._names))
        names = [*self._matched.fits, "with none"]
        parts = [f"{count:,} {name}" for name, count in zip(names, counts, strict=True) if count]
        heading = f"Best by {self.criterion}, of {math.prod(self.shape):,}: {', '.join(parts)}"
        defaults = self._judged.defaults
        unscored = 0 if defaults is None else np.count_nonzero(defaults >= 0)
        return f"{heading} ({unscored:,} by default, with no scores)" if unscored else heading

    def _shown(self) -> dict[str, np.ndarray]:
        names, codes = tables.status_column(np.ravel(self.status))
        chosen = np.array([*self._matched.fits, ""], object)[self._choices]
        return {"chosen": chosen, **self._numbers(), "status": names[codes]}

    def __repr__(self) -> str:
        table = display.record_text(self._description, self._shown(), None)
        return f"{self._heading()}\n{table}".replace("which tidy() has", "which glance() has")

    def _repr_html_(self) -> str:
        table = display.record_html(self._description, self._shown(), None)
        table = table.replace("which tidy() has", "which glance() has")
        return f"<div><p>{html.escape(self._heading())}</p>{table}</div>"


def restore_best(fits: Mapping[str, Fit], state: dict[str, Any]) -> Best:
    """From what `Best.save` wrote, which is checked."""
    matched = Candidates(fits)
    judged = Judged(**{name: state[name] for name in Judged._fields if name in state})
    schema.expect_array(judged.values, matched.numbers.shape)
    schema.expect_array(judged.status, matched.numbers.shape, np.uint16)
    if not np.isnan(judged.values[matched.numbers < 0]).all():
        raise ValueError("it has a criterion for a fit that it lacks")
    if (defaults := judged.defaults) is not None:
        schema.expect_array(defaults, matched.numbers.shape[1:], np.int64)
        keys = np.flatnonzero(defaults >= 0)
        if (matched.numbers[defaults[keys], keys] < 0).any():
            raise ValueError("it has chosen a fit that it lacks")
    return Best(matched, judged)


def best(
    fits: Mapping[str, Fit], criterion: Literal["aic", "bic"] | Mapping[str, Any] = "bic"
) -> Best:
    """For each key, the best of fits with different terms or estimators.

    Parameters
    ----------
    fits : dict of Fit
        The candidates by name, all of the same response. Their keys may differ, or be in other
        orders. One that failed for a key, or lacks it, is not chosen there. Of equals, the one
        with the fewest terms is chosen, and then the first.
    criterion : {"bic", "aic"} or dict of Scores or frames
        An information criterion needs likelihoods of one kind, on the same rows. A key whose
        candidates' rows differ gets no fit, and if all do, the call is refused.

        Scores, from `Fit.score` or `cross_validate`, serve any candidates, such as pooled or
        penalised ones. The least `deviance` wins if all are of one kind, and otherwise the least
        `rmse`. A key's candidates are compared on the rows that they all predicted, and one that
        would leave under half of the rows is not chosen. The tables of `Scores.tidy`, Dask and
        Spark serve too, but have no rows, so there each candidate is judged on its own.

        A key that has fits and no scores gets, of the candidates that fitted it, the one that won
        the greatest share of its comparisons over all keys. One that is aliased, separated or has
        no spare row there comes last. `glance` marks such keys as "by_default".

    Returns
    -------
    Best
        With `chosen`. It predicts, scores and saves as a fit does.

    Examples
    --------
    >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": [*"aaaabbbb"]}
    >>> flat, line = (mf.ols(text, frame, by="g") for text in ("y ~ 1", "y ~ x"))
    >>> mf.best({"flat": flat, "line": line}).chosen
    array(['line', 'flat'], dtype=object)
    """
    check_candidates(fits)
    if not isinstance(criterion, Mapping) and not (
        isinstance(criterion, str) and criterion in ("aic", "bic")
    ):
        raise ValueError(
            f"criterion is {criterion!r:.60}; pass 'aic', 'bic', or a dict of each candidate's "
            "Scores."
        )
    matched = Candidates(fits)
    if isinstance(criterion, str):
        return Best(matched, by_information(matched.statistics, matched.numbers, criterion))
    return Best(matched, by_scores(matched, criterion))
