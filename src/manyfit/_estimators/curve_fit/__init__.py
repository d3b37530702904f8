"""Nonlinear curves. `driver.py` gives the order of the work, and `kernel.py` the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Unpack, cast

import numpy as np

from ..._checks import check_choice, check_flag, check_positive
from ..._engine.data import Data
from ..._engine.solving.iteration import extents
from ..._engine.tables import Tables
from ..._inputs.keys.groups import plain_keys
from ..._inputs.options import Keywords, Options
from ..._kernels.batch.results import NOT_CONVERGED
from ..._pipelines.dispatch import estimator
from ..._results.description import Description
from ..._results.finish import finish, in_part
from ..._results.fit import Fit, Statistic
from ..._results.rows.new_rows import NewRows
from ..._spec import (
    ERROR_FACTOR,
    ITERATIONS,
    LIKELIHOOD,
    NEW_ROW,
    PREDICTS,
    SQUARES,
    WALD,
    Output,
    Spec,
)
from ..._types import Design, PerRow, Values
from ..common import counted, covariance_of
from .activity import test_activity
from .area import area
from .coding import CurveCoding
from .comparison import CurveComparison
from .inversion import EXTENT, invert, invert_interval
from .knots import LOGARITHMIC, find_profiles, for_other_errors
from .limits import INFINITE, mark_infinite, mark_undefined
from .losses import ROBUST
from .m_estimates import fit_robustly
from .poisson import fit_poisson
from .profiles import ROW_NUMBER
from .reading import CurveCall, read_curve
from .refits import judge_separation, with_covariance, with_known_scale
from .results import CurvePredictor, CurveStatistics, refuse_groups
from .robust_errors import with_robust_errors
from .sharing.coding import GROUPS, SharedCoding, read_sharing
from .sharing.fitting import CURVE_EXTENTS, CURVE_INFINITE, CURVE_STATUS, fit_sets
from .sharing.results import SharedPredictor, SharedStatistics

_KEPT_CELLS = 1 << 20  # of the rows, for profiles
_WITHOUT_SQUARES = sorted(SQUARES | {"condition_number", NEW_ROW})


def _outside(settings: dict) -> tuple[Callable, str]:
    """What is left to make a fit invalid, once its rows are known to be finite."""
    counts = "{} has a negative count, or " if "family" in settings else ""
    return np.isfinite, (
        f"{counts}the model is undefined at some x, whatever its parameters; for the logarithms "
        "of doses use mf.curves.logistic4, since hill takes the doses themselves"
    )


class CurveFit(Fit):
    """What `mf.curve_fit` returns."""

    iterations = Statistic("The steps taken.")
    deviance = Statistic("A Poisson fit's.")
    curve_status = Statistic("With `groups`, each curve's bits of `Status`, along a last axis.")
    scale = Statistic("A robust fit's MAD.")

    invert = invert
    invert_interval = invert_interval
    area = area
    test_activity = test_activity

    def _has(self, name: str) -> bool:
        if name in ("curves", "curve_status"):
            return isinstance(self._statistics, SharedStatistics)
        return super()._has(name)

    @property
    def curves(self) -> np.ndarray:
        """With `groups`, each curve's key, in the order of the terms."""
        if not self._has("curves"):
            raise self._statistics.description.unavailable("curves")
        coding = cast(SharedCoding, self._statistics.description.coding)
        return plain_keys(coding.levels.values).copy()

    def top(self, n: int = 10, term: str | int | None = None) -> Any:
        """As `Fit.top`, for `n` fits. A curve has no first slope, so name the `term`.

        Examples
        --------
        >>> fit = mf.curve_fit(lambda x, a, b: a + b * x, [0, 1, 2, 3], [1, 3, 2, 5])
        >>> fit.top(term="b")[["term", "coef"]].round(2)
          term  coef
        0    b   1.1
        """
        if term is None and len(self.terms) > 1:
            raise ValueError(
                f"Say which of {', '.join(self.terms)} to test against zero, as term=. To rank "
                "curves by the evidence that they are not flat, use fit.test_activity().top()."
            )
        return super().top(n, term)


