"""The means of a design's columns."""

from ..._jit.decorators import entry
from ..._jit.views import Floats, Table
from ..._kernels.math.elementary import NAN


@entry
def find_means(columns: Table, usable: Table, means: Floats) -> int:
    """`usable` has a row for each fit, and `columns` has that many for each column in turn.

    They are summed in order about the first usable row, so that padding changes no bit.
    """
    for j in range(columns.size):
        column = columns[j]
        counts = usable[j % usable.size]
        first = NAN
        total = 0.0
        count = 0
        for i in range(column.size):
            if counts[i] != 0.0:
                first = first if count else column[i]
                total += column[i] - first
                count += 1
        means[j] = first + total / count if count else NAN
    return 0
