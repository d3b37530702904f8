"""A model written for SciPy, as machine code that the kernels can call."""

import dataclasses
import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.np.unsafe.ndarray import to_fixed_tuple

from ..._engine.data import Block
from ..._engine.tracing.functions import (
    NUMERICAL_PACKAGES,
    is_own_function,
    names_in,
    rebuilt,
    trace,
)
from ..._engine.tracing.symbols import symbol
from ..._inputs.containers.cubes import CubeCoding
from ..._inputs.containers.source import PlainCoding, Source
from ..._results.description import Description
from ..._results.saving.schema import expect_array
from ..._results.saving.storage import storable
from .points import Curve
from .starts import linear_parameters, plan_draws

_POINTER = numba.types.CPointer(numba.float64)
_SIGNATURE = numba.void(_POINTER, numba.int64, _POINTER, _POINTER)
_jit = numba.njit(error_model="numpy", boundscheck=True)


def _fingerprint(value: Any, names: tuple = (), seen: tuple = ()) -> Any:
    """All that Numba would freeze into the machine code, by value."""
    value = getattr(value, "py_func", value)
    if any(value is other for other in seen):
        return None
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, tuple):
        return tuple(_fingerprint(item, names, seen) for item in value)
    if is_own_function(value):
        names = tuple(names_in(value.__code__))
        reached = [value.__globals__.get(name) for name in names] + [
            c.cell_contents for c in value.__closure__ or ()
        ]
        return value.__code__, _fingerprint((*reached, value.__defaults__), names, (*seen, value))
    if (
        isinstance(value, types.ModuleType)
        and value.__name__.partition(".")[0] not in NUMERICAL_PACKAGES
    ):
        return value, _fingerprint(
            tuple(vars(value).get(name) for name in names), names, (*seen, value)
        )
    return value if callable(value) or isinstance(value, types.ModuleType) else repr(value)


def _jit_with_helpers(value: Any, seen: tuple = ()) -> Any:
    """A plain function, compiled afresh together with those that it calls. Arrays are copied."""
    value = getattr(value, "py_func", value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if not is_own_function(value) or value in seen:
        return value
    return _jit(rebuilt(value, functools.partial(_jit_with_helpers, seen=(*seen, value)), {}))


def _on_arrays(model: Any, inputs: int, count: int, outputs: int) -> Any:
    shape = _jit((lambda rows: (inputs, rows)) if inputs > 1 else (lambda rows: (rows,)))
    out_shape = _jit((lambda rows: (rows, outputs)) if outputs else (lambda rows: (rows,)))

    def run(x: Any, rows: int, parameters: Any, out: Any) -> None:
        arguments = to_fixed_tuple(numba.carray(parameters, count), count)
        numba.carray(out, out_shape(rows))[:] = model(numba.carray(x, shape(rows)), *arguments)

    return _jit(run)


def _on_scalars(model: Any, inputs: int, count: int, outputs: int) -> Any:
    """For a model that uses `math` or branches on x."""
    point = _jit((lambda x, i: x[:, i]) if inputs > 1 else (lambda x, i: x[0, i]))

    def run(x: Any, rows: int, parameters: Any, out: Any) -> None:
        arguments = to_fixed_tuple(numba.carray(parameters, count), count)
        for i in range(rows):
            numba.carray(out, (rows, max(outputs, 1)))[i, :] = model(
                point(numba.carray(x, (inputs, rows)), i), *arguments
            )

    return _jit(run)


def _guarded(run: Any, outputs: int) -> Any:
    def guarded(x: Any, rows: int, parameters: Any, out: Any) -> None:
        try:
            run(x, rows, parameters, out)
        except Exception:
            numba.carray(out, rows * outputs)[:] = math.nan

    return numba.cfunc(_SIGNATURE)(guarded)


@dataclasses.dataclass(frozen=True)
class _Key:
    function: Callable = dataclasses.field(compare=False)
    fingerprint: Any


@functools.lru_cache(64)
def _compile(key: _Key, name: str, *sizes: int) -> Any:
    model, failure = _jit_with_helpers(key.function), None
    for wrap in (_on_arrays, _on_scalars):
        try:
            run = wrap(model, *sizes)
            run.compile(_SIGNATURE)
            return _guarded(run, max(sizes[-1], 1))
        except (NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
            failure = failure or error
    lines = [
        line
        for line in str(failure).splitlines()
        if line.strip() and not line.startswith("Failed in")
    ]
    raise TypeError(
        f"Numba cannot compile the {name}. It may use numbers, arrays, `math` and the part of "
        "NumPy "
        "that Numba supports. The cause:\n  " + "\n  ".join(lines[:8])
    ) from None


def parameter_names(model: Any, count: int) -> tuple[str, ...]:
    function = getattr(model, "py_func", model)
    if not isinstance(function, types.FunctionType):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a plain function, model(x, a, b, ...)."
        )
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(count + 1)).arguments
    except TypeError:
        raise ValueError(
            f"p0 has {count} values, which does not suit the model's parameters {signature}."
        ) from None
    names = [
        [f"{name}[{k}]" for k in range(len(v))] if isinstance(v, tuple) else [name]
        for name, v in bound.items()
    ]
    return tuple(name for group in names for name in group)[1:]


