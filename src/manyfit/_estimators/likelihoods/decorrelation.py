"""Refits of a user's likelihood whose parameters are too correlated for Newton's method.

With x a million standard deviations from zero, the Hessian of a level and a slope is singular to
rounding. In the parameters φ of θ = origin + Aφ it is not, since each row's derivatives are
combined before they are squared. A is a unit upper triangle for each fit, from the last Hessian.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._engine.runner import Runner
from ..._engine.tables import Tables, unpack
from ..._engine.tracing.builder import LikelihoodBuilder
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.refits import OtherTerms, Profiled, Refitting, find_needs, refit_terms
from ..._engine.tracing.symbols import summed
from ..._kernels.batch.results import FAILED, STATUS_BITS
from .calibration import df_of_terms
from .shared import change_terms

MOST_PARAMETERS = 16  # the cells of A travel as fixed parameters, so their number is the limit
_SOUND_PIVOT = 1e-9  # a parameter with less of its information to itself has lost seven digits
_NOISY_PIVOT = 1e-13  # a pivot under this share of its diagonal may be all rounding
_LEAST_INFLATION = 1e6  # of a variance. With less, the pivot was lost on a plateau instead
_MOST_INFLATION = 1e24  # beyond it, what sets a parameter apart may be the rounding of x
_ROUNDS = 3  # one for the first Hessian, and two that each remove a factor of 1e13


class Sheared(NamedTuple):
    """One round of refits."""

    found: Maximised
    method: Refitting
    taken: np.ndarray  # the mask of the fits that it replaced
    shears: np.ndarray  # their A


def sheared_parameters(builder: LikelihoodBuilder, count: int) -> list:
    """θ. The builder's parameters are φ, the origin, and A's cells above the diagonal by rows."""
    free = [builder.parameter(None) for _ in range(count)]
    origin = [builder.fixed(None) for _ in range(count)]
    return [
        origin[j] + (free[j] + summed(builder.fixed(None) * later for later in free[j + 1 :]))
        for j in range(count)
    ]


def _diagonalising(hessian: np.ndarray) -> np.ndarray:
    """A such that AᵀHA is diagonal, by Gram–Schmidt. It reads H's lower triangle."""
    hessian = hessian + np.tril(hessian, -1).mT
    shear = np.zeros_like(hessian) + np.eye(hessian.shape[1])
    for k in range(hessian.shape[1]):
        products = (shear[:, None, :, k] @ hessian @ shear)[:, 0]
        pivot = products[:, k, None]
        sound = np.abs(pivot) > _NOISY_PIVOT * np.abs(hessian[:, k, k, None])
        shares = np.where(sound, products[:, k + 1 :] / pivot, 0)
        shear[:, :, k + 1 :] -= shear[:, :, k, None] * shares[:, None]
    return shear


@np.errstate(all="ignore")
def refit_correlated(
    runner: Runner,
    first: Maximised,
    bounds: np.ndarray,
    refit: Callable[[np.ndarray, np.ndarray], tuple[Maximised, Refitting]],
) -> list[Sheared]:
    """Replace the fits that need it, where the refit ends at a clear peak within the bounds.

    `refit` takes every fit's sheared parameters and the numbers of some fits. Its closing means are
    the second derivatives by φ.
    """
    tables = first.tables
    fits = np.flatnonzero((first.least_pivot < _SOUND_PIVOT) & ~tables.has(FAILED))
    count = tables.coef.shape[1]
    origin = tables.coef[fits]
    shear = np.tile(np.eye(count), (len(fits), 1, 1))
    rounds = []
    for turn in range(_ROUNDS):
        if not len(fits):
            break
        cells = np.hstack([origin, shear[:, *np.triu_indices(count, 1)]])
        given = np.zeros((len(tables), count + cells.shape[1]))
        given[fits, count:] = cells
        found, method = refit(given, fits)
        refitted = found.tables.take(fits)
        hessian = unpack(found.closing[fits], count)
        if turn == 0:  # A is the identity, so this is the information on θ
            information = np.abs(np.diagonal(hessian, 0, 1, 2)) * found.weight[fits, None]
        origin = origin + (shear @ refitted.coef[..., None])[..., 0]
        change_terms(runner, refitted, origin, shear)
        done = ~refitted.has(STATUS_BITS) & (turn > 0)
        inside = (bounds[0] < origin) & (origin < bounds[1])
        inflation = (refitted.stderr**2 * information).max(axis=1)
        is_correlated = (inflation > _LEAST_INFLATION) & (inflation < _MOST_INFLATION)
        taken = done & inside.all(axis=1) & is_correlated
        tables.put(fits[taken], refitted.take(np.flatnonzero(taken)))
        mask = np.isin(np.arange(len(tables)), fits[taken])
        rounds.append(Sheared(found, method, mask, shear[taken]))
        shear = shear @ _diagonalising(hessian)
        fits, origin, shear, information = (a[~done] for a in (fits, origin, shear, information))
    return rounds


def profile_sheared(runner: Runner, sheared: Sheared, tables: Tables, out: Profiled) -> None:
    """Of the terms θ in `tables`, by refits in φ."""
    found, method, taken, shears = sheared
    jacobians = np.zeros((len(tables), *shears.shape[1:]))
    jacobians[taken] = shears.mT
    needs = find_needs(found, method, tables) * taken[:, None]
    df = df_of_terms(tables)
    refit_terms(runner, found, method, needs, df, out, OtherTerms(tables.coef, jacobians))
