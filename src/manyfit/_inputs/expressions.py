"""Evaluates the Python parts of a formula on float64 columns, and tracks where they have gaps."""

import ast
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._engine.data import Block
from .._extras import require
from . import frames
from .arrays import to_block
from .keys import key_array

LEARNED = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc")
_CONTRASTS = ("contr", "Treatment", "Sum", "Helmert", "Diff", "Poly")
_ELEMENTWISE = (
    "log",
    "log2",
    "log10",
    "log1p",
    "exp",
    "exp2",
    "expm1",
    "sqrt",
    "abs",
    "sin",
    "cos",
)
_FILLS_GAPS = ("isnan", "isfinite", "nan_to_num", "fmax", "fmin")
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_COLUMN = "_column_"


class Categories(NamedTuple):
    """What `C(...)` evaluates to."""

    column: Any
    contrasts: Any = None
    levels: Any = None


class Columns(NamedTuple):
    """What a transform with several outputs evaluates to."""

    values: np.ndarray
    fields: tuple[str, ...]
    spans_intercept: bool = False


def _categories(data: Any, contrasts: Any = None, *, levels: Any = None) -> Categories:
    return Categories(data, contrasts, levels)


@functools.cache
def functions() -> dict[str, Any]:
    transforms = require("formulaic.transforms", "frames").TRANSFORMS
    own = {"np": np, "I": lambda x: x, "C": _categories, "exp10": lambda x: 10.0**x}
    borrowed = {name: transforms[name] for name in (*_CONTRASTS, *LEARNED)}
    return own | borrowed | {name: getattr(np, name) for name in _ELEMENTWISE}


def _column_node(name: str) -> ast.Name:
    """Names are spelt in hexadecimal, so that no column's name is ever read as code."""
    return ast.Name(_COLUMN + name.encode().hex(), ast.Load())


def column_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and node.id.startswith(_COLUMN):
        return bytes.fromhex(node.id.removeprefix(_COLUMN)).decode()
    return None


def called(node: ast.AST) -> str | None:
    """The name of the function that a node calls."""
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def parse(code: str, is_column: Callable[[str], bool]) -> ast.expr:
    """The expression's tree, with each use of a column marked as one."""

    class MarkColumns(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if called(node) == "Q" and node.args and isinstance(node.args[0], ast.Constant):
                return _column_node(str(node.args[0].value))
            function = node.func
            self.generic_visit(node)
            if isinstance(function, ast.Name):
                node.func = function
            return node

        def visit_Name(self, node: ast.Name) -> ast.AST:
            return _column_node(node.id) if is_column(node.id) else node

    plain = _QUOTED.sub(lambda match: match[1] or _column_node(match[2]).id, code)
    return MarkColumns().visit(ast.parse(plain.strip(), mode="eval").body)


def free_names(tree: ast.AST) -> set[str]:
    """Names that are neither columns nor built in."""
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return {name for name in names - functions().keys() - {"lag"} if not name.startswith(_COLUMN)}


def is_text(column: Any) -> bool:
    nw = frames.narwhals()
    if column.dtype == nw.Object:
        return key_array(column)[0].dtype == object
    return column.dtype in (nw.String, nw.Categorical, nw.Enum, nw.Binary)


def _as_columns(value: Any) -> Any:
    """Unwrap what formulaic's transforms return."""
    meta = getattr(value, "__formulaic_metadata__", None)
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, dict):
        spans = bool(meta and meta.spans_intercept)
        return Columns(np.stack(list(value.values())).T, tuple(map(str, value)), spans)
    if np.ndim(value) == 2:
        fields = (meta and meta.column_names) or range(np.shape(value)[1])
        return Columns(np.asarray(value), tuple(map(str, fields)))
    return value


