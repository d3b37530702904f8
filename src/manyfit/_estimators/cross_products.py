"""Runs the kernels that need only a fit's cross-products: penalties, constraints and subsets.

Least squares goes first, from the rows or from a stream's totals, and always with an intercept,
which tells the total weight. The kernel continues from its triangle. A fit whose triangle has lost
too many digits is left DOUBTFUL, and is run again with one made afresh.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import check_count
from .._engine.assembly import in_slabs
from .._engine.data import FREQUENCY, NO_INTS, NO_TABLE, Data
from .._engine.describe import describe
from .._engine.machine import FEWER_TERMS, check_memory
from .._engine.runner import TASK_CYCLES, Runner, all_flags, call
from .._engine.schedule import fit_cycles, members
from .._engine.solving.iteration import OutputTable
from .._engine.solving.least_squares import CAREFUL_EFFORT, least_squares
from .._engine.tables import Tables, fit_bytes, without_factors
from .._inputs.options import Options
from .._inputs.parsing import read_sample
from .._inputs.sample import Sample
from .._jit.lanes import WIDTH
from .._kernels.batch.problems import WIDE, Problems, Work
from .._kernels.batch.results import DOUBTFUL
from .._kernels.quadratic.system import KernelTables
from .._kernels.validation.folds import sum_folds
from .._pipelines.streams.stream import Summed
from .._results.description import Description
from .._results.finish import describe_sample, finish_tables
from .._spec import PREDICTS
from .common import counted, merged_squares, unpenalised
from .ols import solve_least_squares
from .triangles import factoring_cycles, with_triangles
from .wide.batch import Answer, fit_wide, is_wide
from .wide.columns import Rows

DEFINED = PREDICTS | {"rss", "r2"}  # the statistics of all these estimators
DEFAULT_FOLDS = 5
_MOST_FOLDS = 1000
_TASK_BYTES = 1 << 22  # of paths, for each task
_PATH_GROWTH = 8  # a task whose paths do not fit is cut in this many, each with this much more room


class _Job(NamedTuple):
    kernel: Callable
    arguments: tuple
    names: Sequence[str]
    cycles: float
    folds: int


class Start(NamedTuple):
    """A call that has been read. It has either a sample of rows, or a stream's totals."""

    runner: Runner
    description: Description
    sample: Sample | None
    totals: Summed | None

    @property
    def names(self) -> tuple[str, ...]:
        """Of the slopes."""
        return self.description.terms[self.description.intercept :]

    def rows(self, purpose: str) -> Data:
        """The `purpose` words the error if there are none."""
        if self.sample is None:
            raise ValueError(f"{purpose} needs the rows, and an accumulator has only their sums.")
        return counted(self.sample, unpenalised(self.sample.data)).replace(intercept=True)

    @property
    def is_wide(self) -> bool:
        return self.has_few_rows(1)

    def has_few_rows(self, per_column: int) -> bool:
        has_many_columns = self.sample is not None and len(self.names) >= WIDE
        return has_many_columns and is_wide(self.rows(""), per_column)

    def run_wide(self, solve: Callable[[int, Rows], Answer | int], names: Sequence[str]) -> Tables:
        """For a call that `is_wide`, as `fit_wide`."""
        data = self.rows("").replace(intercept=self.description.intercept)
        return fit_wide(self.runner, self.description.spec, data, solve, names)

    def squares(self) -> Tables:
        """Least squares, with an intercept."""
        if self.sample is None:
            assert self.totals is not None
            return self.totals.solve()
        data = unpenalised(self.sample.data).replace(intercept=True)
        return solve_least_squares(self.sample.replace(data=data.using(FREQUENCY)))

    def room(self, squares: Tables, names: Sequence[str]) -> tuple[OutputTable, KernelTables]:
        """Empty results with these outputs, as Python and as a kernel see them."""
        tables = without_factors(len(squares), squares.regressors, self.description.intercept)
        output_table = OutputTable(self.description.spec, names, tables)
        return output_table, KernelTables(
            squares.results, False, 0, NO_TABLE, tables.results, output_table.values
        )

    def whole_source(
        self, runner: Runner, squares: Tables, data: Data | None = None
    ) -> Problems | np.ndarray:
        """What the whole triangles are made from."""
        if self.sample is None:
            assert squares.totals is not None
            return squares.totals
        return describe((data or self.rows("A careful fit")).using(), runner.stop)

    def run(
        self, kernel: Callable, *arguments: Any, names: Sequence[str], cycles: float, folds: int = 0
    ) -> Tables:
        """Run a kernel of (tables, work, stop, *arguments) that writes the outputs `names`.

        `cycles` is its rough cost for one fit.
        """
        job = _Job(kernel, arguments, names, cycles, folds)

        def from_rows(runner: Runner, data: Data) -> Tables:
            return _run_job(self, job, runner, least_squares(runner, data), data)

        if not folds and (self.sample is None or self.sample.windows is not None):
            return _run_job(self, job, self.runner, self.squares(), None)
        data = self.rows("Cross-validation")
        if self.sample is not None and (merge := merged_squares(self.sample)) is not None:
            return _run_job(self, job, self.runner, merge(data), data)
        if any(getattr(own, "varies_by_fit", False) for own in arguments):
            return from_rows(self.runner, data)  # a slab would number its fits from 0
        return in_slabs(self.runner, data, from_rows, fit_bytes(data.width))

    def trace(
        self,
        kernel: Callable,
        *arguments: Any,
        names: Sequence[str],
        steps: int,
        width: int,
        likely: int = 0,
    ) -> tuple[Tables, np.ndarray]:
        """Run a kernel of (tables, work, stop, trace, *arguments) that writes a path for each fit.

        A path has at most `steps` steps of `width` numbers, and the kernel's last statistic counts
        them. With `likely`, it gets room for that many at first; it must stop when that is full,
        and is then run again with more. Returns the paths as (fits, steps, width), padded with NaN.
        """
        runner = self.runner
        squares = self.squares()
        output_table, kernel_tables = self.room(squares, [*names, "steps"])
        tracer = _Tracer(kernel, arguments, runner, output_table.values, steps, width)
        capacity = min(steps, likely or steps)

        def solve(first: int, stop: int) -> list[_Paths]:
            return tracer.follow(kernel_tables, Work(NO_INTS, first, stop, False), capacity)

        def solve_carefully(first: int, stop: int) -> list[_Paths]:
            found = []
            for work, table in with_triangles(source, doubtful[first:stop], squares.regressors):
                found += tracer.follow(
                    kernel_tables._replace(careful=True, table=table), work, capacity
                )
            return found

        cycles = max(squares.regressors**3, 8 * capacity * width * TASK_CYCLES / _TASK_BYTES)
        parts = [part for task in runner.split(solve, len(squares), cycles) for part in task]
        redone: list[_Paths] = []
        if all_flags(part.flags for part in parts) & DOUBTFUL:
            doubtful = np.flatnonzero(output_table.tables.has(DOUBTFUL))
            source = self.whole_source(runner, squares)
            cycles = CAREFUL_EFFORT * cycles + factoring_cycles(squares)
            tasks = runner.split(solve_carefully, len(doubtful), cycles)
            redone = [part for task in tasks for part in task]
        paths = tracer.join(parts, redone)
        tables = output_table.close(all_flags(part.flags for part in parts + redone))
        tables.outputs["steps"] = np.nan_to_num(tables.outputs["steps"]).astype(np.int64)
        return tables, paths

    def finish(self, tables: Tables, undefined: Sequence[str] = (), **settings: Any) -> Any:
        # No more terms than rows are free.
        if tables.coef.shape[1] > tables.nobs.min(initial=np.inf):
            tables.set_rank(np.minimum(tables.rank, tables.nobs))
        description = self.description
        description = description.replace(
            settings=description.settings | settings, undefined=(*description.undefined, *undefined)
        )
        return finish_tables(tables, description, self.runner.asked, self.sample)


