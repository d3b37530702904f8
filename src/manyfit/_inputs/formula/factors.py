"""A formula's factors: what each has learnt from the data, and the columns that it makes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..containers import frames
from ..keys.columns import match_keys
from ..keys.groups import Groups, as_key_column, find_groups, key_array, plain_keys, take
from . import expressions, rounding
from .arguments import check_levels
from .evaluation.evaluator import Evaluator
from .evaluation.frame_columns import FrameColumns
from .expressions import Categories
from .numerals import refuse_numerals
from .rounding import Value

_MOST_AWAITED = 100  # declared levels that a stream's first rows may lack


class Contrast(NamedTuple):
    names: list[str]
    matrix: np.ndarray  # levels × columns


class Evaluated(NamedTuple):
    """Numeric columns, or each row's level: the number of levels if null, and -1 if unseen."""

    blocks: list[Block]
    codes: np.ndarray | None = None
    noise: tuple[float, float] | None = None  # its `rounding.bounds`, if it was computed
    slopes: np.ndarray | None = None  # as `Value.slopes`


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
        if not isinstance(contrasts, dict) and np.ndim(contrasts) != 2:
            raise ValueError("after the column come its contrasts, such as contr.sum or a matrix")
        contrasts = registry.custom(contrasts)
    if len(levels) <= int(reduced):  # no column is left
        return Contrast([], np.empty((len(levels), 0)))
    check_memory(8 * len(levels) ** 2, f"Coding the {len(levels):,} levels of {text}")
    matrix = contrasts.get_coding_matrix(levels, reduced)
    form = contrasts.get_factor_format(levels, reduced)
    return Contrast(
        [form.format(name=text, field=field) for field in matrix.columns], matrix.to_numpy(float)
    )


def _as_labels(column: Any) -> Any:
    """Python objects that mix numbers with text, as a spreadsheet's may, all become text."""
    if isinstance(column, np.ndarray):
        return column
    if getattr(column.to_native(), "dtype", None) != np.dtype(object):
        return column
    values, null = key_array(column)
    kinds = set(map(type, values if null is None else values[~null])) if values.dtype == "O" else ()
    if str not in kinds or len(kinds) == 1:
        return column
    return np.ma.array(values.astype(str), mask=False if null is None else null)


def find_levels(runner: Runner, column: Any) -> tuple[np.ndarray, Groups]:
    groups = find_groups(runner, [column])
    levels, null = key_array(take(column, groups.rows))
    return levels if null is None else levels[:-1], groups


def _declared(column: Any) -> list | None:
    """A dtype's own levels, unless so many are unused that their columns would swamp the rest."""
    if isinstance(column, np.ndarray) or (levels := frames.declared_levels(column)) is None:
        return None
    return levels if len(levels) <= column.n_unique() + _MOST_AWAITED else None


def _check_text(name: str, series: Any, levels: np.ndarray, groups: Groups) -> None:
    """Categories that the caller has declared are labels, whatever they look like."""
    if series.dtype not in (frames.narwhals().Categorical, frames.narwhals().Enum):
        refuse_numerals(name, levels.tolist(), lambda: np.bincount(groups.codes())[: len(levels)])


def _changed_state(change: Any, parts: tuple[dict, ...]) -> dict:
    """Only a part in which some group was made constant has "constants". Others get NaN."""
    state: dict[str, Any] = {}
    for name in {name for part in parts for name in part} - {"grouped"}:
        tables = [part.get(name, np.full(len(part["noise"]), np.nan)) for part in parts]
        state[name] = change(tables)
    return state | {"grouped": True}


