"""Dask arrays and chunked xarray: a part for each block of the batch and of the responses."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask import delayed

from ..._extras import require
from ..._inputs.containers.frames import library_of
from ..._inputs.formula.cubes import outline_of_cube, with_variables
from ..._inputs.formula.text.parts import OneSided
from ..._inputs.reading import is_formula
from ..parts import Call, Path, fit_part, to_accumulator
from ..pieces import ROW_AXIS, Piece, array_pieces, take_block
from . import tasks

_TRIAL_ROWS = 8
_FEWEST_ACCUMULATED = 64  # a block with fewer rows is smaller than its totals would be


class Blocks(NamedTuple):
    parts: np.ndarray  # delayed, with an axis for each of `dims`
    dims: list[Any]  # the labels of the axes that are cut into blocks
    chunks: dict[Any, tuple[int, ...]]
    trial: Any  # a small call in memory that has the same kind of result
    coords: Any
    rows: Any = None  # the frame that was fitted, if one was
    unknown_terms: bool = False  # the trial has none of a factor's
    # From a task that takes a call and its frame, to its delayed results on whole groups.
    map_groups: Callable[[Callable], list] | None = None


def _rebuild_array(template: Any, dims: tuple, name: Any, block: Any, slices: dict) -> Any:
    coords = template.isel(slices, missing_dims="ignore").coords
    return require("xarray", "xarray").DataArray(block, coords, dims, name)


def _cube_pieces(call: Call) -> tuple[dict[Any, Piece], list[Any]]:
    y = call.arguments.get("y", ())
    dim = call.arguments.get("dim")
    pieces: dict[Any, Piece] = {}
    if dim not in getattr(y, "dims", ()):
        raise ValueError(
            "With xarray input, y must be a DataArray, and dim= the dimension that holds the "
            "observations."
        )
    for path, value in call.leaves():
        if library_of(value) == "xarray":
            for name, array in getattr(value, "data_vars", {None: value}).items():
                rebuild = functools.partial(
                    _rebuild_array, array.coords.to_dataset().compute(), array.dims, array.name
                )
                pieces[(*path, name)] = Piece(array.data, array.dims, rebuild)
        elif path[0] in call.with_rows and np.ndim(value) == 1 and len(value) == y.sizes[dim]:
            pieces[path] = Piece(np.asanyarray(value), (dim,))
    return pieces, [other for other in y.dims if other != dim]


def _choose_chunks(
    pieces: list[Piece], dims: list[Any], rows: Any, accumulates: bool
) -> dict[Any, tuple[int, ...]]:
    """Those of the largest lazy array. Rows come together unless they can be accumulated."""
    sizes: dict[Any, int] = {}
    for piece in pieces:
        for dim, size in zip(piece.dims, piece.array.shape, strict=True):
            if np.isnan(size):
                raise ValueError(
                    "A Dask array has unknown chunk sizes; call compute_chunk_sizes() on it."
                )
            if dim in (*dims, rows) and size != sizes.setdefault(dim, size):
                if dim == rows or 1 not in (size, sizes[dim]):
                    raise ValueError(
                        f"The arrays disagree on the length of the {dim!r} axis: {sizes[dim]} and "
                        f"{size}."
                    )
                sizes[dim] = max(size, sizes[dim])
    chunks: dict[Any, tuple] = {dim: (size,) for dim, size in sizes.items()}
    for piece in sorted(
        (p for p in pieces if isinstance(p.array, da.Array)), key=lambda p: p.array.size
    ):
        array = piece.array
        if rows in piece.dims and len(along := array.chunks[piece.dims.index(rows)]) > 1:
            if not accumulates or max(along) < _FEWEST_ACCUMULATED:
                array = array.rechunk(tuple("auto" if dim in dims else -1 for dim in piece.dims))
        chunks |= {
            d: c for d, c in zip(piece.dims, array.chunks, strict=True) if sum(c) == sizes.get(d)
        }
    return chunks


def _cutter(piece: Piece, chunks: dict) -> Callable[[dict, dict], Any]:
    """A function from a block's numbers and slices to its values, delayed if they are lazy."""
    if not isinstance(piece.array, da.Array):
        return lambda _, slices: take_block(piece, slices)
    cut = [
        d if sum(chunks.get(d, [-1])) == n else None
        for d, n in zip(piece.dims, piece.array.shape, strict=True)
    ]
    grid = piece.array.rechunk(tuple(chunks.get(d, -1) for d in cut)).to_delayed()
    return lambda numbers, _: grid[tuple(numbers.get(d, 0) for d in cut)]


