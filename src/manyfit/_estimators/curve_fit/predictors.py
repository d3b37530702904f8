"""Which of a frame's columns are a model's x.

They are those that no other argument names. But a curve's x is often its time as well, or what its
weights are computed from. So such columns stay if the model cannot do without them.
"""

import dataclasses
from typing import Any, cast

from ..._engine.tracing.functions import as_argument, trace
from ..._engine.tracing.graph import UntraceableError
from ..._engine.tracing.symbols import symbol
from ..._inputs.containers.frames import wrap
from ..._inputs.containers.source import PlainCoding
from ..._inputs.formula.coding import as_frame
from ..._inputs.options import Options
from ..._inputs.reading import choose_coding, named_columns
from .coding import CurveCoding

_APART = "Pass x and y apart, as in frame['x'], frame['y']."


def _takes(coding: CurveCoding, inputs: int) -> bool:
    """Whether the model gives one value for a row of so many predictors."""
    first = int(coding.takes_y)
    symbols = list(map(symbol, range(first + inputs + coding.bounds.shape[1])))
    x = as_argument(symbols[first : first + inputs])
    try:
        trace(cast(Any, coding.model), *symbols[:first], x, *symbols[first + inputs :])
    except UntraceableError:
        return False
    return True


def _with_two_jobs(settings: Options, columns: list) -> list[set]:
    """The names in the weights' expression; those of times and places; and all of them."""
    is_column = isinstance(settings.weights, str) and settings.weights in columns
    of_weights = set() if is_column else {*named_columns(settings.weights, columns)}
    given = [settings.holdout and settings.holdout.named]
    for holder in settings.window, settings.cov:
        given += [getattr(holder, "on", None), getattr(holder, "coords", None)]
    of_times = {name for value in given for name in named_columns(value, columns)}
    return [of_weights, of_times, of_weights | of_times]


def _needed(coding: CurveCoding, frame: Any, y: str, free: tuple, settings: Options) -> tuple:
    """The `free` columns and any others that the model needs, in the frame's order."""
    columns = [name for name in wrap(frame, "x").columns if name != y]
    choices = [free] + [
        tuple(name for name in columns if name in free or name in further)
        for further in _with_two_jobs(settings, columns)
    ]
    distinct = dict.fromkeys(choices) if choices[-1] != free else ()
    suited = [chosen for chosen in distinct if _takes(coding, len(chosen))]
    if len(suited) > 1 and len(suited[0]) == len(suited[1]):
        raise ValueError(f"The model's x may be {suited[0]} or {suited[1]}. {_APART}")
    if suited:
        return suited[0]
    if free or coding.takes_y:  # a likelihood may have no x
        return free
    if len(choices[-1]) != 1:  # one serves a model that looks across rows
        raise ValueError(
            f"Other arguments name every column, which leaves the model no x. {_APART}"
        )
    return choices[-1]


def choose_curve_coding(coding: CurveCoding, x: Any, y: Any, settings: Options) -> tuple[Any, Any]:
    """Give the coding a reader that suits x, and return the x and y for it to read."""
    x = as_frame(x).to_native() if isinstance(x, dict) else x
    found, x, y = choose_coding(x, y, settings)
    reader = cast(PlainCoding, found)
    columns = reader.columns
    if columns is not None:
        columns = _needed(coding, x, y, columns, settings)
    coding.reader = dataclasses.replace(reader, columns=columns, vector=True)
    return x, y
