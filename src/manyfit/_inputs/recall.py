"""What a fit keeps of its input, so that its methods know the same columns and rows again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._engine.data import FREQUENCY, Block
from .._engine.runner import Runner
from .containers.dates import holds_dates
from .containers.labels import Label
from .containers.shapes import design_shape
from .containers.source import DATES, NAIVE, ZONED, Source, date_kind
from .keys.by import as_key_list
from .keys.columns import concatenate_columns, match_keys
from .keys.combinations import key_names
from .keys.groups import as_key_column, find_groups, key_array, take
from .sample import Sample

UNCHECKED = "unchecked"  # a key came with a name, and with no frame in which to check it
CLUSTERS = "clusters"
CLUSTER_NAMES = "cluster_names"
_KEPT_CLUSTERS = 100_000  # the most rows whose cluster ids a fit keeps
# A windowed fit keeps *marks*, which are hashes of some cells, to tell if its rows were shuffled.
_MARKED_ROWS = 2048
_MARKED_COLUMNS = 4
_DISTINCT = 0.9  # a column with this share of distinct values cannot stay the same when shuffled


def same_keys(runner: Runner, first: Any, second: Any, name: Any) -> bool:
    if hasattr(first, "to_native") and hasattr(second, "to_native"):
        a = first.to_native()
        b = second.to_native()
        if type(a) is type(b) and a.equals(b):
            return True
    try:
        both = concatenate_columns([first, second], name)
    except (TypeError, ValueError):
        return False
    codes = find_groups(runner, [both], sort=False).codes()
    return np.array_equal(codes[: len(first)], codes[len(first) :])


def _recipe(sample: Sample, name: Any, key: Any) -> Any:
    """How a key follows from the frame's column of its name, which `sku // 10` keeps.

    True if it is that column, the column's values and their keys if those decide it, or False.
    """
    try:
        raw = as_key_column(sample.source.resolve(name, "by"), "by")
    except (TypeError, ValueError):
        return UNCHECKED
    if same_keys(sample.runner, raw, key, name):
        return True
    if key_array(take(raw, np.arange(0)))[0].dtype.kind == "f":  # no new row would share a value
        return False
    values = find_groups(sample.runner, [raw], sort=False)
    if not same_keys(sample.runner, take(key, values.rows[values.codes()]), key, name):
        return False
    return [Label(name, "group", 0, take(column, values.rows)) for column in (raw, key)]


def join_recipes(recipes: Sequence[Any]) -> Any:
    """For one key of several fits. A value that they map to different keys is forgotten."""
    tables = [recipe for recipe in recipes if isinstance(recipe, list)]
    if not tables:
        return recipes[0]
    name = tables[0][0].name
    runner = Runner()
    both = [concatenate_columns([table[k].values for table in tables], name) for k in (0, 1)]
    pairs = find_groups(runner, both, sort=False).rows
    values = find_groups(runner, [take(both[0], pairs)], sort=False).codes()
    pairs = pairs[np.bincount(values)[values] == 1]
    return [Label(name, "group", 0, take(column, pairs)) for column in both]


def recall_key(source: Source, name: Any, recipe: Any) -> Any:
    """A key of new rows, from their frame. None if that does not decide it."""
    try:
        column = source.resolve(name, "by")
    except (TypeError, ValueError):
        return None
    if not isinstance(recipe, list):
        return column if isinstance(name, str) else None
    raw = recipe[0].values
    column = as_key_column(column, "by")
    check_zones(raw, column, name)
    places = match_keys(Runner(), [raw], [column], [name])
    return None if (places < 0).any() else take(recipe[1].values, places)


def check_zones(known: Any, new: Any, name: Any) -> None:
    """A clock's reading is not an instant, so the two would match the wrong rows."""
    kinds = [
        date_kind(column) if hasattr(column, "to_native") else column.dtype.kind == "M" and DATES
        for column in (known, new)
    ]
    if all(kinds) and (kinds[0] == ZONED) != (kinds[1] == ZONED):
        raise _other_kind(repr(name), *(ZONED if kind == ZONED else NAIVE for kind in kinds))


def _other_kind(name: str, before: Any, now: Any) -> TypeError:
    return TypeError(
        f"{name} held {before or 'numbers'} when it was fitted, and now holds {now or 'numbers'}. "
        f"Pass {before or 'numbers'} again."
    )


def _dates(source: Source) -> dict[Any, Any]:
    """What kind of dates, if any, a formula's columns hold, or else the regressors."""
    if source.raw_columns is not None:
        return source.dates or {}
    kinds: dict[Any, Any] = {}
    first = 0
    for block in source.regressors:
        if holds_dates(block):
            kinds |= dict.fromkeys(range(first, first + block.values.shape[-1]), DATES)
        first += block.values.shape[-1]
    return kinds | source.dates if source.dates else kinds


