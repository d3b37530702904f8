"""Where each series starts and ends, and the last values, from which its forecasts start."""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Integers, Lanes, all_lanes, is_number, no_lanes, splat, to_integers, where
from ..._jit.memory import own_element, store_cells
from ..._jit.views import Table
from ..._kernels.math.elementary import NAN
from ..._kernels.series.channels import Channels, lagged
from ..._kernels.series.lag_fit import LagModel, regressor_count
from ..._kernels.series.lag_products import CHANNEL

# The columns of a table of ends, which hold rows. The trend is 1 in the FIRST. The LAST has a value
# of some series. The last run of whole rows that is as long as the longest lag ends at the SETTLED
# one, which is −1 if there is no such run.
FIRST, LAST, SETTLED = range(3)


@inlined
def series_channel(model: LagModel, series: int) -> int:
    return model.columns[regressor_count(model) + series, CHANNEL]


@inlined
def _first_row(model: LagModel, channels: Channels, rows: int) -> Lanes:
    values = lagged(channels, series_channel(model, 0), 0, rows)
    first = splat(-1.0)
    for t in range(rows):
        first = where((first < 0.0) & is_number(values[t]), t, first)
        if all_lanes(first >= 0.0):
            break
    return first


@inlined
def _last_rows(model: LagModel, channels: Channels, rows: int) -> tuple[Lanes, Lanes]:
    """The last and the settled."""
    last = settled = splat(-1.0)
    run = splat(0.0)
    for t in range(rows - 1, -1, -1):
        has_some = no_lanes()
        has_all = ~has_some
        for i in range(model.responses):
            present = is_number(lagged(channels, series_channel(model, i), 0, rows)[t])
            has_some |= present
            has_all &= present
        last = where((last < 0.0) & has_some, t, last)
        run = where(has_all, run + 1.0, 0.0)
        settled = where((settled < 0.0) & has_all & (run >= model.reach), run + (t - 1.0), settled)
        if all_lanes(settled >= 0.0):
            break
    return last, settled


@kernel
def store_ends(
    model: LagModel, channels: Channels, rows: int, fits: Integers, ends: Table, recent: Table
) -> None:
    """`recent` gets the series' values as (lag, series), from lag 1 of the first forecast."""
    last, settled = _last_rows(model, channels, rows)
    store_cells(ends, fits, FIRST, _first_row(model, channels, rows))
    store_cells(ends, fits, LAST, last)
    store_cells(ends, fits, SETTLED, settled)
    for back in range(model.reach):
        exists = last >= back
        row = to_integers(where(exists, last - back, 0.0))
        for i in range(model.responses):
            value = own_element(lagged(channels, series_channel(model, i), 0, rows + 1), row)
            store_cells(recent, fits, back * model.responses + i, where(exists, value, NAN))
