"""Tests of unit roots and of cointegration.

| file | job |
| --- | --- |
| `dickey_fuller.py`, `kpss.py`, `engle_granger.py` | each statistic's kernel, on `steps.py` |
| `limits.py` | how many lags a series can bear |
| `nulls.py`, `textbook.py` | p-values at each length, and the conventional ones |
| `solving.py`, `pairs.py` | run the kernels, for a batch or for all pairs |
| `spreads.py` | the residuals of a relation, at any rows |
| `results.py` | the specs and their fits |
"""

import inspect
from typing import Any, Literal, Unpack

from ..._checks import check_choice
from ..._inputs.containers.labels import free_name
from ..._inputs.containers.source import INTERCEPT
from ..._inputs.options import Keywords
from ..._pipelines.dispatch import estimator
from ..._results.finish import describe_sample, finish, finish_tables
from ..._types import PerRow
from ..series.calls import series_estimator
from ..series.models import TRENDS
from ..series.reading import read_series
from .nulls import MOST_REGRESSORS, Null
from .pairs import as_pairs, read_all_series, solve_pairs
from .results import COINTEGRATION, UNIT_ROOT, CointegrationFit, UnitRootFit
from .solving import CointegrationTests, make_plan, read_rule, solve_unit_roots
from .spreads import DIM, keep_trends

Trend = Literal["n", "c", "ct"]
Criterion = Literal["aic", "bic"]


@series_estimator(UNIT_ROOT)
def unit_root(
    y: Any,
    test: Literal["adf", "kpss"] = "adf",
    trend: Trend = "c",
    lags: int | None = None,
    *,
    select: Criterion | None = None,
    on: PerRow | None = None,
    **options: Unpack[Keywords],
) -> UnitRootFit:
    """Test whether each series wanders like a random walk, or returns to its trend.

    Parameters
    ----------
    y : (*batch, n) array, column, frame or cube; or a name and then the frame
        The series. A frame alone has one in each column, but for its dates. An expression such as
        "diff(log(price))" may stand for the name.
    test : {"adf", "kpss"}
        A small p-value says that the series is stationary under the augmented Dickey–Fuller test,
        and that it is not under KPSS.
    trend : {"c", "ct", "n"}
        A constant, a constant and a line, or for "adf" neither.
    lags : int, optional
        Of the changes for "adf", and of the long-run variance for "kpss". By default each series
        chooses: by AIC up to 12·(n / 100)^¼, and by the rule of Hobijn and others. It then takes
        no more than n / 4, unless `tests="textbook"`. Where changes are negatively correlated, or
        a stationary series is persistent, chosen lags are too few and the test rejects too often.
    select : {"aic", "bic"}, optional
        For "adf", choose up to `lags` by this criterion.
    on : column or name, optional
        Each row's time, with the default of `autoregression`. A period that has no row is a gap.
    **options
        Those of `ols`, without `intercept`, `cov` and weights.

    Returns
    -------
    UnitRootFit
        With `stat`, `pvalue` and `lags`. The p-value allows for the series' length, its lags and
        their choice. It needs 4 rows, 3 more for each lag and one for each term of the trend. A
        series with any status, such as one that is constant or has no noise, has no test.

    References
    ----------
    Said and Dickey (1984). Testing for unit roots in autoregressive-moving average models of
    unknown order. Biometrika 71, 599–607.

    Kwiatkowski, Phillips, Schmidt and Shin (1992). Testing the null hypothesis of stationarity
    against the alternative of a unit root. Journal of Econometrics 54, 159–178.

    Hobijn, Franses and Ooms (2004). Generalizations of the KPSS-test for stationarity. Statistica
    Neerlandica 58, 483–502.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(size=200)
    >>> mf.unit_root([noise, noise.cumsum()]).pvalue.round(3)
    array([0.   , 0.453])
    >>> mf.unit_root([noise, noise.cumsum()], "kpss").pvalue.round(3)
    array([0.467, 0.002])
    """
    check_choice(test, "test", ("adf", "kpss"))
    check_choice(trend, "trend", TRENDS if test == "adf" else ("c", "ct"))
    null = Null(test, trend, 0, read_rule(test, lags, select))
    shared: dict[str, Any] = dict(options)
    given = read_series(UNIT_ROOT, y, shared.pop("X"), on, shared)
    sample = given.sample
    if sample.source.names:
        raise TypeError("mf.unit_root takes no regressors; pass a series or its name.")
    tables = solve_unit_roots(sample, make_plan(null, lags, sample), given.faults != 0)
    given.blame_times(tables, sample.data)
    return finish(sample, tables, (), test=test, trend=trend, lags=null.rule)


