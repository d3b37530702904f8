"""Necessary condition analysis (Dul, 2016): how much of a scatter's upper left is empty."""

from typing import Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..._checks import check_choice, check_count, check_seed
from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.solving.iteration import collect_knots
from ..._engine.tables import Tables, one_term
from ..._inputs.containers.source import read_block
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.batch.results import NOT_CONVERGED, RANK_SHIFT
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index
from ..._results.rows.prediction import Predictor
from ..._results.statistics import Statistics, cached, derived
from ..._spec import PREDICTS, Output, Spec
from ..._status import UnavailableError
from ..._types import Design, Values
from ..arguments import require_one_regressor
from ..common import run
from .kernel import FIELDS, Ceiling, find_ceilings

_MOST_DRAWS = 100_000


class _Effect(Statistics):
    @cached
    def effect_size(self) -> np.ndarray:
        return self.tables.coef[:, 0]

    @cached
    def pvalue(self) -> np.ndarray:
        return self.chance[:, None]

    @derived
    def log_pvalue(self) -> np.ndarray:
        return np.log(self.pvalue)


def _is_straight(statistics: Statistics) -> bool:
    return statistics.description.settings["ceiling"] == "cr_fdh"


class _Ceiling(Predictor):
    def predict(self) -> np.ndarray:
        statistics = self.statistics
        straight = _is_straight(self.statistics)

        def ceiling(fits: np.ndarray, x: np.ndarray) -> np.ndarray:
            if straight:
                return statistics.line[fits, 0] + statistics.line[fits, 1] * x
            found = np.full(np.shape(x), np.nan)
            for knot, level in zip(statistics.knots.T, statistics.levels.T, strict=True):
                np.copyto(found, level[fits], where=knot[fits] <= x)
            return found

        return self.rows.pointwise(ceiling)

    def indices(self) -> list[Index]:
        if not _is_straight(self.statistics):
            raise UnavailableError("A ceiling of steps does not define marginal_effects.")
        return [self.tangent([self.rows.per_row(self.statistics.line[:, 1])])]


@np.errstate(all="ignore")
def bottlenecks(fit: Fit, shares: ArrayLike | None = None) -> np.ndarray:
    """The least x that allows each level of y.

    Parameters
    ----------
    shares : number or 1-D array, optional
        The levels, as shares of each fit's range of y. By default 0, 0.1, ..., 1.

    Returns
    -------
    array
        Of the fit's shape, and then that of `shares`. It is NaN where no x in the range does.

    Examples
    --------
    >>> mf.necessity([0, 1, 2, 4], [0, 2, 1, 4]).bottlenecks([0.5, 1])
    array([1., 4.])
    """
    statistics = fit._statistics
    shares = np.linspace(0, 1, 11) if shares is None else read_block(shares, "shares", "D").floats()
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError("shares must be a number or a list of them, from 0 to 1.")
    left, right, bottom, top = statistics.scope.T[..., None]
    wanted = np.minimum(bottom + shares * (top - bottom), top)
    if _is_straight(statistics):
        found = np.fmax((wanted - statistics.line[:, :1]) / statistics.line[:, 1:], left)
        found[~(found <= right) | np.isnan(statistics.coef)] = np.nan
    else:
        found = np.full(wanted.shape, np.nan)
        knots = statistics.knots.T[::-1, :, None]  # from the right, so that the least x is kept
        levels = statistics.levels.T[::-1, :, None]
        for knot, level in zip(knots, levels, strict=True):
            found = np.where(level >= wanted, knot, found)
    return found.reshape(*fit.shape, *shares.shape)[()]


class NecessityFit(Fit):
    """What `mf.necessity` returns."""

    effect_size = Statistic("The share of the scatter's frame above the ceiling.")
    knots = Statistic("The x of each corner of the stepped ceiling, padded with NaN.")
    levels = Statistic("The y of each.")

    bottlenecks = bottlenecks


