from typing import Any, Unpack

from .._engine.iteration import fit_tls
from .._inputs.options import Keywords, Options
from .._inputs.sample import read_sample
from .._pipelines.dispatch import accepts_dask
from .._results.finish import describe_sample, finish
from .._results.fit import Fit
from .common import check_positive, run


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
        With large-sample standard errors for normal errors. `rss` and `sigma` are of the vertical
        residuals. If no one plane is best, or the best is vertical, it is `NOT_CONVERGED`.

    Examples
    --------
    >>> mf.tls([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).coef.round(4)
    array([0.729 , 1.1751])
    """
    ratio = check_positive(error_ratio, "error_ratio")
    sample = read_sample(X, y, Options.of("tls", options, without=("cov",), kernels=False))
    return finish(
        sample,
        run(sample, lambda data, _: fit_tls(sample.runner, data, ratio)),
        describe_sample(sample, "tls"),
    )
