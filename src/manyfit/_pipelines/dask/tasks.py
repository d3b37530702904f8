"""Tasks that only Dask has."""

from collections.abc import Callable
from typing import Any

import numpy as np
from dask import delayed

from ..._results.fit import Fit
from ..parts import Call, Part, as_task, fit_accumulated, merged, placed

_MERGED_AT_ONCE = 8


def merge_and_fit(call: Call, accumulators: list, positions: dict[str, np.ndarray]) -> Any:
    """From delayed accumulators to a delayed part."""
    while len(accumulators) > 1:
        starts = range(0, len(accumulators), _MERGED_AT_ONCE)
        accumulators = [delayed(merged)(*accumulators[k : k + _MERGED_AT_ONCE]) for k in starts]
    blank = delayed(Call(call.estimator, call.own()), traverse=False)
    return delayed(fit_accumulated)(blank, accumulators[0], positions)


@as_task()
def table(part: Part, make: Callable[[Fit], Any], categorical: list[Any]) -> Any:
    """Keys whose categories differed between partitions are categorical again."""
    return make(placed(part)).astype(dict.fromkeys(categorical, "category"))


@as_task()
def dataset(part: Part, level: float) -> Any:
    """Shuffled windows say which rows they are. Other positions need no coordinates."""
    return (placed(part) if "row" in part.positions else part.fit).to_xarray(level)
