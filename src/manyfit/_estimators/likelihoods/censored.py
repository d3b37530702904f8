"""Censored and truncated regression. `censored_model.py` has its likelihood."""

import functools
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_flag
from ..._engine.data import FREQUENCY
from ..._engine.tables import Tables
from ..._inputs.containers.shapes import read_rows
from ..._inputs.containers.source import read_block
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._inputs.reading import named_columns
from ..._inputs.sample import Sample
from ..._pipelines.dispatch import estimator
from ..._results.estimates.estimate import Estimate
from ..._results.finish import in_part
from ..._results.fit import Fit, Statistic
from ..._results.rows.positions import recall_argument
from ..._results.rows.prediction import ScoredRows
from ..._results.statistics import Statistics
from ..._spec import ITERATIONS, Output, Spec
from ..._types import Design, PerRow, Values
from ..arguments import design_names
from .calibration import PLAIN_ROOT, calibrate, df_of_terms, use_t_tests
from .censored_model import (
    DISTRIBUTIONS,
    Censoring,
    at_stored_precision,
    in_doubt,
    likelihood_of,
    observed_share,
    rounding_of,
    row_deviance,
)
from .censored_quantiles import quantiles
from .results import IndexPredictor, LikelihoodTest
from .shared import DEFINED, conclude, maximise, prepared

# A coefficient's error is in proportion to the scale. If the log scale changes by this much for
# each error of the coefficient, Wald's z = 2 is off by up to 0.2.
_MOST_DRIFT = 0.05


class _WithFewObserved(Statistics):
    """A term's lopsided profile is referred to z, but a hypothesis on several terms keeps its t."""

    def _at_most_t(self, df: np.ndarray, is_joint: Any) -> np.ndarray:
        return np.where(is_joint & self.has_curved_roots, np.minimum(df, self.df_test), df)

    def df_involving(self, terms: np.ndarray | list[int]) -> np.ndarray:
        is_joint = self.df_terms[:0, terms].shape[1] > 1
        return self._at_most_t(super().df_involving(terms), is_joint)

    def df_each(self, weights: np.ndarray) -> np.ndarray:
        return self._at_most_t(super().df_each(weights), np.count_nonzero(weights, axis=1) > 1)


class _Latent(IndexPredictor):
    score_keywords = "lower", "upper"

    def predict(self) -> np.ndarray:
        return self.index(self.coef(), self.columns())

    @property
    def loss(self) -> str:
        is_truncated = Censoring.of(self.statistics.description.settings).truncated
        return "truncated deviance" if is_truncated else "censored deviance"

    def against(self, y: np.ndarray) -> ScoredRows:
        """Nothing is seen beyond a limit, so a prediction is held to the limits too."""
        rows = self.rows
        assert rows.source is not None
        description = self.statistics.description
        blocks = {}
        for name in self.score_keywords:
            given = recall_argument(description, rows.source, name, rows.own.get(name), True)
            if given is not None:
                block = read_rows(rows.source, given, name, rows.shapes)
                limit = description.used.get(name)
                blocks[name] = at_stored_precision(rows.source, limit, block)
        limits = {name: rows.as_given(block) for name, block in blocks.items()}
        rounding = rounding_of(filter(None, [rows.source.response, *blocks.values()]))
        deviance = functools.partial(row_deviance, Censoring.of(description.settings), rounding)
        location = self.predict()
        (deviances,) = self.evaluate_symbols(
            lambda y, mean, log_scale, *ends: [
                deviance(y, mean, log_scale, dict(zip(limits, ends, strict=True)))
            ],
            y,
            location,
            rows.per_row(self.statistics.coef[:, -1]),
            *limits.values(),
        )
        ends = limits.get("lower", -np.inf), limits.get("upper", np.inf)
        return ScoredRows(np.clip(y, *ends), np.clip(location, *ends), deviances)


