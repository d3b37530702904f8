"""Corrections for testing many hypotheses."""

from typing import Any

import numpy as np

from .._inputs.source import read_block

_METHODS = ("bh", "by", "holm", "bonferroni")


def adjust_pvalues(p: Any, method: str = "bh", axis: int | None = None) -> Any:
    """Adjust p-values for their number. A NaN stays NaN and is not counted.

    Parameters
    ----------
    p : array
    method : {"bh", "by", "holm", "bonferroni"}
        Benjamini–Hochberg and Benjamini–Yekutieli control the false discovery rate; Holm and
        Bonferroni the chance of any false rejection.
    axis : int, optional
        The axis along which the tests form a family. By default all of them do.

    Examples
    --------
    >>> mf.adjust_pvalues([0.01, np.nan, 0.04, 0.03])
    array([0.03,  nan, 0.04, 0.04])
    """
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(f"method is {method!r}; pass one of {', '.join(_METHODS)}.")
    given, method = read_block(p, "p", "D").floats(), method.lower()
    if ((given < 0) | (given > 1)).any():
        raise ValueError("p has values outside [0, 1]; pass p-values, not their logarithms.")
    values = given.ravel() if axis is None else np.moveaxis(given, axis, -1)
    count = np.count_nonzero(values == values, axis=-1, keepdims=True)
    if method == "bonferroni":
        adjusted = values * count
    else:
        order, ranks = np.argsort(values), np.arange(1, values.shape[-1] + 1)
        ordered, adjusted = np.take_along_axis(values, order, -1), np.empty(values.shape)
        if method == "holm":
            ordered = np.maximum.accumulate(ordered * (count + 1 - ranks), axis=-1)
        else:
            factor = count * np.append(0, np.cumsum(1 / ranks))[count] if method == "by" else count
            ordered = np.fmin.accumulate((ordered * factor / ranks)[..., ::-1], axis=-1)[..., ::-1]
        np.put_along_axis(adjusted, order, ordered, -1)
    adjusted = np.minimum(adjusted, 1)
    return (adjusted.reshape(given.shape) if axis is None else np.moveaxis(adjusted, -1, axis))[()]
