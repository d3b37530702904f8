"""Nadaraya–Watson regression: ŷ(x) = Σ kᵢ·yᵢ / Σ kᵢ, with kᵢ = wᵢ·exp(−(xᵢ − x)ᵀM(xᵢ − x)/2).

The metric M = AᵀA is given, or learned from the rows (Weinberger and Tesauro, 2007).
"""

import functools
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..._checks import check_choice, check_max_iter
from ..._engine.data import Data
from ..._engine.panels.dense import Dense, fit_densely, side_by_side
from ..._engine.runner import Runner
from ..._engine.solving.iteration import for_each_resident
from ..._engine.tables import Tables, without_terms
from ..._inputs.containers.source import read_block
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._jit.lanes import WIDTH
from ..._kernels.batch.results import INVALID_DATA, NOT_CONVERGED, TOO_FEW_ROWS
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish, in_part
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index
from ..._results.rows.prediction import Predictor
from ..._spec import PREDICTS, Output, Spec
from ..._types import Design, Values
from ..arguments import semidefinite_root
from ..common import counted
from .kernel import STATISTICS, Metric, learn_metrics

_MOST_WORK = 2e12  # pairs of rows, times what a search does with each: some minutes
_USUAL_STEPS = 500
_NORMAL_QUARTILES = 1.349  # their distance, in standard deviations
_INFLATED = 2 / _NORMAL_QUARTILES  # twice what the quartiles would suggest
_WEIGHT, _Y, _FIRST_X = range(3)  # the columns of the output "rows"


def _weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.nansum(weights * values, axis=-1) / np.nansum(weights, axis=-1)


class _LocalMeans(Predictor):
    def _neighbours(self, fits: np.ndarray, columns: tuple) -> tuple[np.ndarray, ...]:
        """Of each kept row: its weight in the mean, its y, and its log weight's slopes by x."""
        kept = self.statistics.rows[fits]
        gaps = kept[..., _FIRST_X:] - np.stack(columns, axis=-1)[..., None, :]
        log_slopes = gaps @ self.statistics.metric[fits]
        distances = np.vecdot(log_slopes, gaps)
        least = np.fmin.reduce(distances, axis=-1, keepdims=True, initial=np.inf)
        return kept[..., _WEIGHT] * np.exp(0.5 * (least - distances)), kept[..., _Y], log_slopes

    def predict(self) -> np.ndarray:
        def average(fits: np.ndarray, *columns: np.ndarray) -> np.ndarray:
            near, y, _ = self._neighbours(fits, columns)
            return _weighted_mean(y, near)

        return self.rows.pointwise(average, self.statistics.rows.shape[1])

    def indices(self) -> list[Index]:
        def slope(k: int, fits: np.ndarray, *columns: np.ndarray) -> np.ndarray:
            near, y, log_slopes = self._neighbours(fits, columns)
            return _weighted_mean(
                (y - _weighted_mean(y, near)[..., None]) * log_slopes[..., k], near
            )

        kept = self.statistics.rows.shape[1]
        width = len(self.design())
        slopes = [self.rows.pointwise(functools.partial(slope, k), kept) for k in range(width)]
        return [self.tangent(slopes)]


class KernelFit(Fit):
    """What `mf.kernel_regression` returns."""

    metric = Statistic("M, by which a row at d from the point weighs exp(−dᵀMd / 2).")
    press = Statistic("The weighted sum of the squared leave-one-out errors.")


SPEC = Spec(
    "kernel_regression",
    "Kernel regression",
    PREDICTS,
    (
        Output("metric", per="any", public=True),
        Output("press", public=True, headline=True),
        Output("rows", per="any"),
    ),
    {"metric": "terms"},
    without=("intercept", "cov"),
    predictor=_LocalMeans,
    returns=KernelFit,
)


def _given_root(metric: Any, size: int) -> np.ndarray:
    matrix = read_block(metric, "metric", "D").floats()
    shaped = matrix.shape in ((), (size,), (size, size))
    if isinstance(metric, bool | np.bool_) or not shaped or not np.isfinite(matrix).all():
        raise ValueError(
            f"metric is 'learn', 'diagonal', a finite number, {size} of them, or their square "
            "matrix."
        )
    matrix = matrix if matrix.ndim == 2 else np.eye(size) * matrix
    root = semidefinite_root(matrix, "metric")
    return np.pad(root, [(0, size - len(root)), (0, 0)])


def _usable_rows(dense: Dense) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's rows of [w, y, x], moved to the front and padded with NaN, and their number."""
    usable = dense.usable()
    rows = side_by_side([dense.weights, dense.y, dense.X])
    count = usable.sum(axis=1)
    if not usable.all():
        rows[~usable] = np.nan
        order = np.argsort(~usable, 1, "stable")[:, : count.max(initial=1)]
        columns = np.moveaxis(rows, 2, 0)
        rows = side_by_side([np.take_along_axis(column, order, 1) for column in columns])
    return rows, count