def _run_job(start: Start, job: _Job, runner: Runner, squares: Tables, data: Data | None) -> Tables:
    """From least squares. Folds need the `data`."""
    folds = job.folds
    output_table, kernel_tables = start.room(squares, job.names)
    kernel_tables = kernel_tables._replace(folds=folds)
    size = squares.regressors + 2
    fold_cells = folds * size * (size + 1) // 2
    cycles = (job.cycles + size**3 / 4) * (folds + 1) + fold_cells
    if folds:
        assert data is not None
        problems = describe(data.using(), runner.stop)
        need = 3 * 8 * WIDTH * fold_cells * start.runner.threads
        check_memory(need, "The folds' cross-products", "Use fewer folds or fewer terms.")
        cycles += fit_cycles(data.lengths().max(initial=0), size)

    def run_kernel(work: Work, table: np.ndarray, careful: bool) -> int:
        tables = kernel_tables._replace(careful=careful, table=table)
        return call(job.kernel, tables, work, runner.stop, *job.arguments)

    def solve(first: int, stop: int) -> int:
        work = Work(NO_INTS, first, stop, False)
        table = np.empty((stop - first, fold_cells))
        if folds:
            call(sum_folds, problems, work, squares.results, table, NO_TABLE)
        return run_kernel(work, table, careful=False)

    def solve_carefully(first: int, stop: int) -> int:
        parts = with_triangles(source, doubtful[first:stop], squares.regressors, folds)
        return all_flags(run_kernel(work, table, careful=True) for work, table in parts)

    seen = all_flags(runner.split(solve, len(squares), cycles))
    if seen & DOUBTFUL:
        doubtful = np.flatnonzero(output_table.tables.has(DOUBTFUL))
        source = start.whole_source(runner, squares, data)
        cycles = CAREFUL_EFFORT * cycles + factoring_cycles(squares) * (folds + 1)
        seen |= all_flags(runner.split(solve_carefully, len(doubtful), cycles))
    return output_table.close(seen)