def check_dates(memory: dict[str, Any], source: Source) -> None:
    """Numbers have no unit and no origin, so they cannot stand for dates."""
    if (known := memory.get("dates")) is None:
        return
    found = _dates(source)
    # A formula lists all the columns that it has read, and X only those that hold dates.
    keys = found.keys() & known.keys() if source.raw_columns else {*found, *known}
    for key in keys:
        before = known.get(key)
        now = found.get(key)
        zone_is_unknown = before and now and DATES in (before, now)
        if before != now and not zone_is_unknown:
            name = f"The column {key!r}" if source.raw_columns else f"X's {source.names[key]!r}"
            raise _other_kind(name, before, now)


def _marked_columns(source: Source) -> list[Block]:
    """A few columns of the first fit, with rows as their one axis."""
    columns = source.raw_columns() if source.raw_columns else []
    if not columns:
        for block in (own for own in source.regressors[:_MARKED_COLUMNS] if own.values.size):
            first_fit = block.at((0,) * (block.values.ndim - 2))
            count = min(block.values.shape[-1], _MARKED_COLUMNS)
            columns += [first_fit.at((slice(None), k)) for k in range(count)]
    if not columns and source.response is not None and source.response.values.ndim == 1:
        columns = [source.response]
    return columns[:_MARKED_COLUMNS]


def _hashes(column: Block) -> np.ndarray:
    """Fibonacci hashes of the values, with one spelling each of zero and of a gap."""
    bits = np.nan_to_num(column.floats() + 0.0, nan=np.inf).view(np.uint64)
    return ((bits ^ bits >> 32) * np.uint64(0x9E3779B97F4A7C15) >> 32).astype(np.uint32)


def _marks(source: Source) -> list[np.ndarray]:
    step = design_shape(source)[1] // _MARKED_ROWS + 1
    return [_hashes(column.at(slice(None, None, step))) for column in _marked_columns(source)]


def is_shuffled(memory: dict[str, Any], source: Source) -> bool:
    """Whether these are the fitted rows in another order. They may have other values instead."""
    moved = False
    marks = memory.get("marks", ())
    for known, now, column in zip(marks, _marks(source), _marked_columns(source), strict=False):
        if np.array_equal(known, now):
            if len(np.unique(known)) > _DISTINCT * len(known):
                return False
        elif len(known) == len(column.values):
            moved |= np.array_equal(np.sort(known), np.sort(now))
        else:
            moved |= bool(np.isin(known, _hashes(column)).all())
    return moved


def _effect_names(sample: Sample) -> list[str] | None:
    """If they were given by name."""
    absorb = getattr(sample.source.coding, "effects", None) or sample.options.absorb
    listed = as_key_list(absorb, sample.source, "absorb")
    return listed if all(isinstance(item, str) for item in listed) else None


def _clusters(sample: Sample, numbers: Block) -> Any:
    """For a bootstrap: their column's name, or else their numbers if those take little room.

    None if it must be told them, and False if there are two ways.
    """
    cov = sample.options.cov
    rows = sample.shapes.rows
    if cov.ids2 is not None:
        return False
    if isinstance(cov.ids, str):
        return cov.ids
    if numbers.values.size != rows or rows > _KEPT_CLUSTERS:
        return None
    return np.nan_to_num(numbers.floats(), nan=-1).astype(np.int32).ravel()


def remember(sample: Sample) -> tuple[dict[str, Any], dict[str, Any]]:
    """A description's `used` and `memory`."""
    options = sample.options
    keys = sample.keys
    given = {"weights": options.weights, **options.given("row", "key", "level"), "on": options.on}
    used: dict[str, Any] = {
        name: value if isinstance(value, str) else None
        for name, value in given.items()
        if value is not None
    }
    for name, value in options.given("combination").items():
        used[name] = key_names(sample.source, sample.shapes, value, name)
    if sample.effects and options.spec.absorbs:
        used["absorb"] = _effect_names(sample)
    for name, value in options.given("factors", "slopes").items():
        listed = value if isinstance(value, list | tuple) else [value]
        are_names = all(isinstance(item, str) for item in listed)
        used[name] = list(listed) if are_names and len(listed) < sample.shapes.rows else None
    memory: dict[str, Any] = {"dates": _dates(sample.source)}
    if (copies := options.freq_weights) is not None:
        memory[FREQUENCY] = copies if isinstance(copies, str) else None
    if keys is not None:
        parts = zip(keys.names, keys.columns, keys.looked_up, strict=True) if keys.named else ()
        recipes = [by_name or _recipe(sample, name, column) for name, column, by_name in parts]
        used["by"] = list(keys.names) if recipes and all(recipes) else None
        memory["keys"] = recipes if used["by"] else []
        if getattr(sample.source.coding, "periods", False):
            memory["periods"] = used["by"]
    if sample.clusters is not None and sample.windows is None:
        memory[CLUSTERS] = _clusters(sample, sample.clusters)
        ways = [way for way in (options.cov.ids, options.cov.ids2) if way is not None]
        names = [way if isinstance(way, str) else getattr(way, "name", None) for way in ways]
        if all(isinstance(name, str) and name for name in names):
            memory[CLUSTER_NAMES] = names
    if sample.windows is not None:
        memory["marks"] = _marks(sample.source)
    return used, memory
