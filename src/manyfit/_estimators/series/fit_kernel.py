"""Conditional least squares for autoregressions of one series or of several."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, Lanes, any_lane, splat, union, where
from ..._jit.memory import store_cells
from ..._jit.views import ARENA_TOO_SMALL, Arena, Table, overdrawn
from ..._kernels.batch.pack import new_tile
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.batch.results import Results
from ..._kernels.series.channels import (
    TREND_CHANNEL,
    Channels,
    count_periods,
    data_channels,
    load_channels,
    new_channels,
    response_channel,
)
from ..._kernels.series.lag_fit import (
    LagFit,
    LagModel,
    choose_order,
    factor_lags,
    lag_flags,
    new_lag_fit,
    prepare_lags,
    select_order,
    terms_at,
)
from ..._kernels.series.lag_products import CHANNEL
from .ends import store_ends
from .persistence import new_modes, store_modes
from .solution import new_equations, solve_equations, store_equations, store_log_weights


class Method(NamedTuple):
    model: LagModel  # its columns are in the order of the terms
    nested: LagModel  # the same columns, by rising order
    criterion: int  # 0 if the order is given


class Findings(NamedTuple):
    """Each has a row for each fit."""

    orders: Table
    ends: Table  # this and the next are as in `ends.py`
    recent: Table
    error_root: Table
    modes: Table  # as in `persistence.py`; it has no columns for textbook tests


@inlined
def _chosen_order(method: Method, channels: Channels, rows: int, fit: LagFit) -> Lanes:
    """Criteria favour a model that uses up its rows, so one must leave as many as it has terms."""
    model = method.nested
    most = splat(model.highest)
    if not method.criterion:
        return most
    while True:
        crowded = (select_order(most, rows, fit) < 2.0 * terms_at(model, most)) & (most > 0.0)
        if not any_lane(crowded):
            return choose_order(model, channels, rows, most, method.criterion, fit)
        most = where(crowded, most - 1.0, most)


@entry
def fit_series(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    method: Method,
    results: Results,
    found: Findings,
) -> int:
    """Returns the union of the fits' flags."""
    model = method.model
    tile = new_tile(arena, problems)
    count = data_channels(problems)
    channels = new_channels(arena, count, model.reach + 1, capacity, problems.weighted)
    fit = new_lag_fit(arena, model, channels)
    equations = new_equations(arena, model)
    modes = new_modes(arena, model)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, tile.places)
        fits = batch.fits
        rows = batch.longest
        load_channels(problems, batch, tile, channels)
        if problems.stop[0]:
            break
        store_ends(model, channels, rows, fits, found.ends, found.recent)
        if model.columns.size > 1 and model.columns[1, CHANNEL] == TREND_CHANNEL:
            count_periods(channels, response_channel(problems), rows)
        invalid = prepare_lags(model, channels, rows, fit)
        order = _chosen_order(method, channels, rows, fit)
        nobs = factor_lags(model, channels, rows, order, fit)
        flags = lag_flags(model, order, nobs, invalid, fit)
        solve_equations(model, order, nobs, flags, fit, equations)
        store_equations(model, order, nobs, flags, fit, equations, fits, results, found.error_root)
        store_cells(found.orders, fits, 0, order)
        if problems.weighted:
            store_log_weights(channels, rows, fit, fits, results)
        if found.modes.width:
            store_modes(model, channels, rows, nobs, fit, equations, modes, fits, found.modes)
        seen |= union(flags)
    return seen