class CensoredFit(Fit):
    """What `mf.censored` returns."""

    iterations = Statistic("The steps taken.")
    censored = Statistic("The rows at or beyond a limit.")

    def quantiles(
        self,
        X: Design,
        y: Values | None = None,
        *,
        q: float | Sequence[float],
        at: Mapping[str, Any] | None = None,
        lower: PerRow | None = None,
        upper: PerRow | None = None,
        weights: PerRow | None = None,
        freq_weights: PerRow | None = None,
        by: Values | None = None,
    ) -> Estimate:
        """The values below which these shares of y would lie without limits, such as a B10 life.

        Parameters
        ----------
        X, y, lower, upper, weights, freq_weights, by
            The rows that were fitted. A frame is enough if the fit named its columns.
        q : number, or list of them
            Between 0 and 1.
        at : dict
            For each of the model's variables, a value or a list of them. Every mix is reported.

        Returns
        -------
        Estimate
            On y's scale, so for log times take `np.exp` of it and of its limits. Those come from
            refits with the quantile held, as a term's do, and hold with a few observed rows. Under
            `tests="textbook"` or a sandwich they are the delta method's, as in R's survreg.

        References
        ----------
        Fraser, D. A. S., Reid, N. and Wu, J. (1999). A simple general formula for tail
        probabilities for frequentist and Bayesian inference. Biometrika 86, 249–264.

        Examples
        --------
        >>> lives = {"hours": [310, 540, 690, 820, 950] + [1000] * 15}
        >>> stop = np.log(1000)
        >>> fit = mf.censored("log(hours) ~ 1", lives, upper=stop, dist="extreme")
        >>> b10 = fit.quantiles(lives, q=0.1, upper=stop)
        >>> np.exp(b10.estimate).round(-1), np.exp(b10.conf_int()).round(-1)
        (array([640.]), array([[190., 960.]]))
        """
        own = {"lower": lower, "upper": upper, FREQUENCY: freq_weights}
        return quantiles(self._statistics, X, y, q, at, weights, by, own)


SPEC = Spec(
    "censored",
    "Censored regression",
    DEFINED | {"anova", "residuals", "sigma"},
    (ITERATIONS, PLAIN_ROOT, Output("censored", public=True, headline=True)),
    {"lower": "row", "upper": "row"},
    without=(),
    counts=True,
    derives=_WithFewObserved,
    predictor=_Latent,
    comparison=LikelihoodTest,
    returns=CensoredFit,
)


def _check_limits(lower: Any, upper: Any) -> None:
    """Those that are one number for all rows."""
    for name, limit in ("lower", lower), ("upper", upper):
        if isinstance(limit, bool | np.bool_) or (isinstance(limit, float) and np.isnan(limit)):
            raise ValueError(f"{name} is {limit}; pass a number, one for each row, or None.")
    low = lower if isinstance(lower, numbers.Real) else -np.inf
    high = upper if isinstance(upper, numbers.Real) else np.inf
    if not float(low) < float(high):
        raise ValueError(f"lower is {low}, which is not less than upper, {high}.")


@np.errstate(invalid="ignore")
def _check_units(sample: Sample, name: str, limit: Any) -> None:
    """Refuse a limit in hours beside log(hours), which shows in the column's stopping at it."""
    source = sample.source
    response = source.response_name
    if limit is None or source.frame is None or "(" not in response or in_part.get():
        return
    columns = {*named_columns(response)} & {*source.frame.columns}
    if (
        len(columns) != 1
        or response in columns
        or not source.frame[min(columns)].dtype.is_numeric()
    ):
        return
    (column,) = columns
    given = source.resolve(limit, name) if isinstance(limit, str) else limit
    unit = source.coding.time_unit
    raw, ends = (
        read_block(v, name, unit).floats().ravel() for v in (source.resolve(column, name), given)
    )
    assert source.response is not None
    y = source.response.floats().ravel()
    if len(y) != len(raw) or len(ends) not in (1, len(raw)):
        return
    is_beyond = raw > ends if name == "upper" else raw < ends
    if not is_beyond.any() and ((raw == ends) & np.isfinite(y) & (y != raw)).any():
        text = limit if isinstance(limit, str | numbers.Real) else "limit"
        spelt = re.sub(rf"\b{re.escape(column)}\b", lambda _: str(text), response)
        raise ValueError(
            f"{name}= is in the unit of {column}, which stops there, but the response is "
            f"{response}. Transform the limit as well: {spelt}."
        )


