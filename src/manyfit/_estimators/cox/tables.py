"""The table of baseline hazards that `baseline.py` fills, and the marks of its strata."""

import numpy as np

from ..._engine.data import Data
from ..._engine.frequencies import sum_over_rows
from ..._engine.machine import check_memory
from ..._engine.panels.ragged import Ragged
from ..._inputs.containers.labels import Label
from ..._inputs.keys.combinations import level_marks
from ..._spec import Output
from .baseline import EVENT_TIME, MEANS, Baselines
from .influence import CROSS

BASELINE = Output("baseline", per="ragged")
_ADVICE = "Pass baseline=False, unless you need survival()."


def stratum_marks(strata: Label | None) -> np.ndarray:
    """By which the table knows each stratum."""
    return np.zeros(1) if strata is None or not len(strata.values) else level_marks(strata)


def new_baselines(data: Data, marks: np.ndarray, has_sandwich: bool) -> Baselines:
    """With a row for each event, since their distinct times are not yet known, and one more."""
    events = sum_over_rows(data, data.named["event"].values == 1)
    edges = np.append(0, np.cumsum(events + 1))
    width = MEANS + data.width + has_sandwich * (CROSS + data.width)
    check_memory(
        8 * width * int(edges[-1]), f"The baseline hazards of {data.count:,} fits", _ADVICE
    )
    return Baselines(np.empty((edges[-1], width)), edges, marks)


def as_ragged(baselines: Baselines) -> Ragged:
    """Without the rows that ties have left unused, if those are most of them."""
    table, edges, _ = baselines
    some = table[:: len(table) // 1000 + 1, EVENT_TIME]
    if 2 * np.count_nonzero(np.isnan(some)) <= len(some):
        return Ragged(table, np.diff(edges))
    used = np.flatnonzero(~np.isnan(table[:, EVENT_TIME]))
    return Ragged(table[used], np.diff(np.searchsorted(used, edges)))
