"""Pooled autoregressions, which predict from pooled coefficients and keep their own intervals.

Pooling averages the errors of the coefficients away, but not their bias, which all the series share
(Nickell, Econometrica 49, 1981). So a pooled covariance would give intervals that are too narrow.
"""

from ..._engine.tables import Tables
from ..._results.description import Description
from ..._results.empirical_bayes.coefficients.joint import pool
from .kept_fits import as_rows, as_tables
from .statistics import SeriesStatistics

OWN_FIT = "own_fit"  # the output that holds each fit from before it was pooled
_OF_THE_COVARIANCE = {"stderr", "cov", "conf_int", "df_terms", "scale", "sigma"}


def pool_series(statistics: SeriesStatistics, within: object) -> tuple[Tables, Description]:
    if statistics.description.settings["select"] is not None:
        raise ValueError(
            "Each of these fits chose its own lags, so their coefficients do not mean the same. "
            "Fit them without select=, and pooling will shrink the lags that are not needed."
        )
    tables, description = pool(statistics, within)
    own = statistics.tables
    tables.outputs = {"unpooled": tables.outputs["unpooled"], OWN_FIT: as_rows(own), **own.outputs}
    return tables, description.replace(
        undefined=tuple(sorted({*description.undefined} | _OF_THE_COVARIANCE))
    )


def for_intervals(statistics: SeriesStatistics) -> SeriesStatistics:
    """These fits, or if they are pooled, those from before."""
    outputs = statistics.tables.outputs
    if OWN_FIT not in outputs:
        return statistics
    tables = as_tables(outputs[OWN_FIT], statistics.tables.regressors)
    tables.outputs = {name: own for name, own in outputs.items() if name != OWN_FIT}
    description = statistics.description.replace(undefined=())
    return type(statistics)(tables, description, statistics.threads)
