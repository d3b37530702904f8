"""Abrupt changes in a linear model (Bai and Perron 2003). `kernel.py` runs the search."""

from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_count, check_level, is_count, is_number
from ..._engine.data import Data
from ..._engine.tables import Tables
from ..._inputs.arranging import arrange
from ..._inputs.folds import fit_groups
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_unarranged
from ..._inputs.sample import Sample
from ..._kernels.batch.results import INVALID_DATA
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish, in_part
from ..._spec import ERRORS, NEW_ROW, SQUARES, Output, Spec
from ..._types import Design, PerRow, Values
from ..serial import TIME, is_estimated, with_steps
from ..series.own_times import refuse_disorder
from .kernel import Search
from .prediction import RegimePredictor
from .results import DERIVED, MOST_BREAKS, BreaksFit, BreakStatistics
from .solving import solve
from .times import OWN_DATES, cube_times, describe_times, naming_times, own_dates

_MOST_BREAKS = 10_000
_ROUNDING = 1e-9  # by which a share such as 1/3 may miss

SPEC = Spec(
    "breaks",
    "Structural breaks, with the last regime's terms",
    ERRORS | SQUARES | DERIVED | {"predict", "residuals", "loglik", "aic", "bic", NEW_ROW},
    (
        Output("n_breaks", public=True, whole=True, headline=True),
        Output("pvalue_break", public=True, headline=True),
        Output("sup_f", public=True),
        Output("ar1", public=True),
        Output("regimes", per="any"),
        Output("break_rows", per="any"),
        Output("break_stamps", per="any"),
        Output("extremes", per="any"),
        Output("bic_above", per="any"),  # the chosen number's
        Output("length"),  # of the series, with its gaps
    ),
    {"on": "order"},
    without=("cov", "freq_weights"),
    derives=BreakStatistics,
    predictor=RegimePredictor,
    returns=BreaksFit,
)


def _read_min_size(min_size: Any) -> tuple[float, int]:
    """As a share of the rows, and as their number. One is 0."""
    if is_count(min_size, 2):
        return 0.0, min(int(min_size), 1 << 40)
    if is_number(min_size) and 0 < min_size <= 0.5:
        return float(min_size), 0
    raise ValueError(
        f"min_size is {min_size!r:.40}; pass a share of the rows up to 0.5, such as 0.15, or a "
        "whole number of rows."
    )


def _read_search(breaks: Any, min_size: Any, max_breaks: Any, ar1: Any, level: Any) -> Search:
    share, rows = _read_min_size(min_size)
    if max_breaks is not None:
        check_count(max_breaks, "max_breaks", 1, _MOST_BREAKS)
        if breaks is not None:
            raise ValueError("Pass breaks= for that many, or max_breaks= to choose up to so many.")
    number = -1 if breaks is None else check_count(breaks, "breaks", 0, _MOST_BREAKS)
    if (number + 1) * share > 1 + _ROUNDING:
        raise ValueError(
            f"{number + 1} regimes cannot each have {share:g} of the rows; pass fewer breaks, or a "
            f"min_size of at most 1/{number + 1}."
        )
    return Search(number, share, rows, is_estimated(ar1), check_level(level))


def _most_allowed(search: Search, max_breaks: int | None) -> int | None:
    """Whatever the rows. It is None if only they set a limit."""
    if search.breaks >= 0:
        return search.breaks
    if search.share:
        return int(min(1 / search.share + _ROUNDING - 1, max_breaks or _MOST_BREAKS))
    if max_breaks is None and in_part.get():
        raise ValueError(
            "The parts of a lazy fit must agree on the most breaks. With min_size as a number of "
            "rows, pass max_breaks= too."
        )
    return max_breaks and int(max_breaks)


def _most_sought(data: Data, search: Search, allowed: int | None) -> int:
    """That any series has room for. The test needs one."""
    terms = data.width + data.intercept
    if 0 < search.least_rows <= terms:
        raise ValueError(
            f"min_size is {search.least_rows}, and a regime needs more rows than its {terms} terms."
        )
    regimes = int(data.lengths().max(initial=0)) // max(search.least_rows, 2)
    return max(min(regimes - 1, _MOST_BREAKS if allowed is None else allowed), 1)


def _read_series(X: Any, y: Any, options: Options) -> tuple[Sample, bool]:
    """In the order of their times, and whether those are the rows' `own_dates`."""
    sample = read_unarranged(X, y, options)
    dates = None
    if options.on is None and options.window is None:
        options.on = cube_times(y, options.dim)
        if options.on is None:
            options.on = dates = own_dates(sample.source)
    if options.on is None:
        refuse_disorder(sample.runner, sample.source, fit_groups(sample))
    return arrange(sample), dates is not None


