"""Subsets that each get a whole fit, which is then narrowed to the formula's terms.

They are stacked with others of their width. Robust errors need the rows. A fit that the one
pass leaves in doubt mostly needs only their totals.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ..._engine.data import FREQUENCY, Block, Data
from ..._engine.describe import describe
from ..._engine.machine import check_memory
from ..._engine.models import lower_factors
from ..._engine.runner import Runner, all_flags
from ..._engine.solving.least_squares import least_squares
from ..._engine.streams import solve_totals, totals_by_name, totals_from_names
from ..._engine.tables import Tables
from ..._inputs.sample import Sample
from ..._jit.lanes import WIDTH
from ..._kernels.batch.results import DOUBTFUL
from ..._kernels.math.elementary import EPSILON
from ..ols import solve_least_squares
from .controls import Pool
from .kernel import MOST_CONDITION
from .narrowing import Narrowing

_ORDINARY_NOISE = 64 * EPSILON  # as a share of a column: what a few steps of float64 leave
_STACK_CELLS = 1 << 19  # of the rows that are copied for one stack, which then stay in cache
_TASK_CELLS = 1 << 25
_FEWEST_IN_TASK = 64  # subsets; fewer would leave most lanes of their stacks empty
_CYCLES_PER_CELL = 20


def column_of(data: Data, k: int) -> np.ndarray:
    """One of the pool's."""
    columns = [(block, j) for block in data.regressors for j in range(block.values.shape[-1])]
    block, j = columns[k]
    return block.at((..., j)).floats().ravel()


@np.errstate(all="ignore")
def _shared_noise(runner: Runner, data: Data) -> np.ndarray:
    """As `Data.noise`. Ordinary regressors all get one value, so that their subsets can stack."""
    problems = describe(data.using(), runner.stop)
    noise = np.array([problems.precision, problems.floor])[:, 1:]
    precision, floor = noise[:, :-1]
    share = precision.copy()
    for k in np.flatnonzero(floor).tolist():
        sizes = np.abs(column_of(data, k))
        is_finite = np.isfinite(sizes)
        share[k] = max(share[k], floor[k] * is_finite.sum() / sizes.sum(where=is_finite))
    ordinary = share <= _ORDINARY_NOISE
    precision[ordinary] = share[ordinary].max(initial=0)
    floor[ordinary] = 0
    return noise


