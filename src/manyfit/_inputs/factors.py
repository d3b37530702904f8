"""A formula's factors: what each has learnt from the data, and the columns that it makes."""

import ast
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._engine.data import Block
from .._engine.machine import check_memory
from .._engine.runner import Runner
from . import expressions
from .columns import match_keys
from .expressions import Categories, Columns, Evaluator
from .keys import as_key_column, find_groups, key_array, plain_keys, take
from .source import block_digest


class Contrast(NamedTuple):
    names: list[str]
    matrix: np.ndarray  # levels × columns


class Evaluated(NamedTuple):
    """Numeric columns, or each row's level: the number of levels if null, and -1 if unseen."""

    blocks: list[Block]
    codes: np.ndarray | None = None


def _level_name(level: Any) -> Any:
    """Whole floats are named as integers, since one library's integers are another's floats."""
    if isinstance(level, np.datetime64):
        return str(np.datetime_as_string(level, "auto"))
    level = level.item() if isinstance(level, np.generic) else level
    return int(level) if isinstance(level, float) and level.is_integer() else level


def _contrast(text: str, contrasts: Any, levels: list, reduced: bool) -> Contrast:
    registry = expressions.functions()["contr"]
    contrasts = registry.treatment if contrasts is None else contrasts
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    if not hasattr(contrasts, "get_coding_matrix"):
        contrasts = registry.custom(contrasts)
    if len(levels) <= reduced:
        return Contrast([], np.empty((len(levels), 0)))
    check_memory(8 * len(levels) ** 2, f"Coding the {len(levels):,} levels of {text}")
    matrix = contrasts.get_coding_matrix(levels, reduced)
    form = contrasts.get_factor_format(levels, reduced)
    return Contrast(
        [form.format(name=text, field=field) for field in matrix.columns], matrix.to_numpy(float)
    )


@dataclasses.dataclass
class Factor:
    text: str
    is_column: bool
    columns: list[str] = dataclasses.field(default_factory=list)  # the bare names that are columns
    states: list[dict] = dataclasses.field(default_factory=list)  # of its learned transforms
    names: list[str] | None = None  # of its numeric columns; None until it is first evaluated
    spans_intercept: bool = False
    levels: np.ndarray | None = None
    contrasts: list[Contrast] = dataclasses.field(default_factory=list)  # full, then reduced
    digest: int | None = None  # of its values, if one row's depends on the others

    def tree(self) -> Any:
        return None if self.is_column else expressions.parse(self.text, self.columns.__contains__)

    def column_names(self, reduced: bool) -> list[str]:
        return (
            self.contrasts[reduced].names
            if self.levels is not None
            else (self.names or [])[reduced:]
        )

    def column(self, evaluated: Evaluated, reduced: bool, k: int) -> Block:
        if evaluated.codes is None:
            return evaluated.blocks[k + reduced]
        return Block(np.append(self.contrasts[reduced].matrix[:, k], np.nan)[evaluated.codes])

    def value(self, evaluator: Evaluator) -> Any:
        if self.is_column:
            series = evaluator.series(self.text)
            categorical = (
                expressions.is_text(series) if self.names is None else self.levels is not None
            )
            return Categories(series) if categorical else evaluator.block(self.text)
        tree = self.tree()
        if self.text.startswith("Q(") and (name := expressions.column_name(tree)) is not None:
            return dataclasses.replace(self, text=name, is_column=True).value(evaluator)
        try:
            return evaluator.evaluate(tree, self.states)
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"The formula's term {self.text} cannot be evaluated: {error}. In a formula, "
                "numbers, booleans and dates are float64 arrays; for more, compute a column first."
            ) from error

    def _check_rowwise(self, evaluator: Evaluator, value: Any) -> None:
        """A term such as I(x - x.mean()) would mean something else on other rows."""
        if isinstance(value, Categories):
            return
        values = (
            value.floats()
            if isinstance(value, Block)
            else np.asarray(value[0] if isinstance(value, Columns) else value, float)
        )
        digest = block_digest(Block(np.atleast_1d(values)))
        if self.digest not in (None, digest):
            raise ValueError(
                f"The formula's term {self.text} depends on all the rows, so it has no meaning on "
                "other rows. Use center(x) or scale(x), or compute a column first."
            )
        calls = set(map(expressions.called, ast.walk(self.tree())))
        if self.digest is not None or calls & {"lag", "Q"} or len(evaluator.frame) < 2:
            return
        half = len(evaluator.frame) // 2
        if not all(
            self._same_alone(evaluator, slice(k, k + min(half, 8)), values) for k in (0, half)
        ):
            self.digest = digest

    def _same_alone(self, evaluator: Evaluator, rows: slice, values: np.ndarray) -> bool:
        try:
            few = evaluator.on(rows).evaluate(self.tree(), self.states)
        except Exception:  # it needs more rows than these
            return False
        few = few[0] if isinstance(few, Columns) else few
        return np.allclose(few, values[rows] if values.ndim else values, 1e-9, 0, equal_nan=True)

    def _learn_levels(self, runner: Runner, value: Categories) -> np.ndarray | None:
        """Returns the rows' codes, if finding the levels gave them."""
        codes = None
        if value.levels is None:
            groups = find_groups(runner, [value.column])
            levels, null = key_array(take(value.column, groups.rows))
            self.levels, codes = levels if null is None else levels[:-1], groups.codes()
        else:
            self.levels = plain_keys(as_key_column(list(value.levels), f"levels in {self.text}"))
        names = [_level_name(level) for level in self.levels]
        try:
            self.contrasts = [
                _contrast(self.text, value.contrasts, names, r) for r in (False, True)
            ]
        except ValueError as error:
            raise ValueError(f"The formula's term {self.text} cannot be coded: {error}") from None
        self.names, self.spans_intercept = [], True
        return codes

    def evaluate(self, runner: Runner, evaluator: Evaluator) -> Evaluated:
        value = self.value(evaluator)
        if not self.is_column and (self.names is None or self.digest is not None):
            self._check_rowwise(evaluator, value)
        if isinstance(value, Categories):
            codes = self._learn_levels(runner, value) if self.names is None else None
            if codes is None:
                assert self.levels is not None
                known = np.ma.concatenate([self.levels, np.ma.masked_all(1, self.levels.dtype)])
                codes = match_keys(runner, [known], [value.column], [self.text])
            return Evaluated([], codes)
        if isinstance(value, Columns):
            self.names = [f"{self.text}[{field}]" for field in value.fields]
            self.spans_intercept = value.spans_intercept
            return Evaluated([Block(column) for column in value.values.T])
        self.names = [self.text]
        if not isinstance(value, Block):
            value = Block(np.broadcast_to(np.asarray(value, np.float64), len(evaluator.frame)))
        return Evaluated([value])
