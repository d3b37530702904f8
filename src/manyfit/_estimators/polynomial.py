"""Polynomial least squares, y = Σₖ βₖ·xᵏ, solved in the powers of u = (x − centre)·scale."""

from typing import Unpack

import numpy as np

from .._checks import is_count
from .._engine import models
from .._engine.data import FREQUENCY, Data
from .._engine.machine import check_memory
from .._engine.runner import Runner
from .._engine.solving.iteration import extents
from .._engine.solving.least_squares import least_squares
from .._engine.tables import Tables
from .._inputs.containers.source import INTERCEPT
from .._inputs.options import Keywords, Options
from .._inputs.parsing import read_sample
from .._kernels.batch.results import INVALID_DATA, STATUS_BITS
from .._pipelines.dispatch import estimator
from .._results.finish import finish
from .._results.fit import Fit
from .._results.rows.indices import Index, Summand
from .._results.rows.prediction import Predictor
from .._spec import NORMAL_MODEL, POWER_BASIS, Spec
from .._types import Design, Values
from .common import run

# Converting back to powers of x cancels digits. For a low degree on a range that nearly reaches
# zero it costs more than centring saves, so x is then only scaled.
_LOW_DEGREE = 5
_NEAR_ZERO = 0.25
_SAFE_EXPONENT = 500  # about half of a float's, in powers of two


@np.errstate(all="ignore")
def _choose_basis(runner: Runner, data: Data, degree: int) -> np.ndarray:
    """Each fit's centre and scale.

    They are round, so x − centre is exact and gaps seldom move them.
    """
    basis = extents(runner, data)
    middle = basis[:, 0] / 2 + basis[:, 1] / 2
    half = basis[:, 1] / 2 - basis[:, 0] / 2
    shifts = (np.abs(middle) > (1 + 2 * _NEAR_ZERO) * half) | (degree > _LOW_DEGREE)
    unit = np.ldexp(
        1.0, np.frexp(np.where(shifts, half, np.abs(middle) + half))[1].clip(-1000, 1000)
    )
    centre = np.where(half > 0, np.rint(8 * middle / unit) * unit / 8, middle)
    basis[:, 0] = np.where(shifts & data.intercept & np.isfinite(centre), centre, 0)
    basis[:, 1] = 1 / unit
    return basis


def _fail_lost_powers(runner: Runner, tables: Tables, degree: int) -> None:
    """In extreme units of x, the coefficients of its powers are beyond a float's range."""
    exponents = np.frexp(tables.outputs[POWER_BASIS.name][:, 1])[1]
    if len(fits := np.flatnonzero(np.abs(exponents) * degree > _SAFE_EXPONENT)):
        some = tables.take(fits)
        lost = np.zeros(len(tables), bool)
        found = models.unit_contrasts(runner, some, np.ones(len(fits)), ["estimate", "stderr"])
        kept = np.isfinite(found.estimate) & np.isfinite(found.stderr) & (found.stderr > 0)
        lost[fits] = ~kept.all(axis=1) & ~some.has(STATUS_BITS)
        tables.fail(lost, INVALID_DATA)


def _solve(runner: Runner, data: Data, degree: int) -> Tables:
    if not degree:
        gaps = data.regressors[0].missing()
        data = data.without_rows(gaps) if gaps.any() else data
        return least_squares(runner, data.as_fitted(0, None))
    basis = _choose_basis(runner, data, degree)
    sharing = data.axes[-1] if data.axes and data.count and data.starts is None else 1
    by_design = basis.reshape(-1, sharing, 2)
    shared = basis[::sharing].copy() if (by_design == by_design[:, :1]).all() else basis
    tables = least_squares(runner, data.as_fitted(degree, shared))
    tables.outputs[POWER_BASIS.name] = basis
    _fail_lost_powers(runner, tables, degree)
    return tables


class _Powers(Predictor):
    def indices(self) -> list[Index]:
        """In the powers of u = (x − centre)·scale that were fitted."""
        tables = self.statistics.tables
        (x,) = self.design()
        if not tables.regressors:
            return [[Summand(term=0), x._replace(values=0.0, slope=0.0)]]
        centre, scale = np.moveaxis(self.rows.per_row(tables.outputs[POWER_BASIS.name]), -1, 0)
        u = (x.values - centre) * scale
        powers = [
            x._replace(values=u**k, slope=k * scale * u ** (k - 1))
            for k in range(1, tables.regressors + 1)
        ]
        return [self.linear_index(powers, tables.has_intercept)]

    def unit_residuals(self, kind: str) -> np.ndarray:
        return self.evaluate(["residual"])["residual"]


SPEC = Spec(
    "polynomial",
    "Polynomial least squares",
    NORMAL_MODEL | {"diagnostics"},
    without=(),
    kernels=True,
    counts=True,
    squares=True,
    vector=True,
    predictor=_Powers,
)


@estimator(SPEC)
def polynomial(x: Design, y: Values, degree: int, **options: Unpack[Keywords]) -> Fit:
    """Least squares on the powers of x, solved in a centred and scaled basis.

    Parameters
    ----------
    x : (*batch, n) array, column, or with `dim=` the name of a coordinate
    y : (*batch, n, *responses) array
    degree : int
        The highest power, 0 or more.
    **options
        Those of `ols`.

    Returns
    -------
    Fit
        With the terms "intercept", "x", "x^2" and so on. Its methods take `x` too.

    Examples
    --------
    >>> mf.polynomial([0, 1, 2, 3, 4], [1.1, 3.8, 9, 16.2, 24.9], 2).coef.round(2)
    array([1., 2., 1.])
    """
    if not is_count(degree, 0):
        raise ValueError(f"degree is {degree!r}; pass a whole number, 0 or more.")
    sample = read_sample(x, y, Options.of(SPEC, options))
    if len(sample.source.names) != 1 or not (degree or sample.data.intercept):
        raise ValueError(
            "polynomial needs one regressor x, and a degree of 1 or more if there is no intercept."
        )
    check_memory(4 * max(sample.data.count, 32) * degree**2, f"A polynomial of degree {degree:,}")
    tables = run(sample, lambda data, _: _solve(sample.runner, data.using(FREQUENCY), int(degree)))
    name = "x" if sample.source.names == ("x1",) else sample.source.names[0]
    powers = (name if k == 1 else f"{name}^{k}" for k in range(1, degree + 1))
    terms = (INTERCEPT, *powers) if sample.data.intercept else tuple(powers)
    return finish(sample, tables, terms)
