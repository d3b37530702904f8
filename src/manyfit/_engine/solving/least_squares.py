"""Least squares for any batch: the fast path first, then QR for what it leaves in doubt."""

import math

import numpy as np

from ..._jit.lanes import WIDTH
from ..._kernels.batch import problems as layout
from ..._kernels.batch.problems import Problems, Work, tall_rows
from ..._kernels.batch.results import DOUBTFUL, LOST_ROWS, OWN_ROWS, STATUS_BITS, Results
from ..._kernels.ols.careful import fit_carefully
from ..._kernels.ols.fast import fit_fast
from ..._kernels.ols.shared import PANEL, fit_shared
from ..._kernels.ols.tall import accumulate_part, fit_parts, table_width
from ..data import FREQUENCY, NO_INTS, Data
from ..describe import describe
from ..frequencies import recount, uncounted
from ..machine import check_memory
from ..runner import TASK_CYCLES, Runner, all_flags, call, keeping_arena, round_up
from ..schedule import fit_cycles, for_each, members
from ..tables import Tables, allocate
from .wide import fit_wide

CAREFUL_EFFORT = 8  # QR and refinement, in fast fits
_PART_ROWS = 1 << 17  # a taller fit is accumulated in parts, whatever the number of threads
_MOST_PARTS = 256
_FEWEST_SHARING = 2 * WIDTH
_DESIGN_BYTES = 1 << 23  # each thread may copy a shared design of this size, or 1% of the responses
# Among many responses, a few tiles are tried first. If too many of theirs have gaps, none share.
_SAMPLES = 8
_FEWEST_SAMPLED = 256 * _SAMPLES * WIDTH
_MOST_WITH_GAPS = 0.4


def _in_doubt(results: Results, work: Work) -> Work:
    places = members(work) if len(work.fits) else slice(work.first, work.stop)
    fits = members(work)[results.flags[places] & DOUBTFUL != 0]
    return Work(fits, 0, len(fits), work.spread)


def _fit_in_parts(runner: Runner, problems: Problems, fit: int, rows: int, results: Results) -> int:
    count = min(math.ceil(2 * rows / _PART_ROWS), _MOST_PARTS)
    parts = np.empty((count, table_width(problems.regressors)))
    work = Work(NO_INTS, fit, fit + 1, True)
    empty = np.zeros(1, np.int64)
    cycles = fit_cycles(rows / count, problems.regressors)
    runner.map(
        lambda k: call(accumulate_part, problems, work, k, empty, parts), range(count), cycles
    )
    return call(fit_parts, problems, work, parts, results)


def fit_separately(
    runner: Runner, data: Data, problems: Problems, results: Results, fits: np.ndarray | None = None
) -> int:
    """Fit these problems or all, each with its own factor. Returns the union of their flags."""

    def solve(work: Work) -> int:
        seen = call(fit_fast, problems, work, results)
        if seen & DOUBTFUL:  # while the rows are still in cache
            seen |= call(fit_carefully, problems, _in_doubt(results, work), results)
        return seen

    wide = problems.regressors >= layout.WIDE
    if data.rows <= _PART_ROWS and not wide:
        return for_each(runner, data, solve, fits)
    lengths = data.lengths() if fits is None else data.lengths()[fits]
    large = lengths > (tall_rows(problems.regressors) - 1 if wide else _PART_ROWS)  # on all threads
    if not large.any():
        return for_each(runner, data, solve, fits)
    fits = np.arange(data.count) if fits is None else fits
    seen = for_each(runner, data, solve, fits[~large])
    with keeping_arena():
        for fit, rows in zip(fits[large].tolist(), lengths[large].tolist(), strict=True):
            if wide:
                seen |= fit_wide(problems, fit, results)
            else:
                seen |= _fit_in_parts(runner, problems, fit, rows, results)
    doubtful = fits[large][results.flags[fits[large]] & DOUBTFUL != 0]
    return seen | _fit_with_care(runner, data, problems, results, doubtful)


def _fit_with_care(
    runner: Runner, data: Data, problems: Problems, results: Results, fits: np.ndarray
) -> int:
    return for_each(
        runner,
        data,
        lambda work: call(fit_carefully, problems, work, results),
        fits,
        CAREFUL_EFFORT,
    )


def _shares_design(data: Data, problems: Problems) -> bool:
    """Whether only the response varies along the last axis, often enough to be worth it."""
    if not len(problems.axes) or problems.axes[-1] < _FEWEST_SHARING or data.starts is not None:
        return False
    fields = problems.fields
    width = int(problems.axes[-1])
    design = fields[:, layout.COLUMN] <= problems.regressors
    copy = 8 * data.rows * (problems.regressors + 1)
    return (
        0 < data.rows <= _PART_ROWS
        and not fields[design, -1].any()  # a field ends with its stride along the last axis
        and (data.basis is None or problems.basis_repeats % width == 0)
        and copy <= max(_DESIGN_BYTES, 0.08 * data.rows * data.count)
    )


