"""The steps that estimators share: run a solver in any layout, and wrap what it leaves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._engine.covariance import LINEAR, Covariance, add_covariance
from .._engine.data import Data
from .._engine.tables import Tables
from .._engine.windows import on_neighbourhoods
from .._inputs.sample import Sample
from .._inputs.source import INTERCEPT
from .._kernels import sandwich
from .._kernels.families import Family
from .._kernels.results import STATUS_BITS
from .._options import HAC, Cluster
from .._results.description import KERNEL_COV, Description, RowOrder
from .._results.display import warn_of_trouble
from .._results.fit import Fit

# Fits a batch. It also gets the fits' numbers in the whole call, if it is given only some.
Solver = Callable[[Data, np.ndarray | None], Tables]
_LONGEST_LAG = 10_000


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
    sample: Sample, solve: Solver, family: Family = LINEAR, chosen: np.ndarray | None = None
) -> Tables:
    """Solve, and add the covariance. Windows are refitted from their rows."""
    covariance, kernel = covariance_of(sample), has_kernel(sample)

    def solve_fully(data: Data, fits: np.ndarray | None) -> Tables:
        plain = data.replace(extras=data.extras[:-1]) if kernel else data
        tables = solve(plain, fits)
        if kernel:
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