class _Assembler:
    """Puts a block's values back into the call. Dask does not look inside it."""

    def __init__(self, call: Call, pieces: dict[Any, Piece]) -> None:
        self.call = call.replace({path[:2]: None for path in pieces})
        self.rebuilds = {path: piece.rebuild for path, piece in pieces.items()}

    def __call__(self, slices: dict, *blocks: Any) -> Call:
        leaves: dict[Path, Any] = {}
        for (path, rebuild), block in zip(self.rebuilds.items(), blocks, strict=True):
            value = block if rebuild is None else rebuild(block, slices)
            if path[2:] not in ((), (None,)):  # one variable of a Dataset
                value = leaves.get(path[:2], value.coords.to_dataset()).assign({path[2]: value})
            leaves[path[:2]] = value
        return self.call.replace(leaves)


def _trial(pieces: dict[Any, Piece], slices: dict[Any, slice]) -> list[Any]:
    blocks = [take_block(piece, slices) for piece in pieces.values()]
    return [np.zeros(b.shape, b.dtype) if isinstance(b, da.Array) else b for b in blocks]


def _run(assemble: _Assembler, then: Callable, slices: dict, *blocks: Any) -> Any:
    return then(assemble(slices, *blocks))


def _parsed(call: Call) -> Call:
    """With only the variables that its formula uses."""
    dataset = with_variables(call.arguments["y"])
    coding, used = call.parse(outline_of_cube(dataset))
    kept = dataset[[name for name in dataset.data_vars if name in used]]
    return call.replace({(call.design, None): coding, ("y", None): kept})


def _delayed_parts(
    call: Call, pieces: dict[Any, Piece], chunks: dict, dims: list[Any], rows: Any
) -> np.ndarray:
    """A task for each block of fits. If its rows are in several blocks, those are accumulated."""
    cutters = [_cutter(piece, chunks) for piece in pieces.values()]
    edges = {dim: np.cumsum([0, *sizes]).tolist() for dim, sizes in chunks.items()}
    assemble = delayed(_Assembler(call, pieces), traverse=False)

    def task(then: Callable, numbers: dict) -> Any:
        slices = {dim: slice(*edges[dim][k : k + 2]) for dim, k in numbers.items()}
        return delayed(_run)(assemble, then, slices, *(cut(numbers, slices) for cut in cutters))

    parts = np.empty([len(chunks[dim]) for dim in dims], object)
    for index in itertools.product(*map(range, parts.shape)):
        numbers = dict(zip(dims, index, strict=True))
        positions = {dim: np.arange(*edges[dim][k : k + 2]) for dim, k in numbers.items()}
        if len(chunks[rows]) == 1:
            fit = functools.partial(fit_part, positions=positions)
            parts[index] = task(fit, numbers | {rows: 0})
        else:
            totals = [task(to_accumulator, numbers | {rows: k}) for k in range(len(chunks[rows]))]
            parts[index] = tasks.merge_and_fit(call, totals, positions)
    return parts


def split_arrays(call: Call) -> Blocks:
    has_formula = (
        is_formula(call.arguments[call.design]) and library_of(call.arguments.get("y")) == "xarray"
    )
    call = _parsed(call) if has_formula else call
    is_cube = any(library_of(value) == "xarray" for _, value in call.leaves())
    pieces, dims = _cube_pieces(call) if is_cube else array_pieces(call)
    dims = dims[:-1] if call.spec.joint else dims
    rows = call.arguments["dim"] if is_cube else ROW_AXIS
    chunks = _choose_chunks(list(pieces.values()), dims, rows, call.accumulates)
    parts = _delayed_parts(call, pieces, chunks, dims, rows)

    needs_all_rows = (
        has_formula
        or any(name in call.arguments for name in call.spec.with_role("pairs"))
        or isinstance(call.arguments[call.design], OneSided)
    )
    corner = dict.fromkeys(dims, slice(2)) | {rows: slice(None if needs_all_rows else _TRIAL_ROWS)}
    trial = _Assembler(call, pieces)(corner, *_trial(pieces, corner))
    y = call.arguments["y"]
    coords = {name: c for name, c in y.coords.items() if rows not in c.dims} if is_cube else {}
    return Blocks(parts, dims, chunks, trial, coords)
