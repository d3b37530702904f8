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

from ..._checks import check_choice, check_level
from ..._inputs.containers.lazy_tables import collected, has_no_order, require_order
from ..._inputs.pairing import has_rows
from ..._kernels.batch.results import (
    FAILED,
    INVALID_DATA,
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    TOO_FEW_ROWS,
)
from ..._spec import NEW_ROW
from ..._types import Design, PerRow, Values
from ..._warnings import quietly
from .. import display, selection, tables
from ..fit import Fit
from ..lookup import NameIndex
from ..rows.frames import beside_rows
from ..rows.new_rows import NewRows
from ..rows.prediction import Prediction, new_row_statistic, predictor_of
from ..saving import schema, storage
from ..validation.scores import Scores
from .alignment import check_alike, numbers_in, with_all_keys
from .criteria import Judged, by_information, by_scores
from .routing import Router

_TIED = 1e-10  # criteria that differ by a smaller share are those of one model, with aliased terms
_SCORES = "nobs", "rmse", "mae", "r2", "deviance", "coverage", "auc", "status"


class _Candidates:
    """The candidates, matched by their keys."""

    def __init__(self, fits: Mapping[str, Fit]) -> None:
        self.fits = dict(fits)
        self.statistics = {name: fit._statistics for name, fit in fits.items()}
        self.runner = next(iter(self.statistics.values())).runner()
        parts = {repr(name): own.description for name, own in self.statistics.items()}
        check_alike(parts)
        self.description = with_all_keys(self.runner, [*parts.values()])
        # For each candidate and key, the number of its fit or -1.
        self.numbers = np.array(
            [numbers_in(self.runner, k, self.description) for k in parts.values()]
        )


def _choose(matched: _Candidates, values: np.ndarray) -> np.ndarray:
    """Each key's candidate, or -1. Of equals it is that of fewest terms, and then the first."""
    least = np.fmin.reduce(values, axis=0)
    margin = _TIED * np.abs(np.nan_to_num(least, posinf=0, neginf=0))
    sizes = np.array([len(fit.terms) for fit in matched.fits.values()])
    choices = np.where(values <= least + margin, sizes[:, None], np.inf).argmin(axis=0)
    return np.where(np.isnan(least), -1, choices)


def _why_none(status: np.ndarray) -> np.ndarray:
    """For keys with no choice, from all their candidates' statuses."""
    could_be_judged = (status & (FAILED | NOT_CONVERGED | NO_RESIDUAL_DF) == 0).any(axis=0)
    reasons = np.bitwise_or.reduce(status, axis=0) & (INVALID_DATA | NOT_CONVERGED)
    return np.where(could_be_judged, INVALID_DATA, np.where(reasons, reasons, TOO_FEW_ROWS))


def _predict(rows: NewRows) -> tuple[np.ndarray]:
    return (predictor_of(rows).predict(),)