@storable
@dataclasses.dataclass
class CurveCoding:
    """Reads predictors, and holds the model as it was when it was fitted."""

    time_unit: str
    reader: PlainCoding | CubeCoding
    model: Callable | None
    jac: Callable | None
    bounds: np.ndarray
    inputs: int = 0
    _compiled: tuple | None = None
    _traced: tuple | None = None

    def __getstate__(self) -> dict:
        return vars(self) | {"_compiled": None, "_traced": None}

    def without_code(self) -> "CurveCoding":
        return dataclasses.replace(self, model=None, jac=None, _compiled=None)

    def check(self, description: Description) -> None:
        """After loading."""
        expect_array(self.bounds, (2, len(description.terms)))
        if self.inputs != description.inputs:
            raise ValueError("its description does not match its tables")

    def attach(self, model: Callable, jac: Callable | None, terms: tuple[str, ...]) -> None:
        if (names := parameter_names(model, len(terms))) != terms:
            raise ValueError(f"The model's parameters are {names}, and the fit's are {terms}.")
        self.model, self.jac = model, jac

    def _functions(self) -> tuple:
        if self.model is None:
            raise ValueError("A saved fit holds no code; pass its function to mf.load as model=.")
        if self._compiled is None:
            count = self.bounds.shape[1]
            self._compiled = tuple(
                function
                and _compile(
                    _Key(function, _fingerprint(function)), name, self.inputs, count, outputs
                )
                for function, name, outputs in (
                    (self.model, "model", 0),
                    (self.jac, "Jacobian", count),
                )
            )
        return self._compiled

    def curve(self) -> Curve:
        model, jac = self._functions()
        linear = linear_parameters(model, self.inputs, self.bounds.shape[1])
        return Curve(model.address, jac.address if jac else 0, self.bounds, linear)

    def traced(self) -> tuple[Any, list]:
        """The model's value and its parameters, as the inputs after the predictors."""
        if self.model is None:
            raise ValueError("A saved fit holds no code; pass its function to mf.load as model=.")
        if self._traced is None:
            x = tuple(map(symbol, range(self.inputs)))
            parameters = [symbol(self.inputs + k) for k in range(self.bounds.shape[1])]
            self._traced = (
                trace(self.model, x if self.inputs > 1 else x[0], *parameters),
                parameters,
            )
        return self._traced

    def draws(self) -> np.ndarray:
        return plan_draws(self._functions()[0], self.inputs, self.bounds.shape[1])

    def read(self, X: Any, y: Any, with_response: bool, groups: Any = None) -> Source:
        if (
            not isinstance(X, tuple)
            or isinstance(self.reader, CubeCoding)
            or not all(np.ndim(x) for x in X)
        ):
            source = self.reader.read(X, y, with_response, groups)
        else:
            source, *others = (
                self.reader.read(x, y, with_response and k == 0) for k, x in enumerate(X)
            )
            blocks: list[Block] = [block for part in (source, *others) for block in part.regressors]
            ndim = max(block.values.ndim for block in blocks)
            if len({block.values.shape[-2] for block in blocks}) > 1:
                raise ValueError(
                    f"The predictors have shapes {[np.shape(x) for x in X]}; their last axes must "
                    "match."
                )
            source.regressors = [
                block.at((None,) * (ndim - block.values.ndim) + (...,)) for block in blocks
            ]
            source.indexed += [pair for part in others for pair in part.indexed]
            source.names = tuple(f"x{k + 1}" for k in range(len(blocks)))
            source.coding = self.reader
        if not self.inputs:
            self.inputs, self.reader = len(source.names), source.coding  # type: ignore[assignment]
        source.coding = self
        return source
