"""The augmented Dickey–Fuller statistic (Said and Dickey, 1984): the t ratio of γ in

    Δyₜ = trend + γ·yₜ₋₁ + φ₁·Δyₜ₋₁ + … + φₖ·Δyₜ₋ₖ + eₜ.

A criterion compares each k on the rows that the greatest can use, and the one that it chooses is
fitted again on all its own.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, any_lane, maximum, minimum, splat, sqrt, where
from ..._jit.views import ARENA_TOO_SMALL, Arena, Vector, new_vector, overdrawn
from ..._kernels.batch.pack import new_tile
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.series.channels import (
    Channels,
    count_periods,
    data_channels,
    load_channels,
    new_channels,
    response_channel,
    take_differences,
)
from ..._kernels.series.lag_fit import (
    LagFit,
    LagModel,
    choose_order,
    factor_lags,
    lag_flags,
    lag_rank,
    new_lag_fit,
    prepare_lags,
    regressor_count,
    residual_product,
    solve_lags,
    unit_variance,
)
from ..._kernels.series.lag_products import CHANNEL
from .steps import (
    AUTOMATIC,
    NO_CRITERION,
    Outcome,
    Outcomes,
    Search,
    bearable_lags,
    floor,
    store_outcome,
    too_few,
)


class Regression(NamedTuple):
    """Its columns are the trend, the last level, the changes' lags, and then the changes."""

    model: LagModel
    fit: LagFit
    coef: Vector


@inlined
def new_regression(arena: Arena, model: LagModel, channels: Channels) -> Regression:
    fit = new_lag_fit(arena, model, channels)
    return Regression(model, fit, new_vector(arena, model.columns.size))


@inlined
def _level_column(model: LagModel) -> int:
    """It comes after the terms of the trend, so this is their number too."""
    return regressor_count(model) - model.highest - 1


@inlined
def _usable_rows(fit: LagFit, rows: int, lags: Lanes) -> Lanes:
    count = splat(0.0)
    for t in range(rows):
        count += where(fit.depth[t] >= lags, 1.0, 0.0)
    return count


@inlined
def _free_rows(search: Search, usable: Lanes, lags: Lanes) -> Lanes:
    """Of a series without gaps in which these lags would leave as many rows."""
    return usable + lags + 1.0 - search.spent


@inlined
def _schwert_lags(length: Lanes) -> Lanes:
    """⌈12·(n / 100)^¼⌉ (Schwert, 1989)."""
    value = 12.0 * sqrt(sqrt(length / 100.0))
    return where(floor(value) < value, floor(value) + 1.0, value)


@kernel
def _lags_on_offer(search: Search, own: Regression, rows: int) -> Lanes:
    """The most that a criterion may choose for each series."""
    most = splat(own.model.highest)
    least_rows = splat(0.0)
    if search.lags == AUTOMATIC:
        changes = _usable_rows(own.fit, rows, splat(0.0))
        conventional = floor((changes + 1.0) / 2.0) - _level_column(own.model) - 1.0
        most = maximum(minimum(most, minimum(_schwert_lags(changes + 1.0), conventional)), 0.0)
        least_rows = changes / 2.0  # a gap costs a row for each lag
    while search.calibrated:
        usable = _usable_rows(own.fit, rows, most)
        bearable = bearable_lags(search, _free_rows(search, usable, most))
        crowded = ((most > bearable) | (usable < least_rows)) & (most > 0.0)
        if not any_lane(crowded):
            break
        most = where(crowded, most - 1.0, most)
    return most


@kernel
def test_levels(
    search: Search, own: Regression, channels: Channels, rows: int
) -> tuple[Outcome, Lanes]:
    """Of the model's level channel, which it standardises. Also returns the regression's rows."""
    model = own.model
    fit = own.fit
    level = _level_column(model)
    terms = regressor_count(model)
    take_differences(channels, model.columns[level, CHANNEL], model.columns[terms, CHANNEL], rows)
    invalid = prepare_lags(model, channels, rows, fit)
    most = lags = splat(model.highest)
    if search.criterion != NO_CRITERION:
        most = _lags_on_offer(search, own, rows)
        lags = choose_order(model, channels, rows, most, search.criterion, fit)

    count = factor_lags(model, channels, rows, lags, fit)
    solve_lags(model, 0, fit, own.coef)
    variance = residual_product(fit.lower, terms, terms, terms) / (count - lag_rank(model, fit))
    stat = own.coef[level] / sqrt(variance * unit_variance(model, level, fit))

    flags = lag_flags(model, lags, count, invalid, fit)
    free = _free_rows(search, _usable_rows(fit, rows, most), most)
    if search.calibrated:
        flags = too_few(most > bearable_lags(search, free), flags)
    return Outcome(flags, stat, lags, most, free), count


@entry
def test_unit_roots(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    model: LagModel,
    search: Search,
    out: Outcomes,
) -> int:
    tile = new_tile(arena, problems)
    channels = new_channels(arena, data_channels(problems) + 1, model.reach, capacity, False)
    regression = new_regression(arena, model, channels)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, tile.places)
        load_channels(problems, batch, tile, channels)
        count_periods(channels, response_channel(problems), batch.longest)
        outcome, count = test_levels(search, regression, channels, batch.longest)
        store_outcome(out, batch.fits, outcome, count, lag_rank(model, regression.fit))
    return 0
