"""Corrections for testing many hypotheses.

Of m p-values, the i-th least is multiplied by m (Bonferroni), by m + 1 − i (Holm 1979), by m / i
(Benjamini and Hochberg 1995), or by that times 1 + 1/2 + … + 1/m (Benjamini and Yekutieli). Holm's
are then raised to the greatest before them, and the last two lowered to the least after them.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..._checks import is_count
from ..._engine.grouping import order_by_group
from ..._engine.pvalues import PValues
from ..._engine.runner import Runner
from ..._inputs.containers import frames
from ..._inputs.containers.source import read_block
from ..._inputs.keys.groups import find_groups
from ..description import hits_among

_METHODS = ("bh", "by", "holm", "bonferroni")


def _term_axes(p: Any, values: np.ndarray) -> list[int]:
    """The axes along which p goes from one hypothesis to another, rather than from fit to fit."""
    if values.ndim < 2:
        return []
    if frames.library_of(p) == "xarray":
        return [p.dims.index("term")] if "term" in p.dims else []
    if frames.is_tabular(p):
        return [1]
    view = np.asarray(p)
    owner: Any = view
    while isinstance(owner, np.ndarray) and not isinstance(owner, PValues):
        owner = owner.base
    if isinstance(owner, PValues):  # a step shorter than a fit's row stays within the fit
        return [k for k, step in enumerate(view.strides) if abs(step) < owner.strides[0]]
    return [values.ndim - 1]


def _family_axes(p: Any, values: np.ndarray, axis: Any) -> tuple[int, ...]:
    if axis is None or (isinstance(axis, str) and axis == "all"):
        apart = _term_axes(p, values) if axis is None else []
        return tuple(k for k in range(values.ndim) if k not in apart)
    dims = getattr(p, "dims", ())
    axes = axis if isinstance(axis, tuple | list) else [axis]
    if not all(k in dims or is_count(k, -values.ndim) for k in axes):
        raise ValueError(f"axis is {axis!r}; pass 'all', axes, or a DataArray's dimensions.")
    return normalize_axis_tuple([dims.index(k) if k in dims else k for k in axes], values.ndim)


def step_up(ordered: np.ndarray, tests: Any) -> np.ndarray:
    """Benjamini and Hochberg's values, for the smallest p-values of so many tests."""
    scaled = ordered * tests / np.arange(1, ordered.shape[-1] + 1)
    return np.fmin.accumulate(scaled[..., ::-1], axis=-1)[..., ::-1]


def _adjust(values: np.ndarray, method: str, tests: int | None = None) -> np.ndarray:
    """Each family lies along the last axis. Those of its `tests` that are not there have p = 1."""
    count = np.count_nonzero(~np.isnan(values), axis=-1, keepdims=True)
    if tests is not None:
        if not is_count(tests, count.max(initial=0)):
            raise ValueError(f"tests is {tests!r}, and a family has {count.max():,} p-values.")
        count = np.full_like(count, tests)
    if method == "bonferroni":
        return np.minimum(values * count, 1)
    order = np.argsort(values)
    ranks = np.arange(1, values.shape[-1] + 1)
    ordered = np.take_along_axis(values, order, -1)
    adjusted = np.empty(values.shape)
    if method == "holm":
        ordered = np.maximum.accumulate(ordered * (count + 1 - ranks), axis=-1)
    elif method == "by":
        from scipy.special import digamma

        harmonic_sums = digamma(count + 1) + np.euler_gamma
        ordered = step_up(ordered, count * harmonic_sums)
    else:
        ordered = step_up(ordered, count)
    np.put_along_axis(adjusted, order, ordered, -1)
    return np.minimum(adjusted, 1)


def _like(p: Any, adjusted: np.ndarray) -> Any:
    """With the labels that p has."""
    library = frames.library_of(p)
    if library == "xarray":
        return p.copy(data=adjusted)
    if library == "pandas" and hasattr(p, "iloc"):
        labels = {"columns": p.columns} if adjusted.ndim > 1 else {"name": p.name}
        return type(p)(adjusted, index=p.index, **labels)
    if not frames.is_tabular(p) or not frames.is_frame(table := frames.wrap(p, "p")):
        return adjusted
    columns = dict(zip(table.columns, adjusted.T, strict=True))
    return frames.narwhals().from_dict(columns, backend=table.implementation).to_native()


def _adjust_families(values: np.ndarray, keys: list, method: str, tests: int | None) -> np.ndarray:
    """Each mix of the keys is a family. Those of one size are adjusted together."""
    groups = find_groups(Runner(), keys, sort=False)
    order, edges = order_by_group(Runner(), groups.codes(), len(groups))
    sizes = np.diff(edges)
    adjusted = np.empty(len(values))
    for size in np.unique(sizes):
        rows = order[edges[:-1][sizes == size, None] + np.arange(size)]
        adjusted[rows] = _adjust(values[rows], method, tests)
    return adjusted


