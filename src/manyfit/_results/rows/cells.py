"""A few new rows, read as Python's own values, since a frame costs more than their predictions.

This takes only plain cells: finite numbers, and text or integers that are known levels. For any
other it raises `NotPlain`, and the rows are read as a frame, which knows every spelling.
"""

import math
from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._engine.runner import Runner
from ..._inputs.containers import frames
from ..._inputs.containers.arrays import WHOLE_FLOATS
from ..._inputs.formula import expressions
from ..._inputs.formula.coding import FormulaCoding, as_frame
from ..._inputs.formula.columns import column_blocks, offset_of
from ..._inputs.formula.evaluation.frame_columns import FrameColumns
from ..._inputs.formula.factors import Evaluated, Factor
from ..._inputs.formula.layout import Layout

MOST_ROWS = 64
_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})
_LABELS = frozenset({str, int, np.str_, np.int64, np.int32})


class NotPlain(Exception):
    """These rows need to be read as a frame."""


def _count_rows(table: Any) -> int:
    """0 for a table of another kind."""
    if type(table) is not dict:
        is_frame = type(table).__name__ == "DataFrame"
        return len(table) if is_frame and frames.library_of(table) in frames.LIBRARIES else 0
    if all(map(np.isscalar, table.values())):
        return 1
    lengths = {len(column) if type(column) is list else 0 for column in table.values()}
    return lengths.pop() if len(lengths) == 1 else 0


class Cells:
    """A dict of values or of lists, or a small frame."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.rows = _count_rows(table)
        if not 0 < self.rows <= MOST_ROWS:
            raise NotPlain

    def _of(self, name: str, kinds: frozenset) -> list:
        if name not in self.table:
            raise NotPlain
        column = self.table[name]
        if type(self.table) is not dict:
            column = column.to_list() if hasattr(column, "to_list") else [None]
        cells = column if type(column) is list else [column]
        if not kinds.issuperset(map(type, cells)):
            raise NotPlain
        return cells

    def numbers(self, name: str) -> np.ndarray:
        cells = self._of(name, _NUMBERS)
        if not all(
            abs(cell) < (WHOLE_FLOATS if type(cell) is not float else math.inf) for cell in cells
        ):
            raise NotPlain
        return np.array(cells, np.float64)

    def labels(self, name: str) -> list:
        return self._of(name, _LABELS)


def places_of(labels: Any, known: dict) -> np.ndarray:
    try:
        return np.array([known[label] for label in labels])
    except KeyError:
        raise NotPlain from None


class _CellColumns(FrameColumns):
    """For computed terms. Its `frame` is a `Cells`."""

    def series(self, name: str) -> Any:
        return frames.get_column(as_frame(self.frame.table), name, "The formula")

    def block(self, name: str) -> Block:
        return Block(self.frame.numbers(name))

    def is_text(self, name: str) -> bool:
        return False


def _label_column(factor: Factor) -> str | None:
    """The column that a factor has its levels from, if it takes them as they are."""
    if (name := factor.bare_column()) is not None:
        return name
    tree = factor.tree()
    return expressions.column_name(tree.args[0]) if expressions.called(tree) == "C" else None


class CellReader:
    """Makes a formula's columns from `Cells`."""

    def __init__(self, coding: FormulaCoding) -> None:
        """Raises `NotPlain` if the formula needs other rows, or the rows' groups."""
        needs_groups = coding.grouped or coding.periods or coding.random
        needs_rows = coding.calls("lag") or any(f.digest is not None for f in coding.factors)
        is_special = coding.settled or coding.reader or coding.second or coding.columns is None
        if needs_groups or needs_rows or is_special:
            raise NotPlain
        self._coding = coding
        self._needed = sorted({*(k for term in coding.terms for k in term), *coding.offsets})
        self._levels: dict[int, tuple[str, dict]] = {}
        for k in self._needed:
            factor = coding.factors[k]
            if factor.levels is None:
                continue
            name = _label_column(factor)
            if name is None or factor.levels.dtype.kind not in "iuUO":
                raise NotPlain
            self._levels[k] = name, {level: j for j, level in enumerate(factor.levels.tolist())}

    def read(self, runner: Runner, cells: Cells) -> tuple[list[Block], Block | None]:
        """The regressors, and the offset."""
        coding = self._coding
        evaluators = None
        evaluated = {}
        for k in self._needed:
            factor = coding.factors[k]
            if k in self._levels:
                name, known = self._levels[k]
                evaluated[k] = Evaluated([], places_of(cells.labels(name), known))
            elif factor.is_column:
                evaluated[k] = Evaluated([Block(cells.numbers(factor.text))])
            else:
                for name in factor.columns:
                    cells.numbers(name)
                evaluators = evaluators or self._evaluators(runner, cells)
                with np.errstate(all="ignore"):
                    evaluated[k] = factor.evaluate(evaluators[k], False)
        assert coding.columns is not None
        blocks = column_blocks(coding.factors, coding.columns, evaluated, cells.rows)
        return blocks, offset_of([evaluated[k] for k in coding.offsets])

    def _evaluators(self, runner: Runner, cells: Cells) -> list:
        source: Any = None
        owners = np.zeros(cells.rows, np.int64)
        layout = Layout(
            runner, source, cells.rows, lambda *_: None, "groups", lambda *_: owners, False
        )
        return self._coding.evaluators(_CellColumns(cells, self._coding.time_unit), layout)
