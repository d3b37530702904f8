"""Opening saved results."""

import os
from collections.abc import Callable
from typing import Any

from .._results.choosing.best import restore_best
from .._results.description import Description
from .._results.fit import Fit
from .._results.saving import schema, storage
from .streams.accumulator import Accumulator


def _attach(descriptions: list[Description], *functions: Callable | None) -> None:
    """Give the user's functions to the fits that are of one."""
    own = [description for description in descriptions if hasattr(description.coding, "attach")]
    if not own:
        estimator = descriptions[0].estimator
        raise ValueError(f"model= is for your own function, and this fit is from {estimator}.")
    for description in own:
        description.coding.attach(*functions, description.terms)  # type: ignore[attr-defined]


def load(
    path: str | os.PathLike,
    *,
    model: Callable | None = None,
    jac: Callable | None = None,
    mean: Callable | None = None,
) -> Any:
    """Open what `Fit.save`, `Best.save` or `Accumulator.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or Path
    model, jac, mean : function, optional
        For a fit of your own function, which it needs again in order to predict.

    Returns
    -------
    Fit, Best or Accumulator

    Raises
    ------
    ValueError
        If the file is foreign, truncated or damaged, or from a newer manyfit.

    Examples
    --------
    >>> mf.ols([0, 1, 2], [1, 3, 2]).save("line.mf")
    >>> mf.load("line.mf").predict([4]).round(3)
    array([3.5])
    """
    for name, function in {"model": model, "jac": jac, "mean": mean}.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} is {function!r:.60}; pass the function itself.")
        if function is not None and model is None:
            raise TypeError(f"{name}= goes with model=; pass that too.")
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
        _attach([own["description"] for own in states.values()], model, jac, mean)
    return result