SPEC = Spec(
    "necessity",
    "Necessary condition analysis",
    PREDICTS | {"pvalue", "log_pvalue"},
    (
        Output("effect_size", public=True),
        Output("knots", per="any", public=True),
        Output("levels", per="any", public=True),
        Output("line", per=2),
        Output("scope", per=4),
        Output("chance"),
    ),
    without=("intercept", "weights", "cov"),
    vector=True,
    derives=_Effect,
    predictor=_Ceiling,
    returns=NecessityFit,
)


def _solve(runner: Runner, data: Data, method: Ceiling) -> Tables:
    table = np.empty((data.count, len(FIELDS)))
    knots, levels = collect_knots(
        runner, data, find_ceilings, method, table, effort=3 + method.draws / 100
    )

    def fields(first: str, last: str) -> np.ndarray:
        return table[:, FIELDS.index(first) : FIELDS.index(last) + 1]

    found = dict(zip(FIELDS, table.T, strict=True))
    line = fields("intercept", "slope")
    status = found["status"].astype(np.int32)
    tables = one_term(data.count)
    tables.nobs[:] = found["nobs"]
    tables.coef[:, 0] = found["effect"]
    tables.stderr[:] = np.nan
    tables.flags[:] = np.where(status == 0, 1 << RANK_SHIFT, status)
    tables.outputs = {
        "chance": found["pvalue"],
        "line": line,
        "scope": fields("x0", "y1"),
        "knots": knots,
        "levels": levels,
    }
    with np.errstate(all="ignore"):
        needed = [found["effect"], found["x1"] - found["x0"], found["y1"] - found["y0"]]
    if method.straight:
        needed += list(line.T)
    overflowed = ~np.isfinite(needed).all(axis=0)
    tables.fail(overflowed & (status == 0), NOT_CONVERGED)
    return tables


@estimator(SPEC)
def necessity(
    x: Design,
    y: Values | None = None,
    ceiling: Literal["ce_fdh", "cr_fdh"] = "ce_fdh",
    *,
    draws: int = 999,
    seed: int = 0,
    **options: Unpack[Keywords],
) -> NecessityFit:
    """Necessary condition analysis: whether a high y never comes without a high x.

    It looks at the upper left corner of the scatter. For another, change the sign of x or y.

    Parameters
    ----------
    x : (*batch, n) array or column, in any order; or a formula of one regressor
    y : (*batch, n, *responses) array
        After a formula, the frame.
    ceiling : {"ce_fdh", "cr_fdh"}
        Steps through the highest y so far; or the least-squares line through their corners.
    draws : int
        The shuffles of y for the p-value; 0 for none.
    seed : int
        Of those shuffles.
    **options
        Those of `ols`, without `intercept`, `weights` and `cov`.

    Returns
    -------
    NecessityFit
        Its one term is `effect_size`, and `pvalue` tests that x and y are independent. `predict`
        gives the ceiling, and `bottlenecks()` its inverse. With a constant x or y it is `ALIASED`.

    References
    ----------
    Dul (2016). Necessary Condition Analysis (NCA): logic and methodology of "necessary but not
    sufficient" causality. Organizational Research Methods 19, 10–52.

    Examples
    --------
    >>> fit = mf.necessity([0, 1, 2, 4], [0, 2, 1, 4])
    >>> fit.effect_size, fit.bottlenecks([0.5, 1])
    (np.float64(0.625), array([1., 4.]))
    """
    draws = check_count(draws, "draws", 0, _MOST_DRAWS)
    if check_seed(seed) and not draws:
        raise ValueError("seed is for the shuffles, and draws=0 makes none; leave one out.")
    state = int(np.random.default_rng(int(seed)).integers(1 << 62))
    straight = check_choice(ceiling, "ceiling", ("ce_fdh", "cr_fdh")) == "cr_fdh"
    method = Ceiling(straight, draws, state)
    sample = read_sample(x, y, Options.of(SPEC, options))
    require_one_regressor(sample, with_intercept=True)
    tables = run(sample, lambda data, _: _solve(sample.runner, data, method))
    return finish(sample, tables, ("effect_size",), ceiling=ceiling)
