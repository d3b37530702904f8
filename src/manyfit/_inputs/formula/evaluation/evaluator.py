"""Walks the tree of a formula's term, on float64 columns with their gaps and noise.

| a node that is | is evaluated by |
| --- | --- |
| arithmetic, or an elementwise function | `_rowwise` |
| a lag | `_lag` |
| a learned transform, such as scale or bs | `_learned` |
| a summary of a column, such as x.mean() | `_reduce` |
| anything else | `_unknown` |

Whatever looks at more than one row sees one fit's rows only.
"""

import ast
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...containers.arrays import to_block
from .. import expressions, rounding
from ..arguments import bind, check_lags, check_transform
from ..derivatives.chain import partial_derivative
from ..expressions import Categories, called, column_name, reads_columns
from ..layout import Layout
from ..learned import REDUCTIONS, TRANSFORMS
from ..partition import Partition
from ..rounding import Value
from ..text.limits import MOST_COLUMNS
from . import unknown_code
from .frame_columns import FrameColumns, has_nan
from .lags import Lags, lagged, side_by_side
from .learning import apply_transform, learn_transform
from .orderings import ORDERINGS, by_size, declared_order, label_columns

_OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: operator.pow, ast.Mod: operator.mod, ast.FloorDiv: operator.floordiv,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_FILLS_GAPS = ("isnan", "isfinite", "nan_to_num", "fmax", "fmin")


def _joint_gaps(inputs: list) -> Any:
    gaps = [v.gaps for v in inputs if isinstance(v, Value) and v.gaps is not False]
    return functools.reduce(np.logical_or, gaps) if gaps else False


