"""The Theil–Sen line, whose slope is the median of (yⱼ − yᵢ)/(xⱼ − xᵢ) (Sen, 1968)."""

from statistics import NormalDist
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_level
from ..._engine.data import NO_TABLE, Data
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.solving.iteration import first_pass, for_each_resident
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.batch.results import ALIASED, FAILED, NO_RESIDUAL_DF, NOT_CONVERGED, PERFECT_FIT
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.statistics import Statistics, cached
from ..._spec import PREDICTS, ROOT_AT_ZERO, Output, Spec
from ..._types import Design, PerRow, Values
from ..arguments import require_one_regressor
from ..common import run
from ..serial import is_estimated
from . import kernel
from .exact import exact_roots, lower_ranks
from .serial import allow_for_correlation

_LEVELS = 0.9, 0.95, 0.99


class _RankStatistics(Statistics):
    """Only the slope has a test and an interval."""

    def _tail(self, logarithm: bool) -> np.ndarray:
        scores = np.column_stack([np.full(len(self.tables), np.nan), self.mann_kendall])
        if (roots := self.tables.outputs.get(ROOT_AT_ZERO.name)) is not None:
            scores = np.where(np.isnan(roots), scores, roots)
        return tails(self.runner(), scores, self.df_test, logarithm=logarithm)

    @cached
    def df_test(self) -> np.ndarray:
        return np.full(len(self.tables), np.inf)

    @cached
    def pvalue(self) -> np.ndarray:
        return self._tail(False)

    @cached
    def log_pvalue(self) -> np.ndarray:
        return self._tail(True)

    def bounds(self, level: float) -> np.ndarray:
        levels = self.description.settings["levels"]
        if check_level(level) not in levels:
            raise ValueError(
                f"This fit kept limits at the levels {levels}; fit it again with level={level}."
            )
        bounds = np.full((2, len(self.tables), 2), np.nan)
        limits = self.limits.reshape(len(self.tables), len(levels), 2)
        bounds[..., 1] = limits[:, levels.index(level)].T
        return bounds


class TheilSenFit(Fit):
    """What `mf.theil_sen` returns."""

    tau = Statistic("Kendall's τ-b.")
    mann_kendall = Statistic("The test's z, with ties and a continuity correction.")
    rho = Statistic("The correlation of the residuals' ranks one step apart, if it was estimated.")


SPEC = Spec(
    "theil_sen",
    "Theil–Sen line",
    PREDICTS | {"pvalue", "log_pvalue", "conf_int"},
    (
        Output("tau", public=True, headline=True),
        Output("mann_kendall", public=True),
        Output("rho", public=True),
        Output("limits", per="any"),
    ),
    {"seasons": "key"},
    without=("intercept", "weights", "cov"),
    vector=True,
    derives=_RankStatistics,
    returns=TheilSenFit,
)


@np.errstate(all="ignore")
def _solve(runner: Runner, data: Data, levels: tuple[float, ...], calibrated: bool) -> Tables:
    """Least squares judges the data, and the line then takes its place."""
    tables = first_pass(runner, data)
    found = np.empty((data.count, kernel.LIMITS + 2 * len(levels)))
    origins = np.empty(data.count)
    quantiles = np.array([NormalDist().inv_cdf(0.5 + level / 2) for level in levels])
    wanted = kernel.Levels(quantiles, lower_ranks(levels) if calibrated else NO_TABLE)
    effort = min(data.rows, 400)
    for_each_resident(
        runner, data, kernel.fit_theil_sen, origins, wanted, found, effort=effort, spreads=False
    )
    tables.results.factors[:, 0] = origins
    failed = tables.has(FAILED)
    found[failed] = np.nan
    found[tables.has(ALIASED), kernel.SLOPE :] = np.nan
    level, slope, score, tau, root, untied_score = found[:, : kernel.LIMITS].T
    tables.level[:] = level
    tables.coef[:, 0] = level - np.nan_to_num(slope) * origins
    tables.coef[:, 1] = slope
    tables.flags[:] &= ~(PERFECT_FIT | NO_RESIDUAL_DF)
    tables.flags[np.isnan(slope) & ~failed] |= ALIASED
    outputs = {"tau": tau, "mann_kendall": score, "limits": found[:, kernel.LIMITS :]}
    if calibrated:
        untied = ~np.isnan(untied_score)
        root[untied] = exact_roots(tables.nobs[untied], untied_score[untied])
        outputs[ROOT_AT_ZERO.name] = np.column_stack([np.full(data.count, np.nan), root])
    tables = Tables(tables.results, outputs)
    tables.fail(~np.isfinite(tables.coef[:, 0]) & ~failed, NOT_CONVERGED)  # beyond a float's range
    return tables


@estimator(SPEC)
def theil_sen(
    x: Design,
    y: Values | None = None,
    *,
    seasons: PerRow | None = None,
    level: float = 0.95,
    ar1: Literal["estimate"] | None = None,
    **options: Unpack[Keywords],
) -> TheilSenFit:
    """The median of the slopes between all pairs of rows, with the Mann–Kendall test of a trend.

    Parameters
    ----------
    x : (*batch, n) array or column, in any order; or a formula of one regressor
    y : (*batch, n, *responses) array
        After a formula, the frame.
    seasons : a label for each row, or a column's name, optional
        Only rows of the same season are compared.
    level : float
        A fit holds no rows, so it keeps Sen's limits at this level and at 0.9, 0.95 and 0.99.
    ar1 : "estimate", optional
        Allow for errors that have the correlation ρᵈ when they are d steps of x apart, as in `gls`.
        The line stays as it is, and the test and the intervals allow for the error of `rho` too.
        A fit in which two rows share an x is `INVALID_DATA`.
    **options
        Those of `ols`, without `intercept`, `weights` and `cov`.

    Returns
    -------
    TheilSenFit
        The intercept is the median of y − slope·x, and has no p-value or interval. Also `tau` and
        `mann_kendall`. Long series take n·log n time.

        The slope's test and limits use the exact law of Kendall's score for up to 50 untied rows,
        and otherwise one with its variance and kurtosis. Limits are infinite where the rows are
        too few for the level. If y has ties, a significant trend can have a limit of exactly 0.
        ``tests="textbook"`` refers `mann_kendall` to the normal law, with the limits of SciPy's
        `theilslopes`.

    References
    ----------
    Sen (1968). Estimates of the regression coefficient based on Kendall's tau. Journal of the
    American Statistical Association 63, 1379–1389.

    Mann (1945). Nonparametric tests against trend. Econometrica 13, 245–259.

    Hirsch, Slack and Smith (1982). Techniques of trend analysis for monthly water quality data.
    Water Resources Research 18, 107–121.

    Examples
    --------
    >>> mf.theil_sen([0, 1, 2, 3, 4, 5], [1, 2, 3, 50, 5, 6]).coef
    array([1., 1.])
    """
    levels = tuple(sorted({*_LEVELS, check_level(level)}))
    is_serial = is_estimated(ar1)
    sample = read_sample(x, y, Options.of(SPEC, options, seasons=seasons))
    require_one_regressor(sample, with_intercept=True)

    def solve(data: Data, _: Any) -> Tables:
        tables = _solve(sample.runner, data, levels, sample.options.calibrated)
        if is_serial:
            allow_for_correlation(sample, data, tables, levels)
        return tables

    settings: dict[str, Any] = {"ar1": ar1} if is_serial else {}
    return finish(sample, run(sample, solve), levels=levels, **settings)