def _adjust_tidy(table: Any, method: str, axis: Any, within: Any, tests: int | None) -> np.ndarray:
    values = _read_pvalues(table["pvalue"])
    names = [within] if isinstance(within, str) else within
    if within is None:
        is_one_fit = table.columns[0] == "term" and table["term"].n_unique() == len(table)
        names = [] if axis is not None or "term" not in table.columns or is_one_fit else ["term"]
    elif axis is not None or not isinstance(names, list | tuple) or not names:
        raise TypeError("within takes a column's name or a list of them, and no axis beside it.")
    if not names or not len(table):
        return adjust_pvalues(values, method, axis, tests=tests)
    keys = [frames.get_column(table, name, "within") for name in names]
    return _adjust_families(values, keys, method, tests)


def _read_pvalues(p: Any) -> np.ndarray:
    values = read_block(p, "p", "D").floats()
    if ((values < 0) | (values > 1)).any():
        raise ValueError("p has values outside [0, 1]; pass p-values, not their logarithms.")
    return values


def _adjust_result(result: Any, method: str, axis: Any, within: Any, tests: int | None) -> Any:
    if tests is None and (tests := hits_among(result)) is not None:
        if within is not None or axis is not None:
            raise ValueError(
                f"These are the hits among {tests:,} tests, and how those fall into your families "
                "is not known. Pass the size of a family as tests=."
            )
    if within is None:
        return adjust_pvalues(result.pvalue, method, axis, tests=tests)
    flat = adjust_pvalues(result.tidy(), method, axis, within=within, tests=tests)
    return np.reshape(np.asarray(flat), np.shape(result.pvalue))[()]


def adjust_pvalues(
    p: Any, method: str = "bh", axis: Any = None, *, within: Any = None, tests: int | None = None
) -> Any:
    """Adjust p-values for their number. A NaN stays NaN and is not counted.

    Parameters
    ----------
    p : array, DataArray, frame, Fit or Estimate
        Of a result, or of a table such as one from `tidy()`, its "pvalue" is adjusted.
    method : {"bh", "by", "holm", "bonferroni"}
        Benjamini–Hochberg and Benjamini–Yekutieli control the false discovery rate; Holm and
        Bonferroni the chance of any false rejection.
    axis : "all", or one or more axes or dimensions, optional
        Those along which the tests form a family. By default each term is its own family, over
        several fits. The terms are a dimension or a column "term", a frame's columns, or the last
        of an array's several axes, as in `fit.pvalue`. A map straight from a fit or a test,
        such as `fit.pvalue[..., 1]`, is known to be one family; for a copy, pass "all".
        So are the terms of a single fit.
    within : column names, optional
        Of a table, or of a result's `tidy()`. The rows with each mix of their keys are one family,
        whatever their terms. Add "term" to keep those apart too.
    tests : int, optional
        The size of each family, if `p` has only some of it. The rest are taken to be 1. The hits
        of a scan know their `n_tests`; a bare array or table of them does not.

    Returns
    -------
    array
        A DataArray, a pandas Series or a frame comes back as one, with its labels.

    References
    ----------
    Benjamini and Hochberg (1995). Controlling the false discovery rate: a practical and powerful
    approach to multiple testing. Journal of the Royal Statistical Society B 57, 289–300.

    Holm (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal of
    Statistics 6, 65–70.

    Examples
    --------
    >>> mf.adjust_pvalues([0.01, np.nan, 0.04, 0.03])
    array([0.03,  nan, 0.04, 0.04])
    """
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(f"method is {method!r}; pass one of {', '.join(_METHODS)}.")
    if hasattr(type(p), "tidy"):
        return _adjust_result(p, method, axis, within, tests)
    table = frames.wrap(p, "p") if frames.is_tabular(p) else None
    columns = getattr(table, "columns", ())
    if "pvalue" in columns:
        adjusted = _adjust_tidy(table, method.lower(), axis, within, tests)
        return _like(p["pvalue"], adjusted) if frames.library_of(p) == "pandas" else adjusted
    if within is not None:
        raise TypeError('within= needs a result, or a table with a column "pvalue".')
    named = [name for name in columns if "pvalue" in str(name)]
    if 0 < len(named) < len(columns):
        raise ValueError(f"p has more than p-values; select those, such as {named[0]!r}.")
    given = _read_pvalues(p)
    axes = _family_axes(p, given, axis)
    last = range(given.ndim - len(axes), given.ndim)
    moved = np.moveaxis(given, axes, last)
    families = moved.reshape(*moved.shape[: last.start], math.prod(moved.shape[last.start :]))
    adjusted = _adjust(families, method.lower(), tests).reshape(moved.shape)
    return _like(p, np.moveaxis(adjusted, last, axes)[()])
