from typing import Any, Unpack

import numpy as np

from .._engine.data import Data
from .._engine.iteration import first_pass, new_meats, with_statistics
from .._engine.runner import Runner, call
from .._engine.tables import Tables
from .._inputs.options import Keywords, Options
from .._inputs.sample import read_sample
from .._kernels import tls as kernels
from .._pipelines.dispatch import accepts_dask
from .._results.finish import describe_sample, finish
from .._results.fit import Fit
from .common import check_positive, run


def _fit(runner: Runner, data: Data, ratio: float) -> Tables:
    (tables, problems) = first_pass(runner, data)
    meats = new_meats(data)
    statistics = np.empty((data.count, data.width + 2))

    def run(first: int, stop: int) -> int:
        return call(
            kernels.fit_tls, problems, ratio, first, stop, tables.results, statistics, meats
        )

    tables.seen = int(
        np.bitwise_or.reduce([0, *runner.split(run, data.count, 200 + 8 * data.width**3)])
    )
    tables.extras |= {"meat": meats, "df_terms": statistics[:, 2 - data.intercept :]}
    return with_statistics(tables, kernels.STATISTICS, statistics)


@accepts_dask
def tls(X: Any, y: Any = None, error_ratio: float = 1, **options: Unpack[Keywords]) -> Fit:
    """Total least squares and Deming regression: every regressor is measured with error.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. A weight is the precision of all of a row's errors.
    error_ratio : float
        The variance of y's error over that of each regressor's.

    Returns
    -------
    Fit
        With Fuller's standard errors for normal errors. Tests and intervals use t with `df_terms`
        degrees of freedom, which are fewer the less a regressor's spread exceeds its noise. `rss`
        and `sigma` are of the vertical residuals. If no one plane is best, or the best is
        vertical, it is `NOT_CONVERGED`.

    Examples
    --------
    >>> mf.tls([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).coef.round(4)
    array([0.729 , 1.1751])
    """
    ratio = check_positive(error_ratio, "error_ratio")
    sample = read_sample(X, y, Options.of("tls", options, without=("cov",), kernels=False))
    return finish(
        sample,
        run(sample, lambda data, _: _fit(sample.runner, data, ratio)),
        describe_sample(sample, "tls"),
    )
