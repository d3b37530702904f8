"""Comparisons of labels by size, which follow a column's declared order and not the alphabet."""

import ast
import operator
from typing import Any

import numpy as np

from ...containers import frames
from ..expressions import called, column_name
from ..rounding import Value

ORDERINGS = (
    *(operator.lt, operator.le, operator.gt, operator.ge),
    *(np.less, np.less_equal, np.greater, np.greater_equal),
)


def declared_order(series: Any) -> list | None:
    """Its categories, if it declares them in another order than they would sort in."""
    levels = frames.declared_levels(series) or []
    is_plain = set(map(type, levels)) in ({str}, {int}, {float})
    return levels if is_plain and levels != sorted(levels) else None


def label_columns(node: ast.expr) -> list[str]:
    """The columns whose own cells an expression gives, from the same rows or from others."""
    if (name := column_name(node)) is not None:
        return [name]
    sources = {"I": slice(1), "lag": slice(1), "where": slice(1, 3)}.get(called(node) or "")
    inner = node.args[sources] if sources and isinstance(node, ast.Call) else []
    return [name for own in inner for name in label_columns(own)]


def _ranks(labels: Any, order: list) -> np.ndarray:
    places: dict = {None: np.nan} | {level: k for k, level in enumerate(order)}
    try:
        return np.vectorize(places.__getitem__, [float])(labels)
    except KeyError as unknown:
        raise ValueError(f"{unknown} is none of the ordered levels {order!r:.200}") from None


def _comparable(value: Value) -> np.ndarray:
    """Text in which a gap is no longer None, which has no size."""
    is_text = value.values.dtype == object and value.gaps is not False
    return np.where(value.gaps, "", value.values) if is_text else value.values


def by_size(inputs: list, order: list | None) -> list:
    """The two sides of a comparison, as what can be compared. A column with no cell has no type."""
    if any(isinstance(own, Value) and np.all(own.gaps | (not len(own.values))) for own in inputs):
        return [np.zeros(own.values.shape) if isinstance(own, Value) else 0 for own in inputs]
    if order is None:
        return [_comparable(own) if isinstance(own, Value) else own for own in inputs]
    labels = [
        np.where(own.gaps, None, own.values) if isinstance(own, Value) else own  # type: ignore[call-overload]
        for own in inputs
    ]
    return [_ranks(own, order) for own in labels]
