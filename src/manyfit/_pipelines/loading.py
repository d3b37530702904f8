"""Opening saved results."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from .._results.choosing.best import restore_best
from .._results.description import Description
from .._results.fit import Fit
from .._results.saving import schema, storage
from .streams.accumulator import Accumulator

_Functions = Callable | Mapping[str, Callable] | None  # of a `Best`, by its candidates' names


def _check_functions(given: dict[str, _Functions]) -> None:
    for name, value in given.items():
        if value is None:
            continue
        for function in value.values() if isinstance(value, Mapping) else [value]:
            if not callable(function):
                raise TypeError(f"{name} is {function!r:.60}; pass the function itself.")
        if given["model"] is None:
            raise TypeError(f"{name}= goes with model=; pass that too.")


def _by_candidate(argument: str, given: _Functions, names: list[str]) -> Mapping[str, Callable]:
    """`names` are the candidates that are of the user's own functions. Each needs its model."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        given = {names[0]: given} if len(names) == 1 else {}
    lacks_some = not given or (argument == "model" and len(given) < len(names))
    if lacks_some or not given.keys() <= {*names}:
        example = ", ".join(f"{name!r}: ..." for name in names)
        raise ValueError(f"Each candidate has its own function; pass {argument}={{{example}}}.")
    return given


def _attach(descriptions: dict[str, Description], given: dict[str, _Functions], kind: str) -> None:
    """Give the user's functions to the fits that are of one."""
    names = [name for name, own in descriptions.items() if hasattr(own.coding, "attach")]
    if not names:
        estimator = next(iter(descriptions.values())).estimator
        raise ValueError(f"model= is for your own function, and this fit is from {estimator}.")
    if kind != "Best" and any(isinstance(value, Mapping) for value in given.values()):
        raise TypeError("A dict of functions is for a Best. This is one fit; pass its function.")
    functions = [_by_candidate(argument, value, names) for argument, value in given.items()]
    for name in names:
        coding: Any = descriptions[name].coding
        try:
            coding.attach(*(own.get(name) for own in functions), descriptions[name].terms)
        except ValueError as error:
            if kind != "Best":
                raise
            raise ValueError(f"For the candidate {name!r}: {error}") from None


def load(
    path: str | os.PathLike,
    *,
    model: _Functions = None,
    jac: _Functions = None,
    mean: _Functions = None,
) -> Any:
    """Open what `Fit.save`, `Best.save` or `Accumulator.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or Path
    model, jac, mean : function or dict of functions, optional
        For a fit of your own function, which it needs again in order to predict. A `Best` of
        several such candidates takes a dict, by their names.

    Returns
    -------
    Fit, Best or Accumulator

    Raises
    ------
    ValueError
        If the file is foreign, truncated or damaged, or from a newer manyfit; or if `model` or
        `mean` does not have the fitted function's values at some made-up rows.

    Examples
    --------
    >>> mf.ols([0, 1, 2], [1, 3, 2]).save("line.mf")
    >>> mf.load("line.mf").predict([4]).round(3)
    array([3.5])
    """
    given = {"model": model, "jac": jac, "mean": mean}
    _check_functions(given)
    kind, state = storage.read(path)
    if kind == "Accumulator" and model is not None:
        raise ValueError("model= is for a fit of your own function, and this is an Accumulator.")
    try:
        if kind == "Accumulator":
            loaded = Accumulator.__new__(Accumulator)
            loaded.__setstate__(state)
            return loaded
        states = state["candidates"] if kind == "Best" else {"": state}
        fits = {
            name: Fit(schema.to_tables(own), own["description"]) for name, own in states.items()
        }
        result = restore_best(fits, state) if kind == "Best" else fits[""]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from None
    if model is not None:
        _attach({name: own["description"] for name, own in states.items()}, given, kind)
    return result
