"""Sends a call on Dask collections to the lazy drivers, without importing Dask for the others."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from .._inputs.frames import library_of
from .._results.fit import Fit

Parameters = ParamSpec("Parameters")


def is_lazy(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_lazy, value[:64]))
    return library_of(value) in ("dask", "xarray") and sys.modules["dask"].is_dask_collection(value)


def accepts_dask(estimator: Callable[Parameters, Fit]) -> Callable[Parameters, Fit]:
    @functools.wraps(estimator)
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        if "dask" in sys.modules:
            for value in (*arguments, keywords.get("X"), keywords.get("x"), keywords.get("y")):
                if type(value) is not np.ndarray and value is not None and is_lazy(value):
                    from .lazy import fit_lazily

                    named = inspect.signature(estimator).bind(*arguments, **keywords).arguments
                    shared = named.pop("options", {})
                    return fit_lazily(dispatch, named | shared)
        return estimator(*arguments, **keywords)

    return dispatch
