"""A few rows for a formula's fits, in a time that does not depend on the number of groups."""

from typing import Any

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.runner import Runner
from ..._inputs.containers.shapes import Shapes
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.keys.groups import key_array
from ..description import Description
from ..selection import along_keyed_axis
from .cells import CellReader, Cells, NotPlain, places_of


def _positions_by_key(description: Description) -> dict:
    """For keys of text or integers. A null one is left out."""
    columns = [key_array(along_keyed_axis(description, k)) for k in description.varying("group")]
    if any(values.dtype.kind not in "iuUO" for values, _ in columns):
        raise NotPlain
    cells = [
        np.ma.array(values, mask=False if null is None else null).tolist()
        for values, null in columns
    ]
    known = {key: k for k, key in enumerate(zip(*cells, strict=True))}
    if len(known) < description.shape[0]:  # some occur twice, which the long way reports
        raise NotPlain
    return known


class Server:
    """For fits of one response each, whose rows need only a formula's columns and their keys."""

    def __init__(self, description: Description) -> None:
        """Raises `NotPlain` for any others."""
        self._keys = description.used.get("by") or []
        groups = description.varying("group")
        is_plain = (
            isinstance(description.coding, FormulaCoding)
            and description.inputs is None
            and len(description.shape) == bool(groups)
            and not description.response_axes
            and description.row_order is None
            and description.used.keys() <= {"by", "weights"}
            and not any(description.memory.get("dates", {}).values())
            and description.memory.get("keys", []) == [True] * len(groups)
            and self._keys == [label.name for label in groups]
        )
        if not is_plain:
            raise NotPlain
        assert isinstance(description.coding, FormulaCoding)
        self._intercept = description.intercept
        self._reader = CellReader(description.coding)
        self._description = description
        self._known: dict | None = None

    def read(self, runner: Runner, X: Any) -> tuple[Data, Shapes, Block | None, np.ndarray | None]:
        """The fields of `NewRows` that hold the rows."""
        cells = Cells(X)
        positions = None
        if self._keys:
            keys = zip(*map(cells.labels, self._keys), strict=True)
            self._known = self._known or _positions_by_key(self._description)
            positions = places_of(keys, self._known)
        blocks, offset = self._reader.read(runner, cells)
        design = np.concatenate([np.empty((cells.rows, 0)), *map(Block.floats, blocks)], axis=1)
        if not np.isfinite(design).all():
            raise NotPlain
        data = Data(
            [Block(design)], Block(np.zeros((cells.rows, 1))), (), cells.rows, self._intercept
        )
        offset = offset and Block(offset.floats().reshape(-1, 1))
        return data, Shapes((), cells.rows, ()), offset, positions
