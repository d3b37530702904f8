"""Functions of the coefficients, with errors by the delta method.

The function is traced, so its gradient is exact. Where the terms have profiles, a monotone function
of one term, such as an odds ratio, takes that term's limits and test.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._checks import is_number
from ..._engine.tracing.functions import trace
from ..._engine.tracing.graph import UntraceableError
from ..._engine.tracing.programs import assemble, evaluate_program, slopes
from ..._engine.tracing.symbols import symbol
from ..._kernels.interpreter.program import Program
from ..caching import derived
from ..description import Description
from ..selection import term_number
from ..statistics import Statistics
from .contrasts import FitContrast
from .estimate import Estimate, Limits, estimate_fields
from .quantities import Pivoted, Quantity

_CHECKED_ROOT = 6.0  # a function must be monotone between the term's values at ± this root
_FARTHEST_ROOT = 1e6


@dataclasses.dataclass
class _OfOneTerm:
    """A function of this term alone. In a fit where it is not monotone, `plain` serves."""

    statistics: Statistics
    program: Program  # its value, and its derivative by each term
    term: int
    plain: Pivoted

    @property
    def value(self) -> np.ndarray:
        return self.plain.value

    @property
    def stderr(self) -> np.ndarray:
        return self.plain.stderr

    @property
    def df(self) -> np.ndarray:
        return self.plain.df

    def _at(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = [values] * self.program.inputs
        found = evaluate_program(self.statistics.runner(), self.program, inputs)
        return found[0], found[1 + self.term]

    def _at_root(self, roots: Any) -> tuple[np.ndarray, np.ndarray]:
        each = np.broadcast_to(np.reshape(roots, (-1, 1)), self.statistics.coef.shape)
        return self._at(self.statistics.values_at(each)[:, self.term])

    @derived
    def _direction(self) -> np.ndarray:
        """1 where it rises, −1 where it falls, and otherwise 0."""
        rises = np.sign(self.plain.pivot.weights[:, self.term])
        for root in _CHECKED_ROOT, -_CHECKED_ROOT:
            value, slope = self._at_root(root)
            is_monotone = ~(slope * rises < 0) & ((self.value - value) * rises * root > 0)
            rises = np.where(is_monotone, rises, 0)
        return rises

    @derived
    def root(self) -> np.ndarray:
        """That of the term's value at which the function is zero; NaN if there is none."""
        from scipy.optimize.elementwise import find_root

        statistics = self.statistics
        if self._at(np.zeros(1))[0] == 0:
            at_zero = statistics.roots_at(np.zeros(statistics.coef.shape))[:, self.term]
            return np.where(self._direction, self._direction * at_zero, self.plain.root)
        roots = np.zeros(len(self.value))

        def value_at(scaled: np.ndarray, fits: np.ndarray) -> np.ndarray:
            """The root finder passes only the fits that it has not finished."""
            roots[fits] = np.sinh(scaled)
            signed = np.nan_to_num(self._at_root(roots)[0], nan=np.nan)
            return np.arcsinh(signed[fits] / self.stderr[fits])

        fits = np.flatnonzero(self._direction)
        found = self.plain.root.copy()
        if len(fits):
            reach = np.arcsinh(_FARTHEST_ROOT)
            search = find_root(value_at, (-reach, reach), args=(fits,))
            crosses = np.prod(np.sign(search.f_bracket), axis=0) < 0
            crosses |= (search.f_x == 0) & (np.abs(search.x) < reach)
            never = np.where(np.isnan(search.f_bracket).any(axis=0), found[fits], np.nan)
            found[fits] = np.where(crosses, np.sinh(search.x), never)
        return found

    @np.errstate(all="ignore")
    def limits(self, level: float) -> np.ndarray:
        own = np.sort(self._at(self.statistics.bounds(level)[..., self.term])[0], axis=0)
        return np.where(self._direction, own, self.plain.limits(level))