class _Paths(NamedTuple):
    """Those of some fits."""

    flags: int
    fits: np.ndarray | slice
    steps: np.ndarray  # (fits, steps, width)


@dataclasses.dataclass
class _Tracer:
    """Runs a kernel of paths. Each task keeps its own until the longest is known."""

    kernel: Callable
    arguments: tuple
    runner: Runner
    statistics: np.ndarray  # a row for each fit, which ends in the length of its path
    most_steps: int
    width: int
    longest: int = 0  # so far, to refuse early what will not fit in memory

    def follow(self, kernel_tables: KernelTables, work: Work, capacity: int) -> list[_Paths]:
        """With room for this many steps, and then with more if a path has filled it."""
        stop = self.runner.stop
        fits = members(work)
        rows = fits if len(work.fits) else slice(work.first, work.stop)
        step_bytes = 8 * self.width
        check_memory(step_bytes * len(fits) * capacity, "The room for that many steps", FEWER_TERMS)
        room = np.empty((len(fits), capacity, self.width))
        seen = call(
            self.kernel, kernel_tables, work, stop, room.reshape(len(room), -1), *self.arguments
        )
        if stop[0]:
            return []
        lengths = np.nan_to_num(self.statistics[rows, -1:])
        longest = int(lengths.max())
        self.longest = max(longest, self.longest)
        count = len(self.statistics)
        check_memory(2 * step_bytes * count * self.longest, f"The paths of {count:,} fits")
        if longest == capacity < self.most_steps:
            return self._follow_in_pieces(kernel_tables, fits, capacity)
        steps = room[:, :longest]
        steps[np.arange(longest) >= lengths] = np.nan
        fills_most = 4 * steps.size > 3 * room.size  # otherwise a copy frees the rest
        return [_Paths(seen, rows, steps if fills_most else steps.copy())]

    def _follow_in_pieces(
        self, kernel_tables: KernelTables, fits: np.ndarray, capacity: int
    ) -> list[_Paths]:
        size = math.ceil(len(fits) / (_PATH_GROWTH * WIDTH)) * WIDTH
        capacity = min(_PATH_GROWTH * capacity, self.most_steps)
        parts = []
        for first in range(0, len(fits), size):
            work = Work(fits, first, min(first + size, len(fits)), False)
            tables = (
                kernel_tables._replace(table=kernel_tables.table[first:])
                if kernel_tables.careful
                else kernel_tables
            )
            parts += self.follow(tables, work, capacity)
        return parts

    def join(self, parts: list[_Paths], redone: list[_Paths]) -> np.ndarray:
        """The paths that were `redone` replace their first versions."""
        longest = max((part.steps.shape[1] for part in parts + redone), default=0)
        paths = np.empty((len(self.statistics), longest, self.width))

        def place(part: _Paths) -> None:
            length = part.steps.shape[1]
            paths[part.fits, :length] = part.steps
            paths[part.fits, length:] = np.nan

        self.runner.map(place, parts)
        self.runner.map(place, redone)
        return paths


def begin(X: Any, y: Any, options: Options) -> Start:
    if isinstance(X, Summed):
        return Start(X.runner, X.description.replace(estimator=options.spec.name), None, X)
    sample = read_sample(X, y, options)
    return Start(sample.runner, describe_sample(sample), sample, None)


def count_folds(folds: Any, validates: bool, advice: str) -> int:
    """0 for a call that does not cross-validate. The advice says how to make it do so."""
    count = check_count(folds, "folds", 2, _MOST_FOLDS)
    if not validates and count != DEFAULT_FOLDS:
        raise ValueError(f"folds is {count}, but nothing is cross-validated; {advice}.")
    return count if validates else 0


def always(arguments: dict) -> bool:
    """For `Spec.streams`: totals of the rows are enough, whatever the arguments."""
    return True
