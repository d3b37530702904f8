"""Confidence limits for the variances of a mixed model, from its strata.

An effect's variance is a signed sum Σ Aᵦ of the strata's mean squares, each a multiple of χ² on νᵦ
degrees of freedom: (MSA − MSE) / n in a balanced design of one factor. Each Aᵦ has exact limits.
Their distances from it, on the side that moves the sum one way, are squared and added. That is the
modified large-sample interval of Graybill and Wang (1980, Journal of the American Statistical
Association 75, 869–873), in the form that Zou, Huang and Zhang (2009) give for either sign.
"""

from collections.abc import Sequence

import numpy as np

from ..._inputs.keys.effects import Effect
from ..._kernels.variance.strata import PER_RESIDUAL, RESIDUAL_DF, RESIDUAL_STEP
from .solving import cell_places


def chi_square_ratios(df: np.ndarray, level: float) -> np.ndarray:
    """The lower and the upper limit of a mean square, as multiples of it."""
    from scipy.special import chdtri

    tails = np.reshape([1 - level, 1 + level], (2, *[1] * df.ndim)) / 2
    return np.where(df < np.inf, df / chdtri(df, tails), np.where(np.isnan(df), np.nan, 1))


def residual_limits(variance: np.ndarray, strata: np.ndarray, level: float) -> np.ndarray:
    """As (2, fits)."""
    return (
        variance * (1 + strata[:, RESIDUAL_STEP]) * chi_square_ratios(strata[:, RESIDUAL_DF], level)
    )


@np.errstate(all="ignore")
def effect_limits(
    variances: np.ndarray,
    moves: np.ndarray,
    strata: np.ndarray,
    effects: Sequence[Effect],
    level: float,
) -> np.ndarray:
    """As (2, fits, variances). `moves` has each one's change with each cell of the strata.

    It ends with what their squares would sum to by a GLM's own likelihood. If that is more, the
    strata have as many times fewer degrees of freedom.
    """
    counts = [len(cell_places((effect,))) for effect in effects]
    cells = sum(counts)
    moves, observed = np.split(moves, [variances.shape[1] * cells], axis=1)
    moves = moves.reshape(*variances.shape, cells)
    root_df, _, steps = np.split(strata[:, None, PER_RESIDUAL:][..., : 3 * cells], 3, axis=2)

    def by_factor(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, np.cumsum([0, *counts[:-1]]), axis=2)

    squares = by_factor(moves * root_df)
    excess = np.fmax(observed / np.sum(moves**2, axis=2), 1)[..., None]
    df = np.nan_to_num(squares**2 / by_factor(moves**2) / excess).clip(1)
    of_residual = variances - squares.sum(axis=2)
    # Maximum likelihood understates the mean squares, and a step of REML's scoring undoes that.
    squares += by_factor(moves * np.maximum(steps, 0))
    of_residual *= 1 + strata[:, None, RESIDUAL_STEP]
    squares = np.dstack([squares, of_residual])
    df = np.dstack([df, np.broadcast_to(strata[:, None, RESIDUAL_DF], variances.shape)])

    distances = np.sort(squares * (chi_square_ratios(df, level) - 1), axis=0)
    below, above = np.linalg.norm(distances, axis=3)
    centre = squares.sum(axis=2)
    return np.stack([(centre - below).clip(0, variances), np.maximum(centre + above, variances)])
