"""Cluster ids, as small numbers that a fit can use as positions in a table."""

from typing import Any, NamedTuple

import numpy as np

from .._engine.data import Block
from .._engine.grouping import number_integers
from .._engine.runner import Runner
from .._options import Cluster
from .arrays import as_array, masked
from .frames import is_tabular
from .keys import Groups, as_key_column, find_groups, key_array, take
from .shapes import Shapes, fit_rows, resolve
from .source import Source


class Clusters(NamedTuple):
    ways: int  # columns of numbers: one, or two and their pairs
    span: int  # more than any number


def _number(
    runner: Runner, source: Source, ids: Any, name: str, shapes: Shapes
) -> tuple[Block, int]:
    ids = resolve(source, ids, name)
    if is_tabular(ids) or np.ndim(ids) == 1:
        column = as_key_column(ids, name)
        shape: tuple = (len(column),)
    else:
        values, mask = as_array(ids, name, exact=True)
        if (
            values.dtype.kind in "iu"
            and values.size
            and 0 <= values.min() <= (top := values.max()) < 2 * shapes.rows
        ):
            return fit_rows(Block(values, mask), name, shapes), int(top) + 1
        column, shape = masked(values, mask).ravel(), values.shape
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


def read_clusters(
    runner: Runner, source: Source, cov: Cluster, shapes: Shapes, groups: Groups | None
) -> tuple[Clusters, tuple[Block, ...]]:
    given = {"ids": cov.ids, "ids2": cov.ids2}
    ways = [_number(runner, source, ids, k, shapes) for k, ids in given.items() if ids is not None]
    if not ways:
        raise TypeError("mf.Cluster needs an id for each row, or the name of a column.")
    if len(ways) == 2:
        (first, _), (second, count) = ways
        pairs = first.values.astype(np.int64) * count + second.values.astype(np.int64)
        coded = number_integers(runner, pairs.ravel())
        ways.append((Block(coded.codes.reshape(pairs.shape)), len(coded.rows)))
    ways = [_keep_close(runner, block, count, groups) for block, count in ways]
    # Floats are packed several times faster than integers.
    small = [
        b if b.values.size > 1 << 23 else b._replace(values=b.values.astype(float)) for b, _ in ways
    ]
    return Clusters(len(ways), max(span for _, span in ways)), tuple(small)
