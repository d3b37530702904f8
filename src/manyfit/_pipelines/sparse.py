"""A call with sparse responses: a part for each block of them, which alone is made dense."""

import math
import threading
from typing import Any

import numpy as np

from .._engine.machine import check_memory
from .._engine.runner import Runner
from .._inputs.containers.sparse import SparseColumns, is_sparse
from .._inputs.formula.text.parts import OneSided
from .._inputs.repeated import RepeatedDesign
from .._jit.lanes import WIDTH
from .._results.combine import concat
from .._results.finish import in_part
from .._results.fit import Fit
from .assembly import assemble_parts
from .parts import Call, Part, Path, fit_part
from .pieces import ROW_AXIS, Piece, array_pieces, take_block

_BLOCK_BYTES = 1 << 23
_DENSE_BYTES = 1 << 24  # of all the blocks that are being fitted at once
_MOST_FITS = 1 << 14  # of a block, so that a call of short fits has enough of them to share out
_FEWEST_FITS = 2 * WIDTH  # which is enough to share a design


def _check_rows(call: Call, pieces: dict[Path, Piece], rows: int) -> None:
    """Here, since a block no longer shows that y is the wrong way round."""
    design = call.arguments[call.design]
    if (piece := pieces.get((call.design, None))) is not None:
        expected = piece.array.shape[piece.dims.index(ROW_AXIS)]
    else:
        expected = getattr(getattr(design, "frame", None), "shape", [rows])[0]
    if expected != rows:
        advice = "; did you mean y.T?" if expected in call.arguments["y"].shape else "."
        raise ValueError(f"y has {rows} rows but {call.design} has {expected}{advice}")


class _Blocks:
    """The arguments that differ along y's axis of fits, a block at a time."""

    def __init__(self, call: Call) -> None:
        pieces, _ = array_pieces(call)
        y = pieces["y", None]
        if y.array.ndim != 2 or ROW_AXIS not in y.dims:
            raise ValueError(
                f"y is sparse, of shape {y.array.shape}. It must be (rows, responses), or (fits, "
                "rows) beside a stack of designs with one batch axis."
            )
        axis = 1 - y.dims.index(ROW_AXIS)
        rows = y.array.shape[1 - axis]
        _check_rows(call, pieces, rows)
        if isinstance(design := call.arguments[call.design], OneSided):
            call = call.replace({(call.design, None): RepeatedDesign(design.formula, design.frame)})
        self.dim = y.dims[axis]
        self.count = y.array.shape[axis]
        self._call = call
        self._pieces: dict[Path, Piece] = {}
        self._readers: dict[Path, SparseColumns] = {}
        for path, piece in pieces.items():
            if self.dim in piece.dims:
                self._add(path, piece, y.array.shape)
        cell_bytes = sum(own.dtype.itemsize for own in self._readers.values())
        if "offset(" in str(getattr(design, "formula", "")) and "offset" not in call.spec.arguments:
            cell_bytes += 16  # it is subtracted from the responses, through two copies as floats
        self.bytes_each = rows * cell_bytes

    def _add(self, path: Path, piece: Piece, shape: tuple) -> None:
        name = path[0]
        array = piece.array
        size = array.shape[piece.dims.index(self.dim)]
        if is_sparse(array) and array.shape == shape:
            matrix = array if piece.dims[1] == self.dim else array.T
            self._readers[path] = SparseColumns(matrix, name)
        if size == self.count:
            self._pieces[path] = piece
        elif array.ndim == 1 and name in self._call.spec.with_role("grid"):
            # As an array, it would be one value for each fit of a block that is just as long.
            self._call = self._call.replace({path: array.tolist()})
        elif size != 1:
            raise ValueError(f"{name} has shape {array.shape}, which does not suit y's, {shape}.")

    def _cut(self, path: Path, block: slice) -> Any:
        piece = self._pieces[path]
        if path not in self._readers:
            return take_block(piece, {self.dim: block})
        dense = self._readers[path].read(block)
        return dense if piece.dims[1] == self.dim else dense.T

    def call(self, block: slice) -> Call:
        return self._call.replace({path: self._cut(path, block) for path in self._pieces})


def _fit_whole(call: Call) -> Fit:
    """For a y that is all of one problem."""
    y = call.arguments["y"]
    check_memory(y.dtype.itemsize * math.prod(y.shape), "The responses of this one fit")
    return call.estimator(**call.arguments | {"y": y.toarray()})


def _result_bytes(fit: Fit) -> int:
    tables = fit._statistics.tables
    return sum(getattr(own, "nbytes", 0) for own in [*tables.results, *tables.outputs.values()])


def _share_memory(first: Fit, fit: Fit) -> None:
    """What each block remembers of the rows, such as their clusters, is then held once."""
    memory = fit._statistics.description.memory
    for name, known in first._statistics.description.memory.items():
        if isinstance(known, np.ndarray) and np.array_equal(known, memory.get(name, ())):
            memory[name] = known


def _joined(parts: list[Part], dim: str, threads: int | None) -> Fit:
    """With the call's one warning, unless it is itself a part of a lazy call."""
    labels = parts[0].fit._statistics.description.labels
    axis = next(label.axes()[0] for label in labels if label.name == dim and label.role != "group")
    if in_part.get():
        return concat([part.fit for part in parts], axis)
    whole = assemble_parts(parts, (len(parts),), [axis], shuffled=False)._statistics
    return Fit(whole.tables, whole.description, threads)


def fit_sparse(call: Call) -> Fit:
    """The blocks do not depend on the threads. As many are fitted at once as memory allows, and
    they share out any threads that are left.
    """
    if call.spec.joint or call.arguments["y"].ndim == 1:
        return _fit_whole(call)
    blocks = _Blocks(call)
    step = min(_BLOCK_BYTES // max(blocks.bytes_each, 1), _MOST_FITS)
    step = max(step // _FEWEST_FITS, 1) * _FEWEST_FITS
    firsts = range(0, max(blocks.count, 1), step)
    runner = Runner(call.arguments.get("threads"), call.arguments.get("progress"))
    room = _DENSE_BYTES // max(step * blocks.bytes_each, 1)
    at_once = max(min(room, runner.threads, len(firsts)), 1)
    lock = threading.Lock()
    fitted: list[Fit] = []

    def fit_block(first: int) -> Part:
        own = blocks.call(slice(first, first + step))
        own.arguments["threads"] = runner.threads // at_once
        part = fit_part(own, {})
        with lock:
            if not fitted:
                size = _result_bytes(part.fit) * len(firsts)
                check_memory(size, f"The results of {blocks.count:,} responses")
                fitted.append(part.fit)
        _share_memory(fitted[0], part.fit)
        return part

    parts = runner.with_threads(at_once).map(fit_block, firsts)
    return _joined(parts, blocks.dim, runner.asked)
