"""Where the search for variance components starts, and which fits need more than one start."""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, maximum, no_lanes, splat, sqrt, where
from ..._jit.views import copy, fill
from ..math.elementary import log
from ..optimise.driver import DECREMENT, LEAST, STEPS
from .components import FEWEST_LEVELS, ROWS, Components, cell_of, largest_cell, set_identity
from .optimum import NEARLY_ZERO, SETTLED, Found

# A second optimum is found in up to 2% of awkward fits with 4 levels, 0.3% with 16 and 0.1% with
# 40. All the starts are tried with few levels, and the plain ones with a moderate number.
STARTS = 6
_PLAIN_STARTS = 3
_FEW_LEVELS = 14.0
_MODERATE_LEVELS = 48.0
_MANY_ROWS = 1000.0  # with more, even a few levels are each well measured
_LEAST_CURVATURE = 16.0  # that of four well-measured levels, however many others there are

# The starts' parameters, which are asinh of Λ's cells.
_PLAIN_DIAGONALS = 1.2, 3.5, 0.2  # middling, large and small
_MIXED_DIAGONALS = 0.3, 2.8
_OFF_DIAGONAL = 1.5
LONE_SIZES = 1.5, 16.0  # Λ itself at the middling and the large start

# A later start is given up once it is this near to the best point, or once it has less than
# `_NEARLY_DONE` to gain and is still `_CLEARLY_WORSE`.
_SAME_PLACE = 0.25
_NEARLY_DONE = 1e-3
_CLEARLY_WORSE = 0.1


@kernel
def choose_start(parts: Components, found: Found, number: int) -> None:
    """The plain starts have equal, uncorrelated effects. The others alternate small and large
    variances, and the signs of their correlations. Other parameters start at the best point.
    """
    trial = parts.newton.trial
    plain = number < _PLAIN_STARTS
    copy(found.point, trial)
    set_identity(parts.anchor)
    fill(parts.floors, 1.0)
    cell = 0
    for j in range(parts.root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            if j == k:
                value = _PLAIN_DIAGONALS[number] if plain else _MIXED_DIAGONALS[(number + j) % 2]
            elif plain:
                value = 0.0
            else:
                value = -_OFF_DIAGONAL if (number // 2 + j + k) % 2 else _OFF_DIAGONAL
            trial[cell] = value
            cell += 1


@kernel
def choose_lone_start(parts: Components, column: int, size: float) -> None:
    """Only this column of Z has effects, and the coefficients are those of the fit without any."""
    basis = parts.basis
    trial = parts.newton.trial
    first = parts.pattern.blocks[column]
    loadings = parts.workspace[column]
    fill(trial, 0.0)
    set_identity(parts.anchor)
    fill(parts.floors, 1.0)
    for j in range(column, first - 1, -1):
        total = size * basis[j, j] if j == column else splat(0.0)
        for m in range(j + 1, column + 1):
            total -= basis[m, j] * loadings[m]
        sinh = loadings[j] = where(basis[j, j] > 0.0, total / basis[j, j], 0.0)
        trial[cell_of(parts.pattern, j, first)] = log(sinh + sqrt(sinh * sinh + 1.0))


@inlined
def has_few_levels(parts: Components) -> Mask:
    return (parts.tallies[FEWEST_LEVELS] < _FEW_LEVELS) & (parts.tallies[ROWS] < _MANY_ROWS)


@kernel
def _is_loose(parts: Components, found: Found) -> Mask:
    """Whether the best point is barely a peak, or has a singular block of correlated effects."""
    loose = no_lanes()
    for j in range(parts.root.size):
        cell = cell_of(parts.pattern, j, j)
        first = parts.pattern.blocks[j]
        used = parts.basis[j, j] > 0.0
        loose |= used & (found.hessian[cell, cell] < _LEAST_CURVATURE)
        if j > first:
            loose |= used & (abs(found.point[cell]) < NEARLY_ZERO)
    return loose


@inlined
def wants_start(parts: Components, found: Found, number: int, by_ml: bool) -> Mask:
    """Whether this later start is worth trying."""
    levels = parts.tallies[FEWEST_LEVELS]
    plain = number < _PLAIN_STARTS
    is_new = plain or found.changes.size > 1  # a single variance has no mixtures
    wanted = (levels < _FEW_LEVELS) & is_new
    if not by_ml:
        wanted |= (levels < _MODERATE_LEVELS) & plain
        wanted |= _is_loose(parts, found) & is_new
    return (wanted & (parts.tallies[ROWS] < _MANY_ROWS)) | (found.outcome[SETTLED] == 0.0)


@kernel
def leads_nowhere(parts: Components, found: Found, least: Lanes) -> Mask:
    """Whether a later start is on its way to the best point, or to a worse one."""
    newton = parts.newton
    distance = splat(0.0)
    count = found.changes.size
    for j in range(parts.root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            cell = cell_of(parts.pattern, j, k)
            top = cell_of(parts.pattern, k, k)
            # Only a whole column of Λ can change its sign for nothing.
            sign = where(newton.region.point[top] * found.point[top] < 0.0, -1.0, 1.0)
            distance = maximum(distance, abs(sign * newton.region.point[cell] - found.point[cell]))
    value = newton.state[LEAST]
    # With one variance and enough levels, a start that first heads for the best point ends there.
    ahead = abs(found.point[0]) - abs(newton.region.point[0])
    homing = (ahead * newton.region.gradient[0] < 0.0) & (
        parts.tallies[FEWEST_LEVELS] >= _FEW_LEVELS
    )
    homing &= newton.state[STEPS] == 0.0
    beaten = (newton.state[DECREMENT] < _NEARLY_DONE) & (value > least + _CLEARLY_WORSE)
    known = (distance < _SAME_PLACE) | beaten | (homing & (count == 1))
    known &= (largest_cell(parts.anchor) == 1.0) & (largest_cell(found.anchor) == 1.0)
    return known & (value >= least) & (found.outcome[SETTLED] > 0.0)
