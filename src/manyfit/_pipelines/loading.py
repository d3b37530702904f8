"""Opening saved results."""

import os
from collections.abc import Callable
from typing import Any

from .._results.fit import Fit
from .._results.saving import schema, storage
from .streams.accumulator import Accumulator


def load(
    path: str | os.PathLike,
    *,
    model: Callable | None = None,
    jac: Callable | None = None,
    mean: Callable | None = None,
) -> Any:
    """Open what `Fit.save` or `Accumulator.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or Path
    model, jac, mean : function, optional
        For a fit of your own function, which it needs again in order to predict.

    Returns
    -------
    Fit or Accumulator

    Raises
    ------
    ValueError
        If the file is foreign, truncated or damaged, or from a newer manyfit.
    """
    kind, state = storage.read(path)
    try:
        if kind == "Accumulator":
            loaded = Accumulator.__new__(Accumulator)
            loaded.__setstate__(state)
            return loaded
        tables, description = schema.to_tables(state), state["description"]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from None
    if model is not None:
        if not hasattr(description.coding, "attach"):
            raise ValueError(
                f"model= is for your own function, and this fit is from {description.estimator}."
            )
        description.coding.attach(model, jac, mean, description.terms)
    return Fit(tables, description)