@dataclasses.dataclass(repr=False, eq=False)
class Best:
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

    _matched: _Candidates
    _judged: Judged

    def __post_init__(self) -> None:
        matched = self._matched
        self._description = matched.description
        self._choices = _choose(matched, self._judged.values)
        statistics = [*matched.statistics.values()]
        self._router = Router(matched.description, statistics, matched.numbers, self._choices)

    def _shaped(self, flat: np.ndarray) -> Any:
        flat.flags.writeable = False
        return flat.reshape(self.shape)[()]

    def _of_chosen(self, values: list, none: Any) -> np.ndarray:
        """From a value for each fit of each candidate, to one for each key."""
        found = np.full(len(self._choices), none)
        for k, own in enumerate(values):
            keys = np.flatnonzero(self._choices == k)
            found[keys] = np.ravel(own)[self._matched.numbers[k, keys]]
        return found

    def _used(self) -> list[Fit]:
        fits = [*self._matched.fits.values()]
        return [fits[k] for k in self._router.used]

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
        status = np.where(self._choices < 0, _why_none(self._judged.status), own)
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

    def predict(
        self,
        X: Design,
        *,
        offset: PerRow | None = None,
        by: Values | None = None,
        absorb: Any = None,
    ) -> Any:
        """The fitted mean at new rows, each by its key's chosen fit.

        Parameters
        ----------
        X, offset, by, absorb
            As for `Fit.predict`. `X` needs the columns of every candidate that was chosen. An
            offset or effects go to the candidates that were fitted with them.

        Returns
        -------
        array
            As from `Fit.predict`. A row whose key has no fit gives NaN.

        Examples
        --------
        >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": [*"aaaabbbb"]}
        >>> fits = {text: mf.ols(text, frame, by="g") for text in ("y ~ 1", "y ~ x")}
        >>> mf.best(fits).predict({"x": [5, 5], "g": ["a", "b"]}).round(2)
        array([4.95, 4.5 ])
        """
        given = {"offset": offset, "by": by, "absorb": absorb}
        if type(X) is dict or not has_no_order(X):
            found = self._router.answer(X, _predict, **given)
            return found.rows.label(found.fields[0])
        if any(map(has_rows, given.values())):
            require_order(X, "X")
        table = collected(X)
        found = self._router.answer(table, _predict, **given)
        return beside_rows(self._used()[0], table, found.fields[0])

    def predict_interval(
        self,
        X: Design,
        kind: Literal["prediction", "confidence"] | None = None,
        level: float = 0.95,
        *,
        weights: PerRow | None = None,
        offset: PerRow | None = None,
        by: Values | None = None,
    ) -> Prediction:
        """`predict`, with the chosen fit's bounds. They do not allow for its having been chosen.

        Parameters
        ----------
        X, kind, level, weights, offset, by
            As for `Fit.predict_interval`. The default kind is "prediction" if it is every
            candidate's, and otherwise "confidence".

        Returns
        -------
        Prediction

        Examples
        --------
        >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": [*"aaaabbbb"]}
        >>> fits = {text: mf.ols(text, frame, by="g") for text in ("y ~ 1", "y ~ x")}
        >>> mf.best(fits).predict_interval({"x": 5, "g": "b"}).upper.round(2)
        array([6.55])
        """
        if kind is not None:
            check_choice(kind, "kind", ("prediction", "confidence"))
        level = check_level(level)
        described = [own.description for own in self._matched.statistics.values()]
        new = kind == "prediction" or not (kind or any(own.lacks(NEW_ROW) for own in described))
        for k in self._router.used:
            described[k].require("predict_interval")
            if new:
                described[k].require(new_row_statistic(described[k]))
        fields, fits, rows = self._router.answer(
            X,
            lambda rows: predictor_of(rows).interval(new, level),
            new or weights is not None,
            weights=weights,
            offset=offset,
            by=by,
        )
        found = Prediction(*map(rows.label, fields))
        found._places = self._description, fits, len(rows.shapes.batch), fields
        return found

    def score(self, X: Design, y: Values | None = None, **rows: Any) -> Scores:
        """How well each key's chosen fit predicts some rows.

        Parameters
        ----------
        X, y, **rows
            As for `Fit.score`. Rows that the choice was made on give scores that are too good.

        Returns
        -------
        Scores

        Examples
        --------
        >>> frame = {"y": [1, 2.1, 2.9, 4, 5, 4, 4, 5], "x": [1, 2, 3, 4] * 2, "g": [*"aaaabbbb"]}
        >>> fits = {text: mf.ols(text, frame, by="g") for text in ("y ~ 1", "y ~ x")}
        >>> mf.best(fits).score({"y": [5, 4], "x": [5, 5], "g": ["a", "b"]}).mae.round(2)
        array([0.05, 0.5 ])
        """
        require_order(X, "X")
        X = collected(X)
        router = self._router
        fits = [*self._matched.fits.values()]
        with quietly():  # a key that one candidate lacks may be another's
            scores = {k: fits[k].score(X, y, **router.keywords_for(k, rows)) for k in router.used}
        none = {"nobs": 0, "status": np.ravel(self.status)}
        fields = {}
        for name in _SCORES:
            of_each = [getattr(scores.get(k), name, ()) for k in range(len(fits))]
            fields[name] = self._shaped(self._of_chosen(of_each, none.get(name, np.nan)))
        losses = {own._loss for own in scores.values()}
        return dataclasses.replace(
            scores[router.used[0]],
            **fields,
            predictions=self.predict(X, **{k: rows.get(k) for k in ("offset", "by", "absorb")}),
            _description=self._description,
            _loss=losses.pop() if len(losses) == 1 else None,
        )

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
        return {f"{self.criterion}_{name}": values for name, values in pairs} | {"nobs": nobs}

    def glance(self) -> Any:
        """A table with a row for each key: the choice, and each candidate's criterion.

        Returns
        -------
        frame
            A criterion is NaN where its candidate could not be chosen.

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
        return f"Best by {self.criterion}, of {math.prod(self.shape):,}: {', '.join(parts)}"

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
    matched = _Candidates(fits)
    judged = Judged(*(state[name] for name in Judged._fields))
    schema.expect_array(judged.values, matched.numbers.shape)
    schema.expect_array(judged.status, matched.numbers.shape, np.uint16)
    if not np.isnan(judged.values[matched.numbers < 0]).all():
        raise ValueError("it has a criterion for a fit that it lacks")
    return Best(matched, judged)


def _check_candidates(fits: Any) -> None:
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError(
            "best takes a dict of named fits, such as {'flat': a, 'seasonal': b}, and got "
            f"{fits!r:.60}."
        )
    for name, fit in fits.items():
        if not isinstance(name, str):
            raise TypeError(f"A candidate's name is {name!r}; name each with text.")
        if not isinstance(fit, Fit):
            hint = " Call its compute() first." if hasattr(fit, "compute") else ""
            raise TypeError(f"The candidate {name!r} is a {type(fit).__name__}, not a Fit.{hint}")
        description = fit._statistics.description
        if description.lacks("predict"):
            raise ValueError(f"{name!r} is no candidate: {description.unavailable('predict')}")
        if description.varying("row"):
            raise ValueError(f"{name!r} has windows. Pass its latest() to choose for each series.")


def best(
    fits: Mapping[str, Fit], criterion: Literal["aic", "bic"] | Mapping[str, Scores] = "bic"
) -> Best:
    """For each key, the best of fits with different terms or estimators.

    Parameters
    ----------
    fits : dict of Fit
        The candidates by name, all of the same response. Their keys may differ, or be in other
        orders. One that failed for a key, or lacks it, is not chosen there. Of equals, the one
        with the fewest terms is chosen, and then the first.
    criterion : {"bic", "aic"} or dict of Scores
        An information criterion needs likelihoods of one kind, on the same rows. A key whose
        candidates' rows differ gets no fit, and if all do, the call is refused.

        Scores, from `Fit.score` or `cross_validate`, serve any candidates, such as pooled or
        penalised ones. The least `deviance` wins if all are of one kind, and otherwise the least
        `rmse`. A candidate that predicted fewer of a key's rows than another is not chosen.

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
    _check_candidates(fits)
    if not isinstance(criterion, Mapping) and not (
        isinstance(criterion, str) and criterion in ("aic", "bic")
    ):
        raise ValueError(
            f"criterion is {criterion!r:.60}; pass 'aic', 'bic', or a dict of each candidate's "
            "Scores."
        )
    matched = _Candidates(fits)
    if isinstance(criterion, str):
        return Best(matched, by_information(matched.statistics, matched.numbers, criterion))
    statistics = matched.statistics
    return Best(
        matched,
        by_scores(matched.runner, statistics, matched.numbers, matched.description, criterion),
    )