@dataclasses.dataclass
class Evaluator:
    frame: Any
    time_unit: str
    variables: dict[str, Any]  # the caller's functions and constants
    groups: Callable[
        [], tuple[np.ndarray, np.ndarray]
    ]  # rows in group and time order; their groups
    _series: dict[str, Any] = dataclasses.field(default_factory=dict)
    _columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def on(self, rows: slice) -> "Evaluator":
        return dataclasses.replace(self, frame=self.frame[rows], _series={}, _columns={})

    def series(self, name: str) -> Any:
        if name not in self._series:
            self._series[name] = frames.get_column(self.frame, name, "The formula")
        return self._series[name]

    def block(self, name: str) -> Block:
        return frames.series_block(self.series(name), f"The column {name!r}", self.time_unit)

    def _array(self, name: str) -> np.ndarray:
        if name not in self._columns:
            series = self.series(name)
            if is_text(series):
                values, null = key_array(series)
                array = values if null is None else np.where(null, None, values)  # type: ignore
            else:
                array = self.block(name).floats().view()
                array.flags.writeable = False
            self._columns[name] = array
        return self._columns[name]

    def _shift(self, values: np.ndarray, offset: int, fill: Any) -> np.ndarray:
        order, groups = self.groups()
        earlier = np.arange(len(order)) - offset
        clipped = earlier.clip(0, max(len(order) - 1, 0))
        inside = (earlier == clipped) & (groups[clipped] == groups) & (groups >= 0)
        shifted = np.empty_like(values)
        shifted[order] = np.where(inside, values[order[clipped]], fill)
        return shifted

    def _lag(self, values: np.ndarray, offset: int = 1) -> np.ndarray:
        values = np.asarray(values)
        is_object = values.dtype == object
        return self._shift(
            values if is_object else values.astype(float), offset, None if is_object else np.nan
        )

    def _learned(self, name: str, state: dict, values: Any, *args: Any, **options: Any) -> Any:
        """Learn from the finite values alone, and leave the others NaN."""
        values = np.asarray(values, np.float64)
        finite = np.isfinite(values)
        if name == "bs" and state and options.get("extrapolation", "raise") == "raise":
            finite &= (values >= state["lower_bound"]) & (values <= state["upper_bound"])
        sample = (
            values[finite]
            if finite.any() or not state
            else np.array([state.get("lower_bound", 0.0)])
        )
        result = _as_columns(functions()[name](sample, *args, _state=state, **options))
        known = result.values if isinstance(result, Columns) else np.asarray(result)
        full = np.full((len(values), *known.shape[1:]), np.nan, order="F")
        full[finite] = known
        return result._replace(values=full) if isinstance(result, Columns) else full

    def gaps(self, node: ast.AST) -> Any:
        """Where a cell that the expression reads is missing."""
        if (name := column_name(node)) is not None:
            array = self._array(name)
            return np.equal(array, None) if array.dtype == object else np.isnan(array)  # type: ignore
        if isinstance(node, ast.Call) and called(node) == "lag":
            others = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            offset = self.evaluate(others[0], []) if others else 1
            return self._shift(self.gaps(node.args[0]), offset, True)
        return functools.reduce(np.logical_or, map(self.gaps, ast.iter_child_nodes(node)), False)

    def evaluate(self, tree: ast.expr, states: list[dict]) -> Any:
        """`states` holds what each learned transform has learnt, in the order of their calls."""
        unused = iter(list(states))

        def learned(name: str, *args: Any, **options: Any) -> Any:
            state = next(unused, None)
            if state is None:
                states.append(state := {})
            return self._learned(name, state, *args, **options)

        scope = functions() | {name: functools.partial(learned, name) for name in LEARNED}
        scope |= {"lag": self._lag, **self.variables}
        direct = (
            tree.args[0]
            if isinstance(tree, ast.Call) and called(tree) == "C" and tree.args
            else None
        )
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and (name := column_name(node)) is not None:
                scope[node.id] = self.series(name) if node is direct else self._array(name)
        code = compile(ast.fix_missing_locations(ast.Expression(tree)), "<formula>", "eval")
        with np.errstate(all="ignore"):
            value = eval(code, scope)
        if isinstance(value, Categories) and direct is not None and column_name(direct) is not None:
            return value
        return self._mark_gaps(
            tree, value if isinstance(value, Categories | Columns) else _as_columns(value)
        )

    def _mark_gaps(self, tree: ast.expr, value: Any) -> Any:
        """A gap in a cell is a gap in the result. Any other NaN becomes infinite: invalid data."""
        array = np.asarray(value[0] if isinstance(value, Categories | Columns) else value)
        if array.ndim == 0:
            return value
        if len(array) != len(self.frame):
            raise ValueError(f"it has {len(array)} values for {len(self.frame)} rows")
        gaps = np.broadcast_to(self.gaps(tree), len(array))
        fills = any(called(node) in _FILLS_GAPS for node in ast.walk(tree))
        if isinstance(value, Categories) or array.dtype.kind in "OUST":
            column = np.ma.array(array, mask=gaps & (not fills))
            return (
                value._replace(column=column)
                if isinstance(value, Categories)
                else Categories(column)
            )
        array = to_block(array, None, "its value", self.time_unit).floats()
        undefined, gaps = np.isnan(array), gaps if array.ndim == 1 else gaps[:, None]
        if undefined.any() or gaps.any():
            array = np.where(
                gaps & (undefined | (not fills)), np.nan, np.where(undefined, np.inf, array)
            )
        return value._replace(values=array) if isinstance(value, Columns) else array
