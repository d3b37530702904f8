"""Integer keys to sorted group numbers, and rows to the order of their groups."""

import itertools
import secrets
from typing import NamedTuple

import numpy as np

from .._kernels.batch import grouping as kernels
from .data import NO_INTS, Block, Data
from .machine import check_memory
from .runner import Runner

_ROW_CYCLES = 10
_SEED = secrets.randbits(63)  # so that no fixed pair of long keys can collide in every process
_HASHED_AT_ONCE = 1 << 22  # rows between chances for Ctrl-C


class Coded(NamedTuple):
    codes: np.ndarray  # each row's group
    rows: np.ndarray  # a row of each group


def positions_within(counts: np.ndarray) -> np.ndarray:
    """0, 1, 2... afresh for each count."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def translate(runner: Runner, keys: np.ndarray, table: np.ndarray, low: int = 0) -> np.ndarray:
    codes = np.empty(len(keys), np.int64)
    runner.split(
        lambda i, j: kernels.look_up(keys, low, table, i, j, codes), len(keys), _ROW_CYCLES
    )
    return codes


def reorder(runner: Runner, coded: Coded, order: np.ndarray) -> Coded:
    """Renumber the groups so that they come in this order."""
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order))
    return Coded(translate(runner, coded.codes, ranks), coded.rows[order])


def number_words(words: np.ndarray) -> Coded:
    """Number the distinct rows of an (n, 1 or 2) int64 array in order of appearance."""
    codes, firsts, row = np.empty(len(words), np.int64), NO_INTS, 0
    used, capacity = 0, 1 << min(len(words).bit_length(), 11)
    while row < len(words):
        if used == len(firsts):
            table = np.full((2 * capacity, 1 + words.shape[1]), -1, np.int64)
            known, firsts = firsts, np.empty(capacity, np.int64)
            kernels.hash_words(words[known], 0, table, firsts, 0, np.empty(used, np.int64))
            firsts[:used], capacity = known, 4 * capacity
        row, used = kernels.hash_words(
            words[: row + _HASHED_AT_ONCE], row, table, firsts, used, codes
        )
    return Coded(codes, firsts[:used])


def number_integers(runner: Runner, keys: np.ndarray) -> Coded:
    """Number the distinct values of an int64 array in ascending order."""
    keys = np.ascontiguousarray(keys)
    if not len(keys):
        return Coded(NO_INTS, NO_INTS)
    low, high = int(keys.min()), int(keys.max())
    if high - low > len(keys) + 4096:
        coded = number_words(keys[:, None])
        return reorder(runner, coded, np.argsort(keys[coded.rows]))
    rows = np.full(high - low + 1, -1, np.int64)
    runner.split(lambda i, j: kernels.note_rows(keys, low, i, j, rows), len(keys), _ROW_CYCLES)
    present = rows >= 0
    if low == 0 and present.all():
        return Coded(keys, rows)
    return Coded(translate(runner, keys, np.cumsum(present) - 1, low), rows[present])


def fingerprint(
    runner: Runner, layout: int, index: int, buffers: list[int], words: np.ndarray
) -> None:
    """Fill two words per string, which are equal just when the strings are."""
    addresses = np.array([*buffers, 0], np.int64)

    def work(first: int, stop: int) -> None:
        kernels.fingerprint_strings(layout, index, addresses, _SEED, first, stop, words)

    runner.split(work, len(words), 3 * _ROW_CYCLES)


def _scatter(
    runner: Runner,
    codes: np.ndarray,
    groups: int,
    columns: np.ndarray,
    records: np.ndarray,
    order: np.ndarray,
) -> np.ndarray:
    """A stable counting sort, each thread with a stretch of the rows. Returns the groups' edges."""
    parts = max(min(runner.threads, len(codes) // max(2 * groups, 1 << 16)), 1)
    spans = list(itertools.pairwise(len(codes) * k // parts for k in range(parts + 1)))
    counts, cycles = np.zeros((parts, groups), np.int64), len(codes) / parts * _ROW_CYCLES
    runner.map(lambda k: kernels.count_codes(codes, *spans[k], counts[k]), range(parts), cycles)
    edges = np.concatenate([[0], np.cumsum(counts.sum(axis=0))])
    cursors = list(itertools.accumulate(counts[:-1], initial=edges[:-1].copy()))

    def work(k: int) -> None:
        target = records.ctypes.data, records.shape[1]
        kernels.scatter_rows(codes, *spans[k], cursors[k], columns, *target, order)

    runner.map(work, range(parts), 4 * cycles)
    return edges


def order_by_group(runner: Runner, codes: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each group in turn, in their own order, and the groups' edges."""
    order, nothing = np.empty(len(codes), np.int64), np.empty((0, 4), np.int64)
    return order, _scatter(runner, codes, groups, nothing, np.empty((0, 0), np.uint8), order)


def take_rows(data: Data, order: np.ndarray) -> Data:
    def take(array: np.ndarray) -> np.ndarray:
        return (
            array[..., : len(order), :]
            if array.strides[-2] == 0
            else np.take(array, order, axis=-2)
        )

    return data.map(lambda block: block.map(take)).replace(rows=len(order))


def _join_adjacent(blocks: list[Block]) -> list[Block]:
    """Columns that lie side by side in the records are packed faster as one block."""
    joined = blocks[:1]
    for block in blocks[1:]:
        left, right = joined[-1].values, block.values
        alike = (
            left.dtype == right.dtype
            and left.size == left.shape[-2] * left.shape[-1]
            and right.size == left.shape[-2] * right.shape[-1]
        )
        touching = left.ctypes.data + left.shape[-1] * left.itemsize == right.ctypes.data
        if alike and touching and right.dtype.kind == "f" and block.mask is joined[-1].mask is None:
            shape = (*left.shape[:-1], left.shape[-1] + right.shape[-1])
            joined[-1] = Block(
                np.lib.stride_tricks.as_strided(left, shape, (*left.strides[:-1], left.itemsize))
            )
        else:
            joined.append(block)
    return joined


def gather_groups(
    runner: Runner, data: Data, codes: np.ndarray, groups: int
) -> tuple[Data, np.ndarray]:
    """One copy of the columns, with each group's rows together, and the groups' edges.

    The cells of a row go side by side, so that moving it costs one cache miss.
    """
    arrays = [a for _, block in data.columns() for a in block[:2] if a is not None and a.size]
    if sum(array.size for array in arrays) > 256 * data.rows or not data.rows:
        order, edges = order_by_group(runner, codes, groups)
        return take_rows(data, order), edges
    columns, offsets, size = [], {}, 0
    for array in sorted(arrays, key=lambda array: -array.itemsize):
        offsets[id(array)] = size
        for *axes, column in np.ndindex(*array.shape[:-2], array.shape[-1]):
            cells = array[(*axes, slice(None), column)]
            columns.append([cells.ctypes.data, cells.strides[0], array.itemsize, size])
            size += array.itemsize
    check_memory(data.rows * size, "A copy of the rows in the order of their groups")
    records = np.empty((data.rows, -(-size // 8) * 8), np.uint8)
    edges = _scatter(runner, codes, groups, np.array(columns, np.int64), records, NO_INTS)

    def moved(array: np.ndarray) -> np.ndarray:
        if not array.size:
            return array
        start, shape = offsets[id(array)], (data.rows, *array.shape[:-2], array.shape[-1])
        cells = records[:, start : start + array.nbytes // data.rows].view(array.dtype)
        return np.moveaxis(cells.reshape(shape), 0, -2)

    data = data.map(lambda block: block.map(moved))
    return data.replace(regressors=_join_adjacent(data.regressors)), edges
