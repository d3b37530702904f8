"""Quantiles far into a tail, by multilevel splitting (Au and Beck, 2001).

A population of series is drawn from the null. The fifth with the lowest statistics is kept and
copied, and each copy then wanders by Metropolis steps that keep its statistic below that cut. Every
round reaches five times further into the tail at the same cost, so 1e-7 takes ten of them. It
needs no guess at how the rare series look, which differs with the lags and the regressors.
"""

import math

import numpy as np

from manyfit._engine.runner import call
from manyfit._jit.decorators import entry
from manyfit._jit.lanes import WIDTH, fma, lane_sum, splat, where
from manyfit._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    IntTable,
    Table,
    as_floats,
    new_vector,
    overdrawn,
    vector_at,
)

from .statistics import Case, new_scratch, statistic, write_trend

_KEPT = 0.2  # the share of the population that starts the next round
_ACCEPTED = 0.35  # the share of the steps that should succeed
_POOL = 1 << 12  # starts of the runs of normal numbers, and of signs


@entry
def _wander(
    arena: Arena,
    case: Case,
    normals: Floats,
    signs: Floats,
    starts: IntTable,
    population: Table,
    cut: float,
    step: Floats,
    found: Table,
) -> int:
    """Move each row of `population`, eight series' innovations, and record their statistics.

    A step to √(1 − s²)·e + s·z keeps e standard normal, so it is accepted if it stays below the
    cut. Fresh normal numbers would take most of the time: z is a stored run times a run of signs.
    """
    size = case.rows * (case.regressors + 1)
    scratch = new_scratch(arena, case)
    proposal = new_vector(arena, size)
    recorded = new_vector(arena, starts.width // 2)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    write_trend(case, scratch)
    for block in range(population.size):
        current = vector_at(population[block].address, size)
        value = statistic(case, current, scratch)
        accepted = splat(0.0)
        for k in range(recorded.size):
            length = 1.0 if cut == math.inf else min(step[0] * 2.0 ** (k % 3 - 1), 1.0)
            kept = math.sqrt(1.0 - length * length)
            normal = vector_at(normals.address + 8 * WIDTH * starts[block, 2 * k], size)
            sign = vector_at(signs.address + 8 * WIDTH * starts[block, 2 * k + 1], size)
            for i in range(size):
                proposal[i] = fma(kept, current[i], length * normal[i] * sign[i])
            proposed = statistic(case, proposal, scratch)
            accepts = proposed < cut
            for i in range(size):
                current[i] = where(accepts, proposal[i], current[i])
            value = recorded[k] = where(accepts, proposed, value)
            accepted += where(accepts, 1.0, 0.0)
        values = as_floats(recorded)
        for i in range(values.size):
            found[block, i] = values[i]
        share = lane_sum(accepted)[0] / values.size
        step[0] = min(step[0] * math.exp(0.5 * (share - _ACCEPTED)), 1.0)
    return 0


def _aligned(values: np.ndarray) -> np.ndarray:
    """A copy that starts on a line of the cache, as lanes must."""
    space = np.empty(values.size + WIDTH)
    first = -space.ctypes.data % (8 * WIDTH) // 8
    copied = space[first : first + values.size].reshape(values.shape)
    copied[...] = values
    return copied


def quantiles(case: Case, levels: np.ndarray, series: int, steps: int) -> np.ndarray:
    """Of the signed statistic, from so many series that take so many steps in each round."""
    rng = np.random.default_rng([int(part) for part in case])
    size = case.rows * (case.regressors + 1)
    blocks = series // WIDTH
    normals = _aligned(rng.standard_normal((_POOL + size) * WIDTH))
    signs = _aligned(rng.choice([-1.0, 1.0], normals.size))
    population = _aligned(np.ones((blocks, size, WIDTH)))
    step = np.array([0.5])
    answers = np.full(len(levels), np.nan)
    cut = math.inf
    chance = 1.0  # of a statistic below the cut
    while np.isnan(answers).any():
        count = 2 * steps if chance == 1 else steps  # the first round gives the usual levels
        starts = rng.integers(0, _POOL, (blocks, 2 * count))
        found = np.empty((blocks, count, WIDTH))
        flat = population.reshape(blocks, -1)
        call(_wander, case, normals, signs, starts, flat, cut, step, found.reshape(blocks, -1))

        ordered = np.sort(found, axis=None)
        due = np.isnan(answers) & (levels >= chance * _KEPT * 0.7)
        answers[due] = ordered[(levels[due] / chance * ordered.size).astype(int)]
        cut = ordered[int(_KEPT * ordered.size)]
        chance *= np.searchsorted(ordered, cut) / ordered.size
        survivors = rng.permutation(np.flatnonzero(found[:, -1] < cut))
        block, lane = np.divmod(rng.permutation(np.resize(survivors, blocks * WIDTH)), WIDTH)
        population[...] = population[block, :, lane].reshape(blocks, WIDTH, size).mT
    return answers
