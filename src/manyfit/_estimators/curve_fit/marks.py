"""How a saved fit knows its function again: by its values at made-up rows and parameters.

So a function may be renamed or rewritten, but not changed. One that differs only where no made-up
row lies goes unnoticed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._engine.tracing.functions import as_argument, trace
from ..._engine.tracing.graph import UntraceableError
from ..._engine.tracing.programs import assemble, evaluate_program
from ..._engine.tracing.symbols import symbol
from ..._results.saving.schema import expect_array
from .models import Model

Marks = dict[str, np.ndarray]  # by the argument of `mf.load` that takes each function

# These are part of the saved format.
_SIZES_OF_X = np.repeat([0.01, 1, 1, 100, 1e4], 4)
_SIZES_OF_PARAMETERS = np.array([0.001, 0.1, 1, 1, 3])
_SHAPE = len(_SIZES_OF_PARAMETERS), len(_SIZES_OF_X)  # of a mark
_GOLDEN_RATIO = (1 + 5**0.5) / 2

_ROUNDING = 1e-6  # the share by which two ways of writing one formula may differ
_UNLIKE = 0.1  # the share of the values at which one of those may lose more digits, or overflow


def _made_up(inputs: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """x as (inputs, rows), and (sets, count) parameters. They are positive, and all different."""
    sets, rows = _SHAPE
    numbers = 0.5 + (_GOLDEN_RATIO * np.arange(1, 1 + inputs * rows + sets * count)) % 1
    x = numbers[: inputs * rows].reshape(inputs, rows)
    parameters = numbers[inputs * rows :].reshape(sets, count)
    return x * _SIZES_OF_X, parameters * _SIZES_OF_PARAMETERS[:, None]


def mark_model(model: Model) -> np.ndarray:
    """Of a curve, which may be compiled."""
    x, parameters = _made_up(model.inputs, model.count)
    return np.array([model.evaluate(x, own) for own in parameters])


def mark_formula(function: Callable, inputs: int, count: int, takes_y: bool) -> np.ndarray:
    """Of a likelihood or its mean. It is NaN if the function cannot be traced."""
    x, parameters = _made_up(inputs, count)
    y = [np.resize([1.0, 0.0, 2.0, 0.4], len(_SIZES_OF_X))] if takes_y else []
    given: list[Any] = [*y, *x, *parameters.T[..., None]]
    symbols = list(map(symbol, range(len(given))))
    predictors = as_argument(symbols[len(y) : -count])
    try:
        value = trace(function, *symbols[: len(y)], predictors, *symbols[-count:])
    except UntraceableError:
        return np.full(_SHAPE, np.nan)
    values = evaluate_program(Runner(1), assemble([value], len(given)), given)[0]
    return np.broadcast_to(values, _SHAPE).copy()


def check_marks(marks: Marks | None) -> None:
    """After loading."""
    for mark in (marks or {}).values():
        expect_array(mark, _SHAPE)


@np.errstate(all="ignore")
def are_alike(saved: np.ndarray, found: np.ndarray) -> bool:
    """Where the saved one has values. A tiny value may be all rounding, so it is not judged."""
    known = np.isfinite(saved)
    if not known.any():
        return not np.isfinite(found).any()
    floor = _ROUNDING**2 * min(np.median(np.abs(saved[known])), 1)
    same = np.isclose(found[known], saved[known], rtol=_ROUNDING, atol=floor)
    return bool(np.mean(~same) <= _UNLIKE)
