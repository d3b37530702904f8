"""The arguments of a call with a model: its parameters, their bounds and their starts."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._checks import check_max_iter, is_number
from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._inputs.containers.arrays import as_block
from ..._inputs.containers.cubes import CubeCoding
from ..._inputs.containers.source import PlainCoding, read_block
from ..._inputs.options import Options
from ..._inputs.parsing import read_sample
from ..._inputs.reading import is_formula
from ..._inputs.sample import Sample
from ..arguments import in_order_of_fits, in_order_of_terms, read_bounds
from .coding import CurveCoding, parameter_names
from .driver import Method, fit_curves
from .predictors import choose_curve_coding

_TRIAL_ROWS = 1000  # on which a model's shape is checked


def _count_parameters(model: Callable, p0: Any, fixed: Mapping) -> int:
    if isinstance(p0, Mapping):
        return len({*p0, *fixed})
    if p0 is not None:
        return np.atleast_1d(as_block(p0, "p0").values).shape[-1]
    parameters = inspect.signature(model).parameters.values()
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
        raise ValueError("The model takes any number of parameters; pass p0= to say how many.")
    return len(parameters) - 1


@np.errstate(invalid="ignore")
def read_starts(sample: Sample, p0: Any, bounds: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """A row for each fit. Without p0 a start is midway between its bounds, 1 inside its only
    bound, or 1.
    """
    lower, upper = bounds
    shape = (*sample.data.axes, len(names))
    if p0 is None:
        bounded = np.isfinite(bounds)
        starts = np.select(
            [bounded.all(axis=0), *bounded], [lower / 2 + upper / 2, lower + 1, upper - 1], 1.0
        )
    else:
        given = in_order_of_fits(sample, p0, "p0") if np.ndim(p0) > 1 else p0
        if isinstance(given, Mapping):
            given = {k: lower[j] for j, k in enumerate(names) if lower[j] == upper[j]} | dict(given)
        given = in_order_of_terms(given, names, "p0")
        starts = np.atleast_1d(read_block(given, "p0", "D").floats())
    if (lower == upper).any():
        starts = np.where(lower == upper, lower, starts)
    for k, name in enumerate(names):
        if ((starts[..., k] < lower[k]) | (starts[..., k] > upper[k])).any():
            raise ValueError(f"p0 starts {name} outside its bounds, [{lower[k]}, {upper[k]}].")
    try:
        return np.broadcast_to(starts, shape).reshape(-1, len(names))
    except ValueError:
        raise ValueError(
            f"p0 has shape {starts.shape}; it must be {shape[-1:]} or {shape}."
        ) from None


def _check_output(function: Any, name: str, data: Data, start: np.ndarray, shape: tuple) -> None:
    """In compiled code a wrong shape would only look like a fit that fails."""
    if data.starts is None or data.stops is None:
        rows = slice(_TRIAL_ROWS)
    else:
        rows = slice(data.starts[-1], data.stops[-1])
    first_fit = (0,) * len(data.axes)
    x = np.hstack([block.at((*first_fit, rows)).floats() for block in data.regressors]).T.copy()
    plain = getattr(function, "py_func", function)
    try:
        with np.errstate(all="ignore"):
            found = np.shape(plain(x[0] if len(x) == 1 else x, *start))
    except Exception:  # it may take only scalars, or refuse these rows
        return
    if found not in ((), (1,), (x.shape[1], *shape)):
        raise ValueError(
            f"The {name} returns shape {found} for {x.shape[1]} rows; it must return "
            f"{(x.shape[1], *shape)}."
        )


class CurveCall(NamedTuple):
    """A call's arguments, once they are read."""

    sample: Sample
    coding: CurveCoding
    names: tuple[str, ...]
    starts: np.ndarray
    trusted: bool  # the caller chose them
    max_iter: int

    def fit(self, data: Data) -> Tables:
        """By least squares."""
        return self.refit(self.sample.runner, data, self.starts, self.trusted)

    def refit(self, runner: Runner, data: Data, starts: np.ndarray, trusted: bool = True) -> Tables:
        """The same, for other rows and starts."""
        method = Method(self.coding.prepared(), self.coding.bounds, starts, trusted, self.max_iter)
        return fit_curves(runner, self.sample.options.spec, data, method)


def _hold_fixed(limits: np.ndarray, fixed: Mapping, names: tuple[str, ...]) -> None:
    """Make both of each fixed parameter's bounds its value."""
    for name, value in fixed.items():
        finite = is_number(value) and math.isfinite(value)
        if name not in names or len(fixed) == len(names) or not finite:
            raise ValueError(
                f"fixed must give a finite number for some of {', '.join(names)}, and not all."
            )
        lower, upper = limits[:, names.index(name)]
        if not lower <= value <= upper:
            raise ValueError(f"fixed holds {name} outside its bounds, [{lower}, {upper}].")
        limits[:, names.index(name)] = value


def read_model(
    model: Callable,
    p0: Any,
    bounds: Any,
    jac: Any,
    settings: Options,
    takes_y: bool = False,
    fixed: Any = None,
) -> tuple[CurveCoding, tuple[str, ...]]:
    """A model's coding, and its parameters' names. One that is `fixed` has equal bounds."""
    arguments = "y, x, a, b" if takes_y else "x, a, b"
    if not callable(model) or not (jac is None or callable(jac)):
        raise TypeError(f"The model, and any jac, must be functions of ({arguments}, ...).")
    if not isinstance(fixed := {} if fixed is None else fixed, Mapping):
        raise TypeError("fixed must map parameters' names to their values.")
    if not (names := parameter_names(model, _count_parameters(model, p0, fixed), takes_y)):
        raise ValueError("The model has no parameters after x.")
    limits = read_bounds(bounds, names)
    _hold_fixed(limits, fixed, names)
    unit = settings.time_unit
    reader = (
        PlainCoding(unit, vector=True) if settings.dim is None else CubeCoding(unit, settings.dim)
    )
    return CurveCoding(unit, reader, model, jac, limits, takes_y=takes_y), names


def read_curve(
    model: Callable,
    x: Any,
    y: Any,
    p0: Any,
    bounds: Any,
    jac: Any,
    settings: Options,
    max_iter: Any,
    fixed: Any = None,
) -> CurveCall:
    max_iter = check_max_iter(max_iter)
    coding, names = read_model(model, p0, bounds, jac, settings, fixed=fixed)
    if is_formula(x) or (isinstance(x, str) and settings.dim is None):
        raise TypeError(
            f"x is the text {x!r:.60}, but the model takes a formula's place. Pass the columns, "
            "as in frame['x'], frame['y']."
        )
    if settings.dim is None:
        x, y = choose_curve_coding(coding, x, y, settings)
    sample = read_sample(x, y, settings, coding)
    data = sample.data
    starts = read_starts(sample, p0, coding.bounds, names)
    for function, name, shape in (model, "model", ()), (jac, "Jacobian", (len(names),)):
        if function is not None and data.count:
            _check_output(function, name, data, starts[0], shape)
    return CurveCall(sample, coding, names, starts, p0 is not None, max_iter)