def _with_times(sample: Sample, correlated: bool) -> Data:
    """Independent errors need times only to keep tied rows in one regime."""
    if correlated:
        return with_steps(sample)
    if sample.series is None or (new_times := sample.series.new_times()[:-1]).all():
        return sample.data
    return sample.with_column(TIME, np.cumsum(new_times)).data


def _explain_ties(sample: Sample, tables: Tables) -> None:
    """If they have left a call of one series with no fit at all."""
    is_alone = sample.keys is None and sample.windows is None and not in_part.get()
    has_ties = sample.series is not None and not sample.series.new_times().all()
    if is_alone and has_ties and len(tables) and tables.has(INVALID_DATA).all():
        raise ValueError(
            "The rows have tied times, and AR(1) errors need one row for each. If the rows are "
            "several series, name them with by=; otherwise average the rows of each time."
        )


@naming_times
@estimator(SPEC)
def breaks(
    X: Design,
    y: Values | None = None,
    breaks: int | None = None,
    min_size: float = 0.15,
    *,
    max_breaks: int | None = None,
    on: PerRow | None = None,
    ar1: Literal["estimate"] | None = None,
    level: float = 0.95,
    **options: Unpack[Keywords],
) -> BreaksFit:
    """Abrupt changes in all of a linear model's coefficients, where they leave the least squares.

    Each regime has its own coefficients, and all have one variance. The search is exact. Its work
    grows as the square of the rows, or for one break as the rows.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`, `absorb` and `freq_weights`. For shifts in a mean, use the
        formula "y ~ 1" or an X with no columns.
    breaks : int, optional
        Their number. By default each series gets the number with the least BIC. Under 50 rows that
        often finds one in noise, so read `pvalue_break` too.
    min_size : float or int
        The fewest usable rows in a regime, as a share of its series' or as a number. A regime
        always has more rows than terms, and a series with no room for two is `TOO_FEW_ROWS`.
    max_breaks : int, optional
        The most that BIC may choose. By default, as many as `min_size` has room for.
    on : array or column name, optional
        Each row's time, in any order. Rows of one time stay in one regime. The default is a cube's
        coordinate, the model's one variable of dates, a pandas index of dates, or the one column of
        dates in a formula's frame. Otherwise it is the rows' order, unless their index is out of
        order. Dates with a time zone are in UTC in the arrays, and in their zone in `tidy_breaks`.
    ar1 : "estimate", optional
        Allow for AR(1) errors, whose steps are counted as in `gls`: in the test, the number of
        breaks, their intervals and the regimes' fits. Tied times then make a fit `INVALID_DATA`.
    level : float
        Of the breaks' intervals.

    Returns
    -------
    BreaksFit
        With `n_breaks`, `positions`, `times`, their intervals, and `regime_coef`. Positions count
        from 0 along a series, in the order of its times and with its gaps. `pvalue_break` tests no
        break against the best single one. It comes from the series' own design, or under
        `tests="textbook"` from Andrews' limit. The terms have no p-values.

        `coef` is the last regime's, and `tidy_regimes` has them all. Their intervals allow for
        the other rows that the breaks could have; standard errors and predictions do not. `predict`
        takes each row's regime from its time, found as for the fit or passed as `on=`, and
        `regime=-1` takes the last for all.

    References
    ----------
    Bai and Perron (2003). Computation and analysis of multiple structural change models. Journal of
    Applied Econometrics 18, 1–22.

    Kim and Siegmund (1989). The likelihood ratio test for a change-point in simple linear
    regression. Biometrika 76, 409–423.

    Siegmund (1988). Confidence sets in change-point problems. International Statistical Review 56,
    31–48.

    Examples
    --------
    >>> t = np.arange(60)
    >>> y = np.where(t < 40, 0.1 * t, 1) + np.random.default_rng(0).normal(0, 0.2, 60)
    >>> fit = mf.breaks(t, y)
    >>> fit.positions, fit.regime_coef[:, 1].round(2)
    (array([40]), array([ 0.1 , -0.01]))
    """
    search = _read_search(breaks, min_size, max_breaks, ar1, level)
    allowed = _most_allowed(search, max_breaks)
    sample, has_own_dates = _read_series(X, y, Options.of(SPEC, options, on=on))
    data = _with_times(sample, search.correlated)
    most = _most_sought(data, search, allowed)
    times = None if sample.series is None else sample.series.times
    tables = solve(sample.runner, data, times, most, search, sample.options.calibrated)
    memory = describe_times(sample) | {OWN_DATES: has_own_dates, MOST_BREAKS: allowed}
    if not search.correlated:
        return finish(sample, tables, memory=memory)
    _explain_ties(sample, tables)
    return finish(sample, tables, memory=memory, undefined=("r2", "r2_adj"), ar1="estimate")
