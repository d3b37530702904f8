"""A fit from a summary alone: QR's accuracy, without refinement."""

from typing import NamedTuple

from .jit import entry, inlined, kernel
from .lanes import WIDTH, Integers, all_lanes, any_lane, choose, fma, splat, union, where
from .memory import load_rows, next_eight
from .problems import Problems
from .qr import absorb_row
from .results import (
    CENTRED,
    DOUBTFUL,
    LOG_WEIGHTS,
    NOBS,
    Results,
    Solution,
    new_solution,
    store_factors,
    store_fits,
)
from .summary import LOG_WEIGHT, USED, Summary, move_origin, new_summary
from .triangular import solve_upper
from .verdict import (
    Design,
    blank,
    condition_number,
    judge_design,
    new_design,
    report,
    report_factor,
    unfit,
)
from .views import (
    ARENA_TOO_SMALL,
    Arena,
    Table,
    cells,
    copy,
    dot,
    fill,
    new_vector,
    overdrawn,
    part,
)

# Without refinement, a fit keeps 11 digits up to this condition number, and while its residual
# is at least the reciprocal of this share of the response.
_MOST_AMPLIFICATION = 1e5
TAME = 1e60  # magnitudes up to this, and down to its reciprocal, need no scaling


class Conclusion(NamedTuple):
    design: Design
    solution: Solution


@inlined
def new_conclusion(arena: Arena, problems: Problems) -> Conclusion:
    scales = new_vector(arena, problems.regressors + 2)
    return Conclusion(
        new_design(arena, problems, scales, True), new_solution(arena, problems.regressors + 1)
    )


@kernel
def _without_intercept(summary: Summary, design: Design) -> None:
    """Refactor the rows of R about zero, with the ones after the regressors."""
    terms, row = design.inverse.size, design.variances
    for j in range(1, terms + 1):
        move_origin(summary, j, 0.0)
    fill(cells(design.lower), 0.0)
    for k in range(terms + 1):
        for j in range(1, terms + 1):
            row[j + (j == terms)] = summary.lower[j, k] if j >= k else splat(0.0)
        row[terms] = summary.lower[0, 0] if k == 0 else splat(0.0)
        absorb_row(design.lower, row, 1)


@kernel
def conclude(
    problems: Problems, summary: Summary, refit_rows: int, conclusion: Conclusion
) -> Integers:
    """Returns the flags. DOUBTFUL marks a fit that needs scaling, or one of at most `refit_rows`
    rows that refinement would improve.
    """
    design, solution = conclusion
    terms, count = design.inverse.size, summary.whole[USED]
    solution.summary[NOBS], solution.summary[LOG_WEIGHTS] = count, summary.whole[LOG_WEIGHT]
    flags = unfit(problems, summary.largest, count)
    failed = flags != 0
    if not all_lanes(failed):
        varying = part(summary.lower[terms], 1, terms + 1)
        tss = dot(varying, varying, terms)
        if problems.intercept:
            copy(cells(summary.lower), cells(design.lower))
        else:
            _without_intercept(summary, design)
        copy(summary.origin, design.origin)
        fill(design.scales, 1.0)
        fitted = judge_design(problems, count, design)
        response, rss = design.lower[design.lower.size - 1], splat(0.0)
        for j in range(terms, response.size):
            rss = fma(response[j], response[j], rss)
        squares = rss + dot(response, response, terms)
        copy(part(response, 0, terms), design.coef)
        fill(design.coef_low, 0.0)
        solve_upper(design.lower, design.coef, terms)
        rough = condition_number(design) > _MOST_AMPLIFICATION
        fitted = report(
            problems, design, rss, where((fitted & CENTRED) != 0, tss, squares), fitted, solution
        )
        report_factor(design, solution)
        rough |= rss * _MOST_AMPLIFICATION**2 < squares
        doubtful = rough & (count <= refit_rows)
        for j in range(terms + 1):
            size = summary.largest[j]
            doubtful |= (size > TAME) | ((size < 1 / TAME) & (size > 0.0))
        flags = choose(failed, flags, fitted | choose(doubtful, DOUBTFUL, 0))
    if any_lane(failed):
        blank(solution, failed)
    return flags


@entry
def fit_summaries(
    arena: Arena, problems: Problems, table: Table, first: int, stop: int, results: Results
) -> int:
    summary = new_summary(arena, problems.regressors + 2, False)
    conclusion = new_conclusion(arena, problems)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        load_rows(table, fits, 0, summary.whole)
        flags = conclude(problems, summary, 0, conclusion)
        store_fits(results, fits, conclusion.solution, flags)
        store_factors(results, fits, summary.origin, conclusion.solution)
        seen |= union(flags)
    return seen
