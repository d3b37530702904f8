"""The share of absorbed effects in the error of an average.

Let m be the average's derivative by each row's index, D the effects' dummies, W the working weights
and s the scores. The effects move by (DᵀWD)⁻¹Dᵀ(s − WX·δβ). So with u for the projection of m / W
on D, the average moves by

    (∇β − XᵀWu)·δβ + uᵀs.

The first part corrects its gradient. The second is independent of δβ, and has the variance
scale²·uᵀWu. Under a sandwich the rows' squared scores take the place of scale²·W there.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import FREQUENCY
from ..._engine.machine import check_memory
from ..._engine.panels.absorbed import without_effects
from ..._engine.tracing.programs import assemble, evaluate_program, slopes
from ..._engine.tracing.symbols import symbol
from ..._inputs.keys.effects import absorbed_of, read_effects
from ..._inputs.reading import named_columns
from ..._warnings import quietly, warn
from ..rows.indices import index_at_rows
from ..rows.matching import read_new_rows
from ..rows.new_rows import NewRows
from ..rows.prediction import predictor_of
from .averages import Average, Averager, Averages, Functions
from .cells import fitted_weights

_UNFITTED = 1e-7  # the weight of a row that has a prediction and no response, as a share of a mean
_NOT_THE_ROWS = (
    "These errors need all the rows that were fitted, with their response and weights, since the "
    "absorbed effects are uncertain too. They are NaN. To average over some of the rows, pass all "
    "of them, with within= or weights=."
)


class _Fitted(NamedTuple):
    """The rows that have a prediction, for each fit in turn."""

    rows: NewRows
    places: np.ndarray  # among all, once flattened
    fits: np.ndarray
    weights: np.ndarray  # W
    variances: np.ndarray  # of the scores, over scale²
    is_whole: np.ndarray  # for each fit: whether they include all that were fitted

    def flat(self, values: Any) -> np.ndarray:
        batch, rows, responses = self.rows.shapes
        return np.broadcast_to(values, (*batch, rows, *responses)).ravel()[self.places]

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.fits, values, len(self.is_whole))


def _fitted(rows: NewRows) -> _Fitted | None:
    statistics = rows.statistics
    given, copies = (fitted_weights(rows, name) for name in ("weights", FREQUENCY))
    if given is None or copies is None:
        return None
    without_response = dataclasses.replace(rows, data=rows.without_response())
    unit_weights = predictor_of(without_response).working_weights()
    fits = np.broadcast_to(rows.fits(), unit_weights.shape).ravel()
    places = np.flatnonzero(np.isfinite(unit_weights))
    places = places[np.argsort(fits[places], kind="stable")]
    found = _Fitted(rows, places, fits[places], places, places, np.ones(len(statistics.tables)))
    pearson = found.flat(predictor_of(rows).unit_residuals("pearson"))
    weights = found.flat(unit_weights * given * copies)
    was_fitted = (weights > 0) & ~np.isnan(pearson)
    variances = weights
    if statistics.description.cov != "classical":
        variances = (
            weights * found.flat(given) * (pearson / statistics.error_scale[found.fits]) ** 2
        )
    least = _UNFITTED * found.total(np.where(was_fitted, weights, 0)) / statistics.count
    count = found.total(np.where(was_fitted, found.flat(copies), 0))
    return found._replace(
        weights=np.where(was_fitted, weights, least[found.fits]),
        variances=np.where(was_fitted, variances, 0),
        is_whole=count == statistics.count,
    )


def _project(fitted: _Fitted, columns: np.ndarray, absorb: Any) -> np.ndarray:
    """Each column's weighted least-squares fit by the effects."""
    rows = fitted.rows
    runner = rows.statistics.runner()
    assert rows.source is not None
    effects, named = read_effects(runner, rows.source, absorb, rows.shapes)
    flat = {name: fitted.flat(rows.as_given(block)) for name, block in named.items()}
    edges = np.searchsorted(fitted.fits, np.arange(len(fitted.is_whole) + 1))
    left = without_effects(runner, columns, fitted.weights, flat, absorbed_of(effects), edges)
    return columns - left


def _square_root(products: np.ndarray) -> np.ndarray:
    """L with LLᵀ for these cross-products, which may be singular."""
    values, vectors = np.linalg.eigh(np.nan_to_num(products, posinf=0, neginf=0))
    return vectors * np.sqrt(np.maximum(values, 0))[:, None]


