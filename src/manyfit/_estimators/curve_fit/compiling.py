"""A model that cannot be traced, as machine code that the kernels can call."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.np.unsafe.ndarray import to_fixed_tuple

from ..._engine.tracing.functions import NUMERICAL_PACKAGES, is_own_function, names_in, rebuilt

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
class Frozen:
    """A function, which equals another while all that it would compute with is the same."""

    function: Callable = dataclasses.field(compare=False)
    fingerprint: Any

    @classmethod
    def of(cls, function: Callable) -> "Frozen":
        return cls(function, _fingerprint(function))


def compile_model(key: Frozen, name: str, *sizes: int) -> Any:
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
        "NumPy that Numba supports. The cause:\n  " + "\n  ".join(lines[:8])
    ) from None
