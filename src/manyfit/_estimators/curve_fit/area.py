"""The area under a curve.

Within the data an area is nearly a weighted sum of the responses, however the parameters bend. So
it has the delta method's error and Wald's limits. That fails where the data leave a parameter open,
as for a flat curve or a step between two doses. Then the limits come from `area_profiles.py`.
"""

import functools
from typing import Any

import numpy as np

from ..._checks import check_flag, is_number
from ..._engine import profiles
from ..._engine.pvalues import critical_values, tails
from ..._engine.runner import Runner
from ..._inputs.containers.source import read_block
from ..._kernels.batch.results import BOUNDARY, FAILED, NOT_CONVERGED, SEPARATED
from ..._kernels.inference.profiles import Profiles
from ..._results.estimates.contrasts import FitContrast
from ..._results.estimates.estimate import Estimate
from ..._warnings import warn
from .area_profiles import can_profile, profile_areas, widen_for_steps
from .inversion import fitted_range
from .profiles import NoRowsError
from .quadrature import Integral
from .sharing.coding import layout_of

_IRREGULAR = NOT_CONVERGED | SEPARATED | BOUNDARY
_OPEN_LEVEL = 0.99


def _read_limit(value: Any, name: str, time_unit: str) -> float:
    number = (
        None
        if value is None or isinstance(value, str | bool)
        else read_block(value, name, time_unit).floats()
    )
    if number is None or number.ndim or np.isnan(number):
        raise ValueError(f"{name} is {value!r:.60}; pass one value of x.")
    return float(number)


def _read_integral(curves: Any, low: Any, high: Any, log: Any, above: Any) -> Integral:
    description = curves.description
    if description.inputs != 1:
        raise ValueError("Only a curve of one predictor has an area.")
    model = description.coding.prepared()
    model.require_traced("An area")
    low = _read_limit(low, "low", description.coding.time_unit)
    high = _read_limit(high, "high", description.coding.time_unit)
    if not low < high:
        raise ValueError(f"low is {low:g} and high is {high:g}; low must be the less.")
    if log := check_flag(log, "log"):
        if not (low > 0 and high < np.inf):
            raise ValueError(
                "With log=True, low and high are the doses themselves, and must be positive and "
                "finite. If x is already a logarithm, leave log= out."
            )
        low, high = np.log10([low, high])
    if isinstance(above, str) and above in description.terms:
        return Integral(model, low, high, log, 0.0, description.terms.index(above))
    if not is_number(above) or not np.isfinite(above):
        raise ValueError(
            f"above is {above!r:.60}; pass a number, or one of {', '.join(description.terms)}."
        )
    return Integral(model, low, high, log, float(above), None)


def _warn_of_divergence(curves: Any, estimate: np.ndarray) -> None:
    is_known = np.isfinite(curves.tables.coef).all(axis=1) & ~curves.has(FAILED)
    if count := np.count_nonzero(is_known & np.isnan(estimate)):
        warn(
            f"{count:,} of {len(estimate):,} areas are NaN, since the integral diverges or the "
            "curve is undefined between low and high. Narrow those, or pass the level that the "
            "curve tends to as above=."
        )


def _open_terms(statistics: Any) -> np.ndarray:
    """Each curve's parameters whose profiles flatten, as a steep one's slope does."""
    ends = statistics.bounds(_OPEN_LEVEL)
    is_open = (np.isinf(ends) | (ends == statistics.term_bounds[:, None])).any(axis=0)
    return layout_of(statistics.description).by_curve(is_open)


