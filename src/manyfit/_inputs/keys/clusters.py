"""Labels of rows, such as cluster ids, as small numbers that index a fit's own table."""

from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._engine.grouping import number_integers
from ..._engine.runner import Runner
from ..._options import Cluster
from ..containers.arrays import as_array, masked
from ..containers.frames import is_tabular
from ..containers.shapes import Shapes, fit_rows, resolve
from ..containers.source import Source
from .groups import Groups, as_key_column, find_groups, key_array, take

WAYS = "A cluster id", "A second cluster id", "A pair of cluster ids"  # the columns' names


def flat_ids(ids: Any, name: str) -> tuple[Any, tuple]:
    """As a key column, with the shape that they had."""
    if is_tabular(ids) or np.ndim(ids) == 1:
        column = as_key_column(ids, name)
        return column, (len(column),)
    values, mask = as_array(ids, name, exact=True)
    return masked(values, mask).ravel(), values.shape


def _number_ids(
    runner: Runner, source: Source, ids: Any, name: str, shapes: Shapes
) -> tuple[Block, int]:
    column, shape = flat_ids(resolve(source, ids, name), name)
    if len(shape) > 1 and type(column) is np.ndarray and column.dtype.kind in "iu" and column.size:
        if 0 <= column.min() <= (top := column.max()) < 2 * shapes.rows:
            return fit_rows(Block(column.reshape(shape)), name, shapes), int(top) + 1
    groups = find_groups(runner, [column], sort=False)
    codes = groups.codes().reshape(shape)
    has_null = key_array(take(column, groups.rows))[1] is not None
    return fit_rows(
        Block(codes, codes == len(groups) - 1 if has_null else None), name, shapes
    ), len(groups)


def _keep_close(
    runner: Runner, block: Block, count: int, groups: Groups | None
) -> tuple[Block, int]:
    """Renumber, if need be, so that each fit's numbers are less than its rows."""
    codes, rows = block.values, block.values.shape[-2]
    if count <= (2 * rows if groups is None else 64) or not codes.size:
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
    if block.values.size <= 1 << 23:  # floats are packed several times faster than integers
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
