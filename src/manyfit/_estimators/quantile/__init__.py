import dataclasses
from typing import Any, Unpack

import numpy as np

from ..._engine.data import Data
from ..._engine.iteration import capacity, errors_from_meat, first_pass, new_meats, with_statistics
from ..._engine.runner import Runner, call
from ..._engine.schedule import for_each
from ..._engine.tables import Tables
from ..._inputs.arrays import as_block
from ..._inputs.cubes import CubeCoding
from ..._inputs.labels import Label
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import Sample, read_sample
from ..._kernels.problems import Work
from ..._pipelines.dispatch import accepts_dask
from ..._results.finish import describe_sample, finish
from ..._results.fit import Fit
from ..common import check_max_iter, run
from . import kernel


def _add_axis(sample: Sample, levels: np.ndarray) -> None:
    data = sample.data.map(lambda block: block.at((..., None, slice(None), slice(None))))
    sample.labels = [
        k if isinstance(k.codes, int) else dataclasses.replace(k, codes=k.codes[..., None])
        for k in sample.labels
    ]
    sample.labels.append(Label("q", "setting", len(data.axes), levels))
    sample.data = data.replace(axes=(*data.axes, len(levels)), repeats=data.repeats * len(levels))
    sample.response_axes += 1
    if isinstance(cube := sample.source.coding, CubeCoding):
        sample.source.coding = cube.with_last_dim("q", levels)


def _fit(runner: Runner, data: Data, q: np.ndarray, max_iter: int) -> Tables:
    """`q` has a value for each fit."""
    (tables, problems), meats = first_pass(runner, data), new_meats(data)
    statistics = np.empty((data.count, len(kernel.STATISTICS)))

    def run(work: Work) -> int:
        return call(
            kernel.fit_quantile,
            problems,
            work,
            capacity(data, work),
            max_iter,
            q,
            tables.results,
            statistics,
            meats,
        )

    tables.seen = for_each(runner, data, run, effort=80)
    return errors_from_meat(runner, with_statistics(tables, kernel.STATISTICS, statistics), meats)


@accepts_dask
def quantile(
    X: Any, y: Any = None, q: Any = 0.5, *, max_iter: int = 200, **options: Unpack[Keywords]
) -> Fit:
    """Quantile regression, solved to the optimum by an interior-point method.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. Weights multiply each row's loss.
    q : float or sequence of floats
        Between 0 and 1; 0.5 is least absolute deviations. A sequence adds a last axis of fits.
    max_iter : int

    Returns
    -------
    Fit
        With sandwich errors and t tests on `df_terms`, and also `loss` and `iterations`. Where
        the optimum is not unique, the coefficients are in the middle of those that reach it.

    Examples
    --------
    >>> mf.quantile([0, 1, 2, 3, 4, 5, 6], [0, 1.2, 2, 30, 3.7, 4.9, 6]).coef.round(6) + 0
    array([0., 1.])
    """
    levels, max_iter = np.array(as_block(q, "q").floats()), check_max_iter(max_iter)
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"q is {q!r}; pass a number strictly between 0 and 1, or a list of them.")
    sample = read_sample(X, y, Options.of("quantile", options, without=("cov",), kernels=False))
    if levels.ndim:
        _add_axis(sample, levels)
    tables = run(
        sample, lambda data, _: _fit(sample.runner, data, np.resize(levels, data.count), max_iter)
    )
    return finish(sample, tables, describe_sample(sample, "quantile"))
