"""Cointegration of all pairs. Each is read where its two series lie, so none is copied."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._engine.data import Data
from ..._engine.tables import Tables
from ..._inputs.containers.frames import library_of
from ..._inputs.containers.labels import Label
from ..._inputs.sample import Sample
from ..._pipelines.dispatch import is_lazy
from ..series.calls import as_regression
from ..series.reading import SeriesSample, read_series
from .results import COINTEGRATION
from .solving import CointegrationTests, Plan
from .spreads import WANTED, cube_as_frame


def read_all_series(table: Any, options: Mapping[str, Any]) -> SeriesSample:
    """With one axis, of the series."""
    if options.get("by") is not None or options.get("window") is not None:
        raise ValueError(
            "All pairs take no by= or window=. Pivot a long table to a column for each series; or "
            "pass x and y, to test that pair in each group or window."
        )
    if is_lazy(table) or library_of(table) == "pyspark":
        raise TypeError("All pairs need their series in memory; compute or collect them first.")
    options = dict(options)
    if library_of(table) == "xarray":
        table = cube_as_frame(table, options)
    named = as_regression(COINTEGRATION, {"y": table, **options})
    y = named.pop("y")
    given = read_series(COINTEGRATION, y, named.pop("X"), named.pop("on", None), named)
    if len(given.sample.data.axes) != 1 or given.sample.data.count < 2:
        raise ValueError(WANTED)
    return given


def _with_later_series(data: Data, x: int) -> Data:
    """This series as the regressor of each that comes after it."""
    regressor = data.response.at(slice(x, x + 1))
    response = data.response.at(slice(x + 1, None))
    return data.replace(regressors=[regressor], response=response, axes=(data.count - x - 1,))


def solve_pairs(sample: Sample, plan: Plan) -> Tables:
    data = sample.data
    count = data.count
    tests = CointegrationTests(plan, data, count * (count - 1) // 2)

    def run(x: int) -> None:
        earlier_pairs = x * (2 * count - x - 1) // 2
        tests.run(sample.runner.within_task(False), _with_later_series(data, x), earlier_pairs)

    sample.runner.map(run, range(count - 1))
    return tests.close(sample)


def as_pairs(sample: Sample) -> Sample:
    """Labelled as `solve_pairs` orders them, for their description. It has no rows."""
    (label,) = sample.labels
    names = np.arange(sample.data.count) if label.values is None else label.values
    first, second = np.triu_indices(sample.data.count, 1)
    labels = [Label("x", "group", first, names), Label("y", "group", second, names)]
    return sample.replace(labels=labels, response_axes=0)
