"""Engle and Granger's (1987) two steps: least squares of y on a trend and x, and then the
Dickey–Fuller statistic of its residuals, with no trend of its own.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Integers, Lanes, choose, fma, is_number, no_lanes, splat, where
from ..._jit.memory import put_floats, store_rows
from ..._jit.views import ARENA_TOO_SMALL, Arena, Floats, Table, Vector, overdrawn, part
from ..._kernels.batch.pack import new_tile
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.batch.results import FAILED, INVALID_DATA
from ..._kernels.math.elementary import INF, LOG_2, NAN, log
from ..._kernels.series.channels import (
    count_periods,
    data_channels,
    lagged,
    load_channels,
    new_channels,
    response_channel,
)
from ..._kernels.series.lag_fit import LagModel, has_constant, lag_rank, regressor_count
from ..._kernels.series.lag_products import CHANNEL
from .dickey_fuller import Regression, new_regression, test_levels
from .steps import Outcome, Outcomes, Search, regress_levels, store_outcome


class Models(NamedTuple):
    levels: LagModel
    changes: LagModel  # of the residuals, which are the first channel after the caller's


class Relations(NamedTuple):
    """What the first step finds, for all the fits."""

    coef: Table
    half_life: Floats


@inlined
def _half_life(residuals: Vector) -> Lanes:
    """log ½ / log |ρ|, where ρ regresses each residual on the one before."""
    products = squares = splat(0.0)
    for t in range(1, residuals.size):
        product = residuals[t] * residuals[t - 1]
        present = is_number(product)
        products += where(present, product, 0.0)
        squares += where(present, residuals[t - 1] * residuals[t - 1], 0.0)
    size = abs(products / squares)
    return where(size >= 1.0, INF, -LOG_2 / log(size))


@kernel
def _store_coefficients(own: Regression, flags: Integers, table: Table, fits: Integers) -> Integers:
    """In the caller's units. Returns the flags, which change if those cannot hold them."""
    model = own.model
    units = own.fit.units
    terms = regressor_count(model)
    response = model.columns[terms, CHANNEL]
    coef = part(own.coef, 0, terms)
    if has_constant(model):
        coef[0] += units.origins[response]
        for j in range(1, terms):
            coef[0] = fma(-coef[j], units.origins[model.columns[j, CHANNEL]], coef[0])
    overflows = no_lanes()
    for j in range(terms):
        coef[j] *= units.scales[model.columns[j, CHANNEL]] / units.scales[response]
        overflows |= ~(abs(coef[j]) < INF)
    flags = choose(overflows & (flags == 0), INVALID_DATA, flags)
    for j in range(terms):
        coef[j] = where((flags & FAILED == 0) & (own.fit.lower[j, j] != 0.0), coef[j], NAN)
    store_rows(table, fits, 0, coef)
    return flags


@entry
def test_cointegration(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    models: Models,
    search: Search,
    out: Outcomes,
    relations: Relations,
) -> int:
    tile = new_tile(arena, problems)
    residuals = data_channels(problems)
    channels = new_channels(arena, residuals + 2, models.changes.reach, capacity, False)
    first = new_regression(arena, models.levels, channels)
    second = new_regression(arena, models.changes, channels)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, tile.places)
        rows = batch.longest
        load_channels(problems, batch, tile, channels)
        count_periods(channels, response_channel(problems), rows)
        flags, count = regress_levels(first.model, channels, rows, first.fit, first.coef, residuals)
        half_life = _half_life(lagged(channels, residuals, 0, rows))
        test = test_levels(search, second, channels, rows)[0]

        flags = choose(flags == 0, test.flags, flags)
        flags = _store_coefficients(first, flags, relations.coef, batch.fits)
        put_floats(relations.half_life, batch.fits, where(flags == 0, half_life, NAN))
        outcome = Outcome(flags, test.stat, test.lags, test.most, test.free)
        store_outcome(out, batch.fits, outcome, count, lag_rank(first.model, first.fit))
    return 0
