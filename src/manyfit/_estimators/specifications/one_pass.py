"""Classical errors, for which the totals of the rows serve every subset."""

import functools

import numpy as np

from ..._engine.data import FREQUENCY, Data
from ..._engine.describe import describe
from ..._engine.panels.chunk import Chunk
from ..._engine.runner import Runner, all_flags, call
from ..._engine.solving.overflow import fail_overflows
from ..._engine.streams import count_copies, total_rows, totals_by_name
from ..._engine.tables import Tables
from ..._inputs.keys.effects import absorbed_of
from ..._inputs.sample import Sample
from ..._jit.lanes import WIDTH
from ..._kernels.batch.results import ALIASED, DOUBTFUL, FAILED, INVALID_DATA, NEVER, NOT_CONVERGED
from ..._kernels.math.elementary import EPSILON
from ..common import counted
from ..ols import solve_least_squares
from .controls import FORMULA, Pool
from .kernel import Sums, Walk, fit_subsets
from .narrowing import Narrowing
from .one_by_one import column_of, fit_from_rows, refit_doubtful

_IN_LANES = WIDTH.bit_length() - 1  # the first controls, whose subsets fill the lanes
_SUM_ROUNDING = 8 * EPSILON  # the least that `ols` allows a column
_CYCLES_PER_CELL = 100  # of an elimination, with its share of storing the results


def _total(runner: Runner, data: Data) -> np.ndarray:
    """Each problem's totals. Any groups are the first axis."""
    if data.starts is None:
        data = data.with_ranges(0, np.array([0]), np.array([data.rows]))
    table = total_rows(runner, data.using(), 0)
    if FREQUENCY in data.named:
        count_copies(data, table)
    return table.reshape(-1, table.shape[-1])


@np.errstate(all="ignore")
def _repeating_intercept(data: Data, pool: Pool, narrowing: Narrowing) -> list[int]:
    """The last column of each control whose columns sum to 1, as a natural spline's do.

    It is aliased in every subset that has it, so the walk can do without it. A factor that lacks
    its reference level is no such control, since it re-bases the intercept.
    """
    found = []
    for control in range(pool.controls if data.intercept else 0):
        own = np.flatnonzero(pool.owners == control)
        has_one_coding = np.isin(pool.rules.conditions[own], [0, 1 << control]).all()
        if len(own) > 1 and has_one_coding and not narrowing.parents[own + 1].any():
            total = functools.reduce(np.add, (column_of(data, k) for k in own.tolist()))
            if not (np.abs(total - 1) > _SUM_ROUNDING).any():
                found.append(own[-1])
    return found


def _alias_intercept(tables: Tables, pool: Pool, columns: list[int]) -> None:
    """In the fits that have one of these columns. Those may leave a short fit too few rows."""
    controls = sum(1 << int(pool.owners[k]) for k in columns)
    fits = np.flatnonzero(np.arange(len(tables)) & controls)
    tables.flags[fits] |= ALIASED
    tables.results.factors[fits, tables.regressors] = NEVER  # T's first cell
    short = fits[tables.nobs[fits] <= len(pool.owners)]
    tables.flags[short] = DOUBTFUL
    tables.seen |= (ALIASED | DOUBTFUL) if len(short) else ALIASED


def _plan(pool: Pool, intercept: bool, skipped: list[int]) -> Walk:
    """Wide controls change slowest, and a column is settled once all that decide it are known."""
    own = np.setdiff1d(np.flatnonzero(pool.owners != FORMULA), skipped)
    widths = np.bincount(pool.owners[own], minlength=pool.controls)
    bits = _IN_LANES + np.argsort(widths[_IN_LANES:], kind="stable")
    deciders = np.bitwise_or.reduce(pool.rules.conditions[own], axis=1)
    depths = ((deciders[:, None] >> bits & 1) * np.arange(len(bits), 0, -1)).max(axis=1, initial=0)
    in_turn = 1 + np.append(own[np.argsort(depths, kind="stable")], pool.terms)
    columns = np.array([0, len(pool.owners) + 1, *in_turn[::-1], 0])
    settled = np.cumsum(np.bincount(depths, minlength=len(bits) + 1))
    sizes = len(columns) - 1 - np.append(0, settled)
    return Walk(pool.rules, bits, columns, sizes, pool.subsets, intercept)


