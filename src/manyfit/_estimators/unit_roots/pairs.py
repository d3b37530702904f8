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
from ..series.reading import read_series
from .results import COINTEGRATION
from .solving import CointegrationTests, Plan

_WANTED = (
    "For all pairs, pass two or more series: the rows of a matrix, the columns of a frame, or a "
    "cube with one dimension beside dim=."
)


def _cube_as_frame(cube: Any, options: dict[str, Any]) -> Any:
    """The pairs' axis is none of the cube's. Its times and its `dim` move into the options."""
    dim = options.pop("dim", None)
    cube = cube.to_dataarray() if hasattr(cube, "data_vars") else cube
    if cube.ndim != 2 or dim not in cube.dims:
        raise ValueError(_WANTED)
    on = options.get("on")
    if isinstance(on, str):
        options["on"] = cube[on].to_numpy()
    elif on is None and dim in cube.indexes and cube[dim].dtype.kind in "iufm":
        options["on"] = cube[dim].to_numpy()
    return cube.transpose(dim, ...).to_pandas()


def read_all_series(table: Any, options: Mapping[str, Any]) -> Sample:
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
        table = _cube_as_frame(table, options)
    named = as_regression(COINTEGRATION, {"y": table, **options})
    y = named.pop("y")
    sample = read_series(COINTEGRATION, y, named.pop("X"), named.pop("on", None), named).sample
    if len(sample.data.axes) != 1 or sample.data.count < 2:
        raise ValueError(_WANTED)
    return sample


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
