"""A call whose first argument is a series, turned into the X and y that all engines know."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ..._inputs.containers.frames import is_frame, is_tabular, library_of, wrap
from ..._inputs.containers.lazy_tables import as_lazy_table
from ..._inputs.containers.sparse import is_sparse
from ..._inputs.holdout import HOLDOUT
from ..._inputs.reading import named_columns
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit
from ..._spec import Spec
from .own_times import date_columns, time_column

_WIDE = 16  # series, beyond which a frame is quicker to read whole than through a formula
Result = TypeVar("Result", bound=Fit, covariant=True)


class SeriesEstimator(Protocol[Result]):
    spec: Spec

    def __call__(self, *arguments: Any, **keywords: Any) -> Result: ...


def _is_dask_table(value: Any) -> bool:
    """A frame or a column, and not an array."""
    return library_of(value) == "dask" and hasattr(value, "divisions")


def _column_names(value: Any) -> list | None:
    """Those of a frame of any library, in memory or lazy; None for anything else."""
    if (table := as_lazy_table(value)) is not None:
        return list(table.names)
    if library_of(value) == "pyspark" or (_is_dask_table(value) and value.ndim == 2):
        return list(value.columns)
    if is_tabular(value) and is_frame(frame := wrap(value, "y")):
        return list(frame.columns)
    return None


def _sum_of(names: Sequence[str]) -> str:
    return " + ".join(f"`{name}`" for name in names)


def _as_left_side(series: str | Sequence[str], data: Any) -> str:
    """Text that names no column is an expression, such as "log(price)", or a whole formula."""
    if not isinstance(series, str):
        return " + ".join(_as_left_side(name, data) for name in series)
    if not re.search(r"[~(`+*/-]", series):
        return _sum_of([series])
    names = [*getattr(data, "data_vars", ())] if library_of(data) == "xarray" else None
    return _sum_of([series]) if series in (names or _column_names(data) or ()) else series


def _formula(series: str, X: Any) -> str:
    """From its left side and the names of the regressors, or else from a formula."""
    is_formula = "~" in re.sub("`[^`]*`", "", series)
    if X is None:
        return series if is_formula else f"{series} ~ 1"
    names = [X] if isinstance(X, str) else X
    if is_formula or not isinstance(names, list | tuple) or set(map(type, names)) != {str}:
        raise TypeError(
            "With a frame, name the regressors once: in a formula such as 'sales ~ price', or as "
            "X=['price'] beside the series' name."
        )
    return f"{series} ~ {_sum_of(names)}"


def _named_columns(columns: list, named: dict[str, Any]) -> set:
    given = [named.get(name) for name in ("by", "on", "weights", "X")]
    given.append(getattr(named.get("window"), "on", None))
    return {name for value in given for name in named_columns(value, columns)} & {*columns}


def _with_time_column(named: dict[str, Any]) -> dict[str, Any]:
    column = time_column(named["y"], named)
    return named if column is None else named | {"on": column}


def _formula_of_frame(columns: list, named: dict[str, Any]) -> str | None:
    """If arguments name some of a frame's columns, the others are the series."""
    taken = _named_columns(columns, named)
    if not taken:
        return None
    others = [name for name in columns if name not in taken]
    if not others or set(map(type, others)) != {str}:
        raise ValueError("Say which column is the series, as in ('sales', frame, by=..., on=...).")
    return _formula(_sum_of(others), named.get("X"))


def _refuse_dates(frame: Any, named: dict[str, Any]) -> None:
    """They would be one of the series."""
    taken = _named_columns(_column_names(frame) or [], named)
    if dates := [name for name in date_columns(frame) if name not in taken]:
        raise TypeError(
            f"The column {dates[0]!r} holds dates, which are no series. Name the rows' times as "
            "on=, and leave out any other dates."
        )


def with_batch_axes(y: Any, X: Any, joint: bool) -> Any:
    """For an array of series, X as (*batch, n, p), with axes of length 1 where it is shared."""
    shape = np.shape(y)[: -1 if joint else None]
    if not shape:
        raise ValueError(
            f"y has shape {np.shape(y)}; pass "
            f"{'several series as (*batch, n, k)' if joint else 'series as (*batch, n)'}."
        )
    if X is None:
        return np.empty((*[1] * (len(shape) - 1), shape[-1], 0))
    if len(shape) == 1 and is_tabular(X):
        return X
    X = X if hasattr(X, "__array_function__") and not is_tabular(X) else np.asarray(X)
    if X.shape in (shape, shape[-1:]):
        X = X[..., None]
    if X.ndim not in (2, len(shape) + 1) or X.shape[-2] != shape[-1]:
        raise ValueError(
            f"X has shape {X.shape}. For series of shape {shape} it must be the same, or "
            f"({shape[-1]},), or either with a last axis of regressors."
        )
    return X[(None,) * (len(shape) + 1 - X.ndim)]