def _centre(columns: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns [y, x] less their medians, and their scales.

    A scale is the standard deviation. Where far rows inflate that, the quartiles take its place, as
    in Silverman's rule for a bandwidth.
    """
    ranks = (np.maximum(count - 1, 0)[:, None] * [0.25, 0.5, 0.75]).round().astype(np.int64)
    ordered = np.sort(np.pad(columns, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan), axis=1)
    low, middle, high = np.take_along_axis(ordered, ranks[..., None], 1).transpose(1, 0, 2)
    centred = columns - middle[:, None]
    deviations = centred - np.nansum(centred, axis=1, keepdims=True) / count[:, None, None]
    scales = np.sqrt(np.nansum(deviations**2, axis=1) / count[:, None])
    inflated = (high > low) & (scales > _INFLATED * (high - low))
    inflated[:, 0] = False  # y's only sets the unit of the error
    return centred, np.where(inflated, (high - low) / _NORMAL_QUARTILES, scales)


def _fit(method: Metric, root: np.ndarray | None, runner: Runner, dense: Dense) -> Tables:
    """`root` is A, if it is given. The kernel sees standard columns, and weights of mean 1."""
    rows, count = _usable_rows(dense)
    weights = rows[..., _WEIGHT]
    invalid = np.isinf(rows).any(axis=(1, 2)) | (weights < 0).any(axis=1)
    too_few = count < max(2, dense.like.min_obs or 0)
    columns, scales = _centre(rows[..., _Y:], count)
    per_scale = np.where(scales > 0, 1 / scales, 0)
    columns *= per_scale[:, None]
    columns[invalid | too_few] = np.nan
    mean_weight = np.nansum(weights, axis=1) / count
    data = dense.data(
        X=columns[..., 1:], y=columns[..., 0], weights=weights / mean_weight[:, None], named={}
    )

    j, k = method.cells.T
    table = np.zeros((len(rows), len(j) + len(STATISTICS)))
    parameters = table[:, : len(j)]
    if root is not None:
        parameters[:] = root[j, k] * scales[:, 1 + k]
    effort = 1 + data.rows * (30 if root is None else 1)
    for_each_resident(runner, data, learn_metrics, method, table, effort=effort, spreads=False)
    error, converged = table[:, len(j) :].T

    size = dense.X.shape[2]
    roots = np.zeros((len(rows), size, size))
    roots[:, j, k] = parameters * per_scale[:, 1 + k] if root is None else root[j, k]
    press = error * mean_weight * scales[:, 0] ** 2
    outputs = {"metric": roots.mT @ roots, "press": press, "rows": rows}
    tables = without_terms(count, np.where(converged == 1, 0, NOT_CONVERGED), outputs)
    tables.fail(dense.overflows() | ~np.isfinite(press), NOT_CONVERGED)
    tables.fail(too_few, TOO_FEW_ROWS)
    tables.fail(np.asarray(invalid), INVALID_DATA)
    return tables


def _cells(kind: str, size: int) -> np.ndarray:
    """The row and column in A of each parameter."""
    patterns = {"learn": np.tri(size), "diagonal": np.eye(size), "given": np.ones((size, size))}
    return np.ascontiguousarray(np.argwhere(patterns[kind]))


def _check_work(data: Data, size: int, parameters: int, learns: bool) -> None:
    pairs = np.square(data.lengths(), dtype=float)
    all_pairs = max(pairs.sum(), WIDTH * pairs.max(initial=0))  # empty lanes take as long
    evaluations = 21 + 3 * parameters if learns else 1
    if all_pairs * (size + 5) * evaluations > _MOST_WORK:
        raise ValueError(
            f"That takes too long, with {parameters:,} parameters and up to "
            f"{data.lengths().max():,} rows. "
            "Learn the metric on a sample of the rows, or pass metric='diagonal'."
        )


@estimator(SPEC)
def kernel_regression(
    X: Design,
    y: Values | None = None,
    metric: Literal["learn", "diagonal"] | ArrayLike = "learn",
    *,
    max_iter: int = _USUAL_STEPS,
    **options: Unpack[Keywords],
) -> KernelFit:
    """Nadaraya–Watson: a mean of the rows, weighted by a Gaussian kernel about the point.

    Parameters
    ----------
    X, y
        As for `ols`.
    metric : "learn", "diagonal", or a number, a diagonal or a matrix
        The first two descend the leave-one-out error, from the best common bandwidth, to the
        nearest minimum. A bandwidth h is the number 1/h². The work grows as the square of the rows.
    max_iter : int
        The most steps of that descent.
    **options
        Those of `ols`, without `intercept` and `cov`.

    Returns
    -------
    KernelFit
        With `metric` and `press` in place of terms. Unlike other fits it holds a copy of its rows,
        also when it is saved.

    References
    ----------
    Weinberger and Tesauro (2007). Metric learning for kernel regression. AISTATS.

    Examples
    --------
    >>> mf.kernel_regression([0, 1, 2], [1, 3, 2], metric=1).predict([1]).round(3)
    array([2.178])
    """
    sample = read_sample(X, y, Options.of(SPEC, options), may_be_empty=True)
    data = counted(sample, sample.data)
    size = len(sample.source.names)
    learns = isinstance(metric, str)
    if not size and not in_part.get():
        raise ValueError("mf.kernel_regression needs a regressor.")
    if not learns and max_iter != _USUAL_STEPS:
        raise ValueError("max_iter is for learning a metric, and this one is given; leave it out.")
    root = None if learns else _given_root(metric, size)
    kind = check_choice(metric, "metric", ("learn", "diagonal")) if learns else "given"
    cells = _cells(kind, size)
    _check_work(data, size, len(cells), learns)
    fit = functools.partial(_fit, Metric(cells, learns, check_max_iter(max_iter)), root)
    return finish(sample, fit_densely(sample.runner, data, fit, 4), (), metric=kind)
