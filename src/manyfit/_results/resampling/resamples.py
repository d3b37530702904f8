"""The three ways to make other data from a bundle's, with the draws as a second axis of fits.

What is drawn is a unit: a cluster, or else a row. With e for the weighted residuals:

- `Pairs` draws whole units of (X, y) with replacement.
- `Residuals` keeps X, and draws units of e, centred and inflated by √(n / (n − p)).
- `Wild` keeps X, and multiplies each unit's e by a random number of mean 0 and variance 1.

Least squares is linear in y, so the last two fit the drawn noise alone, which gives b* − b.
"""

import abc
from typing import NamedTuple

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.grouping import positions_within
from ..._engine.runner import Runner
from ..._engine.solving.covariance import Covariance, add_covariance
from ..._kernels.inference import scores as kinds
from ..._spec import ERROR_FACTOR
from ..statistics import Statistics
from .bundles import IDS, Bundle, as_statistics, orthonormal_rows, refit
from .reduction import weighted_residuals

# Webb's (2023) six multipliers. With few clusters, two signs alone give few distinct draws.
_WEBB = np.sqrt([0.5, 1, 1.5]).repeat(2) * np.tile([1, -1], 3)


class Draws(NamedTuple):
    """As (designs, draws, responses, terms)."""

    changes: np.ndarray  # b* − b
    t_for_intervals: np.ndarray
    t_for_tests: np.ndarray

    @classmethod
    def studentised(cls, changes: np.ndarray, stderr: np.ndarray) -> "Draws":
        t = changes / stderr
        return cls(changes, t, t)


class Errors(NamedTuple):
    """With what their t tests are referred to, each as (designs, responses, terms)."""

    stderr: np.ndarray
    df: np.ndarray
    factor: np.ndarray


def _column(values: np.ndarray) -> Block:
    """From (designs, draws, rows), of which there may be one draw."""
    return Block(values[:, :, None, :, None])


