"""Ridge regression: the least Σ w·(y − xᵀβ)² + alpha·|slopes|² (Hoerl and Kennard 1970).

`_kernels/refit/shrink.py` solves it from the least-squares triangle. `wide.py` solves a fit with
more regressors than rows.
"""

from typing import Unpack

import numpy as np

from ..._engine.data import Data
from ..._engine.models import leave_one_out
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._inputs.containers.arrays import as_block
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.refit.shrink import RIDGE_STATISTICS, Prior
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._spec import PREDICTS, SQUARES, Output, Spec
from ..._types import Design, Values
from ..arguments import per_fit, read_penalties
from ..common import first_squares, run, unpenalised
from ..shrinkage import fit_shrunk
from ..wide.batch import fit_wide, is_wide
from .wide import fit_ridge_of_rows


def _penalty(data: Data, alphas: np.ndarray) -> Prior:
    """With an alpha for each fit."""
    terms = data.width + 1
    rows = np.eye(terms, terms + 1)
    rows[0] = 0  # the intercept is free
    return Prior(rows, is_ridge=True, strengths=alphas)


def _best_of(runner: Runner, data: Data, fitted: Tables, grid: np.ndarray) -> np.ndarray:
    """Each fit's alpha of least leave-one-out error, or the largest if it has no such error."""
    best = np.full(len(fitted), grid.max())
    least = np.full(len(fitted), np.inf)
    for alpha in grid:
        penalty = _penalty(data, np.full(len(fitted), alpha))
        tables = fit_shrunk(runner, SPEC, data, fitted, penalty, shared=True, reuse=False)
        error = leave_one_out(runner, data, tables)
        best[error < least] = alpha
        least = np.fmin(least, error)
    return best


def _alpha_or_grid(alpha: Values | None, grid: Values | None) -> Values:
    """A grid becomes a list, which is never taken for one alpha for each fit."""
    if grid is None:
        return 1.0 if alpha is None else alpha
    if alpha is not None:
        raise TypeError("Pass alpha= or grid=, not both.")
    if isinstance(grid, bool | np.bool_):
        raise TypeError(f"grid is {grid}; pass the penalties to choose from.")
    values = as_block(grid, "grid").floats()
    if values.ndim > 1:
        raise ValueError(f"grid has shape {values.shape}; pass one list of penalties.")
    return values.ravel().tolist()


class RidgeFit(Fit):
    """What `mf.ridge` returns."""

    alpha = Statistic("The penalty used.")
    df_effective = Statistic("The trace of the hat matrix.")


SPEC = Spec(
    "ridge",
    "Ridge regression",
    PREDICTS | SQUARES | {"scale"},
    (Output("alpha", public=True), Output("df_effective", public=True)),
    {"alpha": "grid"},
    kernels=True,
    returns=RidgeFit,
)


@estimator(SPEC)
def ridge(
    X: Design,
    y: Values | None = None,
    alpha: Values | None = None,
    *,
    grid: Values | None = None,
    **options: Unpack[Keywords],
) -> RidgeFit:
    """Least squares plus `alpha` times the slopes' sum of squares. The intercept is free.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. There may be more terms than rows. X is not standardised.
    alpha : float, array or list
        One penalty, by default 1; an array with the shape of the fits, one for each; or a list
        or any other 1-D array, a grid from which each fit takes the one of least leave-one-out
        error.
    grid : sequence of floats, optional
        In place of `alpha`: a grid, even if it has as many values as there are fits.

    Returns
    -------
    RidgeFit
        With `alpha` and `df_effective`. Shrunk coefficients are biased, so it has no standard
        errors or p-values.

    References
    ----------
    Hoerl and Kennard (1970). Ridge regression: biased estimation for nonorthogonal problems.
    Technometrics 12, 55–67.

    Examples
    --------
    >>> mf.ridge([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], alpha=0.5).coef.round(4)
    array([1.1667, 1.    ])
    """
    given = _alpha_or_grid(alpha, grid)
    sample = read_sample(X, y, Options.of(SPEC, options))
    values, searches = read_penalties(given, sample.data.axes)
    penalties = values.ravel() if searches else per_fit(sample, given, "alpha")
    one_alpha = values.ndim == 0

    def solve(data: Data, fits: np.ndarray | None) -> Tables:
        if is_wide(data) and (penalties > 0).all():
            own = penalties if fits is None or searches else penalties[fits]
            return fit_wide(
                sample.runner,
                SPEC,
                data,
                lambda fit, rows: fit_ridge_of_rows(rows, own if searches else own[fit : fit + 1]),
                [*RIDGE_STATISTICS, "alpha"],
            )
        fitted = first_squares(sample, unpenalised(data))
        if searches:
            alphas = _best_of(sample.runner, data.using(), fitted, penalties)
        else:
            alphas = penalties if fits is None else penalties[fits]
        penalty = _penalty(data, alphas)
        tables = fit_shrunk(sample.runner, SPEC, data, fitted, penalty, shared=one_alpha)
        tables.outputs["alpha"] = alphas
        return tables

    return finish(sample, run(sample, solve, alike=searches or one_alpha))
