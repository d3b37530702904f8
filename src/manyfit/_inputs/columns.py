"""Key columns joined, matched and converted, with their dtypes kept."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._engine.runner import Runner
from .._extras import require
from .arrays import masked
from .frames import library_of, narwhals, wrap
from .keys import find_groups, key_array, plain_keys, take


def native_column(library: str, values: Any) -> Any:
    """A column of this library. One that came from it keeps its dtype."""
    if not isinstance(values, np.ndarray) and library_of(values.to_native()) == library:
        return values.to_native()
    module, (array, null) = require(library, "frames"), key_array(values)
    if library == "pandas":
        if null is not None and array.dtype.kind in "iub":
            kind = (
                module.arrays.BooleanArray
                if array.dtype.kind == "b"
                else module.arrays.IntegerArray
            )
            return module.Series(kind(array, null))
        return module.Series(plain_keys(values))
    if library == "pyarrow":
        return module.array(array, mask=null)
    column = module.Series(plain_keys(values).tolist() if array.dtype == object else array)
    return column if null is None else column.scatter(np.flatnonzero(null), None)


def column_type(column: Any) -> Any:
    """Equal for columns that can be joined as they are."""
    if isinstance(column, np.ndarray):
        return None, column.dtype
    native = column.to_native()
    return library_of(native), native.type if library_of(native) == "pyarrow" else native.dtype


def _join(known: Any, new: Any, name: str) -> np.ndarray:
    """Both columns in one array, in a dtype that keeps equal keys equal."""
    parts = [key_array(known), key_array(new)]
    masks = [np.zeros(len(values), bool) if null is None else null for values, null in parts]
    old, fresh = (values for values, _ in parts)
    if masks[0].all() or masks[1].all():
        old, fresh = (
            (np.resize(fresh, len(old)), fresh)
            if masks[0].all() and len(fresh)
            else (old, np.resize(old, len(fresh)))
        )
    families = [
        {"M": "dates", "m": "durations"}.get(k, "numbers" if k in "fiub" else "text")
        for k in (old.dtype.kind, fresh.dtype.kind)
    ]
    if families[0] == "dates" and families[1] == "text":
        fresh = np.where(masks[1], "NaT", fresh).astype("M8")
    elif families[0] != families[1]:
        raise TypeError(f"{name} held {families[0]} before, and now holds {families[1]}.")
    elif families[0] == "numbers" and old.dtype.kind != fresh.dtype.kind:
        wide = max(np.abs(v[np.isfinite(v)]).max(initial=0) for v in (old, fresh)) > 2**53
        if wide:  # float64 would merge neighbours
            return np.ma.array(
                np.array(
                    [str(int(v) if v % 1 == 0 else v) for v in [*old.tolist(), *fresh.tolist()]]
                ),
                mask=np.concatenate(masks),
            )
    return np.ma.array(np.concatenate([old, fresh]), mask=np.concatenate(masks))


def concatenate_columns(columns: Sequence[Any], name: Any) -> Any:
    columns = [column for column in columns if len(column)] or columns[:1]
    (library, dtype), *others = map(column_type, columns)
    if not others:
        return columns[0]
    if any(other[0] != library or other[1] != dtype for other in others):
        joined = functools.reduce(lambda a, b: _join(a, b, name), columns)
        return joined if np.ma.is_masked(joined) else np.asarray(joined)
    if library is None:
        return (np.ma if any(map(np.ma.isMaskedArray, columns)) else np).concatenate(columns)
    natives, module = [column.to_native() for column in columns], require(library, "frames")
    if library == "pyarrow":
        return wrap(module.chunked_array([c for n in natives for c in n.chunks], dtype), "")
    return wrap(
        module.concat(natives, **({"ignore_index": True} if library == "pandas" else {})), ""
    )


def match_keys(
    runner: Runner,
    known: Sequence[Any],
    new: Sequence[Any],
    names: Sequence[str],
    reverse: bool = False,
) -> np.ndarray:
    """For each row of `new`, the position of its key among the `known`, or -1; or the reverse."""
    groups, count = find_groups(runner, new, sort=False), len(known[0])
    pairs = zip(known, new, names, strict=True)
    both = find_groups(
        runner,
        [concatenate_columns([a, take(b, groups.rows)], name) for a, b, name in pairs],
        sort=False,
    )
    position, codes = np.full(len(both), -1), both.codes()
    if reverse:
        position[codes[count:]] = groups.rows
        return position[codes[:count]]
    position[codes[:count]] = np.arange(count)
    if np.count_nonzero(position >= 0) < count:
        raise ValueError("Some keys occur twice among these fits, so a row has no one model.")
    return position[codes[count:]][groups.codes()]


def take_apart(column: Any) -> dict[str, Any]:
    """A narwhals Series as arrays and names."""
    native, dtype = column.to_native(), column.dtype
    library, categories = library_of(native), getattr(dtype, "categories", None)
    if library == "pandas" and native.dtype == "category":
        categories = take_apart(wrap(native.cat.categories, "")) | {"ordered": native.cat.ordered}
    values = masked(*key_array(column)) if not isinstance(categories, dict) else native.array.codes
    if library == "pandas" and (
        native.dtype == object or native.dtype.name.startswith(("period", "interval"))
    ):
        values = np.where(native.isna(), None, native.to_numpy(object))  # type: ignore[call-overload]
    return {
        "library": library,
        "values": values,
        "dtype": str(native.dtype) if library == "pandas" else type(dtype).__name__,
        "unit": getattr(dtype, "time_unit", None),
        "zone": getattr(dtype, "time_zone", None),
        "categories": categories,
    }


def put_together(
    library: str, values: np.ndarray, dtype: str, unit: Any, zone: Any, categories: Any, **_: Any
) -> Any:
    if library not in ("pandas", "polars", "pyarrow"):
        raise ValueError(f"{library!r} is no frame library")
    nw, module = narwhals(), require(library, "frames")
    if isinstance(categories, dict):
        levels = put_together(**categories).to_native()
        return wrap(module.Categorical.from_codes(values, levels, categories["ordered"]), "")
    if library == "pandas" and values.dtype == object:
        return wrap(module.Series(np.ma.filled(values, np.nan), dtype=dtype), "")
    column = wrap(native_column(library, values), "")
    if zone is not None:
        return column.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    if library == "pandas":
        return column if dtype.startswith("decimal") else wrap(column.to_native().astype(dtype), "")
    if dtype == "Enum":
        return column.cast(nw.Enum(categories))
    recast = ("Categorical", "String", "Date")
    return column.cast(getattr(nw, dtype)) if dtype in recast else column
