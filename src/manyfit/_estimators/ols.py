"""Least squares: the β that minimises Σ wᵢ·(yᵢ − xᵢᵀβ)², and which solver a call gets."""

from typing import Unpack

import numpy as np

from .._engine.data import FREQUENCY
from .._engine.frequencies import as_weights, recount, uncounted
from .._engine.panels.absorbed import absorbed_least_squares
from .._engine.solving.covariance import add_covariance
from .._engine.solving.least_squares import least_squares
from .._engine.solving.scattered import count_parts, scattered_least_squares
from .._engine.tables import Tables
from .._engine.windows.rolling import moving_least_squares, refit_windows
from .._inputs.arranging import arrange, by_groups
from .._inputs.options import Keywords, Options
from .._inputs.parsing import read_unarranged
from .._inputs.sample import Sample
from .._kernels.batch.results import DOUBTFUL
from .._pipelines.dispatch import estimator
from .._results.finish import finish
from .._results.fit import Fit
from .._spec import LEAST_SQUARES
from .._types import Design, Values
from .common import covariance_of, first_squares, run, run_in_chunks, window_axis


def solve_least_squares(sample: Sample) -> Tables:
    runner = sample.runner
    data = sample.data
    windows = sample.windows

    if sample.effects:
        return run_in_chunks(sample, absorbed_least_squares)
    if windows is None and not data.named and sample.options.cov == "classical":
        return first_squares(sample, data)

    def refit(chosen: np.ndarray | None = None) -> Tables:
        return run(sample, lambda batch, _: least_squares(runner, batch), chosen=chosen)

    if (
        windows is None
        or windows.neighbours
        or (FREQUENCY in data.named and (sample.has_kernel or sample.options.cov != "classical"))
        or (sample.has_kernel and sample.options.cov != "classical")
    ):
        return refit()
    data = as_weights(data)
    tables = recount(
        data, moving_least_squares(runner, uncounted(data), window_axis(sample), windows)
    )
    if sample.has_kernel and tables.seen & DOUBTFUL:
        refit_windows(data, window_axis(sample), tables, tables.has(DOUBTFUL), refit)
    elif (covariance := covariance_of(sample)) is not None:
        add_covariance(runner, data, tables, covariance)
    return tables


def _in_one_pass(sample: Sample) -> Fit | None:
    """For scattered groups whose fits need only sums of their rows, if those fit in cache."""
    assert sample.keys is not None
    options = sample.options
    coded = sample.keys.groups(sample.runner).if_scattered()
    if coded is None or options.window is not None or options.cov != "classical":
        return None
    if not (parts := count_parts(sample.data, len(coded.rows))):
        return None
    tables, data = scattered_least_squares(sample.runner, sample.data, coded, parts)
    return finish(by_groups(sample, data), tables)


@estimator(LEAST_SQUARES)
def ols(X: Design, y: Values | None = None, **options: Unpack[Keywords]) -> Fit:
    """Least squares, for one problem or millions.

    Each fit minimises Σ wᵢ·(yᵢ − xᵢᵀβ)². The arguments after `y` are keywords, and are the options
    that the other estimators share.

    Parameters
    ----------
    X : (*batch, n, p) array, frame, xarray object or formula
        The number of batch axes is ``X.ndim - 2``, and a 1-D `X` is one regressor. So a batch of
        simple regressions is ``ols(x[..., None], y)``.
    y : (*batch, n, *responses) array, column or frame
        A 1-D `y` serves every design. After a formula, the frame. If it names a column of a frame
        `X`, the regressors are the columns that no argument names.
    intercept : bool
        Add a first term, "intercept". A formula decides for itself.
    weights : (n,), (*batch, n) or y's shape, or a column's name
        Precision weights. A row of weight 0 is absent, also from the degrees of freedom. With a
        frame, also an expression such as "1 / se**2".
    freq_weights : as for `weights`
        Whole numbers: each row counts that many times.
    absorb : keys, a list of them, or names such as "firm", "firm^year" and "firm[t]"
        Factors whose effects are fitted but are no terms, and replace the intercept. A formula
        has them after a bar: "y ~ x | firm + year".
    missing : {"drop", "raise"}
        What a NaN, null, NaT or masked cell does: drop its row from its own fit, or raise.
    min_obs : int, optional
        Fewer usable rows give `TOO_FEW_ROWS`. By default, the number of terms that are not all
        zero, and a window of rows must then span its full size.
    cov : "classical", "HC0" to "HC3", Cluster or HAC
        The covariance of the coefficients: for errors of one variance, for unequal variances, for
        errors that are correlated within clusters, or for serial correlation.
    tests : {"calibrated", "textbook"}
        By default, tests and intervals use a reference distribution that holds its level far into
        the tail. "textbook" gives the conventional ones of R and statsmodels: Wald's z or t, and
        G − 1 degrees of freedom for G clusters. For classical least squares they are the same.
    by : keys, a list of them, or column names
        One fit for each group, sorted by key.
    window : int, Rolling, Expanding, Decay or Nearest
        One fit for each row.
    dim : str
        For xarray input, the dimension that holds the observations.
    time_unit : str
        A date regressor counts these since 1970-01-01.
    threads : int, optional
        By default, all usable cores.
    progress : bool, optional
        By default a bar appears on a terminal or in a notebook, after two seconds.

    Returns
    -------
    Fit
        Of shape (*batch, *responses), with an axis of groups or windows between them if any.
        Trouble in one problem's data sets its `status`, and the call gives one `FitWarning`.

    Examples
    --------
    >>> fit = mf.ols([5, 15, 25, 35, 45, 55], [5, 20, 14, 32, 22, 38])
    >>> fit.coef.round(4)
    array([5.6333, 0.54  ])

    Two responses on one design are two fits.

    >>> mf.ols([0, 1, 2], [[1, 1], [3, 3], [2, 6]]).coef.round(2)
    array([[1.5 , 0.5 ],
           [0.83, 2.5 ]])
    """
    sample = read_unarranged(X, y, Options.of(LEAST_SQUARES, options))
    if sample.keys is not None and (fit := _in_one_pass(sample)) is not None:
        return fit
    sample = arrange(sample)
    return finish(sample, solve_least_squares(sample))