class Resampler(abc.ABC):
    """Draws for one bundle. `whole` has all the call's fits, and `fitted` the bundle's."""

    copies = 1  # the refits of each fit in a draw

    def __init__(
        self, runner: Runner, bundle: Bundle, whole: Statistics, fitted: Statistics
    ) -> None:
        self.runner = runner
        self.bundle = bundle
        self.whole = whole
        self.fitted = fitted
        designs = len(bundle.fits)
        self.designs = np.arange(designs)[:, None, None]  # to index with
        self.coef = fitted.coef.reshape(designs, 1, -1, fitted.coef.shape[1])
        self.clustered = IDS in bundle.named
        self.robust = self.clustered or whole.description.cov != "classical"

        # For each design: each row's unit, the rows sorted by it, and each unit's run among those.
        self.ids = bundle.ids()
        self.units = self.ids.max(axis=1) + 1
        usable = self.ids >= 0
        self.order = np.argsort(np.where(usable, self.ids, usable.size), kind="stable")
        cells = self.ids + bundle.rows * self.designs[..., 0]
        self.sizes = np.bincount(cells[usable], minlength=usable.size).reshape(usable.shape)
        self.firsts = np.cumsum(self.sizes, axis=1) - self.sizes
        self.prepare()

    @abc.abstractmethod
    def prepare(self) -> None:
        """Work out what all the draws share."""

    @abc.abstractmethod
    def draw(self, uniforms: np.ndarray) -> Draws:
        """From random numbers of (draws, rows)."""

    def errors(self) -> Errors:
        """The data's own, of the kind by which the draws are studentised."""
        description = self.whole.description
        is_sandwich = self.clustered or description.cov != "classical"
        calibrated = is_sandwich and description.tests == "calibrated"
        found = self._refit(self._data(self.bundle.y[:, None]), calibrated)
        if calibrated:
            df = found.df_terms
            factor = found.error_factor
        else:
            factors = self.whole.tables.outputs.get(ERROR_FACTOR.name)
            df = self.fitted.df_terms
            factor = np.ones(df.shape) if factors is None else factors[self.bundle.fits.ravel()]
        own = Errors(*(part.reshape(self.coef[:, 0].shape) for part in (found.stderr, df, factor)))
        if self.clustered and not calibrated:
            return own._replace(
                df=np.where(np.isnan(own.df), np.nan, self.units[:, None, None] - 1)
            )
        return own

    def _picks(self, uniforms: np.ndarray) -> np.ndarray:
        """The units that are drawn, as (designs, draws, rows). A design with fewer units than rows
        uses only that many of the first.
        """
        return (uniforms * self.units[:, None, None]).astype(np.int64)

    def _data(self, y: np.ndarray) -> Data:
        """The bundle's designs with responses of (designs, draws, responses, rows)."""
        data = self.bundle.data().map(lambda block: block.at((slice(None), None)))
        ids = {IDS: _column(np.maximum(self.ids, 0.0)[:, None])} if self.clustered else {}
        return data.replace(response=Block(y[..., None]), axes=y.shape[:-1]).adding(ids)

    def _refit(self, data: Data, calibrated: bool = False) -> Statistics:
        copies = data.axes[2] // self.bundle.fits.shape[1]
        fits = self.bundle.fits[:, None].repeat(copies, axis=2)
        fits = np.broadcast_to(fits, data.axes).ravel()
        spec = self.whole.description.spec
        covariance = Covariance(
            kinds.HC1 if spec.own_sandwich else kinds.HC3, calibrated=calibrated
        )
        if self.clustered:
            span = max(int(self.units.max()), 1)
            covariance = Covariance(kinds.CLUSTER, 0, span, (IDS,), calibrated)
        has_sandwich = self.clustered or self.robust
        if has_sandwich and spec.own_sandwich and spec.refit:
            tables = spec.refit(self.runner, data, self.whole, fits, covariance)
        else:
            tables = refit(self.runner, self.whole, data, fits)
        if has_sandwich and not spec.own_sandwich:
            add_covariance(self.runner, data, tables, covariance, self.whole.family)
        return as_statistics(self.runner, self.whole, tables)

    def _solve(self, data: Data) -> tuple[np.ndarray, np.ndarray]:
        """Coefficients and their errors, as (designs, draws, responses, terms)."""
        found = self._refit(data)
        coef = np.where(found.estimable, found.coef, np.nan)
        return coef.reshape(*data.axes, -1), found.stderr.reshape(*data.axes, -1)