def _stacks(
    pool: Pool, subsets: np.ndarray, noise: np.ndarray, cells: Callable[[int], int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Places among these subsets, and the columns of each, whose noise agrees place by place.

    `cells` is the size of a subset of some width.
    """
    marks = pool.marks(subsets)
    columns = np.argsort(~marks, axis=1, kind="stable")  # each subset's own come first
    widths = marks.sum(axis=1)
    kinds = np.unique(noise[:, :-1], axis=1, return_inverse=True)[1].ravel().astype(np.int32)
    keys = widths
    if kinds.any():
        in_order = np.take_along_axis(np.where(marks, kinds, -1), columns, axis=1)
        keys = in_order.view(f"V{in_order[0].nbytes}")[:, 0]
    order = np.argsort(keys, kind="stable")
    for alike in np.split(order, np.flatnonzero(keys[order][1:] != keys[order][:-1]) + 1):
        width = int(widths[alike[0]])
        step = max(_STACK_CELLS // max(cells(width), 1), 1)
        step = step // WIDTH * WIDTH or step
        for first in range(0, len(alike), step):
            places = alike[first : first + step]
            yield places, columns[places, :width]


def _in_tasks(
    runner: Runner, items: np.ndarray, cells: int, work: Callable[[Runner, np.ndarray], int]
) -> int:
    """Share out these fits or subsets, each of about so many cells. Returns the flags' union."""
    step = max(min(_TASK_CELLS // max(cells, 1), 1 << 14), _FEWEST_IN_TASK)
    tasks = [items[first : first + step] for first in range(0, len(items), step)]
    inner = runner.within_task(len(tasks) == 1)
    cycles = _CYCLES_PER_CELL * cells * min(step, len(items))
    return all_flags(runner.map(lambda task: work(inner, task), tasks, cycles))


def _dense_columns(data: Data) -> np.ndarray:
    """The pool as (columns, rows)."""
    check_memory(8 * data.width * data.rows, "A copy of the controls' columns")
    dense = np.empty((data.width, data.rows))
    for k, column in enumerate(dense):
        column[:] = column_of(data, k)
    return dense


def _fit_rows(
    runner: Runner,
    data: Data,
    solve: Callable[[Runner, Data], Tables],
    pool: Pool,
    narrowing: Narrowing,
    tables: Tables,
    wanted: np.ndarray,
) -> int:
    """Fill in the fits in this mask of (problems, subsets). Returns the union of their flags."""
    noise = _shared_noise(runner, data)
    dense = _dense_columns(data)
    common = data.without_rows(np.isnan(dense).any(axis=0)[:, None])
    common = common.map(lambda block: block.at(None))  # the subsets are a first axis

    def fit(runner: Runner, subsets: np.ndarray) -> int:
        seen = 0
        for places, columns in _stacks(pool, subsets, noise, lambda width: data.rows * width):
            design = np.expand_dims(dense[columns].mT, tuple(range(1, len(data.axes) + 1)))
            stack = common.replace(
                regressors=[Block(design)],
                axes=(len(places), *data.axes),
                noise=noise[:, [*columns[0], -1]],
            )
            own, problems = np.nonzero(wanted[:, subsets[places]].T)
            whole = solve(runner, stack).take(own * data.count + problems)
            fits = problems * pool.subsets + subsets[places[own]]
            seen |= narrowing.put(runner, whole, columns[own], tables, fits)
        return seen

    cells = int(data.lengths().sum()) * (data.width + 1)
    return _in_tasks(runner, np.flatnonzero(wanted.any(axis=0)), cells, fit)


def fit_from_rows(sample: Sample, pool: Pool, narrowing: Narrowing) -> Tables:
    """For any covariance, and any absorbed effects."""

    def solve(runner: Runner, stack: Data) -> Tables:
        return solve_least_squares(sample.replace(runner=runner, data=stack))

    data = sample.data
    tables = narrowing.allocate(data, pool.subsets)
    wanted = np.broadcast_to(True, (data.count, pool.subsets))
    tables.seen = _fit_rows(sample.runner, data, solve, pool, narrowing, tables, wanted)
    return tables


def _select(totals: dict[str, np.ndarray], problems: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A table of totals: for each of these problems, of 1, its row of `columns`, and y."""
    last = totals["origin"].shape[1] - 1
    columns = np.pad(columns + 1, [(0, 0), (1, 1)], constant_values=[(0, 0), (0, last)])
    j, k = np.tril_indices(columns.shape[1])
    cells = (columns * (columns + 1) // 2)[:, j] + columns[:, k]  # in a triangle packed by rows
    places = {"largest": columns, "origin": columns, "high": cells, "low": cells}
    chosen = {
        name: table.take(problems[:, None] * table.shape[1] + places.get(name, 0))
        for name, table in totals.items()
    }
    return np.ascontiguousarray(totals_from_names(chosen, columns.shape[1] - 2))


@np.errstate(all="ignore")
def _is_ill_conditioned(runner: Runner, whole: Tables) -> np.ndarray:
    """Judged by the columns that are not aliased, each scaled to a length of about 1."""
    lengths = np.abs(lower_factors(runner, whole)).max(axis=2)
    inverse = whole.inverse_factors()
    inflation = np.abs(inverse * lengths[:, None]).max(axis=2)
    return ((inflation > MOST_CONDITION) & (np.diagonal(inverse, 0, 1, 2) > 0)).any(axis=1)


def refit_doubtful(
    runner: Runner, data: Data, table: np.ndarray, pool: Pool, narrowing: Narrowing, tables: Tables
) -> int:
    """From this table of totals, or from the rows where those would lose digits.

    Returns the union of their flags.
    """
    noise = _shared_noise(runner, data)
    totals = {k: np.ascontiguousarray(own) for k, own in totals_by_name(table, data.width).items()}
    needs_rows = np.zeros(len(tables), bool)

    def fit(runner: Runner, fits: np.ndarray) -> int:
        problems, subsets = np.divmod(fits, pool.subsets)
        seen = 0
        for places, columns in _stacks(pool, subsets, noise, lambda width: 4 * (width + 2) ** 2):
            own = _select(totals, problems[places], columns)
            precision, floor = np.pad(noise[:, [*columns[0], -1]], [(0, 0), (1, 0)]).copy("C")
            least = data.min_obs
            if least is None and FREQUENCY in data.named:  # as `recount` has it
                least = columns.shape[1] + data.intercept
            whole = solve_totals(runner, own, precision, data.intercept, least, floor)
            needs_rows[fits[places]] = _is_ill_conditioned(runner, whole)
            seen |= narrowing.put(runner, whole, columns, tables, fits[places])
        return seen

    seen = _in_tasks(runner, np.flatnonzero(tables.has(DOUBTFUL)), (data.width + 2) ** 3, fit)
    if needs_rows.any():
        wanted = needs_rows.reshape(-1, pool.subsets)
        seen |= _fit_rows(runner, data, least_squares, pool, narrowing, tables, wanted)
    return seen
