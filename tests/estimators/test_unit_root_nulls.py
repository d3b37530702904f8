"""The tables of `unit_root` and `cointegration`, against published, exact and simulated values."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.linalg import null_space, toeplitz
from scipy.optimize import brentq, minimize_scalar
from scipy.special import ndtr
from scipy.stats import poisson
from statsmodels.tsa.adfvalues import mackinnoncrit, mackinnonp
from support import close

from benchmarks.unit_root_tables.check import LEVELS, PARTS, Row, rejections
from manyfit._estimators.unit_roots.limits import most_lags
from manyfit._estimators.unit_roots.nulls import Null, calibrated_pvalues, quantiles
from manyfit._estimators.unit_roots.textbook import textbook_pvalues

TRENDS = "n", "c", "ct"
FAMILIES = [(trend, regressors) for trend in TRENDS for regressors in range(6)]


def pvalues(null, stat, rows, lags=0):
    stat = np.array(stat, float, ndmin=1)
    free = rows - TRENDS.index(null.trend) - null.regressors
    return calibrated_pvalues(null, stat, np.full_like(stat, free), np.full_like(stat, lags))


@pytest.mark.parametrize("rows", [26, 51, 101, 501, 10**6])
def test_mackinnons_critical_values_have_their_levels(rows):
    for trend, regressors in FAMILIES:
        if trend != "n" or regressors == 0:  # he gives no others
            critical = mackinnoncrit(regressors + 1, trend, rows - 1)
            null = Null("adf", trend, regressors, "fixed")
            close(pvalues(null, critical, rows), [0.01, 0.05, 0.1], 0.07)


def test_the_published_critical_values_of_kpss_have_their_levels():
    published = {"c": [0.347, 0.463, 0.574, 0.739], "ct": [0.119, 0.146, 0.176, 0.216]}
    for trend, critical in published.items():
        close(
            pvalues(Null("kpss", trend, 0, "fixed"), critical, 2000), [0.1, 0.05, 0.025, 0.01], 0.1
        )


def test_textbook_pvalues_are_mackinnons():
    stat = np.r_[-30, np.linspace(-8, 3, 23)]
    for trend, regressors in FAMILIES:
        expected = [mackinnonp(own, trend, regressors + 1) for own in stat]
        close(textbook_pvalues(Null("adf", trend, regressors, "aic"), stat), expected)


def chance_of_a_positive_sum(weights):
    """Of Σ w·χ²₁, by inverting its moment generating function through the saddlepoint."""

    def cumulant(s):
        return -0.5 * np.log(1 - 2 * s * weights).sum() - np.log(s)

    weights = weights / weights.max()
    saddle = minimize_scalar(cumulant, bounds=(1e-9, 0.5 - 1e-9), method="bounded").x
    area = quad(lambda t: np.exp(cumulant(saddle + 1j * t) - cumulant(saddle)).real, 0, np.inf)[0]
    return area * np.exp(cumulant(saddle)) / np.pi


@pytest.mark.parametrize("trend", ["c", "ct"])
@pytest.mark.parametrize("rows, lags", [(9, 1), (19, 3), (37, 5), (45, 13), (75, 0), (110, 12)])
def test_kpss_has_the_exact_tail_of_its_quadratic_forms(trend, rows, lags):
    residuals = null_space(np.vander(np.arange(rows), len(trend)).T)
    sums = residuals.cumsum(axis=0)
    bartlett = toeplitz(np.maximum(1 - np.arange(rows) / (lags + 1), 0))
    numerator = sums.T @ sums / rows
    denominator = residuals.T @ bartlett @ residuals
    null = Null("kpss", trend, 0, "fixed")
    for level, factor in (0.05, 1.1), (1e-3, 1.3), (1e-6, 2):
        stat = brentq(lambda own, p=level: pvalues(null, own, rows, lags)[0] - p, 0.01, 9)
        exact = chance_of_a_positive_sum(np.linalg.eigvalsh(numerator - stat * denominator))
        assert 1 / factor < exact / level < factor


def test_quantiles_rise_with_their_level_at_any_length_and_lags():
    lengths = *range(4, 70), 100, 300, 1000, 10**5
    cells = [(free, k) for free in lengths for k in range(0, most_lags(free) + 1, free // 300 + 1)]
    nulls = [Null("adf", *family, rule) for family in FAMILIES for rule in ("fixed", "aic", "bic")]
    nulls += [
        Null("kpss", trend, 0, rule) for trend in ("c", "ct") for rule in ("fixed", "automatic")
    ]
    for null in nulls:
        assert (np.diff(quantiles(null, *np.array(cells, float).T)) > 0).all(), null


def test_the_script_reproduces_a_row_of_the_tables(long):
    if not long:
        pytest.skip("it compiles the simulation's own kernel; pass --long")
    from benchmarks.unit_root_tables import cases, splitting, statistics
    from manyfit._estimators.unit_roots.nulls import SCORES, on_scale

    case = statistics.Case(False, 1, 0, statistics.AIC, 12, 2)
    found = splitting.quantiles(case, ndtr(SCORES), cases.population(case), cases.STEPS)
    kept = quantiles(Null("adf", "c", 0, "aic"), np.array([11.0]), np.array([2.0]))[0]
    close(on_scale("adf", found, 11, 2), kept, 0, 0.1)


def ratios_are_within(row, cells, low, high):
    """Beyond sampling error, at each level down to 1e-6."""
    rejected, tested = rejections(row, int(cells / row.rows))
    due = LEVELS * tested
    widening = 1.5 ** np.maximum(np.log10(0.01 / LEVELS) / 4, 0)
    assert tested == int(cells / row.rows)
    assert (rejected <= poisson.isf(1e-4, due * high * widening)).all(), rejected / due
    assert (rejected >= poisson.ppf(1e-4, due * low / widening + 1e-9)).all(), rejected / due


@pytest.mark.parametrize("row", PARTS["lengths"] + PARTS["options"], ids=str)
def test_pvalues_are_uniform_on_null_data(row, long):
    ratios_are_within(row, 3e7 if long else 3e5, 0.8, 1.1)


@pytest.mark.parametrize("row", PARTS["gaps"], ids=str)
def test_gaps_do_not_raise_the_level(row, long):
    ratios_are_within(row, 1e7 if long else 3e5, 0.9 * (row.test == "kpss"), 1.1)


@pytest.mark.parametrize("test", ["adf", "engle-granger"])
@pytest.mark.parametrize("ar, ma, lags", [(0.5, 0, None), (-0.5, 0, None), (0, -0.8, 16)])
def test_lags_allow_for_correlated_changes(test, ar, ma, lags, long):
    ratios_are_within(Row(test, 250, {"lags": lags}, ar=ar, ma=ma), 1e7 if long else 5e5, 0.5, 1.2)