class _AnyStatistics(CurveStatistics):
    """Makes those of plain curves or of sets, as the fits are."""

    def __new__(cls, tables: Tables, description: Description, threads: int | None = None) -> Any:
        kind = SharedStatistics if isinstance(description.coding, SharedCoding) else CurveStatistics
        return kind(tables, description, threads)


class _AnyPredictor(CurvePredictor):
    """The same, of the predictors."""

    keywords = (GROUPS,)

    def __new__(cls, rows: NewRows) -> Any:
        if isinstance(rows.statistics, SharedStatistics):
            return SharedPredictor(rows)
        refuse_groups(rows)
        return CurvePredictor(rows)


SPEC = Spec(
    "curve_fit",
    "Nonlinear least squares",
    PREDICTS | WALD | SQUARES | LIKELIHOOD | {"condition_number", NEW_ROW},
    (
        ITERATIONS,
        Output("deviance", public=True, headline=True),
        Output("scale", public=True),
        Output(ROW_NUMBER),
        Output(INFINITE, absent=np.nan),
        Output(EXTENT, per=2),
        Output(LOGARITHMIC, per="term", absent=0),
        *(Output(name, per="any") for name in (CURVE_STATUS, CURVE_INFINITE, CURVE_EXTENTS)),
    ),
    {"p0": "start", GROUPS: "level"},
    without=("intercept",),
    vector=True,
    derives=_AnyStatistics,
    predictor=_AnyPredictor,
    shares_keys=lambda _: {GROUPS: "levels"},
    comparison=CurveComparison,
    response_range=_outside,
    returns=CurveFit,
)


class _Criterion(NamedTuple):
    """What a fit minimises. Each continues from least squares."""

    loss: str | None  # a robust one
    threshold: float | None
    poisson: bool
    absolute: bool  # the weights are the reciprocals of known variances

    def solve(self, call: CurveCall, data: Data) -> Tables:
        if self.poisson or self.loss:
            call.coding.prepared().require_traced("family= or loss=")
        tables = call.fit(data.using())
        if self.poisson:
            tables = fit_poisson(call, data, tables)
        elif self.loss:
            tables = fit_robustly(call, data, tables, self.loss, self.threshold)
        else:
            mark_infinite(call.sample.runner, call.coding, data.using(), tables)
        if self.poisson or self.loss:
            judge_separation(call, data, tables, self.poisson)
        if tables.seen & NOT_CONVERGED:
            mark_undefined(call.sample.runner, call.coding, data.using(), tables)
        if self.absolute:
            tables = with_known_scale(tables)
        if self.loss:
            return with_robust_errors(call, data.using(), tables, self.loss, self.threshold is None)
        return self._with_tests(call, data, tables)

    @np.errstate(all="ignore")
    def _with_tests(self, call: CurveCall, data: Data, tables: Tables) -> Tables:
        """Under a sandwich a profile keeps its shape, and takes the sandwich's scale."""
        profiles = {}
        if call.sample.options.calibrated:
            df = tables.outputs.get("df_test", tables.nobs - tables.rank)
            profiles = find_profiles(
                call.sample.runner, call.coding, data.using(), tables, df, self.poisson
            )
        if (covariance := covariance_of(call.sample)) is not None:
            classical = tables.stderr.copy()
            tables = with_covariance(call, data, tables, covariance, self.poisson)
            if profiles:
                errors = tables.stderr * tables.outputs.get(ERROR_FACTOR.name, 1)
                profiles = for_other_errors(profiles, errors / classical)
        tables.outputs |= profiles
        return tables

    def settings(self) -> dict[str, Any]:
        if self.loss:
            return {"loss": self.loss, "undefined": _WITHOUT_SQUARES + sorted(LIKELIHOOD)}
        if self.poisson:
            return {"family": "poisson", "undefined": _WITHOUT_SQUARES}
        return {"weights": "absolute"} if self.absolute else {}


