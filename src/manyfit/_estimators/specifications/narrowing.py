"""A whole fit, as a fit of only the formula's terms.

The whole covariance is scale²·TᵀMT. With Z for those terms' whitened contrasts, and Z = Q·T′ with
an orthonormal Q and a lower triangular T′, theirs is scale²·T′ᵀ(QᵀMQ)T′.
"""

from typing import NamedTuple

import numpy as np

from ..._engine import models
from ..._engine.data import FREQUENCY, Data
from ..._engine.runner import Runner
from ..._engine.solving.covariance import ONE_WAY_MEATS
from ..._engine.tables import Tables, allocate, packed, unpack
from ..._kernels.batch.results import ALIASED, FAILED, NEVER
from ..._results.collinearity import rebased_among
from ..._spec import LEAST_SQUARES

_MEATS = {"meat": 1, "unknown": 1, ONE_WAY_MEATS: 2}  # outputs, and the triangles in each
_OF_EFFECTS = "effect_values", "null_terms"  # only predictions would read these


def _whitened(whole: Tables, places: np.ndarray) -> np.ndarray:
    """Z, for the terms in these places. The intercept's contrast is (1, −origin)."""
    inverse = whole.inverse_factors()
    inverse[np.diagonal(inverse, 0, 1, 2) < 0] = 0  # the rows that hold dependences
    if whole.has_intercept:
        inverse[:, :, 0] -= np.einsum("fjk,fk->fj", inverse[:, :, 1:], whole.origins())
    else:
        inverse = inverse[:, :, 1:]
    return np.take_along_axis(inverse, places[:, None], axis=2)


def _factor(whitened: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q and T′. A term that is not known gets a direction of its own, and is marked in T′."""
    size = whitened.shape[1]
    apart = ~known[:, None] * np.eye(known.shape[1])
    columns = np.concatenate([np.where(known[:, None], whitened, 0), apart], axis=1)
    basis, upper = np.linalg.qr(columns[:, :, ::-1])
    signs = np.where(np.diagonal(upper, 0, 1, 2) < 0, -1, 1)
    lower = (upper * signs[:, :, None])[:, ::-1, ::-1]
    basis = (basis * signs[:, None])[:, :size, ::-1]
    lower = np.where(known[:, None] & known[:, :, None], lower, NEVER * apart)
    return basis * known[:, None], lower


def _narrow_output(
    name: str, output: np.ndarray, places: np.ndarray, basis: np.ndarray, intercept: bool
) -> np.ndarray:
    if name in _MEATS:
        meats = [unpack(own, basis.shape[1]) for own in np.split(output, _MEATS[name], axis=1)]
        symmetric = [meat + np.tril(meat, -1).mT for meat in meats]
        return np.hstack([packed(basis.mT @ meat @ basis, intercept) for meat in symmetric])
    declared = LEAST_SQUARES.output(name)
    is_per_term = declared is not None and declared.per == "term"
    return np.take_along_axis(output, places, axis=1) if is_per_term else output


class Narrowing(NamedTuple):
    terms: np.ndarray  # the formula's columns in the pool
    parents: np.ndarray  # among the intercept and the pool, as from `column_parents`

    def allocate(self, data: Data, subsets: int) -> Tables:
        """Room for each subset of each problem."""
        weighted = data.weights is not None or FREQUENCY in data.named
        return Tables(allocate(data.count * subsets, len(self.terms), data.intercept, weighted), {})

    def _places(self, columns: np.ndarray, intercept: bool) -> np.ndarray:
        """Those of the formula's terms among each whole fit's."""
        is_term = np.pad(
            np.isin(columns, self.terms), [(0, 0), (int(intercept), 0)], constant_values=True
        )
        return np.nonzero(is_term)[1].reshape(len(columns), -1)

    def _dependent(
        self, runner: Runner, whole: Tables, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The terms that are not identified, and those that a missing level has re-based."""
        unidentified = np.zeros(whole.coef.shape, bool)
        rebased = np.zeros(whole.coef.shape, bool)
        if len(fits := np.flatnonzero(whole.has(ALIASED))):
            aliased = whole.take(fits)
            found = models.unit_contrasts(
                runner, aliased, np.ones(len(fits)), ["identified"], False
            )
            unidentified[fits] = found.identified == 0
            if self.parents.any():
                own = np.pad(columns[fits] + 1, [(0, 0), (1, 0)])
                rebased[fits] = rebased_among(aliased, self.parents[own[:, :, None], own[:, None]])
        return unidentified, rebased

    @np.errstate(all="ignore")
    def put(
        self, runner: Runner, whole: Tables, columns: np.ndarray, tables: Tables, fits: np.ndarray
    ) -> int:
        """Make the whole fits of these columns those `fits` of `tables`. Returns their flags."""
        intercept = whole.has_intercept
        places = self._places(columns, intercept)
        unidentified, rebased = self._dependent(runner, whole, columns)
        coef = np.take_along_axis(np.where(rebased, np.nan, whole.coef), places, axis=1)
        stderr = np.take_along_axis(np.where(rebased, np.nan, whole.stderr), places, axis=1)
        known = ~(np.isnan(coef) | np.take_along_axis(unidentified, places, axis=1))
        basis, lower = _factor(_whitened(whole, places), known)
        lower[whole.has(FAILED)] = np.nan

        results = tables.results
        results.coef[fits] = coef
        results.stderr[fits] = stderr
        results.flags[fits] = whole.flags
        results.summary[fits] = whole.results.summary[:, : results.summary.shape[1]]
        tables.level[fits] = np.nan_to_num(coef[:, 0]) if intercept else 0
        origin = np.zeros((len(fits), len(self.terms)))
        results.factors[fits] = np.hstack([origin, packed(lower, intercept)])
        for name, output in whole.outputs.items():
            if name not in _OF_EFFECTS:
                narrow = _narrow_output(name, output, places, basis, intercept)
                if name not in tables.outputs:  # threads may race, and all then take the first's
                    tables.outputs.setdefault(name, np.empty((len(tables), *narrow.shape[1:])))
                tables.outputs[name][fits] = narrow
        return int(np.bitwise_or.reduce(whole.flags))
