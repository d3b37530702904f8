"""The last step of every estimator: describe the sample, warn once, and make the Fit."""

import contextvars
from typing import Any

from .._engine.tables import Tables
from .._inputs.sample import Sample
from .._inputs.source import INTERCEPT
from .._kernels.results import STATUS_BITS
from .._options import HAC, Cluster
from .description import KERNEL_COV, Description, RowOrder
from .display import warn_of_trouble
from .fit import Fit

# Set while fitting one part of a call, which keeps its trouble for the whole call's one warning.
in_part = contextvars.ContextVar("in_part", default=False)
TROUBLE = "trouble"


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
        if sample.has_kernel:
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


def finish_tables(
    tables: Tables, description: Description, threads: int | None, sample: Sample | None = None
) -> Fit:
    if tables.seen & STATUS_BITS or in_part.get():
        status = tables.status()
        if sample is not None and sample.windows is not None and sample.windows.neighbours is None:
            sample.windows.excuse_warm_up(status, sample.data.repeats)
        if in_part.get():
            tables.extras[TROUBLE] = status
        else:
            warn_of_trouble(description, status)
    return Fit(tables, description, threads)


def finish(sample: Sample, tables: Tables, description: Description) -> Fit:
    return finish_tables(tables, description, sample.options.threads, sample)
