"""Generalised least squares. The model is stated in `kernel.py`."""

from typing import Any, Literal, Unpack

import numpy as np

from ..._engine.data import FREQUENCY, NO_FLOATS, NO_INTS, Data
from ..._engine.frequencies import as_copies
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.iteration import first_pass, for_each_resident
from ..._engine.tables import Tables
from ..._inputs.arranging import series_of
from ..._inputs.containers.frames import library_of
from ..._inputs.containers.shapes import resolve
from ..._inputs.containers.source import read_block
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._inputs.sample import Sample
from ..._kernels.batch.results import FAILED, INVALID_DATA
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.inference import hypotheses
from ..._results.inference.comparison import Comparison, refusal
from ..._results.statistics import Statistics, cached
from ..._spec import ERROR_FACTOR, NORMAL_MODEL, PROFILE_KNOTS, ROOT_AT_ZERO, Output, Spec
from ..._types import Design, PerRow, Values
from ..arguments import per_fit
from .correlation import DF, RATE, SIGN, Estimates, estimate_correlations
from .kernel import Errors, fit_gls
from .profile import KNOTS
from .steps import count_steps

_ASYMMETRY = 1e-10  # that rounding may leave in a correlation
_LEAST_PIVOT = 1e-7  # of the correlations' Cholesky factor; the square of less may be rounding


def _read_covariance(error_cov: Any) -> np.ndarray:
    matrices = np.ascontiguousarray(read_block(error_cov, "error_cov", "D").floats())
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(
            f"error_cov has shape {matrices.shape}; it must be (n, n) or (*batch, n, n). For "
            "independent errors, pass their precisions as weights= to ols."
        )
    with np.errstate(all="ignore"):
        deviations = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))
        correlations = matrices / deviations[..., None] / deviations[..., None, :]
        symmetric = (np.abs(correlations - correlations.mT) < _ASYMMETRY).all()
    try:
        if symmetric:
            pivots = np.diagonal(np.linalg.cholesky(correlations), axis1=-2, axis2=-1)
            if (pivots > _LEAST_PIVOT).all():
                return matrices
    except np.linalg.LinAlgError:
        pass
    raise ValueError("error_cov must be finite, symmetric and positive definite, and is not.")


def _covariance_errors(sample: Sample, error_cov: Any, matrices: np.ndarray) -> Errors:
    resolve(sample.source, error_cov, "error_cov")
    *batch, rows, _ = matrices.shape
    axes = sample.data.axes
    if rows != sample.shapes.rows or (batch and tuple(batch) != sample.shapes.batch):
        raise ValueError(
            f"error_cov has shape {matrices.shape}, for a batch of {sample.shapes.batch} with "
            f"{sample.shapes.rows} rows."
        )
    choices = np.arange(np.prod(batch, dtype=int)).reshape(
        *batch, *[1] * (len(axes) - len(batch)), 1
    )
    choices = np.broadcast_to(choices, (*axes, 1)).ravel()
    return Errors(NO_FLOATS, NO_FLOATS, False, matrices.ravel(), max(rows, 1), choices)


def _time_coordinate(y: Any, dim: Any, in_order: bool) -> Any:
    """A cube's `dim`, if its coordinate holds distinct dates or numbers."""
    index = y.indexes.get(dim) if library_of(y) == "xarray" else None
    if index is None or not index.is_unique or (in_order and not index.is_monotonic_increasing):
        return None
    timed = index.dtype.kind in "iufmM" or type(index).__name__ in ("CFTimeIndex", "PeriodIndex")
    return dim if timed and not index.hasnans else None


def _read_correlations(sample: Sample, ar1: Any) -> np.ndarray:
    correlations = np.array(np.nan) if isinstance(ar1, str) else per_fit(sample, ar1, "ar1")
    if not (np.abs(correlations) < 1).all():
        raise ValueError(
            f"ar1 is {ar1!r:.40}; pass a correlation strictly between -1 and 1, or 'estimate'."
        )
    return correlations


