"""Brings each group's rows of a Dask frame into one partition."""

import uuid
from typing import Any

import numpy as np
import pandas as pd
from dask import delayed

from ..._engine.runner import Runner
from ..._inputs.containers.frames import get_column, wrap
from ..._inputs.keys.columns import concatenate_columns, match_keys
from ..._inputs.keys.groups import as_key_column, find_groups, quantity_array, take
from ..parts import ROW, as_task

HOME = "\0home"  # a name that no caller's column has


def _key_columns(frame: Any, names: list[str]) -> list[Any]:
    return [as_key_column(get_column(wrap(frame, ""), name, "by"), "by") for name in names]


def _hash(column: Any) -> np.ndarray:
    """Equal for equal keys in any dtype, which Dask's own hash is not. Others may share one."""
    values, null = quantity_array(column)
    if values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]").astype(np.int64)
    if values.dtype.kind in "fiub":
        values = values.astype(np.float64) + 0.0
    else:  # other objects can be equal and yet print differently
        spelt = [str(v) if isinstance(v, str | bytes | uuid.UUID) else "" for v in values.tolist()]
        values = np.array(spelt, object)
    hashes = pd.util.hash_array(values, categorize=False)
    return hashes if null is None else np.where(null, np.uint64(0), hashes)


@as_task()
def _with_homes(frame: Any, names: list[str], usual: dict[str, Any]) -> Any:
    columns = _key_columns(frame, names)
    groups = find_groups(Runner(), columns, sort=False)
    homes = np.zeros(len(groups), np.uint64)
    for column in columns:
        homes = pd.util.hash_array(homes) ^ _hash(take(column, groups.rows))
    # pandas would join integers with another kind of number as floats, and merge the long ones.
    kinds = {name: {frame[name].dtype.kind, dtype.kind} for name, dtype in usual.items()}
    mixed = [name for name, both in kinds.items() if len(both) > 1 and both <= set("iuf")]
    zoned = {  # and Arrow refuses to join two time zones
        name: frame[name].dt.tz_convert(dtype.tz)
        for name, dtype in usual.items()
        if getattr(dtype, "tz", None) and getattr(frame[name].dtype, "tz", None)
    }
    frame = frame.astype(dict.fromkeys(mixed, object))
    return frame.assign(**zoned, **{HOME: homes[groups.codes()]})


def numbered(frame: Any) -> Any:
    frame = frame.assign(**{ROW: 1})
    return frame.assign(**{ROW: frame[ROW].cumsum() - 1})


def by_keys(frame: Any, names: list[str], parts: int | None = None) -> Any:
    usual = {name: frame.dtypes[name] for name in names if name in frame.columns}
    meta = _with_homes(frame._meta, names, usual)
    return frame.map_partitions(_with_homes, names, usual, meta=meta).shuffle(
        on=HOME, npartitions=parts
    )


def _distinct(columns: list[Any]) -> list[Any]:
    rows = find_groups(Runner(), columns).rows
    return [take(column, rows) for column in columns]


@as_task()
def _own_keys(frame: Any, names: list[str]) -> list[Any]:
    return _distinct(_key_columns(frame, names))


@as_task()
def _united(*parts: list[Any]) -> list[Any]:
    return _distinct([concatenate_columns(same, "by") for same in zip(*parts, strict=True)])


def all_keys(frame: Any, names: list[str]) -> Any:
    """The delayed keys of the whole frame, in the order of its fits."""
    return delayed(_united)(*(delayed(_own_keys)(part, names) for part in frame.to_delayed()))


def places_among(keys: list[Any], frame: Any, names: list[str]) -> np.ndarray:
    """Where this partition's groups, in the order of its fits, lie among all the keys."""
    return match_keys(Runner(), keys, _own_keys(frame, names), ["by"] * len(names))
