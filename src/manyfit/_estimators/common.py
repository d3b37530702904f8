"""The steps that estimators share: run a solver in any layout, and wrap what it leaves."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .._engine.covariance import LINEAR, Covariance, add_covariance
from .._engine.data import Data
from .._engine.tables import Tables
from .._engine.windows import on_neighbourhoods
from .._inputs.sample import Sample
from .._inputs.shapes import broadcast
from .._inputs.source import INTERCEPT, read_block
from .._kernels import sandwich
from .._kernels.families import Family
from .._kernels.results import STATUS_BITS
from .._options import HAC, Cluster, is_count
from .._results.description import KERNEL_COV, Description, RowOrder
from .._results.display import warn_of_trouble
from .._results.fit import Fit

# Fits a batch. It also gets the fits' numbers in the whole call, if it is given only some.
Solver = Callable[[Data, np.ndarray | None], Tables]
_LONGEST_LAG = 10_000


def check_max_iter(max_iter: Any) -> int:
    if not is_count(max_iter, 1):
        raise ValueError(f"max_iter is {max_iter!r}; pass a positive integer.")
    return min(int(max_iter), 1 << 40)


def check_positive(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} is {value!r}; pass a positive number.")
    return float(value)


def per_fit(sample: Sample, value: Any, name: str) -> np.ndarray:
    """A number for all fits, or one for each, as a new flat array."""
    values, axes = read_block(value, name, "D").floats(), sample.data.axes
    if values.ndim and (values.ndim != len(axes) or broadcast(values.shape, axes) != axes):
        raise ValueError(
            f"{name} has shape {values.shape}; pass one number, or one for each fit: {axes}."
        )
    return np.broadcast_to(values, axes).flatten()


def unpenalised(data: Data) -> Data:
    """The least squares that a penalty or a prior is added to, for which one row is enough."""
    return data.replace(min_obs=1 if data.min_obs is None else data.min_obs)


def has_kernel(sample: Sample) -> bool:
    """Whether rows are weighed by age or distance."""
    windows = sample.windows
    return windows is not None and (windows.clock is not None or windows.neighbours is not None)


def window_axis(sample: Sample) -> int:
    return len(sample.data.axes) - sample.response_axes - 1


def covariance_of(sample: Sample) -> Covariance | None:
    cov = sample.options.cov
    if sample.clusters is not None:
        return Covariance(sandwich.CLUSTER, sample.clusters.span, sample.clusters.ways)
    if isinstance(cov, HAC):
        if cov.lags > max(sample.data.rows, _LONGEST_LAG):
            raise ValueError(
                f"HAC has {cov.lags:,} lags, and there are only {sample.data.rows:,} rows."
            )
        return Covariance(sandwich.HAC, int(cov.lags))
    if cov != "classical":
        return Covariance(getattr(sandwich, cov))
    return Covariance(sandwich.KERNEL) if has_kernel(sample) else None


def run(
    sample: Sample,
    solve: Solver,
    family: Family = LINEAR,
    chosen: np.ndarray | None = None,
    errors: bool = True,
) -> Tables:
    """Solve, and add the covariance if there are `errors`. Windows are refitted from their rows."""
    covariance, kernel = covariance_of(sample), has_kernel(sample)

    def solve_fully(data: Data, fits: np.ndarray | None) -> Tables:
        plain = data.replace(extras=data.extras[:-1]) if kernel else data
        tables = solve(plain, fits)
        if kernel and errors:
            add_covariance(sample.runner, data, tables, Covariance(sandwich.KERNEL), family)
        if covariance is not None and covariance.kind != sandwich.KERNEL:
            add_covariance(sample.runner, plain, tables, covariance, family)
        return tables

    if not kernel:
        return solve_fully(sample.data, None)
    assert sample.windows is not None
    return on_neighbourhoods(sample.data, window_axis(sample), sample.windows, solve_fully, chosen)


def _used(sample: Sample) -> dict[str, Any]:
    options, keys = sample.options, sample.keys
    given = {"weights": options.weights, "offset": options.offset, "on": options.on}
    used = {
        name: value if isinstance(value, str) else None
        for name, value in given.items()
        if value is not None
    }
    return used if keys is None else used | {"by": list(keys.names) if keys.named else None}


def describe_sample(sample: Sample, estimator: str, **settings: Any) -> Description:
    source, cov, windows, row_order = sample.source, sample.options.cov, sample.windows, None
    if isinstance(cov, Cluster | HAC):
        cov = "clustered" if isinstance(cov, Cluster) else f"HAC({cov.lags})"
    if windows is not None:
        row_order = RowOrder(
            windows.rows, windows.order, None if windows.neighbours else windows.edges, windows.tied
        )
        if has_kernel(sample):
            settings["kernel"], cov = True, KERNEL_COV if cov == "classical" else cov
    return Description(
        estimator,
        sample.data.axes,
        sample.response_axes,
        sample.labels,
        (INTERCEPT, *source.names) if sample.data.intercept else source.names,
        sample.data.intercept,
        source.coding,
        source.response_name,
        source.library,
        cov,
        _used(sample),
        settings,
        row_order,
    )


def finish(sample: Sample, tables: Tables, description: Description) -> Fit:
    """The Fit, and the call's one warning."""
    if tables.seen & STATUS_BITS:
        status = tables.results.flags.astype(np.uint8)
        if sample.windows is not None and sample.windows.neighbours is None:
            status[sample.windows.warming_up(status, sample.data.repeats)] = 0
        warn_of_trouble(description, status)
    return Fit(tables, description, sample.options.threads)
