"""Opening saved results. Kernels trust their tables, so every shape is checked first."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._engine.tables import Tables, factor_width
from .._inputs.curves import CurveCoding, parameter_names
from .._kernels.results import LOG_WEIGHTS
from .._kernels.totals import totals_size
from .._results import storage
from .._results.description import ESTIMATORS, Description
from .._results.fit import Fit
from .accumulator import Accumulator, Stream


def _expect(array: Any, shape: tuple, dtype: Any = np.float64) -> None:
    if (
        type(array) is not np.ndarray
        or (array.shape, array.dtype) != (shape, dtype)
        or not array.flags.c_contiguous
    ):
        raise ValueError(f"an array should be {np.dtype(dtype)} of shape {shape}")


def _check_fit(tables: Tables, description: Description) -> None:
    count, terms, results = math.prod(description.shape), len(description.terms), tables.results
    regressors, coding = terms - description.intercept, description.coding
    triangle = (regressors + 1) * (regressors + 2) // 2
    _expect(results.coef, (count, terms))
    _expect(results.stderr, (count, terms))
    _expect(results.summary, (count, LOG_WEIGHTS + (results.summary.shape[1] > LOG_WEIGHTS)))
    _expect(results.flags, (count,), np.int32)
    _expect(results.slots, (count * bool(len(results.slots)),), np.int64)
    _expect(results.factors, (len(results.factors), factor_width(regressors)))
    widths = {"meat": (triangle,), "unknown": (triangle,), "basis": (2,), "df_terms": (terms,)}
    widths["column_marks"] = (regressors,)
    for name, array in tables.extras.items():
        whole = name in ("iterations", "periods", "parameters") and array.dtype.kind == "i"
        _expect(array, (count, *widths.get(name, ())), array.dtype if whole else np.float64)
    inputs = 1 if "basis" in tables.extras or not regressors else regressors
    if isinstance(coding, CurveCoding):
        _expect(coding.bounds, (2, regressors))
        inputs = coding.inputs
    slots = tables.slots()
    if (
        description.settings.get("inputs", inputs) != inputs
        or description.estimator not in ESTIMATORS
    ):
        raise ValueError("its description does not match its tables")
    if count and not 0 <= slots.min() <= slots.max() < len(results.factors):
        raise ValueError("a fit has no factor")


def _check_stream(stream: Stream) -> None:
    regressors = len(stream.description.terms) - stream.description.intercept
    _expect(stream.precision, (regressors + 2,))
    if stream.floor is not None:
        _expect(stream.floor, (regressors + 2,))
    if stream.table is not None:
        _expect(stream.table, (*stream.axes(), totals_size(regressors + 2)))


def load(path: Any, *, model: Callable | None = None, jac: Callable | None = None) -> Any:
    """Open what `Fit.save` or `Accumulator.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or Path
    model, jac : function, optional
        For a fit from `curve_fit`, which needs its model again in order to predict.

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
            if loaded._stream is not None:
                _check_stream(loaded._stream)
            return loaded
        tables, description = state["tables"], state["description"]
        _check_fit(tables, description)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from None
    if model is not None:
        if not isinstance(description.coding, CurveCoding):
            raise ValueError(
                f"model= is for curve_fit, and this fit is from {description.estimator}."
            )
        if (names := parameter_names(model, len(description.terms))) != description.terms:
            raise ValueError(
                f"The model's parameters are {names}, and the fit's are {description.terms}."
            )
        description.coding.model, description.coding.jac = model, jac
    return Fit(tables, description)