def _solve(runner: Runner, data: Data, tables: Tables, errors: Errors) -> Tables:
    """Whitening runs along the rows, so a long fit cannot be spread over the lanes."""
    longest = int(data.lengths().max(initial=0)) if data.starts is not None else data.rows
    effort = 8.0
    if errors.size:  # a dense triangle is solved, and may have to be factored
        effort += longest / 4 + longest**2 / 400
    arguments = errors, tables.results, np.empty((data.count, 0))
    tables.seen = for_each_resident(runner, data, fit_gls, *arguments, effort=effort, spreads=False)
    return tables


def _estimate(runner: Runner, data: Data, tables: Tables, calibrated: bool) -> Estimates:
    """The tables get what criteria need to allow for an estimated ρ."""
    count = len(tables)
    profiled = tables.coef.shape[1] if calibrated else 0
    widths = DF + 1, data.width, profiled, profiled, 2 * KNOTS * profiled
    check_memory(8 * count * sum(widths), f"The profiles of {count:,} fits")
    found = Estimates(*(np.empty((count, width)) for width in widths))
    arguments = "time" in data.named, tables.results, found
    for_each_resident(runner, data, estimate_correlations, *arguments, effort=60, spreads=False)
    tables.outputs |= {
        "parameters": tables.rank + 1.0,
        "response_checksum": np.hypot(tables.residual_norm, tables.explained_norm),
        "column_marks": found.marks,
    }
    return found


def _add_profiles(tables: Tables, found: Estimates) -> None:
    """Predictions and derived quantities have no profile, and take the factor in its place."""
    tables.outputs |= {
        "df_test": found.correlations[:, DF].copy(),
        ROOT_AT_ZERO.name: found.roots_at_zero,
        PROFILE_KNOTS.name: found.knots,
        ERROR_FACTOR.name: np.fmax(found.errors / tables.stderr, 1),
    }


@np.errstate(all="ignore")
def _fit_ar1(sample: Sample, correlations: np.ndarray | None, on: Any) -> Tables:
    """The correlations are estimated if they are None."""
    steps = None
    if sample.series is not None and (series := series_of(sample, on)).times is not None:
        steps = count_steps(series)
    runner = sample.runner
    data = (sample if steps is None else sample.with_column("time", steps)).data
    tables = first_pass(runner, data, weighted=True)
    found = None
    if correlations is None:
        found = _estimate(runner, data, tables, sample.options.calibrated)
        rates = found.correlations[:, RATE].copy()
        signs = found.correlations[:, SIGN].copy()
        correlations = signs * np.exp(rates)
    else:
        rates = np.log(np.abs(correlations))
        signs = np.where(correlations < 0, -1.0, 1.0)
    _solve(runner, data, tables, Errors(rates, signs, steps is not None, NO_FLOATS, 0, NO_INTS))
    if found is not None and sample.options.calibrated:
        _add_profiles(tables, found)
    tables.outputs["ar1"] = np.where(tables.has(FAILED), np.nan, correlations)
    alone = sample.keys is None and sample.windows is None and len(tables)
    if steps is not None and alone and tables.has(INVALID_DATA).all() and not np.diff(steps).all():
        raise ValueError(
            "on has tied times, and AR(1) errors need one row for each. If the rows are several "
            "series, name them with by=; otherwise average the rows of each time."
        )
    return tables


class _GlsStatistics(Statistics):
    @cached
    def df_test(self) -> np.ndarray:
        """A fit saved by 0.2 has degrees of freedom of their own for predictions."""
        df = self.tables.outputs.get("df_prediction", np.nan)
        return np.where(np.isnan(df), super().df_test, df)


class _AddedTerms(Comparison):
    """Fits that each estimate their errors' correlation have no sums of squares in common."""

    def __init__(self, big: Statistics) -> None:
        super().__init__(big)
        self.same_weights = not big.description.settings.get("estimates_correlation")

    def test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.same_weights:
            return super().test(small, tested)
        kept = small.description.terms
        terms = self.big.description.terms
        if not set(kept) < set(terms):
            raise refusal("the second must have all the first's terms, by name. Use big.test(...)")
        test = hypotheses.test(self.big, np.eye(len(terms))[~np.isin(terms, kept)], 0)
        is_t = len(terms) == len(kept) + 1
        stat = np.ravel(test.stat) ** 2 if is_t else np.ravel(test.stat)
        stat, pvalue = np.where(np.isnan(tested), np.nan, [stat, np.ravel(test.pvalue)])
        gain = stat * tested * self.big.error_scale**2
        return gain, stat, pvalue, np.ravel(test.df_resid)


