"""The cross-products of lags, in time that grows with their number and not with its square.

Let w be 1 in a fit's rows and 0 elsewhere, and let u′ and v′ be the columns u and v, one lag
further back. Then Σ w·u′·v′ = Σ w·u·v + Σ (wₜ − wₜ₋₁)·u′ₜ·v′ₜ, and the last sum has a term only
where a run of rows starts or stops. So only a column that follows no other needs whole sums.
"""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, any_lane, fma, splat
from ..._jit.views import IntTable, Triangle, Vector, add_multiple, cells, fill, part
from ..linalg.triangular import symmetric
from .channels import ONES_CHANNEL, Channels, lagged

# A row of a model's table of columns. A column is in every model of its ORDER or more. It FOLLOWS
# the column that is its channel one lag later, if there is one, and otherwise has −1.
CHANNEL, LAG, ORDER, FOLLOWS = range(4)


@inlined
def column_of(channels: Channels, columns: IntTable, j: int, rows: int) -> Vector:
    return lagged(channels, columns[j, CHANNEL], columns[j, LAG], rows)


@inlined
def _four_dots(
    left: Vector, a: Vector, b: Vector, c: Vector, d: Vector
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Together they keep the processor busy, where one would wait for each of its sums."""
    with_a = with_b = with_c = with_d = splat(0.0)
    for t in range(left.size):
        with_a = fma(left[t], a[t], with_a)
        with_b = fma(left[t], b[t], with_b)
        with_c = fma(left[t], c[t], with_c)
        with_d = fma(left[t], d[t], with_d)
    return with_a, with_b, with_c, with_d


@inlined
def _next_wanted(columns: IntTable, head: int, top: int, k: int) -> int:
    """The next column after k, or their number. An earlier head has made its own products."""
    k += 1
    while k < columns.size and (columns[k, ORDER] > top or (k < head and columns[k, FOLLOWS] < 0)):
        k += 1
    return min(k, columns.size)


@kernel
def _whole_sums(
    channels: Channels, columns: IntTable, head: int, top: int, masked: Vector, products: Triangle
) -> None:
    """The products of one column, given as `masked`, with all the others."""
    rows = masked.size
    a = _next_wanted(columns, head, top, -1)
    while a < columns.size:
        b = _next_wanted(columns, head, top, a)
        c = _next_wanted(columns, head, top, b)
        d = _next_wanted(columns, head, top, c)
        last = columns.size - 1
        sums = _four_dots(
            masked,
            column_of(channels, columns, a, rows),
            column_of(channels, columns, min(b, last), rows),
            column_of(channels, columns, min(c, last), rows),
            column_of(channels, columns, min(d, last), rows),
        )
        for k, total in ((a, sums[0]), (b, sums[1]), (c, sums[2]), (d, sums[3])):
            if k <= last:
                products[max(head, k), min(head, k)] = total
        a = _next_wanted(columns, head, top, d)


@inlined
def _add_edges(
    channels: Channels, columns: IntTable, top: int, used: Vector, row: Vector, products: Triangle
) -> None:
    before = splat(0.0)
    for t in range(used.size + 1):
        now = used[t] if t < used.size else splat(0.0)
        change = now - before
        before = now
        if not any_lane(change != 0.0):
            continue
        for j in range(columns.size):
            if columns[j, FOLLOWS] < 0 or columns[j, ORDER] > top:
                row[j] = 0.0
                continue
            row[j] = column_of(channels, columns, j, t + 1)[t]
            add_multiple(change * row[j], row, products[j], j + 1)


@kernel
def multiply_lags(
    channels: Channels,
    columns: IntTable,
    top: int,
    used: Vector,
    count: Lanes,
    scratch: Vector,
    products: Triangle,
) -> None:
    """Of the columns up to order `top`, over the `count` rows in which `used` is 1 and not 0.

    The channels hold no NaN. `scratch` is as long as the rows, and as the columns.
    """
    fill(cells(products), 0.0)
    _add_edges(channels, columns, top, used, scratch, products)
    masked = part(scratch, 0, used.size)
    for j in range(columns.size):
        if columns[j, FOLLOWS] < 0 and columns[j, ORDER] <= top:
            head = column_of(channels, columns, j, used.size)
            for t in range(used.size):
                masked[t] = used[t] * head[t]
            _whole_sums(channels, columns, j, top, masked, products)
    for j in range(columns.size):
        if columns[j, CHANNEL] == ONES_CHANNEL:  # it comes first, and follows itself
            products[j, j] = count
        elif columns[j, FOLLOWS] >= 0 and columns[j, ORDER] <= top:
            for k in range(j + 1):
                if columns[k, FOLLOWS] >= 0 and columns[k, ORDER] <= top:
                    products[j, k] += symmetric(products, columns[j, FOLLOWS], columns[k, FOLLOWS])