@dataclasses.dataclass
class Evaluator:
    """For one term. `states` holds what each learned transform has learnt, in order of call."""

    table: FrameColumns
    layout: Layout
    scope: dict[str, Any]
    lags: Lags
    find_groups: Callable[[], Partition]  # those in which a term is learned
    states: list[dict]
    orders: dict[str, list]  # of the columns whose labels are compared by size
    is_new: bool  # the term has not been evaluated before
    reads_all_rows: bool = False
    reads_order: bool = False  # it may also depend on the order of those rows
    _calls: int = 0  # of learned transforms, so far

    def evaluate(self, tree: ast.expr) -> Value | Categories:
        if not (isinstance(tree, ast.Call) and called(tree) == "C" and tree.args):
            value = self._mark_gaps(tree, self._visit(tree))
            return value if isinstance(value, Value) else Categories(value)
        arguments, keywords = self._options(tree, self._constant)
        bind("C", functools.partial(self.scope["C"], None), arguments, keywords)
        if (name := column_name(tree.args[0])) is not None:
            return self.scope["C"](self.table.series(name), *arguments, **keywords)
        column = self._mark_gaps(tree, self._visit(tree.args[0]), as_levels=True)
        return self.scope["C"](column, *arguments, **keywords)

    def _mark_gaps(self, tree: ast.expr, value: Value, as_levels: bool = False) -> Any:
        """A gap in a cell is a gap in the result. Any other NaN becomes infinite: invalid data."""
        array = value.values
        gaps = value.gaps
        fills = gaps is not False and any(called(node) in _FILLS_GAPS for node in ast.walk(tree))
        if as_levels or array.dtype.kind in "OUST":
            return np.ma.array(self.layout.settle(value).values, mask=gaps & (not fills))
        array = to_block(array, None, "its value", self.table.time_unit).floats()
        if gaps is not False or has_nan(array):
            undefined = np.isnan(array)
            gaps = np.reshape(gaps, -1 if array.ndim == 1 else (-1, 1))
            unfilled = gaps & undefined if fills else gaps
            array = np.where(unfilled, np.nan, np.where(undefined, np.inf, array))
        return value.replace(values=array)

    def _constant(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        function, inputs = self._compile(node)
        return function(*(value.values for value in inputs))

    def _options(self, call: ast.Call, read: Callable) -> tuple[list, dict]:
        """The arguments after the first."""
        keywords = {keyword.arg: read(keyword.value) for keyword in call.keywords}
        return [read(node) for node in call.args[1:]], keywords

    def _visit(self, node: ast.expr) -> Value:
        match node:
            case ast.Name() if (name := column_name(node)) is not None:
                return self.table.value(name)
            case ast.Call(func=ast.Name(id="I"), args=[inner], keywords=[]):
                return self._visit(inner)
            case ast.Call(func=ast.Name(id="I")):
                raise ValueError("I and offset take one expression, and nothing else")
            case ast.Call(func=ast.Name(id="lag"), args=[_, *_]):
                return self._lag(node)
            case ast.Call(func=ast.Name(id=name), args=[_, *_]) if name in TRANSFORMS:
                return self._learned(name, node)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                return self._rowwise(node, _OPERATORS[type(sign)], [left, right])
            case ast.Compare(left=left, ops=[sign], comparators=[right]) if (
                type(sign) in _OPERATORS
            ):
                return self._rowwise(node, _OPERATORS[type(sign)], [left, right])
            case ast.UnaryOp(op=sign, operand=inner) if type(sign) in _OPERATORS:
                return self._rowwise(node, _OPERATORS[type(sign)], [inner])
            case ast.Call():
                return self._call(node)
        return self._unknown(node)

    def _call(self, node: ast.Call) -> Value:
        name = (called(node) or "").removeprefix("nan")
        operands = node.args
        if isinstance(node.func, ast.Attribute) and reads_columns(node.func):
            operands = [node.func.value, *operands]  # a method, as in x.mean()
            is_numpy = True
        elif reads_columns(node.func):
            return self._unknown(node)
        else:
            function = self._constant(node.func)
            if isinstance(function, np.ufunc) and len(operands) > function.nin:
                raise ValueError(
                    f"{function.__name__} takes {function.nin} and got {len(operands)} arguments"
                )
            if expressions.is_rowwise(function) and not node.keywords:
                return self._rowwise(node, function, operands)
            is_numpy = function is vars(np).get(called(node) or "")
        plain = len(operands) == 1 and all(keyword.arg == "ddof" for keyword in node.keywords)
        if is_numpy and plain and name in REDUCTIONS and reads_columns(operands[0]):
            value = self._visit(operands[0])
            return self._reduce(name, value, self._options(node, self._constant)[1])
        return self._unknown(node)

    def _rowwise(self, node: ast.expr, function: Callable, operands: list) -> Value:
        constants = {k: self._constant(n) for k, n in enumerate(operands) if not reads_columns(n)}
        if len(constants) == len(operands) or any(map(np.ndim, constants.values())):
            return self._unknown(node)
        inputs = [
            constants[k] if k in constants else self._visit(n) for k, n in enumerate(operands)
        ]
        smooth = rounding.is_smooth(function)
        if not smooth or (function in (operator.mul, operator.truediv) and not constants):
            # These turn a constant's noise into what no longer looks constant.
            inputs = [
                v if k in constants or (smooth and v.is_stored) else self.layout.settle(v)
                for k, v in enumerate(inputs)
            ]
        if function in ORDERINGS:
            output = function(*by_size(inputs, self._order(operands)))
        else:
            output = function(*(v.values if isinstance(v, Value) else v for v in inputs))
        return self._result(output, inputs, function)

    def _order(self, operands: list) -> list | None:
        """The declared order of the labels in these. New rows may hold them as plain text."""
        names = [name for node in operands for name in label_columns(node)]
        for name in names:
            is_open = self.is_new or self.orders.get(name) == []
            if is_open and self.table.is_text(name):
                series = self.table.series(name)
                if (order := declared_order(series)) or not len(series):
                    self.orders[name] = order or []  # a table with no rows may show none yet
                else:
                    self.orders.pop(name, None)
        orders = [order for name in names if (order := self.orders.get(name))]
        if any(order != orders[0] for order in orders):
            raise ValueError(f"{' and '.join(names)} order their levels differently")
        return orders[0] if orders else None

    def _result(self, output: Any, inputs: list, function: Callable | None) -> Value:
        """With the `function` that gives it row by row, if there is one."""
        array = np.asarray(output)
        rows = self.layout.rows
        if array.ndim and len(array) != rows:
            raise ValueError(f"it has {len(array)} values for {rows} rows")
        array = array if array.ndim else np.broadcast_to(array, rows)
        precision = max((v.precision for v in inputs if isinstance(v, Value)), default=0.0)
        noise = None if function is None else rounding.propagate(function, inputs, array)
        fields = tuple(map(str, range(array.shape[1]))) if array.ndim == 2 else None
        slopes = self._chain(function, inputs) if self.table.variable else None
        return Value(array, _joint_gaps(inputs), precision, noise, fields=fields, slopes=slopes)

    def _chain(self, function: Callable | None, inputs: list) -> np.ndarray | None:
        """The derivative of a function of these."""
        arguments = [own.values if isinstance(own, Value) else own for own in inputs]
        total = None
        for k, own in enumerate(inputs):
            if not isinstance(own, Value) or own.slopes is None:
                continue
            if function is None:
                raise ValueError("it depends on other rows, so it has no slope")
            partial = partial_derivative(self.layout.runner, function, arguments, k)
            # Transposed, so that the rows are the last axis. A zero slope cancels even a NaN.
            change = np.where(own.slopes.T == 0, 0, np.transpose(partial) * own.slopes.T).T
            total = change if total is None else total + change
        return total

    def _reduce(self, name: str, value: Value, keywords: dict) -> Value:
        self.reads_all_rows = True
        groups = self.find_groups()
        rows = slice(None) if value.gaps is False else ~value.gaps
        found = REDUCTIONS[name](groups.at(rows), value.values[rows].astype(float), **keywords)
        return self._result(found[groups.owners], [], None)

    def _compile(self, node: ast.expr) -> tuple[Callable, list[Value]]:
        """Any expression, as a function of the columns, lags and learned transforms in it."""
        inputs = []
        visit = self._visit

        class Extract(ast.NodeTransformer):
            def generic_visit(self, inner: Any) -> Any:
                name = getattr(getattr(inner, "func", None), "id", None)
                if column_name(inner) is None and name != "lag" and name not in TRANSFORMS:
                    return super().generic_visit(inner)
                if column_name(inner) is None and not inner.args and inner is node:
                    raise ValueError(f"{name} needs a column as its first argument")
                inputs.append(visit(inner))
                return ast.Name(f"_input_{len(inputs)}", ast.Load())

        body = ast.unparse(Extract().visit(copy.deepcopy(node)) if reads_columns(node) else node)
        names = ", ".join(f"_input_{k + 1}" for k in range(len(inputs)))
        return eval(f"lambda {names}: {body}", self.scope), inputs

    def _unknown(self, node: ast.expr) -> Value:
        """Code that we know nothing of, and which may read all the rows."""
        function, inputs = self._compile(node)
        inputs = [self.layout.settle(value) for value in inputs]
        arrays = [value.values for value in inputs]
        if not inputs:
            output = np.asarray(function())
            self.reads_all_rows |= output.ndim > 0
            return self._result(output, [], None)
        if not self.reads_order:
            output = np.asarray(function(*arrays))
            if not self.is_new or unknown_code.is_rowwise(function, arrays, output):
                return self._result(output, inputs, function)
        self.reads_all_rows = self.reads_order = True
        output, is_summary = unknown_code.in_each_group(function, arrays, self.find_groups())
        value = self._result(output, inputs, None)
        return value.replace(gaps=False) if is_summary else value

    def _lag(self, node: ast.Call) -> Value:
        value = self._visit(node.args[0])
        arguments, keywords = self._options(node, lambda argument: argument)
        if unknown := keywords.keys() - {"k", "by", "on", "offset"}:
            raise ValueError(f"lag takes k=, by= and on=, and no {unknown.pop()}=")
        given = bind("lag", lambda k=None, by=None, on=None, offset=None: None, arguments, keywords)
        if "k" in given and "offset" in given:
            raise ValueError("lag's offset is another name for its k; pass one of them")
        k = self._constant(given.get("k") or given.get("offset") or ast.Constant(1))
        keys = None
        if (by := given.get("by")) is not None:
            listed = [self._key(key) for key in getattr(by, "elts", [by])]
            keys = [key for key in listed if key is not None]
        on: Any = given.get("on")
        steps = check_lags(k)
        earlier = self.lags.earlier_rows(keys, self._key(on), on and ast.unparse(on), steps)
        columns = [lagged(value, rows) for rows in earlier]
        return side_by_side(columns, steps) if np.ndim(k) else columns[0]

    def _key(self, node: ast.expr | None) -> Any:
        if node is None or (isinstance(node, ast.Constant) and node.value is None):
            return None
        if not reads_columns(node):
            raise ValueError(f"lag's by= and on= take columns, and got {ast.unparse(node)}")
        name = column_name(node)
        return self._visit(node).values if name is None else self.table.series(name)

    def _learned(self, name: str, node: ast.Call) -> Value:
        value = self._visit(node.args[0])
        learns = expressions.learns(node, self.scope)
        value = self.layout.settle(value) if learns and self.is_new else value
        x = np.asarray(value.values, np.float64)
        if x.ndim != 1:
            raise ValueError(f"{name} takes one column")
        known = self._calls < len(self.states)
        self._calls += 1
        arguments, keywords = self._options(node, functools.partial(self._setting, known))
        if not known:
            check_transform(name, bind(name, TRANSFORMS[name], arguments, keywords))
        transform = TRANSFORMS[name](*arguments, **keywords)
        if any((getattr(transform, size, 0) or 0) > MOST_COLUMNS for size in ("degree", "df")):
            raise ValueError(f"{name} makes {MOST_COLUMNS:,} columns at most")
        if not known:
            groups = self.find_groups() if learns else None
            self.states.append(learn_transform(transform, value, x, groups, self.layout))
        state = self.states[self._calls - 1]
        owners = self.find_groups().owners if state["grouped"] else 0
        return apply_transform(transform, state, value, x, owners, known)

    def _setting(self, known: bool, node: ast.expr) -> Any:
        """A transform's argument, such as knots. If it reads a column, it has a row per group."""
        if not reads_columns(node):
            return self._constant(node)
        if known:
            return None
        function, inputs = self._compile(node)
        order, edges = self.find_groups().order()
        parts = np.split(order, edges[1:-1])
        return np.array([function(*(value.values[rows] for value in inputs)) for rows in parts])
