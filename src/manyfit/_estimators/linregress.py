import collections
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._engine.data import Block, Data
from .._engine.least_squares import least_squares
from .._engine.models import tails
from .._engine.runner import Runner
from .._inputs.frames import check_indexes
from .._inputs.source import PlainCoding, read_block
from .._results.description import Description
from .._results.statistics import Statistics

_CHOICES = {
    "alternative": ("two-sided", "less", "greater"),
    "nan_policy": ("propagate", "omit", "raise"),
}


class LinregressResult(
    collections.namedtuple("LinregressResult", "slope intercept rvalue pvalue stderr")
):
    """Unpacks into five values, as SciPy's does, and also has `intercept_stderr`."""

    intercept_stderr: Any

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, intercept_stderr={self.intercept_stderr!r})"


def _arrange(x: Block, y: Block, axis: Any) -> tuple[Data, tuple]:
    """The problems, and the shape that keeps the reduced axes."""
    if axis is None:
        x, y, kept = x.map(np.ravel), y.map(np.ravel), (1,) * max(x.values.ndim, y.values.ndim)
    ndim = max(x.values.ndim, y.values.ndim, 1)
    x, y = (block.at((*[None] * (ndim - block.values.ndim), ...)) for block in (x, y))
    axes = normalize_axis_tuple(0 if axis is None else axis, ndim)
    try:
        shape = np.broadcast_shapes(x.values.shape, y.values.shape)
    except ValueError:
        shape = ()
    if not shape or any(x.values.shape[k] != y.values.shape[k] for k in axes):
        raise ValueError(
            f"x has shape {x.values.shape} and y has shape {y.values.shape}; they must match along "
            "the axis, and broadcast elsewhere."
        )
    rows = math.prod(shape[k] for k in axes)

    def rows_last(array: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(array, axes, range(ndim - len(axes), ndim))
        return moved.reshape(*moved.shape[: ndim - len(axes)], rows, 1)

    batch = tuple(size for k, size in enumerate(shape) if k not in axes)
    kept = kept if axis is None else tuple(1 if k in axes else size for k, size in enumerate(shape))
    return Data([x.map(rows_last)], y.map(rows_last), batch, rows), kept


@np.errstate(invalid="ignore")
def linregress(
    x: Any,
    y: Any,
    alternative: str = "two-sided",
    *,
    axis: Any = 0,
    nan_policy: str = "propagate",
    keepdims: bool = False,
    threads: int | None = None,
) -> LinregressResult:
    """`scipy.stats.linregress`: a straight line along an axis, for all other positions at once.

    Inference that the data leave undefined is NaN: with two points, or with a constant `y`. A
    single constant `x` raises, as in SciPy; among several it gives NaN. Masked cells are left out.
    Results are float64 whatever the input.

    Returns
    -------
    LinregressResult
        `slope`, `intercept`, `rvalue`, `pvalue`, `stderr` and `intercept_stderr`.

    Examples
    --------
    >>> round(float(mf.linregress([5, 15, 25, 35, 45, 55], [5, 20, 14, 32, 22, 38]).slope), 4)
    0.54
    """
    for name, value in {"alternative": alternative, "nan_policy": nan_policy}.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} is {value!r}; pass one of {', '.join(_CHOICES[name])}.")
    check_indexes([("x", x), ("y", y)])
    data, kept = _arrange(read_block(x, "x", "D"), read_block(y, "y", "D"), axis)
    description = Description("ols", data.axes, 0, [], ("intercept", "x1"), True, PlainCoding("D"))
    fit = Statistics(least_squares(Runner(threads), data), description, threads)
    masks = [block.mask for block in (data.regressors[0], data.response) if block.mask is not None]
    masked = (
        np.broadcast_to(masks[0] | masks[-1], (*data.axes, data.rows, 1)).sum(axis=(-2, -1)).ravel()
        if masks
        else 0
    )
    has_nan = (fit.count < data.rows - masked) & (nan_policy != "omit")
    if nan_policy == "raise" and has_nan.any():
        raise ValueError("The input contains nan values; pass nan_policy='omit' to leave them out.")
    slope, pvalue = fit.coef[:, 1], tails(fit.runner(), fit.tstat[:, 1], fit.df_resid)
    if not data.axes and fit.rank[0] == 1 and fit.count[0] > 1 and not has_nan[0]:
        raise ValueError("Cannot calculate a linear regression if all x values are identical")
    if alternative != "two-sided":
        pvalue = np.where((slope > 0) == (alternative == "greater"), pvalue / 2, 1 - pvalue / 2)
    rvalue = np.copysign(fit.explained_norm / fit.total_norm, slope)
    fields = (slope, fit.coef[:, 0], rvalue, pvalue, *fit.stderr.T[::-1])
    undefined = has_nan | np.isnan(slope)
    *five, last = (
        np.where(undefined, np.nan, values).reshape(kept if keepdims else data.axes)[()]
        for values in fields
    )
    result = LinregressResult(*five)
    result.intercept_stderr = last
    return result