def _drifts_with_scale(tables: Tables) -> np.ndarray:
    """The coefficients that lean on the scale, as one does that lies far beyond a limit.

    Their covariances with the log scale come from the last row of T.
    """
    last_row = tables.results.factors[:, -tables.coef.shape[1] :]
    with np.errstate(all="ignore"):
        is_skewed = np.abs(last_row * last_row[:, -1:]) > _MOST_DRIFT * tables.stderr
    is_skewed[:, -1] = False
    return is_skewed


@estimator(SPEC)
def censored(
    X: Design,
    y: Values | None = None,
    *,
    lower: PerRow | None = None,
    upper: PerRow | None = None,
    dist: Literal["normal", "logistic", "extreme"] = "normal",
    truncated: bool = False,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> CensoredFit:
    """Tobit and its kin: y = xβ + scale·ε, of which only the limit is seen beyond a limit.

    Parameters
    ----------
    X, y, **options
        As for `ols`. Weights multiply the rows' log-likelihoods, and `cov` is "classical",
        "HC0", "HC1" or a `Cluster`.
    lower, upper : number, shaped like `weights`, or a column's name or an expression
        A row at or beyond one is censored there. An infinite one is no limit, and NaN is a gap.
        They are on y's scale: beside "log(time) ~ x", pass upper="log(stop)".
    dist : {"normal", "logistic", "extreme"}
        The law of ε. With the last, and log times as y, this is Weibull regression.
    truncated : bool
        Rows beyond the limits were never seen at all. One that is there makes its fit invalid.
    max_iter : int
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    CensoredFit
        Its last term is "log_scale", and `sigma` is the scale. `predict` gives xβ, and
        `quantiles` any quantile of y. A fit with every row censored, or too few that are not, has a
        status and no errors.

    References
    ----------
    Tobin, J. (1958). Estimation of relationships for limited dependent variables. Econometrica,
    26, 24–36.

    Examples
    --------
    >>> mf.censored([0, 1, 2, 3, 4, 5], [0, 0, 1, 3, 2, 5], lower=0).coef.round(3)
    array([-1.851,  1.288, -0.202])
    """
    check_choice(dist, "dist", DISTRIBUTIONS)
    check_flag(truncated, "truncated")
    if truncated and lower is None and upper is None:
        raise ValueError("truncated=True needs the limits: pass lower=, upper= or both.")
    _check_limits(lower, upper)
    sample = read_sample(X, y, Options.of(SPEC, options, lower=lower, upper=upper))
    _check_units(sample, "lower", lower)
    _check_units(sample, "upper", upper)
    names = design_names(sample)
    data = prepared(sample, "lower", "upper")
    for name, limit in sample.options.given("row").items():
        data = data.adding({name: at_stored_precision(sample.source, limit, data.named[name])})
    censoring = Censoring(dist, bool(truncated))
    model, method = likelihood_of(data, censoring)
    found = maximise(sample, data, model, len(names) + 1, max_iter, in_doubt=in_doubt)
    tables = found.tables
    hidden = np.rint(found.means[:, -1] * found.weight)
    if truncated:  # a row at a limit is seen; a fit that has failed has no count
        hidden = np.where(np.isnan(hidden), np.nan, 0.0)
    observed = tables.nobs - hidden
    use_t_tests(sample, tables, observed, observed_share(found, observed, dist))
    if found.optimum is not None:  # the log scale's profile is straighter as z than as t
        is_coefficient = np.arange(len(names) + 1) < len(names)
        tables.outputs["df_terms"] = np.where(is_coefficient, df_of_terms(tables), np.inf)
    calibrate(sample.runner, found, method, skewed=_drifts_with_scale(tables))
    with np.errstate(all="ignore"):
        tables.outputs |= {"censored": hidden, "sigma": np.exp(tables.coef[:, -1])}
    return conclude(sample, tables, [*names, "log_scale"], names, **censoring.settings())