def _moves_with_effects(functions: Functions) -> bool:
    """A linear model's slopes do not."""
    changes = assemble(slopes(functions.quantities, symbol(0)), len(functions.indices))
    return bool((changes.outputs >= 0).any())


def _without_errors(averages: list[Average]) -> list[Average]:
    return [own.without_error() for own in averages]


@dataclasses.dataclass
class AbsorbedAverager(Averager):
    variables: Any = None  # those of the rows

    def holding_effects(self) -> Averager:
        return Averager(self.rows, self.shares, self.cell, self.cells)

    def hides_error_of(self, name: str) -> bool:
        effects = self.rows.statistics.description.effects
        in_slopes = any(name in named_columns(own.slopes) for own in effects)
        return in_slopes or self.variables.picks_effects(name)

    @functools.cached_property
    def _fitted(self) -> _Fitted | None:
        statistics = self.rows.statistics
        variables = self.variables
        try:
            with quietly():
                rows = read_new_rows(
                    statistics, variables.data, with_response=True, **variables.keywords
                )
            found = _fitted(rows)
        except (TypeError, ValueError):  # they have no response
            found = None
        if found is None or not (found.is_whole | np.isnan(statistics.error_scale)).all():
            warn(_NOT_THE_ROWS)
        return found

    def _derivatives(self, fitted: _Fitted, functions: Functions) -> list[np.ndarray]:
        """m, for each quantity and then each cell."""
        inputs = [fitted.flat(index_at_rows(self.rows, index)) for index in functions.indices]
        outputs = [functions.prediction, *slopes(functions.quantities, symbol(0))]
        program = assemble(outputs, len(inputs))
        prediction, *changes = evaluate_program(self.rows.statistics.runner(), program, inputs)
        shares = np.where(np.isfinite(prediction), np.nan_to_num(fitted.flat(self.shares)), 0)
        trailing = [1] * len(self.rows.shapes.responses)
        cell = fitted.flat(0 if self.cell is None else self.cell.reshape(-1, *trailing))
        check_memory(32 * len(shares) * len(changes) * self.cells, "The effects' errors")
        parts = [shares * (cell == k) for k in range(self.cells)]
        parts = [part / fitted.total(part)[fitted.fits] for part in parts]
        return [np.where(part > 0, part * own, 0) for own in changes for part in parts]

    def _corrections(self, fitted: _Fitted, scenarios: list[Functions]) -> tuple[np.ndarray, ...]:
        """XᵀWu and the loadings, each as (fits, quantities, cells, …)."""
        changes = np.column_stack([m for own in scenarios for m in self._derivatives(fitted, own)])
        absorb = self.variables.keywords.get("absorb")
        absorb = self.rows.statistics.description.used["absorb"] if absorb is None else absorb
        u = _project(fitted, changes / fitted.weights[:, None], absorb)
        (index,) = predictor_of(fitted.rows).indices()
        regressors = [fitted.flat(own.values) for own in index if own.term is not None]
        fits, count = len(fitted.is_whole), u.shape[1]
        crossed = np.empty((fits, count, len(regressors)))
        products = np.empty((fits, count, count))
        for k, column in enumerate(u.T):
            for j, regressor in enumerate(regressors):
                crossed[:, k, j] = fitted.total(column * fitted.weights * regressor)
            for j in range(k + 1):
                products[:, k, j] = fitted.total(column * fitted.variances * u[:, j])
                products[:, j, k] = products[:, k, j]
        crossed[~fitted.is_whole] = np.nan
        shape = fits, count // self.cells, self.cells
        loadings = _square_root(products)
        return crossed.reshape(*shape, len(regressors)), loadings.reshape(*shape, count)

    def averages(self, scenarios: Iterable[Functions], moved: Collection[str]) -> list[Averages]:
        scenarios = list(scenarios)
        found = super().averages(scenarios, moved)
        if not any(map(_moves_with_effects, scenarios)):
            return found
        if any(map(self.hides_error_of, moved)):
            return [Averages(*map(_without_errors, own)) for own in found]
        if self._fitted is None:
            return [own._replace(quantities=_without_errors(own.quantities)) for own in found]
        crossed, loadings = (
            iter(own.swapaxes(0, 1)) for own in self._corrections(self._fitted, scenarios)
        )

        def corrected(average: Average) -> Average:
            gradient = np.concatenate([average.gradient - next(crossed), next(loadings)], axis=2)
            return average._replace(gradient=gradient)

        return [own._replace(quantities=list(map(corrected, own.quantities))) for own in found]
