"""Sends a call on lazy or sparse data to its engine, and imports none for the others."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

import numpy as np

from .._inputs.containers.frames import library_of
from .._inputs.containers.lazy_tables import is_lazy_table
from .._inputs.containers.sparse import is_sparse
from .._inputs.formula.text.parts import OneSided, is_one_sided
from .._inputs.holdout import HOLDOUT
from .._inputs.options import Keywords, Options
from .._results.fit import Fit
from .._spec import Spec
from .._types import DaskCollection
from .parts import Call
from .sparse import fit_sparse
from .streams.tables import fit_table

if TYPE_CHECKING:
    from .lazy import LazyFit

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", bound=Fit, covariant=True)
# By an estimator's first parameter, how it takes columns. Not all of these take a formula.
_COLUMNS = {"x": "frame['x'], frame['y']", "y": "frame['y']", "Y": "frame[['a', 'b']]"}
_PLAIN = frozenset({np.ndarray, str, type(None)})


def is_lazy(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(is_lazy, value[:64]))
    return (
        "dask" in sys.modules
        and library_of(value) in ("dask", "xarray")
        and sys.modules["dask"].is_dask_collection(value)
    )


def _fit_if_response(call: Call, matrix: Any) -> Fit | None:
    """Any other sparse argument is refused where it is read, as is y in a cross-validation."""
    if matrix is not call.arguments.get("y") or HOLDOUT in call.arguments:
        return None
    if isinstance(call.arguments[call.design], str):
        raise TypeError(
            "Sparse responses go beside a formula with none, as in mf.ols('~ a + b', frame, y=Y)."
        )
    _refuse_sparse_beside_lazy(call)
    return fit_sparse(call)


def _refuse_sparse_beside_lazy(call: Call) -> None:
    values = call.arguments.values()
    if any(map(is_sparse, values)) and any(map(is_lazy, values)):
        raise TypeError("A sparse matrix goes with data in memory; compute the lazy arguments.")


def _fit_on_dask(call: Call, _: Any) -> Any:
    from .dask.lazy import fit_on_dask

    _refuse_sparse_beside_lazy(call)
    return fit_on_dask(call)


def _engine_of(value: Any) -> Callable[[Call, Any], Any] | None:
    """It may still leave the call to be run in memory, by returning None."""
    if is_sparse(value):
        return _fit_if_response
    if is_lazy(value):
        return _fit_on_dask
    if library_of(value) == "pyspark":
        from .spark.lazy import fit_on_spark

        return fit_on_spark
    return fit_table if is_lazy_table(value) else None


class Estimator(Protocol[Parameters, Result]):
    spec: Spec

    @overload
    def __call__(self, X: DaskCollection, /, *a: Any, **k: Any) -> "LazyFit": ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, X: Any, y: DaskCollection, /, *a: Any, **k: Any) -> "LazyFit": ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, X: str, frame: Any, /, *a: Any, y: Any, **k: Any) -> Result: ...
    @overload
    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result: ...


def _readable_signature(function: Callable, spec: Spec) -> inspect.Signature:
    """For `help` and completion: names and defaults, with the shared options spelt out.

    The types would fill a screen once their aliases are expanded. The docstring says what each
    argument takes, and type checkers read the source.
    """
    *named, _options = inspect.signature(function).parameters.values()
    defaults = Options()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(defaults, name))
        for name in Keywords.__annotations__
        if spec.takes(name)
    ]
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in named]
    return inspect.Signature(untyped + shared)


def _check_form(name: str, first: str, arguments: tuple, keywords: dict) -> None:
    """Advise a call that works. The `first` parameter is data, or else the caller's function."""
    if first in _COLUMNS:
        if "data" in keywords:
            raise TypeError(f"Pass the data by position, as in mf.{name}({_COLUMNS[first]}).")
    elif "data" in keywords or (arguments and isinstance(arguments[0], str)):
        raise TypeError(
            f"mf.{name} takes no formula and no data=. Pass a function and then the columns, as in "
            f"mf.{name}({first}, {_COLUMNS['x']})."
        )


def estimator(
    spec: Spec,
) -> Callable[[Callable[Parameters, Result]], Estimator[Parameters, Result]]:
    """Makes a function that ends in `**options` the public one of this spec."""

    def decorate(function: Callable[Parameters, Result]) -> Any:
        signature = inspect.signature(function)
        first = next(iter(signature.parameters))

        @functools.wraps(function)
        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            if first != "X":
                _check_form(spec.name, first, arguments, keywords)
            if spec.rewrites and arguments and isinstance(arguments[0], str):
                formula, own = spec.rewrites(arguments[0])
                if twice := own.keys() & keywords.keys():
                    raise TypeError(f"The formula says what {min(twice)}= would; pass only one.")
                arguments = (formula, *arguments[1:])
                keywords = dict(**keywords, **own)
            if len(arguments) > 1 and "y" in keywords and isinstance(arguments[0], str):
                if not is_one_sided(arguments[0]):
                    raise TypeError(
                        "With y=, leave the response out of the formula, as in '~ a + b'."
                    )
                arguments = OneSided(*arguments[:2]), keywords.pop("y"), *arguments[2:]
            for value in (*arguments, keywords.get("X"), keywords.get("x"), keywords.get("y")):
                if type(value) not in _PLAIN and (engine := _engine_of(value)) is not None:
                    named = signature.bind(*arguments, **keywords).arguments
                    shared = named.pop("options", {})
                    if (fit := engine(Call(dispatch, named | shared), value)) is not None:
                        return fit
            return function(*arguments, **keywords)

        vars(dispatch).update(spec=spec, __signature__=_readable_signature(function, spec))
        return dispatch

    return decorate