def _terms(trend: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return *(INTERCEPT, free_name("trend", names))[: len(TRENDS[trend])], *names


@series_estimator(COINTEGRATION)
def _given_pairs(
    y: Any, X: Any, lags: int | None, trend: str, rule: str, on: Any = None, **options: Any
) -> CointegrationFit:
    given = read_series(COINTEGRATION, y, X, on, options)
    sample = given.sample
    data = sample.data
    if not 1 <= data.width <= MOST_REGRESSORS:
        raise ValueError(
            f"x has {data.width} regressors, and the test's distribution is known for 1 to "
            f"{MOST_REGRESSORS}. For all pairs of several series, pass them alone."
        )
    plan = make_plan(Null("adf", trend, data.width, rule), lags, sample)
    tests = CointegrationTests(plan, data, data.count)
    tests.run(sample.runner, data)
    terms = _terms(trend, sample.source.names)
    tables = tests.close(sample, given.faults != 0)
    outputs, settings = keep_trends(given, trend)
    tables.outputs |= outputs
    given.blame_times(tables, data)
    return finish(sample, tables, terms, trend=trend, lags=rule, **settings)


def _all_pairs(table: Any, lags: int | None, trend: str, rule: str, **options: Any) -> Any:
    given = read_all_series(table, options)
    sample = given.sample
    tables = solve_pairs(sample, make_plan(Null("adf", trend, 1, rule), lags, sample))
    pairs = as_pairs(sample)
    outputs, settings = keep_trends(given, trend)
    tables.outputs |= {name: own[pairs.labels[1].codes] for name, own in outputs.items()}
    given.blame_times(tables, sample.data.replace(axes=(len(tables),)))
    settings |= {"trend": trend, "lags": rule}
    memory = {DIM: options.get("dim")}
    description = describe_sample(pairs, _terms(trend, ("x",)), memory=memory, **settings)
    description = description.replace(shape=(len(tables),), intercept=tables.has_intercept)
    return finish_tables(tables, description, sample.options.threads)


def cointegration(
    x: Any,
    y: Any = None,
    lags: int | None = None,
    *,
    trend: Trend = "c",
    select: Criterion | None = None,
    on: PerRow | None = None,
    **options: Unpack[Keywords],
) -> CointegrationFit:
    """Engle and Granger's test of whether series that wander keep to a linear relation.

    A small p-value says that the residuals of y on x are stationary. The test assumes that each
    series has a unit root, and it differs a little if x and y change places.

    Parameters
    ----------
    x : (*batch, n) array, column or cube; or a formula
        With a last axis, or as a frame, up to five regressors. Without `y`, the rows of a matrix
        or the columns of a frame give a fit for each pair, on the rows that the pair has. The
        earlier series is x, and `keys` names both.
    y : (*batch, n) array, column or cube
        After a formula, the frame.
    lags, select, on, **options
        As for `unit_root`.
    trend : {"c", "ct", "n"}
        Of the relation: a constant, a constant and a line, or neither. Series that drift need "ct".

    Returns
    -------
    CointegrationFit
        With `stat`, `pvalue`, `lags`, the relation's `coef`, its `spread`, and that one's
        `half_life` in periods. It needs a row more than `unit_root` for each regressor.

    References
    ----------
    Engle and Granger (1987). Co-integration and error correction: representation, estimation, and
    testing. Econometrica 55, 251–276.

    MacKinnon (2010). Critical values for cointegration tests. Queen's Economics Department
    Working Paper 1227.

    Examples
    --------
    >>> steps = np.random.default_rng(0).normal(size=(3, 200))
    >>> a, b = steps[:2].cumsum(axis=1)
    >>> mf.cointegration(a, 2 * a + steps[2]).coef.round(2)
    array([0.08, 1.99])
    >>> pairs = mf.cointegration([a, b, 2 * a + steps[2]])
    >>> pairs.tidy()[["x", "y", "pvalue"]].round(3)
       x  y  pvalue
    0  0  1   0.723
    1  0  2   0.000
    2  1  2   0.657
    """
    check_choice(trend, "trend", TRENDS)
    if unknown := options.keys() - Keywords.__annotations__.keys():
        raise TypeError(f"mf.cointegration takes no {min(unknown)}=.")
    rule = read_rule("adf", lags, select)
    shared: dict[str, Any] = {"lags": lags, "trend": trend, "rule": rule, "on": on, **options}
    if isinstance(x, str) and "~" in x:
        return _given_pairs(x, y, X=None, **shared)
    if isinstance(x, str):
        raise TypeError(f"x is {x!r:.60}; pass a formula such as 'b ~ a', and then the frame.")
    return _all_pairs(x, **shared) if y is None else _given_pairs(y, X=x, **shared)


# It shows in `help` as the other estimators do, but `_given_pairs` is what meets the lazy engines.
_signature = inspect.signature(estimator(COINTEGRATION)(cointegration))
vars(cointegration).update(spec=COINTEGRATION, __signature__=_signature)
