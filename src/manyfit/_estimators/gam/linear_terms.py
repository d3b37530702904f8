"""Tests of the linear terms of a binomial or Poisson additive model.

With the penalised part of each smooth held as an offset, the rest is a GLM with the same estimates.
Its signed roots allow for rare events, and it knows which terms are infinite. It does not know that
the smooths were estimated, so each root is multiplied by its error over the additive model's.
"""

import dataclasses

import numpy as np

from ..._engine import models
from ..._engine.panels.dense import Dense
from ..._engine.runner import Runner
from ..._engine.tables import Tables, packed
from ..._kernels.batch.results import ALIASED, SEPARATED
from ..._spec import PROFILE_KNOTS, ROOT_AT_ZERO
from .. import glm
from ..families.names import check_family
from ..glm.roots import as_outputs
from ..glm.solving import fit_and_test, method_of

# The output "infinite" is 1 for such a term, and this for the last of any that ran off together.
_LAST_INFINITE = 2


def _fit_given_smooths(
    runner: Runner,
    family: str,
    dense: Dense,
    design: np.ndarray,
    coef: np.ndarray,
    free: np.ndarray,
) -> Tables:
    """`free` marks the unpenalised terms, of which the intercept is the first."""
    offset = np.zeros((*dense.y.shape, 1)) + dense.named.get("offset", 0.0)
    for j in np.flatnonzero(~free):
        offset[..., 0] += design[..., j - 1] * coef[:, j, None]
    data = dense.data(X=design[..., free[1:]], named={"offset": offset})
    method = method_of(check_family(family, None, None, None))
    tables, roots = fit_and_test(method, glm.SPEC, runner, data, 0)
    tables.outputs |= as_outputs(roots)
    return tables


def _infinite_terms(runner: Runner, tables: Tables) -> np.ndarray:
    separated = tables.has(SEPARATED)[:, None]
    if not separated.any():
        return np.zeros(tables.coef.shape, bool)
    identified = models.unit_contrasts(runner, tables, np.ones(len(tables)), ["identified"])
    return separated & (identified.identified == 0)


def _is_dependent(tables: Tables) -> np.ndarray:
    return np.diagonal(tables.inverse_factors(), 0, 1, 2) < 0


def _mark_separated(tables: Tables, given: Tables, free: np.ndarray, infinite: np.ndarray) -> None:
    """Terms that run off together may look aliased to the solver, so the GLM decides."""
    is_last = np.zeros_like(infinite)
    is_last[:, free] = _is_dependent(given)
    is_last &= infinite
    tables.outputs["infinite"][is_last] = _LAST_INFINITE
    tables.flags[infinite.any(axis=1)] |= SEPARATED
    tables.seen |= SEPARATED

    dropped = _is_dependent(tables)
    only_seems = is_last.any(axis=1) & ~given.has(ALIASED) & ~(dropped & ~is_last).any(axis=1)
    regained = np.where(only_seems, dropped.sum(axis=1), 0)
    tables.flags[only_seems] &= ~ALIASED
    tables.set_rank(tables.rank + regained)
    tables.outputs["df_effective"] += regained
    tables.outputs["df_resid"] -= regained


def with_infinite_directions(tables: Tables) -> Tables:
    """A copy whose triangles mark them as dependences, as a GLM's do.

    Such a direction is a row of T, which is huge, as a dependence over its tolerance is.
    """
    inverse = tables.inverse_factors()
    ran_off = tables.outputs.get("infinite", 0) == _LAST_INFINITE
    inverse[ran_off & ~_is_dependent(tables)] *= -1
    factors = np.hstack([tables.origins(), packed(inverse, True)])
    return dataclasses.replace(tables, results=tables.results._replace(factors=factors))


def add_roots(
    runner: Runner,
    family: str,
    dense: Dense,
    design: np.ndarray,
    tables: Tables,
    free: np.ndarray,
    linear: np.ndarray,
) -> None:
    """Add their roots to the additive fits' tables, and mark any that are infinite."""
    count, terms = tables.coef.shape
    given = _fit_given_smooths(runner, family, dense, design, tables.coef, free)
    infinite = np.zeros((count, terms), bool)
    infinite[:, free] = (
        _infinite_terms(runner, given) & (tables.outputs["error_scale"] > 0)[:, None]
    )
    shares = np.where(infinite[:, free], 1, np.minimum(given.stderr / tables.stderr[:, free], 1))
    shares[:, ~linear[free]] = np.nan

    at_zero = np.full((count, terms), np.nan)
    at_zero[:, free] = given.outputs[ROOT_AT_ZERO.name] * shares
    own_knots = given.outputs[PROFILE_KNOTS.name]
    each = own_knots.shape[1] // (2 * free.sum())
    knots = np.full((count, each, terms, 2), np.nan)
    knots[:, :, free] = own_knots.reshape(count, each, free.sum(), 2)
    knots[:, :, free, 1] *= shares[:, None]
    tables.outputs |= {
        ROOT_AT_ZERO.name: at_zero,
        PROFILE_KNOTS.name: knots.reshape(count, 2 * each * terms),
        "infinite": infinite.astype(float),
    }
    if infinite.any():
        _mark_separated(tables, given, free, infinite)