def _read_criterion(loss: Any, f_scale: Any, family: Any, absolute: Any, cov: Any) -> _Criterion:
    check_choice(loss, "loss", ("linear", *ROBUST))
    check_choice(family, "family", ("gaussian", "poisson"))
    absolute = check_flag(absolute, "absolute_weights")
    robust = loss != "linear"
    poisson = family == "poisson"
    sandwich = cov != "classical"
    if (
        robust + poisson + absolute > 1
        or (sandwich and (robust or absolute))
        or (f_scale is not None and not robust)
    ):
        raise ValueError(
            "Pass at most one of loss=, family= and absolute_weights=. f_scale= goes with loss=, "
            "and cov= with least squares or family=."
        )
    threshold = None if f_scale is None else check_positive(f_scale, "f_scale")
    return _Criterion(loss if robust else None, threshold, poisson, absolute)


def _keep_rows(coding: CurveCoding, data: Data, tables: Tables) -> None:
    """A copy, for a small call."""
    if sum(block.values.size for _, block in data.columns()) <= _KEPT_CELLS and not in_part.get():
        coding._rows = data.using(GROUPS).map(lambda block: block.map(np.array))
    tables.outputs[ROW_NUMBER] = np.arange(float(data.count))


def _keep_extents(call: CurveCall, data: Data, tables: Tables) -> None:
    if data.starts is None and (x := data.regressors[0]).values.size == data.rows:
        shared = x.floats().ravel()
        ends = np.fmin.reduce(shared, initial=np.inf), np.fmax.reduce(shared, initial=-np.inf)
        tables.outputs[EXTENT] = np.tile(ends, (data.count, 1))
    else:
        tables.outputs[EXTENT] = extents(call.sample.runner, data.using())


def _check_groups(shared: Any, groups: Any, levels: Any, criterion: _Criterion, cov: Any) -> None:
    if groups is None and (shared is not None or levels is not None):
        raise TypeError(
            "shared= and levels= need groups=, which says whose curve each row is on. The curves "
            "that share a parameter are the rows of one fit, and by= separates such fits."
        )
    if groups is not None and (criterion.loss or criterion.poisson or cov != "classical"):
        raise ValueError(
            "Curves with groups= are fitted by least squares, with classical errors. For unequal "
            "variances pass weights=; for loss=, family= or cov=, fit each curve apart with by=."
        )


def _fit_with_groups(
    call: CurveCall, data: Data, criterion: _Criterion, shared: Any, levels: Any
) -> CurveFit:
    coding, data = read_sharing(call.sample, data, call.coding, call.names, shared, levels)
    call.sample.source.coding = coding
    tables = fit_sets(call, coding, data, criterion.absolute)
    _keep_rows(coding, data, tables)
    return finish(call.sample, tables, coding.terms(), **criterion.settings())