def _is_wide(frame: Any, columns: list, named: dict[str, Any]) -> bool:
    """Whether it is in memory, and has only its times beside many series."""
    on = named.get("on")
    has_only_times = isinstance(on, str) and _named_columns(columns, named) == {on}
    is_in_memory = is_tabular(frame) and as_lazy_table(frame) is None
    is_plain = named.get("X") is None and named.get("window") is None and HOLDOUT not in named
    return has_only_times and is_in_memory and is_plain and len(columns) > _WIDE + 1


def as_regression(spec: Spec, named: dict[str, Any]) -> dict[str, Any]:
    """With an X that says which of y's axes is time. It is None if y's own labels say."""
    y = named["y"]
    X = named.get("X")
    if is_sparse(y):  # its blocks of columns would be stretches of time
        raise TypeError(f"mf.{spec.name} takes no sparse series; pass y.toarray().")
    if (columns := _column_names(y)) is not None:
        named = _with_time_column(named)
        _refuse_dates(y, named)
        if _is_wide(y, columns, named):
            frame = wrap(y, "y")
            times = frame[named["on"]]
            return named | {"y": frame.drop(named["on"]).to_native(), "on": times, "X": None}
        X = _formula_of_frame(columns, named) or X
        if X is None and library_of(y) in ("dask", "pyspark"):
            X = _formula(_sum_of(columns), None)
    elif isinstance(X, str) and library_of(y) != "xarray":
        raise TypeError(f"X is the name {X!r}, but y is no frame; pass the regressors themselves.")
    elif not (is_tabular(y) or _is_dask_table(y) or library_of(y) == "xarray"):
        X = with_batch_axes(y, X, spec.joint)
    return named | {"X": X}


def _are_names(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return isinstance(value, str) or (is_list and all(isinstance(own, str) for own in value))


def _starting_with(name: str, signature: inspect.Signature) -> inspect.Signature:
    first, *others = signature.parameters.values()
    return signature.replace(parameters=[first.replace(name=name), *others])


def series_estimator(spec: Spec) -> Callable[[Callable[..., Result]], SeriesEstimator[Result]]:
    """As `estimator`, for a function of `(y, ..., **options)` whose y holds series.

    Users may also start with names, an expression or a formula, and then the frame. The function is
    then given the frame as `y`. It always gets an `X` for `read_series`, among the options if it
    has no such parameter.
    """

    def decorate(function: Callable[..., Result]) -> Any:
        signature = inspect.signature(function)
        first = next(iter(signature.parameters))

        @functools.wraps(function)
        def of_y(y: Any, **others: Any) -> Result:
            return function(y, **others)

        vars(of_y)["__signature__"] = _starting_with("y", signature)
        dispatch: Any = estimator(spec)(of_y)

        @functools.wraps(dispatch)
        def public(*arguments: Any, **keywords: Any) -> Any:
            series = arguments[0] if arguments and _are_names(arguments[0]) else None
            if series is not None:
                arguments = arguments[1:]
                if not arguments or isinstance(arguments[0], int | list):
                    raise TypeError(
                        f"After a name or a formula comes the frame: mf.{spec.name}({series!r}, "
                        "frame, ...)."
                    )
            named = dict(signature.bind(*arguments, **keywords).arguments)
            named["y"] = named.pop(first)
            named |= named.pop("options", {})
            if "X" not in signature.parameters and "X" in named:
                raise TypeError(f"mf.{spec.name} takes no regressors; pass a series or its name.")
            if series is None:
                return dispatch(**as_regression(spec, named))
            formula = _formula(_as_left_side(series, named["y"]), named.get("X"))
            return dispatch(**_with_time_column(named) | {"X": formula})

        vars(public)["__signature__"] = _starting_with(first, dispatch.__signature__)
        dispatch.__qualname__ += ".__wrapped__"  # by which a lazy engine's workers find it
        return public

    return decorate