@functools.lru_cache(256)
def _parsed(text: str, columns: tuple[str, ...]) -> Any:
    """Parsing is slower than evaluating a few rows. The tree is shared, and must not change."""
    return expressions.parse(text, columns.__contains__)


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
    digest: np.ndarray | None = None  # of each group's rows, if one row's value depends on others
    reads_order: bool = False  # and perhaps on their order
    awaits_levels: bool = False  # it has all that its dtype declares, since more rows are to come
    orders: dict[str, list] = dataclasses.field(default_factory=dict)  # of labels, for < and >

    def tree(self) -> Any:
        return None if self.is_column else _parsed(self.text, tuple(self.columns))

    def columns_read(self) -> list[str]:
        return [self.text] if self.is_column else self.columns

    def column_names(self, reduced: bool) -> list[str]:
        """It is `reduced` where it loses a column to an intercept, or to an earlier term."""
        if self.levels is not None:
            return self.contrasts[reduced].names
        names = self.names or []
        return names[1:] if reduced else names

    def column(self, evaluated: Evaluated, reduced: bool, k: int) -> Block:
        if evaluated.codes is None:
            return evaluated.blocks[k + 1 if reduced else k]
        by_level = np.append(self.contrasts[reduced].matrix[:, k], np.nan)  # then null or unseen
        return Block(by_level[evaluated.codes])

    def bare_column(self) -> str | None:
        """Its column's name, if it is no more than that."""
        if self.is_column:
            return self.text
        return expressions.column_name(self.tree()) if self.text.startswith("Q(") else None

    def refuse_contrasts(self) -> None:
        """For a response, whose levels are not coded."""
        tree = self.tree()
        if expressions.called(tree) != "C":
            return
        if len(tree.args) > 1 or any(keyword.arg == "contrasts" for keyword in tree.keywords):
            raise ValueError(
                f"The response {self.text} takes no contrasts. To choose its base, list that level "
                "first in levels=."
            )

    def check_numerals(self, runner: Runner, table: FrameColumns) -> None:
        """Raise if it fails because a column of numbers is text."""
        for name in self.columns_read():
            if expressions.is_text(series := table.series(name)):
                _check_text(name, series, *find_levels(runner, _as_labels(series)))

    def value(self, evaluator: Evaluator) -> Any:
        table = evaluator.table
        if (name := self.bare_column()) is not None:
            categorical = table.is_text(name) if self.names is None else self.levels is not None
            return Categories(table.series(name)) if categorical else table.block(name)
        try:
            return evaluator.evaluate(self.tree())
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, TypeError | ValueError) and "lag" not in str(error):
                self.check_numerals(evaluator.layout.runner, table)
            reason = str(error).rstrip(".")
            message = f"The formula's term {self.text} cannot be evaluated: {reason}."
            if isinstance(error, TypeError | AttributeError):
                message += (
                    " In a formula, numbers, booleans and dates are float64 arrays; for more, "
                    "compute a column first."
                )
            raise ValueError(message) from error

    def _check_same_rows(self, evaluator: Evaluator) -> None:
        """A term such as I(x - x.mean()) would mean something else on other rows."""
        self.reads_order = evaluator.reads_order
        groups = evaluator.find_groups()
        columns = [evaluator.table.value(name).values for name in self.columns]
        digest = groups.checksums([c for c in columns if c.dtype == float], self.reads_order)
        if self.digest is None:
            self.digest = digest
            return
        digest = digest[: len(self.digest)]
        if ((digest != self.digest) & (digest != 0)).any():  # a group with no rows has 0
            raise ValueError(
                f"The formula's term {self.text} depends on all the rows, so it has no meaning on "
                "other rows. Use center(x) or scale(x), or compute a column first."
            )

    def _learn_levels(self, runner: Runner, value: Categories, column: Any) -> np.ndarray | None:
        """Returns the rows' codes, if finding the levels gave them."""
        codes = None
        declared = _declared(column) if self.awaits_levels else None
        self.awaits_levels = bool(declared and value.levels is None and value.contrasts is None)
        if self.awaits_levels:
            value = value._replace(levels=declared)
        if value.levels is None:
            levels, groups = find_levels(runner, column)
            if (name := self.bare_column()) is not None:
                _check_text(name, value.column, levels, groups)
            self.levels = levels
            codes = groups.codes()
        else:
            listed = check_levels(value.levels, self.text)
            self.levels = plain_keys(as_key_column(listed, f"levels in {self.text}"))
        self.contrasts = self._code(self.levels, value.contrasts)
        self.names = []
        self.spans_intercept = True
        return codes

    def _code(self, levels: np.ndarray, contrasts: Any) -> list[Contrast]:
        names = [_level_name(level) for level in levels]
        try:
            return [_contrast(self.text, contrasts, names, reduced) for reduced in (False, True)]
        except ValueError as error:
            raise ValueError(f"The formula's term {self.text} cannot be coded: {error}") from None

    def narrowed(self, seen: np.ndarray) -> "Factor":
        """With only the awaited levels that have come."""
        assert self.levels is not None
        levels = self.levels[seen]
        return dataclasses.replace(
            self, levels=levels, contrasts=self._code(levels, None), awaits_levels=False
        )

    def evaluate(self, evaluator: Evaluator, in_product: bool) -> Evaluated:
        layout = evaluator.layout
        value = self.value(evaluator)
        if evaluator.reads_all_rows:
            self._check_same_rows(evaluator)
        if isinstance(value, Categories):
            column = _as_labels(value.column)
            codes = self._learn_levels(layout.runner, value, column) if self.names is None else None
            if codes is None:
                assert self.levels is not None
                known = np.ma.concatenate([self.levels, np.ma.masked_all(1, self.levels.dtype)])
                codes = match_keys(layout.runner, [known], [column], [self.text])
            return Evaluated([], codes)
        if not isinstance(value, Value):
            self.names = [self.text]
            return Evaluated([value], slopes=evaluator.table.slopes(self.bare_column() or ""))
        value = layout.settle(value, in_product)
        noise = rounding.bounds(value, layout.noise_rows) if layout.find_owners is None else None
        if value.fields is None:
            self.names = [self.text]
            return Evaluated([Block(value.values)], None, noise, value.slopes)
        self.names = [f"{self.text}[{field}]" for field in value.fields]
        self.spans_intercept = value.spans_intercept
        return Evaluated([Block(column) for column in value.values.T], None, noise, value.slopes)

    def map_groups(self, change: Any, others: list["Factor"], grouped: bool) -> "Factor":
        """With `change` applied to the list of each per-group table, its own and the others'."""
        states = []
        for parts in zip(self.states, *(f.states for f in others), strict=True):
            states.append(_changed_state(change, parts) if parts[0]["grouped"] else parts[0])
        digest = self.digest
        if grouped and digest is not None:
            digest = change([digest, *(factor.digest for factor in others)])
        return dataclasses.replace(self, states=states, digest=digest)
