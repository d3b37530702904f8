"""The methods of `Best` that take new rows."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import numpy as np

from ..._checks import check_choice, check_level
from ..._inputs.containers.lazy_tables import collected, has_no_order, require_order
from ..._inputs.pairing import has_rows
from ..._spec import NEW_ROW
from ..._types import Design, PerRow, Values
from ..._warnings import quietly
from ..description import Description
from ..fit import Fit
from ..rows.frames import beside_rows
from ..rows.new_rows import NewRows
from ..rows.prediction import Prediction, new_row_statistic, predictor_of
from ..validation.scores import Scores
from .candidates import Candidates
from .routing import Router

_SCORES = "nobs", "rmse", "mae", "r2", "deviance", "coverage", "auc", "status"


def _predict(rows: NewRows) -> tuple[np.ndarray]:
    return (predictor_of(rows).predict(),)


def _lacking(description: Description, new: bool) -> str | None:
    """What keeps these fits from bounding a mean, or a `new` observation."""
    if description.lacks("predict_interval"):
        return "predict_interval"
    statistic = new_row_statistic(description)
    return statistic if new and description.lacks(statistic) else None


def _interval(rows: NewRows, new: bool, level: float) -> tuple[np.ndarray, ...]:
    if not _lacking(rows.statistics.description, new):
        return predictor_of(rows).interval(new, level)
    mean = predictor_of(rows).predict()
    return mean, *[np.full(mean.shape, np.nan)] * (len(Prediction._fields) - 1)


class AtNewRows:
    _matched: Candidates
    _description: Description
    _choices: np.ndarray  # each key's candidate, or -1
    _router: Router
    status: Any

    def _shaped(self, flat: np.ndarray) -> Any:
        flat.flags.writeable = False
        return flat.reshape(self._description.shape)[()]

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
            As for `Fit.predict_interval`. The default kind is "prediction" if it is that of
            every candidate that has intervals, and otherwise "confidence".

        Returns
        -------
        Prediction
            A row whose fit has no such interval, as a ridge has none, has its `mean` and NaN.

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
        bounded = [own for own in described if not own.lacks("predict_interval")]
        new = kind == "prediction" or not (kind or any(own.lacks(NEW_ROW) for own in bounded))
        lacking = [name for own in described if (name := _lacking(own, new))]
        if len(lacking) == len(described):
            raise described[0].unavailable(lacking[0])
        fields, fits, rows = self._router.answer(
            X,
            lambda rows: _interval(rows, new, level),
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
            _rows=None,
        )