class Pairs(Resampler):
    def prepare(self) -> None:
        spec = self.whole.description.spec
        self.robust |= spec.takes("cov") and not spec.own_sandwich

    def _rows(self, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places in `order` of each draw's rows, and their new units; -1 for padding.

        A cluster that is drawn twice counts as two.
        """
        units = np.arange(picks.shape[2])
        units = np.where(units < self.units[:, None, None], units, -1)
        if not self.clustered:
            return picks, units
        sizes = np.where(units >= 0, self.sizes[self.designs, picks], 0)
        lengths = sizes.sum(axis=2, keepdims=True)
        filled = np.arange(lengths.max()) < lengths
        sizes = sizes.ravel()
        places = np.zeros(filled.shape, np.int64)
        places[filled] = self.firsts[self.designs, picks].repeat(sizes) + positions_within(sizes)
        unit_of_row = np.full(filled.shape, -1)
        unit_of_row[filled] = np.broadcast_to(units, picks.shape).repeat(sizes)
        return places, unit_of_row

    def draw(self, uniforms: np.ndarray) -> Draws:
        bundle = self.bundle
        places, units = self._rows(self._picks(uniforms))
        drawn = self.designs, self.order[self.designs, places]
        named = {name: values[drawn] for name, values in bundle.named.items() if name != IDS}
        if self.clustered:
            named[IDS] = np.maximum(units, 0.0)
        data = self._data(bundle.y.mT[drawn].mT).replace(
            regressors=[Block(bundle.X[drawn][:, :, None])],
            rows=places.shape[2],
            named={name: _column(values) for name, values in named.items()},
        )
        if data.weights is not None or units.min() < 0:
            data = data.replace(weights=_column(np.where(units >= 0, bundle.weights[drawn], 0)))
        coef, stderr = self._solve(data)
        return Draws.studentised(coef - self.coef, stderr)


class Residuals(Resampler):
    def prepare(self) -> None:
        if ((self.sizes != self.sizes[:, :1]) & (self.sizes > 0)).any():
            raise ValueError(
                "Residuals can be drawn by cluster only if the clusters are of one size; pass "
                "kind='wild' or 'pairs'."
            )
        usable = self.ids[:, None] >= 0
        residuals = weighted_residuals(self.runner, self.bundle, self.fitted)
        means = residuals.sum(axis=2, keepdims=True) / usable.sum(axis=2, keepdims=True)
        residuals -= np.where(usable, means, 0)
        inflation = np.sqrt(self.fitted.count / self.fitted.df_resid)
        self.residuals = residuals * inflation.reshape(means.shape)
        self.place_in_unit = np.argsort(self.order) - np.take_along_axis(self.firsts, self.ids, 1)

    def draw(self, uniforms: np.ndarray) -> Draws:
        """Each row takes the residual at its own place in the unit that was drawn for its own."""
        picks = np.take_along_axis(self._picks(uniforms), self.ids[:, None], 2)
        places = self.firsts[self.designs, picks] + self.place_in_unit[:, None]
        places = np.where(self.ids[:, None] >= 0, places, 0)
        noise = self.residuals.mT[self.designs, self.order[self.designs, places]].mT
        data = self._data(noise / np.sqrt(self.bundle.weights)[:, None, None])
        return Draws.studentised(*self._solve(data))


class Wild(Resampler):
    """Each term's test draws from the residuals of the model without it, which holds its level
    with few units. So a draw refits once for the intervals, and once for each term.
    """

    def prepare(self) -> None:
        bundle = self.bundle
        self.robust = True
        residuals = weighted_residuals(self.runner, bundle, self.fitted)
        basis, to_direction = orthonormal_rows(bundle, self.fitted.tables)
        unrestricted = residuals
        if not self.clustered:  # as in HC2, undo their shrinking by √(1 − leverage)
            variance = 1 - np.sum(basis**2, axis=1)[:, None]
            unrestricted = residuals * np.where(variance > kinds.LEVERAGE_ONE, variance**-0.5, 0)
        # Leaving a term out adds its coefficient, times what the others leave of its column.
        partialled = to_direction.mT @ basis / np.sum(to_direction**2, axis=1)[..., None]
        added = np.nan_to_num(self.coef[:, 0, ..., None] * partialled[:, None])
        restricted = residuals[:, :, None] + added
        noise = np.concatenate([unrestricted[:, :, None], restricted], axis=2)
        self.copies = noise.shape[2]
        self.noise = noise.reshape(len(noise), 1, -1, bundle.rows)
        self.noise /= np.sqrt(bundle.weights)[:, None, None]

    def draw(self, uniforms: np.ndarray) -> Draws:
        multipliers = _WEBB[(uniforms * len(_WEBB)).astype(np.int64)][:, self.ids].swapaxes(0, 1)
        noise = self.bundle.partialled(self.runner, self.noise * multipliers[:, :, None])
        coef, stderr = self._solve(self._data(noise))
        shape = (*coef.shape[:2], -1, self.copies, coef.shape[-1])
        t = (coef / stderr).reshape(shape)
        return Draws(
            changes=coef.reshape(shape)[..., 0, :],
            t_for_intervals=t[..., 0, :],
            t_for_tests=np.diagonal(t[..., 1:, :], axis1=3, axis2=4),
        )