def _sums(runner: Runner, data: Data, table: np.ndarray) -> Sums:
    totals = totals_by_name(table, data.width)
    count = totals["count"]
    is_sound = np.isfinite(totals["largest"][:, :1]) & (count >= (data.min_obs or 0))
    tallies = np.hstack([np.where(is_sound, count, 0), totals["log_weights"]])
    problems = describe(data.using(), runner.stop)
    return Sums(table, tallies, problems.precision, problems.floor)


def _walk(runner: Runner, walk: Walk, sums: Sums, tables: Tables) -> int:
    """Returns the union of the flags."""
    steps = 1 << len(walk.bits)
    eliminations = -np.diff(np.append(walk.sizes, 0) ** 3) / 6  # of each node, and of the terms
    visits = np.append(1 << np.arange(len(walk.bits) + 1), steps)
    cycles = _CYCLES_PER_CELL * (eliminations @ visits) / steps
    # A task starts from the root, so it must be long enough to pay for that.
    least = min(int(_CYCLES_PER_CELL * len(walk.columns) ** 3 / cycles) + 1, steps)

    def fit(first: int, stop: int) -> int:
        return call(fit_subsets, walk, sums, first, stop, tables.results)

    return all_flags(runner.split(fit, len(sums.totals) * steps, cycles, least))


def _fit_all(runner: Runner, data: Data, pool: Pool, narrowing: Narrowing) -> Tables:
    tables = narrowing.allocate(data, pool.subsets)
    totals = _total(runner, data)
    skipped = _repeating_intercept(data, pool, narrowing)
    walk = _plan(pool, data.intercept, skipped)
    tables.seen = _walk(runner, walk, _sums(runner, data, totals), tables)
    if skipped:
        _alias_intercept(tables, pool, skipped)
    if tables.seen & DOUBTFUL:
        tables.seen |= refit_doubtful(runner, data, totals, pool, narrowing, tables)
    return tables


@np.errstate(all="ignore")
def _fit_absorbing(sample: Sample, pool: Pool, narrowing: Narrowing) -> Tables:
    """The effects are partialled out of the whole pool once."""
    data = counted(sample, sample.data)
    whole = solve_least_squares(sample)
    if not data.count or whole.has(INVALID_DATA | NOT_CONVERGED).any():  # perhaps for one control
        return fit_from_rows(sample, pool, narrowing)
    absorbed = absorbed_of(sample.effects)
    chunk = Chunk(sample.runner, data, absorbed, range(data.count), data.lengths(), False)
    chunk.partial_out(None)
    tables = _fit_all(sample.runner, chunk.data(), pool, narrowing)

    def each(per_problem: np.ndarray) -> np.ndarray:
        return np.repeat(per_problem, pool.subsets, axis=0)

    before = tables.nobs - tables.rank
    lost = np.where(tables.has(FAILED), np.nan, each(chunk.lost))
    df_resid = np.maximum(before - lost, 0)
    tables.change_df_resid(before, df_resid)
    left = np.maximum(tables.residual_norm, 0)
    tables.outputs |= {
        "df_resid": df_resid,
        "error_scale": left / np.sqrt(df_resid),
        "absorbed": lost,
        "r2_within": (tables.explained_norm / np.hypot(left, tables.explained_norm)) ** 2,
        "r2": 1 - (left / each(chunk.total_norm)) ** 2,
        "dropped": each(whole.outputs["dropped"]),
    }
    tables.rescale(each(1 / chunk.scales[:, [*pool.terms, -1]]))
    fail_overflows(tables)
    return tables


def fit_in_one_pass(sample: Sample, pool: Pool, narrowing: Narrowing) -> Tables:
    if sample.effects:
        return _fit_absorbing(sample, pool, narrowing)
    return _fit_all(sample.runner, counted(sample, sample.data), pool, narrowing)
