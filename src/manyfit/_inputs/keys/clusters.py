"""Labels of rows, such as cluster ids, as small numbers that index a fit's own table."""

from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._engine.numbering import number_integers
from ..._engine.runner import Runner
from ..._options import Cluster
from ..containers.arrays import as_array, masked
from ..containers.frames import is_tabular
from ..containers.shapes import Shapes, fit_rows, resolve
from ..containers.source import Source
from ..formula.text.parts import split_outside
from .groups import Groups, as_key_column, find_groups, has_null_group, key_array, take

WAYS = "A cluster id", "A second cluster id", "A pair of cluster ids"  # the columns' names
_MANY_ROWS = 100_000  # numbering the ids of fewer costs little, and makes their tables small
_FEW_IDS = 64  # groups may share a table of this many, whatever their rows
_MOST_FLOAT32 = 1 << 23  # with at most so many rows, every id's number is exact as a float32


def flat_ids(ids: Any, name: str) -> tuple[Any, tuple]:
    """As a key column, with the shape that they had."""
    if is_tabular(ids) or np.ndim(ids) == 1:
        column = as_key_column(ids, name)
        return column, (len(column),)
    values, mask = as_array(ids, name, exact=True)
    if not values.ndim:
        raise TypeError(f"{name} is {ids!r:.40}; pass a label for each row, or a column's name.")
    return masked(values, mask).ravel(), values.shape


def small_integers(column: Any, bound: int) -> tuple[np.ndarray, int] | None:
    """Keys from 0 to under the bound can serve as their own numbers. Also gives their span."""
    is_array = isinstance(column, np.ndarray)
    is_whole = column.dtype.kind in "iu" if is_array else column.dtype.is_integer()
    if not is_whole or not len(column):
        return None
    values, null = key_array(column)
    if null is not None or values.dtype.kind not in "iu" or not values.dtype.isnative:
        return None
    top = int(values.view(f"u{values.itemsize}").max())  # a negative one has the highest bit
    return (values, top + 1) if top < min(bound, np.iinfo(values.dtype).max) else None


def null_rows(columns: list, groups: Groups, codes: np.ndarray) -> np.ndarray | None:
    """Those in which any key is null. `codes` are the rows' groups."""
    if len(columns) == 1:  # whose null group is the last
        return codes == len(groups) - 1 if has_null_group(columns[0], groups) else None
    nulls = [key_array(take(column, groups.rows))[1] for column in columns]
    found = [null for null in nulls if null is not None]
    return np.any(found, axis=0)[codes] if found else None


def _key_columns(source: Source, ids: Any, name: str) -> tuple[list, tuple]:
    """One, or those of "stratum^unit" for each combination; and the shape that they had."""
    try:
        keys = [resolve(source, ids, name)]
    except ValueError:
        if not isinstance(ids, str) or "^" not in ids:
            raise
        keys = [resolve(source, key.strip(" `"), name) for key in split_outside(ids, "^")]
    columns, shapes = zip(*(flat_ids(key, name) for key in keys), strict=True)
    return list(columns), shapes[0]


def _number_ids(
    runner: Runner, source: Source, ids: Any, name: str, shapes: Shapes
) -> tuple[Block, int]:
    columns, shape = _key_columns(source, ids, name)
    is_large = len(shape) > 1 or shapes.rows > _MANY_ROWS
    if is_large and len(columns) == 1 and (small := small_integers(columns[0], 2 * shapes.rows)):
        numbers, span = small
        return fit_rows(Block(numbers.reshape(shape)), name, shapes), span
    groups = find_groups(runner, columns, sort=False)
    codes = groups.codes().reshape(shape)
    return fit_rows(Block(codes, null_rows(columns, groups, codes)), name, shapes), len(groups)


def _keep_close(
    runner: Runner, block: Block, count: int, groups: Groups | None
) -> tuple[Block, int]:
    """Renumber, if need be, so that each fit's numbers are less than its rows."""
    codes = block.values
    rows = block.values.shape[-2]
    if count <= (2 * rows if groups is None else _FEW_IDS) or not codes.size:
        return block, count
    owners = np.arange(codes.size // rows).reshape(*codes.shape[:-2], 1, 1)
    if groups is not None:
        owners = owners * len(groups) + groups.codes()[:, None]
    pairs = (owners * count + codes).ravel()
    coded = number_integers(runner, pairs)
    sizes = np.bincount(pairs[coded.rows] // count)
    numbers = coded.codes.reshape(codes.shape) - (np.cumsum(sizes) - sizes)[owners]
    return block._replace(values=numbers), int(sizes.max())


def _as_column(
    runner: Runner, block: Block, count: int, groups: Groups | None
) -> tuple[Block, int]:
    block, span = _keep_close(runner, block, count, groups)
    if block.values.size <= _MOST_FLOAT32:  # floats are packed several times faster than integers
        block = block._replace(values=block.values.astype(np.float32))
    return block, span


def read_ids(
    runner: Runner, source: Source, ids: Any, name: str, shapes: Shapes, groups: Groups | None
) -> tuple[Block, int]:
    """A number for each row's label, and a bound on them."""
    return _as_column(runner, *_number_ids(runner, source, ids, name, shapes), groups)


def read_clusters(
    runner: Runner, source: Source, cov: Cluster, shapes: Shapes, groups: Groups | None
) -> dict[str, tuple[Block, int]]:
    """As `read_ids`, for one way, or for two and their pairs."""
    given = {"ids": cov.ids, "ids2": cov.ids2}
    ways = [
        _number_ids(runner, source, ids, k, shapes) for k, ids in given.items() if ids is not None
    ]
    if not ways:
        raise TypeError("mf.Cluster needs an id for each row, or the name of a column.")
    if len(ways) == 2:
        (first, _), (second, count) = ways
        pairs = first.values.astype(np.int64) * count + second.values.astype(np.int64)
        coded = number_integers(runner, pairs.ravel())
        ways.append((Block(coded.codes.reshape(pairs.shape)), len(coded.rows)))
    return {name: _as_column(runner, *way, groups) for name, way in zip(WAYS, ways, strict=False)}
