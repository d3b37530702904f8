"""The steps of estimators that start from least squares and solve again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._kernels.lanes import WIDTH
from .._kernels.problems import BLOCK, Problems, Work
from .._kernels.results import POSTPONED
from .data import Data
from .describe import describe
from .least_squares import fit_separately
from .models import unit_contrasts
from .runner import Runner, call
from .schedule import for_each, members
from .tables import Tables, allocate


def capacity(data: Data, work: Work) -> int:
    """Room for the longest of the work's problems, in one lane."""
    longest = data.rows
    if data.starts is not None and data.stops is not None:
        ranges = members(work) // data.repeats % len(data.starts)
        longest = int((data.stops[ranges] - data.starts[ranges]).max(initial=0))
    return longest // WIDTH + 2 * BLOCK + longest // (WIDTH * BLOCK) if work.spread else longest + 1


def first_pass(runner: Runner, data: Data, weighted: bool = False) -> tuple[Tables, Problems]:
    """Least squares, with a factor for each fit to overwrite."""
    problems = describe(data, runner.stop)
    results = allocate(data.count, data.width, data.intercept, weighted or problems.weighted)
    plain = data.replace(extras=())
    fit_separately(runner, plain, describe(plain, runner.stop), results)
    return Tables(results, {}, 0), problems


def with_statistics(tables: Tables, names: Sequence[str], statistics: np.ndarray) -> Tables:
    tables.extras |= {name: statistics[:, k] for k, name in enumerate(names)}
    if "iterations" in names:
        tables.extras["iterations"] = np.nan_to_num(tables.extras["iterations"]).astype(np.int64)
    return tables


def iterate(
    runner: Runner,
    data: Data,
    kernel: Callable,
    method: Any,
    names: Sequence[str],
    effort: float,
    wide: dict[str, int] | None = None,
) -> Tables:
    """A tile does not wait long for its last lanes: they start again, together with each other."""
    width = len(names) + sum((wide or {}).values())
    (tables, problems), statistics = first_pass(runner, data), np.empty((data.count, width))
    for name in wide or {}:
        tables.extras[name] = statistics[:, len(names) :]

    def run(work: Work, patient: bool) -> int:
        own = method._replace(patient=patient)
        return call(kernel, problems, work, capacity(data, work), own, tables.results, statistics)

    def rounds(work: Work) -> int:
        seen = run(work, False)
        if seen & POSTPONED:
            fits = members(work)
            fits = fits[tables.results.flags[fits] & POSTPONED != 0]
            seen |= run(Work(fits, 0, len(fits), work.spread), True)
        return seen

    tables.seen = for_each(runner, data, rounds, effort=effort / 4)  # longer tasks fill round two
    return with_statistics(tables, names, statistics)


def errors_from_meat(runner: Runner, tables: Tables, meats: np.ndarray) -> Tables:
    tables.extras["meat"] = meats
    errors = unit_contrasts(runner, tables, tables.extras["error_scale"], ["stderr"]).stderr
    tables.results.stderr[:] = np.where(np.isnan(tables.results.coef), np.nan, errors)
    return tables


def new_meats(data: Data) -> np.ndarray:
    return np.empty((data.count, (data.width + 1) * (data.width + 2) // 2))
