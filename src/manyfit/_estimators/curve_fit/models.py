"""A model as the kernels take it: traced if it can be, and otherwise compiled by Numba."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._engine.tracing.frozen import Frozen
from ..._engine.tracing.functions import as_argument, trace
from ..._engine.tracing.graph import UntraceableError
from ..._engine.tracing.programs import assemble, evaluate_program, slopes, substituted
from ..._engine.tracing.symbols import operate, symbol
from ..._kernels.interpreter.program import Program
from .compiling import compile_model
from .cycles import Cycle, find_cycles
from .points import Curve
from .starts import plan_recipes
from .units import linear_parameters, positive_parameters


class Model:
    """A traced one has a `value` and `slopes`: symbols, whose inputs are the predictors and then
    the parameters. For a compiled one, `obstacle` says why it could not be traced.
    """

    def __init__(self, function: Frozen, jac: Frozen | None, inputs: int, count: int) -> None:
        symbols = list(map(symbol, range(inputs + count)))
        self.function = function
        self.inputs = inputs
        self.count = count
        self.parameters = symbols[inputs:]
        self.obstacle = ""
        self.cycles: list[Cycle] = []
        self._compiled: Any = None
        self._compiled_jac: Any = None
        try:
            self.value = self.traced(symbols[:inputs], self.parameters)
            self.slopes = [slopes([self.value], by)[0] for by in self.parameters]
            self.cycles = find_cycles(self.value, symbols, inputs)
            values = [self.value]
            finite_slopes = [operate("finite", slope) for slope in self.slopes]
        except UntraceableError as error:
            self.obstacle = str(error)
            self._compiled = compile_model(function, "model", inputs, count, 0)
            if jac:
                self._compiled_jac = compile_model(jac, "Jacobian", inputs, count, count)
            values = finite_slopes = []
        same_for_all_rows = range(inputs, inputs + count)
        self._values = assemble(values, inputs + count, same_for_all_rows)
        self._slopes = assemble(finite_slopes, inputs + count, same_for_all_rows)
        self._by_row = assemble(values, inputs + count)

    def traced(self, predictors: list, parameters: list) -> Any:
        return trace(self.function.function, as_argument(predictors), *parameters)

    def require_traced(self, purpose: str) -> None:
        if self.obstacle:
            raise TypeError(f"{purpose} needs a model of one row at a time, but {self.obstacle}.")

    def at(self, inputs: Sequence[Any]) -> tuple[Any, list]:
        """The value and the slopes, of other symbols."""
        value, *rest = substituted([self.value, *self.slopes], inputs)
        return value, rest

    def evaluate(self, x: Any, parameters: Any) -> np.ndarray:
        """x has the predictors first. A traced model takes any arrays that broadcast."""
        if not self.obstacle:
            return evaluate_program(Runner(1), self._by_row, [*x, *parameters])[0]
        out = np.empty(x.shape[1])
        pointer = ctypes.POINTER(ctypes.c_double)
        x_copy, parameters_copy = (a.copy().ctypes.data_as(pointer) for a in (x, parameters))
        self._compiled.ctypes(x_copy, len(out), parameters_copy, out.ctypes.data_as(pointer))
        return out

    @functools.cached_property
    def _linearised(self) -> Program:
        finite_slopes = [operate("finite", slope) for slope in self.slopes]
        return assemble([self.value, *finite_slopes], self.inputs + self.count)

    def linearise(self, runner: Runner, inputs: Sequence[Any]) -> np.ndarray:
        """A traced model's value and its slopes, at predictors and parameters that broadcast."""
        return evaluate_program(runner, self._linearised, inputs)

    @functools.cached_property
    def _linear(self) -> np.ndarray:
        return linear_parameters(self.evaluate, self.inputs, self.count)

    @functools.cached_property
    def positive(self) -> np.ndarray:
        return positive_parameters(self.evaluate, self.inputs, self.count)

    def is_linear(self) -> np.ndarray:
        """In each parameter."""
        return self._linear > 0

    def nonlinear(self) -> np.ndarray:
        """The places of the parameters that do not enter linearly."""
        return np.flatnonzero(self._linear == 0)

    @functools.lru_cache(16)  # noqa: B019
    def recipes(self, fixed: tuple[bool, ...]) -> np.ndarray:
        """For the search's draws."""
        drawn = (self._linear == 0) & ~np.array(fixed)
        return plan_recipes(self.evaluate, self.inputs, drawn, self.cycles)

    def curve(self, bounds: np.ndarray) -> Curve:
        return Curve(
            function=self._compiled.address if self._compiled else 0,
            jacobian=self._compiled_jac.address if self._compiled_jac else 0,
            bounds=bounds,
            linear=np.where(bounds[0] < bounds[1], self._linear, 0),
            values=self._values,
            slopes=self._slopes,
        )


prepare_model = functools.lru_cache(64)(Model)