@estimator(SPEC)
def curve_fit(
    model: Callable,
    x: Design,
    y: Values,
    p0: Values | Mapping[str, float] | None = None,
    bounds: tuple[Any, Any] | None = None,
    jac: Callable | None = None,
    *,
    fixed: Mapping[str, float] | None = None,
    shared: Sequence[str] | str | None = None,
    groups: PerRow | None = None,
    levels: Sequence | None = None,
    loss: Literal["linear", "huber", "soft_l1", "cauchy", "tukey"] = "linear",
    f_scale: float | None = None,
    family: Literal["gaussian", "poisson"] = "gaussian",
    absolute_weights: bool = False,
    max_iter: int = 2000,
    **options: Unpack[Keywords],
) -> CurveFit:
    """Nonlinear least squares, robust fits and Poisson fits of a model that you write.

    Parameters
    ----------
    model : function
        ``model(x, a, b, ...)`` as for SciPy, or one of `mf.curves`. A function of one row is
        traced, and has exact derivatives. One that looks across rows is compiled by Numba, and sees
        a fit's usable rows.
    x : (*batch, n) array or column; a tuple of them, or a frame, for several predictors
    y : (*batch, n, *responses) array
        Or the name of one of a frame's columns, which is then no predictor. Nor is one that another
        argument names, unless it is a time or in the weights' expression, and the model needs it.
    p0 : (parameters,) or (*fits, parameters) array; or labelled with the parameters' names
        By default each fit searches from starts on its own data's scale, as it also does if `p0`
        leads nowhere, or a sine misses the data's strongest cycle.
        A start at which the model is not finite gives `NOT_CONVERGED`.
    bounds : (lower, upper), each a number, one per parameter, or labelled
        A parameter that ends on a bound has no standard error, in a fit that is `BOUNDARY`.
    jac : function, optional
        For a model that is compiled: like it, returning (n, parameters). By default, differences.
    fixed : {name: value}, optional
        Parameters that are not fitted. They have no errors, and a labelled `p0` may omit them.
    groups : keys shaped like `weights`, or a column's name, optional
        Each fit then has a curve for each group, and one noise variance for them all.
    shared : names of parameters, optional
        Those that have one value for all of a fit's groups. The others have terms such as
        "ec50[a]", which come first. `p0`, `bounds` and `fixed` apply to every group.
    levels : list, optional
        The groups, in their order. By default all that occur, sorted.
    loss, f_scale : str, float
        A robust loss, which departs from squares at residuals of `f_scale`. By default that is a
        multiple of each fit's MAD, for 95% efficiency under normal errors.
    family : {"gaussian", "poisson"}
        With "poisson" the model is the mean of counts.
    absolute_weights : bool
        The weights are the reciprocals of known variances, so no scale is estimated.
    max_iter : int
        The most steps of a descent. Under 100, a `p0` that leads nowhere gets no search.
    **options
        Those of `ols`, without `intercept`.

    Returns
    -------
    CurveFit
        Its terms are named after the model's parameters. Their tests and intervals follow the
        profile t, or for counts r*, so they respect bounds and may be open on one side;
        ``tests="textbook"`` gives Wald's, as from `nls`. It also has `conf_int(method="profile")`,
        `invert(y)` and `invert_interval(y)`.

        If least squares tends to a definite curve, such as a
        step, as one parameter grows without end, that one is NaN and the fit is `SEPARATED`. One
        that overflows, stalls or leaves other parameters undetermined is `NOT_CONVERGED`, and one
        with a row outside the model's domain is `INVALID_DATA`.

    References
    ----------
    Bates, D. M. and Watts, D. G. (1988). Nonlinear Regression Analysis and Its Applications. Wiley.

    Moré, J. J. (1978). The Levenberg–Marquardt algorithm: implementation and theory. In G. A.
    Watson (ed.), Lecture Notes in Mathematics, 105–116. Springer.

    Huber, P. J. (1981). Robust Statistics. Wiley.

    Examples
    --------
    >>> def decay(t, height, rate):
    ...     return height * np.exp(-rate * t)
    >>> mf.curve_fit(decay, [0, 1, 2, 3, 4], [5.1, 3.0, 1.8, 1.2, 0.6], p0=[1, 1]).coef.round(2)
    array([5.08, 0.51])
    """
    settings = Options.of(SPEC, options, groups=groups)
    criterion = _read_criterion(loss, f_scale, family, absolute_weights, settings.cov)
    _check_groups(shared, groups, levels, criterion, settings.cov)
    call = read_curve(model, x, y, p0, bounds, jac, settings, max_iter, fixed)
    data = counted(call.sample, call.sample.data)
    if groups is not None:
        return _fit_with_groups(call, data, criterion, shared, levels)
    tables = criterion.solve(call, data)
    _keep_rows(call.coding, data, tables)
    _keep_extents(call, data, tables)
    return finish(call.sample, tables, call.names, **criterion.settings())
