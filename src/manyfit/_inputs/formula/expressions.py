"""The Python parts of a formula, as trees in which the columns are marked."""

import ast
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._extras import require
from ..containers import frames
from ..keys.groups import quantity_array
from .learned import TRANSFORMS
from .text.limits import TOO_DEEP, check_tree, quoted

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
_ROWWISE = (np.where, np.clip, np.round, np.nan_to_num)
_SPLINE = {"knots", "lower_bound", "upper_bound"}
# With these keywords, a learned transform has nothing left to learn.
_FIXED_BY = dict.fromkeys(("bs", "cr", "cs", "cc"), _SPLINE) | {"poly": {"raw"}, "fourier": set()}
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_COLUMN = "_column_"


class Categories(NamedTuple):
    """What `C(...)` evaluates to."""

    column: Any
    contrasts: Any = None
    levels: Any = None


def _categories(data: Any, contrasts: Any = None, *, levels: Any = None) -> Categories:
    return Categories(data, contrasts, levels)


@functools.cache
def functions() -> dict[str, Any]:
    transforms = require("formulaic.transforms", "frames").TRANSFORMS
    own = {"np": np, "I": lambda x: x, "C": _categories, "exp10": lambda x: 10.0**x}
    borrowed = {name: transforms[name] for name in _CONTRASTS}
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


def reads_columns(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id.startswith(_COLUMN)
    return any(map(reads_columns, ast.iter_child_nodes(node)))


def _as_lag(call: ast.Call) -> ast.expr:
    """A lag or a difference, in which `by` and `on` may name their columns in quotes."""

    def unquote(node: Any) -> Any:
        if isinstance(node, ast.List | ast.Tuple):
            return ast.List(list(map(unquote, node.elts)), ast.Load())
        is_name = isinstance(node, ast.Constant) and isinstance(node.value, str)
        return _column_node(node.value) if is_name else node

    steps = [*call.args[1:2], *(own.value for own in call.keywords if own.arg == "k")]
    if called(call) == "diff" and any(isinstance(own, ast.List | ast.Tuple) for own in steps):
        raise ValueError("diff takes one k; write a term for each")
    keywords = [ast.keyword(keyword.arg, unquote(keyword.value)) for keyword in call.keywords]
    lag = ast.Call(ast.Name("lag", ast.Load()), list(map(unquote, call.args)), keywords)
    return lag if called(call) == "lag" else ast.BinOp(call.args[0], ast.Sub(), lag)


def parse(code: str, is_column: Callable[[str], bool]) -> ast.expr:
    """The expression's tree, with each use of a column marked as one."""

    class MarkColumns(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if called(node) == "Q" and node.args and isinstance(node.args[0], ast.Constant):
                if len(node.args) > 1 or node.keywords:
                    raise ValueError("Q takes one column's name, and nothing else")
                return _column_node(str(node.args[0].value))
            function = node.func
            self.generic_visit(node)
            if not isinstance(function, ast.Name):
                return node
            node.func = function
            return _as_lag(node) if function.id in ("lag", "diff") and node.args else node

        def visit_Name(self, node: ast.Name) -> ast.AST:
            return _column_node(node.id) if is_column(node.id) else node

    plain = _QUOTED.sub(lambda match: match[1] or _column_node(match[2]).id, code)
    try:
        tree = MarkColumns().visit(ast.parse(plain.strip(), mode="eval").body)
        check_tree(tree)
    except (ValueError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else TOO_DEEP
        raise ValueError(f"{quoted(code)} cannot be read: {reason}.") from None
    return tree


def free_names(tree: ast.AST) -> set[str]:
    """Names that are neither columns nor built in."""
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names -= {*functions(), *TRANSFORMS, "lag"}
    return {name for name in names if not name.startswith(_COLUMN)}


def is_rowwise(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return function.signature is None and function.nout == 1
    return any(function is known for known in _ROWWISE)


def _is_given(keyword: ast.keyword, variables: dict[str, Any]) -> bool:
    """None is as good as no argument, and `raw` counts only if it is plainly true."""
    node = keyword.value
    value: Any
    if isinstance(node, ast.Constant):
        value = node.value
    elif isinstance(node, ast.Name) and node.id in variables:
        value = variables[node.id]
    else:
        return keyword.arg != "raw"
    if keyword.arg == "raw":
        return np.ndim(value) == 0 and bool(value)
    return value is not None


def learns(node: ast.AST, variables: dict[str, Any]) -> bool:
    """Whether it is a call of a transform whose value in one row depends on the others."""
    if not isinstance(node, ast.Call) or getattr(node.func, "id", None) not in TRANSFORMS:
        return False
    if any(map(reads_columns, [*node.args[1:], *node.keywords])):
        return True
    given = {keyword.arg for keyword in node.keywords if _is_given(keyword, variables)}
    fixing = _FIXED_BY.get(called(node) or "")
    return fixing is None or "constraints" in given or not given >= fixing


def is_text(column: Any) -> bool:
    if frames.has_numpy_numbers(column):
        return False
    nw = frames.narwhals()
    if column.dtype in (nw.Object, nw.Unknown):
        return quantity_array(column)[0].dtype == object
    return column.dtype in (nw.String, nw.Categorical, nw.Enum, nw.Binary)