def as_panels(problems: Problems) -> Problems:
    """Only the response's fields, with vectors of eight along the last axis as their columns."""
    responses = problems.fields[problems.fields[:, layout.COLUMN] > problems.regressors]
    responses[:, layout.COLUMNS] = PANEL
    responses[:, layout.COLUMN_STRIDE] = WIDTH * responses[:, -1]
    panels = problems._replace(fields=responses)
    panels.data = problems.data  # type: ignore[attr-defined]
    return panels


def _split_roles(data: Data, problems: Problems) -> tuple[Problems, Problems]:
    """The two views that `fit_shared` takes: the designs with a response of zeros, and the rest."""
    fields = problems.fields
    width = int(problems.axes[-1])
    is_response = fields[:, layout.COLUMN] > problems.regressors
    axes = problems.axes.copy()
    axes[-1] = 1
    blank = describe(data.replace(response=data.constant(0.0)), problems.stop)
    zeros = np.zeros((1, fields.shape[1]), np.int64)
    zeros[0, : layout.BATCH_STRIDES] = blank.fields[-1, : layout.BATCH_STRIDES]
    designs = problems._replace(
        fields=np.concatenate([fields[~is_response], zeros]),
        axes=axes,
        basis_repeats=max(problems.basis_repeats // width, 1),
    )
    designs.data = blank.data  # type: ignore[attr-defined]
    return designs, as_panels(problems)


def _with_own_factors(results: Results, fits: np.ndarray) -> Results:
    """With a slot for each of these fits, after those that are shared."""
    shared, columns = results.factors.shape
    check_memory(8 * len(fits) * columns, f"The factors of {len(fits):,} responses with gaps")
    factors = np.empty((shared + len(fits), columns))
    factors[:shared] = results.factors
    results.slots[fits] = np.arange(shared, len(factors))
    return results._replace(factors=factors)


def _fit_sharing(runner: Runner, data: Data, problems: Problems) -> Tables | None:
    """None if most responses have gaps. Either way each response gets the same bits."""
    count = data.count
    width = int(problems.axes[-1])
    regressors = problems.regressors
    designs, responses = _split_roles(data, problems)
    # Design d has slot 2d for its Cholesky factor, and the next for its QR factor.
    results = allocate(count, regressors, data.intercept, problems.weighted, 2 * count // width)
    spread = data.rows > tall_rows(regressors)

    def solve(first: int, stop: int) -> int:
        return call(fit_shared, designs, responses, Work(NO_INTS, first, stop, spread), results)

    if count > _FEWEST_SAMPLED:
        sample = np.linspace(0, count - WIDTH, _SAMPLES, dtype=np.int64)
        for first in sample.tolist():
            solve(first, first + WIDTH)
        if (
            np.mean(results.flags[sample[:, None] + np.arange(WIDTH)] & OWN_ROWS != 0)
            > _MOST_WITH_GAPS
        ):
            return None
    # A task reads its design anew, so it must hold enough responses to pay for that.
    cycles = (data.rows + regressors) * (regressors + 8) / WIDTH + 200
    fewest = min(32 * (regressors + 8), math.ceil(count / runner.threads))
    step = round_up(max(int(TASK_CYCLES / cycles), fewest), PANEL * WIDTH)
    firsts = range(0, count, step)
    seen = all_flags(runner.map(lambda i: solve(i, min(i + step, count)), firsts, step * cycles))
    if seen & DOUBTFUL:
        doubtful = np.flatnonzero(results.flags & DOUBTFUL)
        results.slots[doubtful] += 1
        seen |= _fit_with_care(runner, data, problems, results, doubtful)
    if seen & OWN_ROWS:
        with_gaps = np.flatnonzero(results.flags & OWN_ROWS)
        results = _with_own_factors(results, with_gaps)
        seen |= fit_separately(runner, data, problems, results, with_gaps)
    return Tables(results, {}, seen)


def least_squares(runner: Runner, data: Data) -> Tables:
    if FREQUENCY in data.named:
        return recount(data, least_squares(runner, uncounted(data)))
    data = data.using()
    problems = describe(data, runner.stop)
    if data.axes and data.count and _shares_design(data, problems):
        tables = _fit_sharing(runner, data, problems)
        if tables is not None:
            return tables
    results = allocate(data.count, problems.regressors, data.intercept, problems.weighted)
    seen = fit_separately(runner, data, problems, results)
    in_lanes = data.starts is None and data.rows <= _PART_ROWS and problems.regressors < layout.WIDE
    used_all_rows = in_lanes and not seen & (LOST_ROWS | STATUS_BITS)
    return Tables(results, {}, seen, data.rows if used_all_rows else None)