def _with_profiles(
    statistics: Any, integral: Integral, given: dict[str, Any], wald: Profiles, df: np.ndarray
) -> Profiles:
    """With knots in place of the errors of the poorly determined curves, whose `df` it sets."""
    is_given = any(value is not None for value in given.values())
    if not can_profile(statistics.description):
        if is_given:
            raise ValueError("The areas of this fit have Wald's limits only, and take no rows.")
        return wald
    open_terms = _open_terms(statistics)
    is_loose = open_terms[:, integral.model.nonlinear()].any(axis=1)
    wanted = (statistics.curves.has(_IRREGULAR) | is_loose) & ~np.isnan(wald.coef[:, 0])
    wald = wald._replace(stderr=np.where(wanted[:, None], np.nan, wald.stderr))
    if not is_given and not wanted.any():
        return wald
    by_fit = wanted.reshape(len(statistics.tables), layout_of(statistics.description).groups)
    try:
        knots, own_df = profile_areas(statistics, given, by_fit, integral, wald.coef[:, 0])
    except NoRowsError:
        if is_given:
            raise
        warn(
            f"{np.count_nonzero(wanted):,} of {len(wanted):,} areas have no limits, since their "
            "curves are poorly determined. For those, pass the fitted rows again as X= and y=."
        )
        return wald
    widen_for_steps(statistics, integral, open_terms, knots)
    df[wanted] = own_df[wanted]
    return wald._replace(knots=knots)


def _limits(kept: Profiles, df: np.ndarray, groups: int, width: float, level: float) -> np.ndarray:
    runner = Runner()
    roots = critical_values(runner, df, level)[:, None] * np.array([1, -1])[:, None, None]
    limits = kept.coef - roots * kept.stderr
    for root, limit in zip(roots, limits, strict=True):
        profiles.overlay(runner, kept, root, True, limit)
    return limits.reshape(2, len(df) // groups, groups) / width


@np.errstate(all="ignore")
def area(
    fit: Any,
    low: Any,
    high: Any,
    *,
    log: bool = False,
    above: float | str = 0,
    average: bool = False,
    X: Any = None,
    y: Any = None,
    **rows: Any,
) -> Estimate:
    """The area under each curve, between two values of x.

    Parameters
    ----------
    low, high : float
        Either may be infinite. An area that diverges is NaN, with a warning.
    log : bool
        Integrate over log₁₀ x, as on a dose–response plot. Otherwise the highest doses of a
        dilution series make nearly all of the area.
    above : float or a parameter's name
        The level from which the area is measured, such as "baseline". What is below is negative.
    average : bool
        Divide by the width, which gives the curve's mean height.
    X, y, **rows : optional
        The fitted rows again, as for `test_activity`. Only a poorly determined curve, such as a
        flat one or a step, needs them for its limits.

    Returns
    -------
    Estimate
        With a term for each group, if the fit has groups.

    Examples
    --------
    >>> dose = np.array([0, 1, 2, 4, 8, 16, 32, 64])
    >>> fit = mf.curve_fit(mf.curves.hill, dose, [99, 101, 90, 72, 41, 18, 9, 8])
    >>> fit.area(1, 64, log=True, average=True).conf_int().round(1)
    array([45.5, 49.4])
    """
    statistics = fit._statistics
    curves = statistics.curves
    runner = statistics.runner()
    layout = layout_of(statistics.description)
    integral = _read_integral(curves, low, high, log, above)
    width = integral.high - integral.low if check_flag(average, "average") else 1.0
    if width == np.inf:
        raise ValueError("average=True needs finite values of low and high.")

    totals = integral.of(runner, curves.tables.coef, np.hstack(fitted_range(curves)))
    estimate = np.where(curves.has(FAILED), np.nan, totals[:, 0])
    _warn_of_divergence(curves, estimate)
    is_fixed = np.equal(*curves.description.coding.bounds)
    contrast = FitContrast(curves, np.where(is_fixed, 0, totals[:, 1:]))
    stderr = np.where(curves.has(_IRREGULAR) | np.isnan(estimate), np.nan, contrast.stderr)
    errors = stderr * curves.error_factor_each(contrast.weights)
    df = np.array(contrast.df)
    unknown = np.full((len(df), 1), np.nan)
    wald = Profiles(estimate[:, None], errors[:, None], unknown, np.empty((len(df), 0)))
    kept = _with_profiles(statistics, integral, {"X": X, "y": y, **rows}, wald, df)

    roots = kept.coef / kept.stderr
    profiles.overlay(runner, kept, np.zeros(1), False, roots)
    arrays = {
        "estimate": estimate / width,
        "stderr": stderr / width,
        "df": df,
        "pvalue": tails(runner, roots[:, 0], df),
    }
    return Estimate(
        **layout.shaped(arrays),
        **layout.fields("area"),
        _limits=functools.partial(_limits, kept, df, layout.groups, width),
    )
