"""M-estimates with a MAD scale, and Huber's corrected covariance."""

from .elementary import INF, NAN
from .jit import entry, inlined
from .lanes import Lanes, choose, fma, splat, sqrt, to_float, where
from .m_descent import ETA, STATES, VANISHING_SCALE, Method, Progress, descend, m_terms, new_steps
from .model import new_plain_model
from .problems import Problems, Work, batch_size, locate
from .resident import (
    EXTRA,
    RESIDUAL,
    WEIGHT,
    Resident,
    close_fits,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    over_rows,
    rebase,
    scale_rows,
)
from .results import (
    FAILED,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    POSTPONED,
    RANK_SHIFT,
    Results,
)
from .results import RESIDUAL as RESIDUAL_NORM
from .views import ARENA_TOO_SMALL, Arena, Table, fill, new_vector, overdrawn

STATISTICS = ("error_scale", "scale", "loss", "iterations")
_TOLERANCE = 1e-17  # steps under 3e-9 standard errors end the iteration, which converges linearly


@inlined
def _inflation(method: Method, rows: Resident, scale: Lanes, count: Lanes, rank: Lanes) -> Lanes:
    """The errors' scale over the MAD scale: statsmodels' "H1"."""
    data, psi_squares, slopes, slope_squares = rows.data, splat(0.0), splat(0.0), splat(0.0)
    for i in range(data.width):
        u = (data[RESIDUAL, i] - data[ETA, i]) / scale
        weight, slope, _ = m_terms(method.family.link, method.tuning, u)
        slope = where(data[WEIGHT, i] != 0.0, slope, 0.0)
        psi_squares = fma(weight * u, weight * u, psi_squares)
        slopes = slopes + slope
        slope_squares = fma(slope, slope, slope_squares)
    mean = over_rows(rows, slopes) / count
    correction = 1.0 + rank / count * (over_rows(rows, slope_squares) / count / (mean * mean) - 1.0)
    return correction * sqrt(over_rows(rows, psi_squares) / (count - rank)) / abs(mean)


@entry
def fit_robust(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    method: Method,
    results: Results,
    statistics: Table,
) -> int:
    """Continues from least squares."""
    terms = problems.regressors + 1
    room = new_resident(arena, terms, STATES, capacity, work.spread)
    solver = new_solver(arena, problems)
    model = new_plain_model(arena, terms)
    steps = new_steps(arena, terms)
    coef = new_vector(arena, terms)
    out, solution = new_vector(arena, len(STATISTICS)), solver.solution
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, solver.tile.places)
        flags = open_fits(results, batch.fits, model, solution) & ~POSTPONED
        rows = load_resident(problems, batch, model, (flags & FAILED) != 0, solver, room)
        count = solution.summary[NOBS]
        active = (flags & (FAILED | PERFECT_FIT | NO_RESIDUAL_DF)) == 0
        unit = where(active, solution.summary[RESIDUAL_NORM] / sqrt(count), 1.0)
        scale_rows(rows, True, unit)
        fill(coef, 0.0)
        fill(rows.data[EXTRA], 0.0)
        start = Progress(splat(INF), splat(1.0), splat(0.0), flags)
        end = descend(
            problems, method, rows, model, solver, count, _TOLERANCE, active, start, coef, steps
        )
        exact = ~active | (end.nuisance <= VANISHING_SCALE)
        errors = _inflation(method, rows, end.nuisance, count, to_float(flags >> RANK_SHIFT))
        out[1] = where(exact, 0.0, end.nuisance * unit)
        out[2] = where(exact, 0.0, end.loss)
        out[3] = end.iterations
        out[0] = where(
            (end.flags & (NOT_CONVERGED | NO_RESIDUAL_DF)) != 0,
            NAN,
            where(exact, 0.0, errors * out[1]),
        )
        noise = -100.0 * VANISHING_SCALE * unit * sqrt(count)
        solution.summary[RESIDUAL_NORM] = where(
            active & exact, noise, solution.summary[RESIDUAL_NORM]
        )
        for j in range(terms):
            coef[j] *= unit
        rebase(model, solver, False, coef, out[0])
        seen |= close_fits(
            results,
            batch.fits,
            model,
            end.flags | choose(active & exact, PERFECT_FIT, 0),
            solution,
            out,
            statistics,
        )
    return seen
