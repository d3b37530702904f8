"""From a call, or from a stream's totals, to least squares; and from that through a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._checks import check_count
from ..._engine.assembly import in_slabs
from ..._engine.data import FREQUENCY, NO_INTS, NO_TABLE, Data
from ..._engine.describe import describe
from ..._engine.machine import check_memory
from ..._engine.runner import TASK_CYCLES, Runner, all_flags, call
from ..._engine.schedule import fit_cycles
from ..._engine.solving.iteration import Sheet
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables, fit_bytes, without_factors
from ..._inputs.options import Options
from ..._inputs.sample import Sample, read_sample
from ..._jit.lanes import WIDTH
from ..._kernels.batch.problems import Work
from ..._kernels.quadratic.folds import sum_folds
from ..._kernels.quadratic.system import Ledger
from ..._pipelines.streams.stream import Summed
from ..._results.description import Description
from ..._results.finish import describe_sample, finish_tables
from ..._results.fit import Fit
from ..._spec import PREDICTS
from ..common import counted, unpenalised
from ..ols import solve_least_squares

DEFINED = PREDICTS | {"rss", "r2"}
_MOST_FOLDS = 1000
_TASK_BYTES = 1 << 22


class Start(NamedTuple):
    """`rows` are None for a stream. Least squares always has an intercept, which tells
    the weight.
    """

    runner: Runner
    description: Description
    sample: Sample | None
    totals: Summed | None

    @property
    def names(self) -> tuple[str, ...]:
        return self.description.terms[self.description.intercept :]

    def rows(self, purpose: str) -> Data:
        if self.sample is None:
            raise ValueError(f"{purpose} needs the rows, and an accumulator has only their sums.")
        return counted(self.sample, unpenalised(self.sample.data)).replace(intercept=True)

    def squares(self) -> Tables:
        if self.sample is None:
            assert self.totals is not None
            return self.totals.solve()
        data = unpenalised(self.sample.data).replace(intercept=True)
        return solve_least_squares(self.sample.replace(data=data.using(FREQUENCY)))

    def room(self, squares: Tables, names: Sequence[str]) -> tuple[Sheet, Ledger]:
        tables = without_factors(len(squares), squares.regressors, self.description.intercept)
        sheet = Sheet(self.description.spec, names, tables)
        return sheet, Ledger(squares.results, NO_TABLE, tables.results, sheet.table)

    def run(
        self, kernel: Callable, *arguments: Any, names: Sequence[str], cycles: float, folds: int = 0
    ) -> Tables:
        """A kernel of (ledger, work, stop, ...) that writes these outputs. `cycles` is
        for a fit.
        """

        def finish(runner: Runner, squares: Tables, data: Data | None) -> Tables:
            (sheet, ledger), size = self.room(squares, names), squares.regressors + 2
            problems, width = data and describe(data, runner.stop), folds * size * (size + 1) // 2
            check_memory(8 * WIDTH * width * self.runner.threads, "The folds' cross-products")

            def solve(first: int, stop: int) -> int:
                work, table = Work(NO_INTS, first, stop, False), np.empty((stop - first, width))
                if folds:
                    call(sum_folds, problems, work, squares.results, table)
                return call(kernel, ledger._replace(folds=table), work, runner.stop, *arguments)

            each = (cycles + size**3 / 4) * (folds + 1) + width
            each += 0 if data is None else fit_cycles(data.lengths().max(initial=0), size)
            return sheet.close(all_flags(runner.split(solve, len(squares), each)))

        def from_rows(runner: Runner, data: Data) -> Tables:
            return finish(runner, least_squares(runner, data), data if folds else None)

        if not folds and (self.sample is None or self.sample.windows is not None):
            return finish(self.runner, self.squares(), None)
        data = self.rows("Cross-validation")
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
        """A kernel of (ledger, work, stop, trace, ...), and its steps, as (fits, steps, width).
        Each task keeps its own until the longest is known. With `likely`, the kernel must stop when
        its room is full, and is then run again with more.
        """
        runner, squares = self.runner, self.squares()
        (sheet, ledger), kept = self.room(squares, [*names, "steps"]), [0]
        check_memory(8 * WIDTH * steps * width * runner.threads, "The room for that many steps")

        def solve(first: int, stop: int, most: int) -> list[tuple]:
            work, room = Work(NO_INTS, first, stop, False), np.empty((stop - first, most, width))
            seen = call(kernel, ledger, work, runner.stop, room.reshape(len(room), -1), *arguments)
            lengths = np.nan_to_num(sheet.table[first:stop, -1:])
            longest = kept[0] = max(int(lengths.max()), kept[0])
            check_memory(16 * len(squares) * longest * width, f"The paths of {len(squares):,} fits")
            if lengths.max() == most < steps:
                most, step = min(8 * most, steps), -(-(stop - first) // (8 * WIDTH)) * WIDTH
                firsts = range(first, stop, step)
                return [part for i in firsts for part in solve(i, min(i + step, stop), most)]
            own = room[:, : int(lengths.max())]
            own = np.where((np.arange(own.shape[1]) < lengths)[..., None], own, np.nan)
            return [(seen, first, own)]

        most = min(steps, likely or steps)
        cycles = max(squares.regressors**3, 8 * most * width * TASK_CYCLES / _TASK_BYTES)
        tasks = runner.split(functools.partial(solve, most=most), len(squares), cycles)
        parts = [part for task in tasks for part in task]
        whole = np.empty((len(squares), max((p[2].shape[1] for p in parts), default=0), width))

        def place(part: tuple) -> None:
            rows, taken = whole[part[1] : part[1] + len(part[2])], part[2].shape[1]
            rows[:, :taken], rows[:, taken:] = part[2], np.nan

        runner.map(place, parts)
        tables = sheet.close(all_flags(part[0] for part in parts))
        tables.outputs["steps"] = np.nan_to_num(tables.outputs["steps"]).astype(np.int64)
        return tables, whole

    def finish(self, tables: Tables, undefined: Sequence[str] = (), **settings: Any) -> Fit:
        description = self.description
        description = description.replace(
            settings=description.settings | settings, undefined=(*description.undefined, *undefined)
        )
        return finish_tables(tables, description, self.runner.asked, self.sample)


def begin(X: Any, y: Any, options: Options) -> Start:
    if isinstance(X, Summed):
        return Start(X.runner, X.description.replace(estimator=options.spec.name), None, X)
    sample = read_sample(X, y, options)
    return Start(sample.runner, describe_sample(sample), sample, None)


def check_folds(folds: Any) -> int:
    return check_count(folds, "folds", 2, _MOST_FOLDS)


def always(arguments: dict) -> bool:
    return True
