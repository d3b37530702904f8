"""What the three tests' kernels share: their options, their results, and taking out a trend."""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Integers, Lanes, Mask, choose, minimum, splat, where
from ..._jit.memory import put_floats, put_int32s
from ..._jit.views import Floats, Int32s, Vector, add_multiple, copy
from ..._kernels.batch.results import FAILED, STATUS_BITS, TOO_FEW_ROWS
from ..._kernels.math.elementary import NAN
from ..._kernels.series.channels import Channels, lagged
from ..._kernels.series.lag_fit import (
    LagFit,
    LagModel,
    factor_lags,
    lag_flags,
    prepare_lags,
    regressor_count,
    solve_lags,
)
from ..._kernels.series.lag_products import CHANNEL, column_of
from .limits import LEAST_FREE_ROWS, ROWS_FOR_A_CHOSEN_LAG, ROWS_FOR_A_LAG

AUTOMATIC = -1  # in place of a number of lags
NO_CRITERION = 0
_WHOLE = 2.0**52  # adding it rounds a number


class Search(NamedTuple):
    """How a test gets its lags."""

    lags: int  # their number, or the most that a criterion may choose; or AUTOMATIC
    criterion: int
    spent: int  # the terms of the trend, and the regressors
    calibrated: bool  # it keeps to `limits.py`


class Outcome(NamedTuple):
    """Of eight tests."""

    flags: Integers
    stat: Lanes
    lags: Lanes
    most: Lanes  # the lags that were on offer,
    free: Lanes  # and the free rows of a series without gaps that would have had the same choice


class Outcomes(NamedTuple):
    """The same for all the fits, with their rows and ranks."""

    flags: Int32s
    stat: Floats
    lags: Floats
    most: Floats
    free: Floats
    nobs: Floats
    rank: Floats


@inlined
def floor(value: Lanes) -> Lanes:
    """Of a value from 0 to 2⁵²."""
    nearest = (value + _WHOLE) - _WHOLE
    return where(nearest > value, nearest - 1.0, nearest)


@inlined
def bearable_lags(search: Search, free: Lanes) -> Lanes:
    """As in `limits.py`, before rounding down. It is negative if there can be no test."""
    most = (free - LEAST_FREE_ROWS) / ROWS_FOR_A_LAG
    return minimum(most, free / ROWS_FOR_A_CHOSEN_LAG) if search.lags == AUTOMATIC else most


@inlined
def too_few(short: Mask, flags: Integers) -> Integers:
    return choose(short & (flags & FAILED == 0), TOO_FEW_ROWS, flags)


@kernel
def regress_levels(
    model: LagModel, channels: Channels, rows: int, fit: LagFit, coef: Vector, target: int
) -> tuple[Integers, Lanes]:
    """Fit a model without lags, and put its residuals in the target channel. Both are in
    standardised units. Returns the flags and the number of rows.
    """
    invalid = prepare_lags(model, channels, rows, fit)
    count = factor_lags(model, channels, rows, splat(0.0), fit)
    solve_lags(model, 0, fit, coef)
    terms = regressor_count(model)
    residuals = lagged(channels, target, 0, rows)
    copy(column_of(channels, model.columns, terms, rows), residuals)
    rounding = fit.units.noise[model.columns[terms, CHANNEL]]
    for j in range(terms):
        add_multiple(-coef[j], column_of(channels, model.columns, j, rows), residuals, rows)
        rounding += abs(coef[j]) * fit.units.noise[model.columns[j, CHANNEL]]
    for t in range(rows):
        residuals[t] = where(fit.used[t] > 0.0, residuals[t], NAN)
    channels.floor[target] = rounding
    return lag_flags(model, splat(0.0), count, invalid, fit), count


@kernel
def store_outcome(out: Outcomes, fits: Integers, own: Outcome, nobs: Lanes, rank: Lanes) -> None:
    """A fit with any status has no test."""
    tested = own.flags & STATUS_BITS == 0
    put_int32s(out.flags, fits, own.flags)
    put_floats(out.stat, fits, where(tested, own.stat, NAN))
    put_floats(out.lags, fits, where(tested, own.lags, 0.0))
    put_floats(out.most, fits, where(tested, own.most, 0.0))
    put_floats(out.free, fits, where(tested, own.free, LEAST_FREE_ROWS))
    put_floats(out.nobs, fits, nobs)
    put_floats(out.rank, fits, where(own.flags & FAILED == 0, rank, 0.0))
