"""Arguments are matched row by row, which a query that keeps no order cannot take part in."""

import ast
import numbers
from typing import Any

import numpy as np

from .._options import HAC
from .containers.lazy_tables import as_lazy_table, is_lazy_table, require_order
from .containers.source import is_expression
from .formula.coding import FormulaCoding
from .formula.expressions import called
from .formula.text.parts import OneSided
from .options import Options
from .reading import is_in_time, row_arguments


def has_rows(value: Any) -> bool:
    """Rather than being one number, or saying which of the table's columns to take."""
    if isinstance(value, list | tuple):
        return not all(isinstance(item, str) or is_expression(item) for item in value)
    return not (
        value is None or isinstance(value, str | numbers.Real | np.bool_) or is_expression(value)
    )


def _table_and_response(X: Any, y: Any) -> tuple[Any, Any]:
    if isinstance(X, str | FormulaCoding):
        return y, None
    return X.frame if isinstance(X, OneSided) else X, y


def check_pairing(X: Any, y: Any, options: Options) -> None:
    table, y = _table_and_response(X, y)
    require_order(y, "y")
    if not is_lazy_table(table):
        return
    if any(map(has_rows, [y, *row_arguments(options)])):
        require_order(table, "The table")


def lags_by_position(coding: Any) -> bool:
    """Whether some lag has no `on`, which is its fourth argument."""
    factors = coding.computed_factors() if isinstance(coding, FormulaCoding) else []
    nodes = [node for factor in factors for node in ast.walk(factor.tree())]
    lags: list[Any] = [node for node in nodes if called(node) == "lag"]
    return any(len(lag.args) < 4 and "on" not in [k.arg for k in lag.keywords] for lag in lags)


def check_sequence(X: Any, y: Any, coding: Any, options: Options) -> None:
    """What takes the rows in turn needs their times, if a query gives them in any order."""
    table = as_lazy_table(_table_and_response(X, y)[0])
    if table is None:
        return
    has_no_times = options.on is None
    needs = {
        "A window": is_in_time(options) and has_no_times,
        "HAC": isinstance(options.cov, HAC) and options.cov.on is None and has_no_times,
        "A lag": has_no_times and lags_by_position(coding),
    }
    what = next((name for name in needs if needs[name]), None)
    if what and not (table.keeps_order() or table.ends_sorted()):
        raise ValueError(
            f"{what} takes the rows in turn, and this query keeps no order, as after a join or an "
            "aggregate. Name the rows' times as on=, or end the query with a sort."
        )