def _parameters(function: Callable) -> list[inspect.Parameter]:
    if isinstance(function, np.ufunc):  # which has no signature in NumPy 2.0
        names = [f"x{k + 1}" for k in range(function.nin)]
        return [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    return list(inspect.signature(function).parameters.values())


def _arguments(description: Description, function: Callable, terms: Sequence | None) -> list[int]:
    """The places of the terms that the function takes."""
    if terms is not None:
        listed = [terms] if isinstance(terms, str) else terms
        return [term_number(description, term) for term in listed]
    parameters = _parameters(function)
    names = [p.name for p in parameters if p.default is p.empty]
    are_named = all(p.kind != p.POSITIONAL_ONLY for p in parameters)  # as a ufunc's x is not
    if are_named and {*names} <= {*description.terms}:
        return list(map(description.terms.index, names))
    in_order = dict(zip(names, description.terms, strict=False))
    if are_named and (wrong := [n for n in description.terms if in_order.get(n, n) != n]):
        unknown = ", ".join(name for name in names if name not in description.terms)
        raise ValueError(
            f"The function takes the term {wrong[0]} by its name, and {unknown} is no term. They "
            f"are {', '.join(description.terms[:20])}. Name all its parameters so, or pass terms=."
        )
    takes_any_number = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    if len(names) != len(description.terms) and not takes_any_number:
        raise ValueError(
            f"The function takes {', '.join(names)}, and the terms are "
            f"{', '.join(description.terms[:20])}. "
            "Name its parameters after terms, take them all in order, or pass terms=."
        )
    return list(range(len(description.terms)))


def _traced(function: Callable, inputs: list) -> tuple[list[str] | None, list]:
    """The names of its quantities, if it returns a dict, and their expressions."""
    names: list = []

    def chosen(k: int) -> Callable:
        def one(*coefficients: Any) -> Any:
            found = function(*coefficients)
            if not isinstance(found, Mapping):
                return found
            names[:] = found
            if not names:
                raise ValueError("The function returned an empty dict.")
            return found[names[k]]

        return one

    try:
        first = trace(chosen(0), *inputs)
        others = [trace(chosen(k), *inputs) for k in range(1, len(names))]
    except UntraceableError as error:
        raise TypeError(f"derive needs the function's derivatives, but {error}.") from None
    return list(map(str, names)) or None, [first, *others]


def _quantity(statistics: Statistics, expression: Any, inputs: list) -> Quantity:
    program = assemble([expression, *(slopes([expression], b)[0] for b in inputs)], len(inputs))
    coef = np.where(statistics.estimable, statistics.coef, np.nan)
    value, *gradient = evaluate_program(statistics.runner(), program, list(coef.T))
    contrast = FitContrast(statistics, np.column_stack(gradient), value, in_basis=False)
    involved = np.flatnonzero(program.outputs[1:] >= 0)
    stderr = contrast.stderr
    if statistics.description.lacks("stderr"):
        return Pivoted(value, stderr, contrast)
    unknown = np.isnan(statistics.stderr[:, involved]).any(axis=1)
    plain = Pivoted(value, np.where(unknown, np.nan, stderr), contrast)
    if statistics.has_curved_roots and len(involved) == 1:
        return _OfOneTerm(statistics, program, int(involved[0]), plain)
    return plain


def _moved_limits(limits: Limits, shift: float, level: float) -> np.ndarray:
    return limits(level) + shift


@np.errstate(all="ignore")
def derive(
    statistics: Statistics, function: Callable, terms: Sequence | None, null: Any
) -> Estimate:
    if not callable(function):
        raise TypeError("derive takes a function of coefficients, such as lambda a, b: a / b.")
    if not is_number(null) or not np.isfinite(null):
        raise ValueError(f"null is {null!r}; pass the number to test against.")
    places = _arguments(statistics.description, function, terms)
    inputs = list(map(symbol, range(statistics.coef.shape[1])))
    names, expressions = _traced(function, [inputs[k] for k in places])
    quantities = [_quantity(statistics, own - null, inputs) for own in expressions]
    fields = estimate_fields(statistics, quantities, names)
    fields["estimate"] = fields["estimate"] + null
    fields["_limits"] = functools.partial(_moved_limits, fields["_limits"], null)
    return Estimate(**fields, null=float(null))
