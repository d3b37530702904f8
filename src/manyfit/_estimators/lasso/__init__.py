"""The lasso, the elastic net and least-angle regression.

The models are in `elastic_net.py`, `proximal_newton.py` and `angles.py`. `wide.py` fits
them to more regressors than rows.
"""

import numbers
from collections.abc import Mapping
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_flag, is_number
from ..._engine.solving.iteration import for_each_resident
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._kernels.math.families import Family
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._results.statistics import Statistics, cached
from ..._spec import Output, Spec
from ..._types import Design, PerRow, Values
from ..arguments import per_fit, read_penalties
from ..cross_products import DEFAULT_FOLDS, DEFINED, Start, always, begin, count_folds
from ..families.names import CANONICAL, canonical_family, canonical_range
from ..families.prediction import FamilyPredictor
from . import wide
from .angles import AngleMethod, follow_angles
from .elastic_net import PENALISED, Penalty, fit_elastic_nets
from .likelihood_net import NetMethod, fit_likelihood_nets
from .multiples import read_multiples

_GRID = np.geomspace(1, 1e-3, 100)  # shares of the least alpha that makes every slope zero
_FURTHER = np.geomspace(10**-3.5, 1e-9, 12)  # for terms that a far larger one overshadows
# The knots for each regressor, on a path that they may leave and rejoin.
_LIKELY_KNOTS = 4
_MOST_KNOTS = 256


class _NetStatistics(Statistics):
    @cached
    def family(self) -> Family:  # type: ignore[override]
        return canonical_family(self.description.settings)


def _streams(arguments: dict) -> bool:
    """Whether totals of the rows are enough: not for a likelihood, nor for folds."""
    plain = arguments.get("family", "gaussian") == "gaussian" and arguments.get("offset") is None
    alpha = arguments.get("alpha")
    shared = alpha is None or isinstance(alpha, numbers.Real | list | tuple)
    validates = arguments.get("select") == "cv" and not isinstance(alpha, numbers.Real)
    is_one_row = np.ndim(arguments.get("penalty", 0)) < 2
    return plain and shared and is_one_row and not validates


class LassoFit(Fit):
    """What `mf.lasso` returns."""

    alpha = Statistic("The penalty used.")
    df_effective = Statistic("The trace of the hat matrix.")


SPEC = Spec(
    "lasso",
    "Lasso and elastic net",
    DEFINED,
    (
        Output("alpha", public=True, headline=True),
        Output("df_effective", public=True, headline=True),
    ),
    {"alpha": "grid", "offset": "row", "penalty": "start"},
    streams=_streams,
    derives=_NetStatistics,
    predictor=FamilyPredictor,
    response_range=canonical_range,
    returns=LassoFit,
)


def _read_alphas(start: Start, alpha: Any, gaussian: bool, select: str) -> np.ndarray:
    """One row for all fits, or one for each."""
    if alpha is None:
        return (np.append(_GRID, _FURTHER) if gaussian else _GRID.copy())[None]
    values, searches = read_penalties(alpha, start.description.shape)
    if not searches and select != "bic":
        raise ValueError(
            f"select is {select!r}, but each fit has one alpha; pass a list of them, or none."
        )
    if searches or not values.ndim:
        return np.unique(values)[None, ::-1].copy()
    if start.sample is None:
        raise ValueError("From an accumulator, alpha is one number or a list.")
    return per_fit(start.sample, alpha, "alpha")[:, None]


def _fit_family(start: Start, penalty: Penalty, family: str, folds: int) -> Tables:
    if start.is_wide and (penalty.alphas > 0).all():  # only the lanes can tell separation
        return wide.fit_family_nets(start, penalty, family == "binomial", folds)
    runner = start.runner
    data = start.rows(f"The {family} family").using("offset")
    output_table, kernel_tables = start.room(least_squares(runner, data.using()), PENALISED)
    method = NetMethod(penalty, canonical_family({"family": family}).link, folds)
    effort = 10 * (penalty.alphas.shape[1] + 5) * (folds + 1)
    seen = for_each_resident(
        runner, data, fit_likelihood_nets, kernel_tables, method, effort=effort, spreads=False
    )
    tables = output_table.close(seen)
    del tables.outputs["r2"]
    return tables