class GLSFit(Fit):
    """What `mf.gls` returns."""

    ar1 = Statistic("The errors' lag-one correlation.")


SPEC = Spec(
    "gls",
    "Generalised least squares",
    NORMAL_MODEL,
    (Output("ar1", public=True), Output("df_prediction", absent=np.nan)),
    {"error_cov": "pairs", "ar1": "fit", "on": "order"},
    squares=True,
    derives=_GlsStatistics,
    comparison=_AddedTerms,
    returns=GLSFit,
)


@estimator(SPEC)
def gls(
    X: Design,
    y: Values | None = None,
    *,
    error_cov: Values | None = None,
    ar1: Values | Literal["estimate"] | None = None,
    on: PerRow | None = None,
    **options: Unpack[Keywords],
) -> GLSFit:
    """Generalised least squares, with each fit using the covariance of its own usable rows.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. Weights divide the errors' variances.
    error_cov : (n, n) or (*batch, n, n) array
        The errors' covariance up to a scale, over all the rows.
    ar1 : float, one per fit, or "estimate"
        Or else the correlation of errors one step apart; rows d steps apart have its d-th power.
        "estimate" finds each fit's by restricted maximum likelihood, corrected for its median
        bias. Tests and intervals then come from the profile likelihood over all correlations;
        `tests="textbook"` takes the estimate as known. If the errors may be a random walk, the
        intercept's interval is unbounded. Those of predictions are not.
    on : array or column name, optional
        Each row's time, in any order. Whole numbers count steps. For dates and fractions a step
        is the interval at which the series is sampled, such as a day, 16 days or a month. The
        default is a window's `on` or a cube's coordinate, and otherwise each row is one step,
        whether it is dropped or not.

    Returns
    -------
    GLSFit
        With `ar1` too, if that was used. Tied times make a fit `INVALID_DATA`.

    References
    ----------
    Pinheiro and Bates (2000). Mixed-Effects Models in S and S-PLUS. Springer.

    Chen and Deo (2009). Bias reduction and likelihood-based almost exactly sized hypothesis testing
    in predictive regressions using the restricted likelihood. Econometric Theory 25, 1143–1179.

    Examples
    --------
    >>> mf.gls([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], ar1=0.5).coef.round(4)
    array([0.9375, 1.125 ])
    """
    if (error_cov is None) == (ar1 is None):
        raise TypeError("gls needs one of error_cov= and ar1=.")
    if error_cov is not None and on is not None:
        raise ValueError("on= gives the times for ar1=; error_cov= follows the rows as they are.")
    matrices = None if error_cov is None else _read_covariance(error_cov)
    order = on
    if on is None and matrices is None and getattr(options.get("window"), "on", None) is None:
        windowed = options.get("window") is not None
        on = _time_coordinate(y, options.get("dim"), windowed)
        order = None if windowed else on  # windows stay in the order of their rows
    sample = read_sample(X, y, Options.of(SPEC, options, on=order, error_cov=matrices))
    if FREQUENCY in sample.data.named:
        if matrices is not None or sample.options.on is not None or on is not None:
            raise ValueError(
                "A row's copies would share its time or its covariances, so gls takes "
                "freq_weights only with ar1= and no on=, where they follow each other."
            )
        sample = sample.replace(data=as_copies(sample.data, in_time=True))
    if matrices is not None:
        errors = _covariance_errors(sample, error_cov, matrices)
        tables = first_pass(sample.runner, sample.data, weighted=True)
        return finish(sample, _solve(sample.runner, sample.data, tables, errors))
    if isinstance(ar1, str) and ar1 == "estimate":
        return finish(sample, _fit_ar1(sample, None, on), estimates_correlation=True)
    return finish(sample, _fit_ar1(sample, _read_correlations(sample, ar1), on))
