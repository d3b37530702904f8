"""The arrays among a call's arguments, with names for their axes, to be cut into blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._inputs.containers.frames import is_tabular, library_of
from .._inputs.containers.labels import position_labels
from .._inputs.containers.sparse import is_sparse
from .parts import Call, Path

ROW_AXIS = "row"


class Piece(NamedTuple):
    array: Any
    dims: tuple
    rebuild: Callable | None = None  # a DataArray from its values and slices, in a task


def array_pieces(call: Call) -> tuple[dict[Path, Piece], list[Any]]:
    """Each array among the arguments with its axes named, and the names of those of the fits.

    An axis that is never cut into blocks is named None.
    """
    leaves = dict(call.leaves())
    designs = {path: value for path, value in leaves.items() if path[0] == call.design}
    after = int(call.design == "X" and max(map(np.ndim, designs.values())) > 1)
    count = max(max(map(np.ndim, designs.values())) - 1 - after, 0)
    batch = [label.name for label in position_labels("fit", "batch", 0, count)]
    extra = max(np.ndim(leaves.get(("y", None), ())) - count - 1, 0)
    responses = [label.name for label in position_labels("response", "response", 0, extra)]
    is_keyed = any(call.arguments.get(name) is not None for name in ("by", "window"))
    keyed = [None] if is_keyed else []
    pieces = {}
    for (name, inner), value in leaves.items():
        if isinstance(value, str) or not (ndim := np.ndim(value)):
            continue
        if name in call.spec.with_role("regressors", "columns", "slopes", "equation"):
            several = ndim > 1 and np.shape(value)[-1] != np.shape(leaves["y", None])[count]
            dims = [*batch, ROW_AXIS, *[None] * (several or ndim > count + 1)][-ndim:]
        elif name == call.design:
            dims = [*batch, ROW_AXIS, *[None] * after][-ndim:]
        elif name in call.with_rows and inner == "coords":
            dims = [ROW_AXIS, None]
        elif name in call.with_rows:
            dims = [ROW_AXIS] if ndim == 1 else [*batch, ROW_AXIS, *responses]
        elif name in call.spec.with_role("pairs"):
            dims = [*batch, None, None][-ndim:]
        elif name in call.per_fit and not isinstance(value, list | tuple):
            dims = [*batch, *keyed, *responses, *[None] * call.per_fit[name]][-ndim:]
            value = np.asarray(value)
        else:
            continue
        if not (is_tabular(value) or library_of(value) == "dask" or is_sparse(value)):
            value = np.asanyarray(value)
        pieces[name, inner] = Piece(value, tuple([*dims, *[None] * ndim][:ndim]))
    return pieces, batch + responses


def _part_of(array: Any, index: tuple) -> Any:
    """A view of a whole array that knows more than its values, such as their degrees of freedom,
    leaves that array to make its `part`.
    """
    owner = array
    while isinstance(owner, np.ndarray) and not hasattr(owner, "part"):
        owner = owner.base
    if isinstance(owner, np.ndarray) and np.array_equal(owner, array.ravel(), equal_nan=True):
        return owner.part(array.shape, index)  # type: ignore[attr-defined]
    return array[index]


def take_block(piece: Piece, slices: dict[Any, slice]) -> Any:
    index = [
        slices.get(d, slice(None)) if n != 1 else slice(None)
        for d, n in zip(piece.dims, piece.array.shape, strict=True)
    ]
    if not is_tabular(piece.array):
        return _part_of(piece.array, tuple(index))
    return getattr(piece.array, "iloc", piece.array)[index[0]]