@estimator(SPEC)
def lasso(
    X: Design,
    y: Values | None = None,
    alpha: Values | None = None,
    *,
    l1_ratio: float = 1.0,
    penalty: Values | Mapping[str, float] | None = None,
    standardize: bool = False,
    family: Literal["gaussian", "binomial", "poisson"] = "gaussian",
    select: Literal["bic", "aic", "cv"] = "bic",
    folds: int = DEFAULT_FOLDS,
    offset: PerRow | None = None,
    **options: Unpack[Keywords],
) -> LassoFit:
    """The exact minimum of deviance / (2·Σw) + alpha·(l1_ratio·|β|₁ + (1 − l1_ratio)·|β|² / 2).

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. There may be more terms than rows. The intercept is free.
    alpha : float, array or list, optional
        As for `ridge`. By default the grid is 100 steps from the least that makes a fit's
        penalised slopes zero, down to a thousandth of that; for the gaussian family, 12 more go on
        to a billionth.
    l1_ratio : float
        Under 1, an elastic net.
    penalty : (slopes,) or (*fits, slopes) array; or a dict or Series by name, optional
        What each slope's penalty is multiplied by: 0 keeps a term unpenalised, and infinity bars
        it. Terms that are not named have 1, and a formula's factor stands for all its columns.
        Unlike glmnet's `penalty.factor`, these are not rescaled to a mean of 1.
    standardize : bool
        Penalise the slopes per standard deviation. They are reported in X's own units.
    family, offset
        As for `glm`, with the logit or the log link.
    select : {"bic", "aic", "cv"}
        How each fit chooses from a grid. With fewer spare rows than regressors, the gaussian
        family's criteria take their small-sample forms, and judge the terms unshrunk. With none, a
        criterion instead adds 2·log(regressors) for each term, and allows at most half as many as
        rows; if no alpha keeps so few, the largest is used.
    folds : int
        For "cv": runs of each fit's usable rows. Shuffle rows that are sorted by a regressor.

    Returns
    -------
    LassoFit
        With `alpha` and `df_effective`, and no errors or p-values. Of equally good answers, as
        with repeated columns, it gives one. With no finite optimum it is `SEPARATED`.

    References
    ----------
    Tibshirani (1996). Regression shrinkage and selection via the lasso. Journal of the Royal
    Statistical Society B 58, 267–288.

    Zou and Hastie (2005). Regularization and variable selection via the elastic net. Journal of the
    Royal Statistical Society B 67, 301–320.

    Examples
    --------
    >>> X = np.array([[0, 1], [1, 0], [2, 1], [3, 0], [4, 0], [5, 1]])
    >>> mf.lasso(X, [1, 3, 2, 5, 4, 7], alpha=0.5).coef.round(3)
    array([1.524, 0.857, 0.   ])
    >>> mf.lasso(X, [1, 3, 2, 5, 4, 7], alpha=0.5, penalty={"x2": 0}).coef.round(3)
    array([ 1.744,  0.846, -0.385])
    """
    if not is_number(l1_ratio) or not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio is {l1_ratio!r}; pass a number from 0 to 1.")
    check_choice(family, "family", CANONICAL)
    check_choice(select, "select", ("bic", "aic", "cv"))
    standardize = check_flag(standardize, "standardize")
    folds = count_folds(folds, select == "cv", "pass select='cv'")
    gaussian = family == "gaussian"
    start = begin(X, y, Options.of(SPEC, options, offset=offset))
    alphas = _read_alphas(start, alpha, gaussian, select)
    multiples = read_multiples(start, penalty)
    net = Penalty(alphas, multiples, alpha is None, float(l1_ratio), standardize, select == "bic")
    if alphas.shape[1] == 1:
        folds = 0  # there is nothing to choose
    if not gaussian:
        tables = _fit_family(start, net, family, folds)
        return start.finish(tables, ["rss", "r2"], family=family)
    if start.sample is not None and "offset" in start.sample.data.named:
        raise ValueError("For the gaussian family, subtract the offset from y.")
    if start.is_wide:
        return start.finish(wide.fit_normal_nets(start, net, folds), family=family)
    cycles = (alphas.shape[1] + len(start.names)) * (len(start.names) + 4) ** 2
    tables = start.run(fit_elastic_nets, net, names=PENALISED, cycles=cycles, folds=folds)
    return start.finish(tables, family=family)


class LARSFit(Fit):
    """What `mf.lars` returns."""

    path_alpha = Statistic("The penalty at each knot, padded with NaN.")
    path_coef = Statistic("The terms at each knot, as (knots, terms).")


LARS = Spec(
    "lars",
    "Least-angle regression",
    DEFINED,
    (Output("path_alpha", per="any", public=True), Output("path_coef", per="any", public=True)),
    streams=always,
    returns=LARSFit,
)


def _follow_paths(start: Start, settings: AngleMethod) -> tuple[Tables, np.ndarray]:
    knots = len(start.names) + 2
    tables, path = start.trace(
        follow_angles,
        settings,
        names=["r2"],
        steps=knots * (_MOST_KNOTS if settings.drops else 1),
        likely=knots * (_LIKELY_KNOTS if settings.drops else 1),
        width=len(start.description.terms) + 1,
    )
    del tables.outputs["steps"]
    return tables, path


@estimator(LARS)
def lars(
    X: Design,
    y: Values | None = None,
    method: Literal["lar", "lasso"] = "lar",
    *,
    alpha: float = 0.0,
    standardize: bool = False,
    **options: Unpack[Keywords],
) -> LARSFit:
    """The whole path from no slopes to least squares. It is straight between its knots.

    Parameters
    ----------
    X, y, standardize, **options
        As for `lasso`.
    method : {"lar", "lasso"}
        With "lasso" a slope that reaches zero leaves, so each point is the lasso at its alpha.
    alpha : float
        Where the path ends.

    Returns
    -------
    LARSFit
        With `path_alpha` and `path_coef`. `coef` is the end of the path.

    References
    ----------
    Efron, Hastie, Johnstone and Tibshirani (2004). Least angle regression. Annals of Statistics 32,
    407–499.

    Examples
    --------
    >>> X = np.array([[0, 1], [1, 0], [2, 1], [3, 0], [4, 0], [5, 1]])
    >>> mf.lars(X, [1, 3, 2, 5, 4, 7]).path_alpha.round(3)
    array([3.   , 0.083, 0.   ])
    """
    check_choice(method, "method", ("lar", "lasso"))
    if not is_number(alpha) or not 0 <= alpha < np.inf:
        raise ValueError(f"alpha is {alpha!r}; pass one number, 0 or more.")
    start = begin(X, y, Options.of(LARS, options))
    drops = method == "lasso"
    settings = AngleMethod(float(alpha), check_flag(standardize, "standardize"), drops)
    tables, path = (wide.follow_paths if start.is_wide else _follow_paths)(start, settings)
    tables.outputs |= {"path_alpha": path[..., 0], "path_coef": path[..., 1:]}
    return start.finish(tables, method=method)
