"""The table of baseline hazards that `baseline.py` fills, and the marks of its strata."""

import hashlib
from typing import Any

import numpy as np

from ..._engine.data import Data
from ..._engine.frequencies import sum_over_rows
from ..._engine.machine import check_memory
from ..._engine.panels.ragged import Ragged
from ..._inputs.containers.labels import Label
from ..._inputs.keys.groups import plain_keys
from ..._spec import Output
from .baseline import EVENT_TIME, MEANS, Baselines

BASELINE = Output("baseline", per="ragged")
_MARK_BYTES = 6  # which a float holds exactly
_ADVICE = "Pass baseline=False, unless you need survival()."


def _mark(key: Any) -> int:
    if isinstance(key, float) and key.is_integer():  # a column with gaps holds 1 as 1.0
        key = int(key)
    text = str(key).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=_MARK_BYTES).digest(), "little")


def stratum_marks(strata: Label | None) -> np.ndarray:
    """A hash of each one's key. Unlike its number, that is the same in any part of the data."""
    if strata is None or not len(strata.values):
        return np.zeros(1)
    keys = plain_keys(strata.values)
    if keys.dtype.kind in "mM":
        keys = keys.astype(f"{keys.dtype.kind}8[us]")
    return np.array([_mark(key) for key in keys.tolist()], float)


def joint_keys(keys: list[Label]) -> Label:
    """Several keys of each stratum as one, which is the same in any part of the data too."""
    if len(keys) == 1:
        return keys[0]
    marks = np.column_stack([stratum_marks(key) for key in keys])
    return Label("strata", "group", 0, np.array([_mark(own) for own in marks.tolist()]))


def new_baselines(data: Data, marks: np.ndarray) -> Baselines:
    """With a row for each event, since their distinct times are not yet known, and one more."""
    events = sum_over_rows(data, data.named["event"].values == 1)
    edges = np.append(0, np.cumsum(events + 1))
    width = MEANS + data.width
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
