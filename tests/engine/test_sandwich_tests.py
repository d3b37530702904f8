"""What the tests of robust errors are referred to, against the quadratic forms written out."""

import numpy as np
import pytest
from scipy import linalg, stats
from support import close, quiet, with_ones

import manyfit as mf

IDS = np.arange(48) // 4
PERIOD = np.arange(48) % 4
ALL = {
    "HC1": "HC1",
    "HC3": "HC3",
    "CR1": mf.Cluster(IDS),
    "CR2": mf.Cluster(IDS, kind="CR2"),
    "CR3": mf.Cluster(IDS, kind="CR3"),
    "two ways": mf.Cluster(IDS, np.arange(48) % 7),
    "HAC": mf.HAC(2),
}
every_covariance = pytest.mark.parametrize("cov", ALL.values(), ids=ALL)


def draw(seed, rows=48, width=2):
    rng = np.random.default_rng(seed)
    return rng.exponential(size=(rows, width)), rng.normal(size=rows)


def factors(fit):
    """By how much the intervals are wider than the named errors and `df_terms` make them."""
    return (fit.conf_int()[..., 1] - fit.coef) / fit.stderr / stats.t.isf(0.025, fit.df_terms)


def written_out(design, units, power=0.0):
    """For each term: the mean of its unscaled sandwich over the true variance, Satterthwaite's
    degrees of freedom, and G* − 1. A row of `units` marks a unit's rows.
    """
    residual = np.eye(len(design)) - design @ np.linalg.pinv(design)
    found = []
    for a in np.linalg.pinv(design):
        a = a / np.linalg.norm(a)
        scores = units * a
        for score, own in zip(scores, units > 0, strict=True):
            block = residual[np.ix_(own, own)]
            score[own] = linalg.fractional_matrix_power(block, -power).real @ score[own]
        form = scores @ residual @ scores.T
        effective = 1 / np.sum((units @ a**2) ** 2) - 1
        found.append([np.trace(form), np.trace(form) ** 2 / np.sum(form**2), effective])
    return np.transpose(found)


def marks(ids):
    return (ids == np.unique(ids)[:, None]) * 1.0


@pytest.mark.parametrize("rows", [30, 95])
@pytest.mark.parametrize(("cov", "power"), [("HC0", 0), ("HC1", 0), ("HC2", 0.5), ("HC3", 1)])
def test_rows_have_youngs_bias_and_nearly_satterthwaites_df(cov, power, rows):
    X, y = draw(0, rows)
    weights = np.random.default_rng(1).uniform(1, 3, rows)
    y[3] = np.nan
    design = np.delete(with_ones(X) * np.sqrt(weights)[:, None], 3, 0)
    mean, df, effective = written_out(design, np.eye(rows - 1), power)
    fit = mf.ols(X, y, weights=weights, cov=cov)
    close(factors(fit) ** -2, mean * ((rows - 1) / (rows - 4) if cov == "HC1" else 1), 1e-8)
    close(fit.df_terms, np.minimum(df, effective), 0.2)
    assert (fit.df_terms <= effective * (1 + 1e-9)).all()


@pytest.mark.parametrize(("kind", "power"), [("CR2", 0.5), ("CR3", 1)])
def test_corrected_clusters_have_the_exact_bias_and_df(kind, power):
    X, y = draw(1)
    ids = np.sqrt(np.arange(48)).astype(int)
    mean, df, _ = written_out(with_ones(X), marks(ids), power)
    fit = mf.ols(X, y, cov=mf.Cluster(ids, kind=kind))
    close([factors(fit) ** -2, fit.df_terms], [mean, df], 1e-8)


@pytest.mark.parametrize("between", [True, False])
def test_plain_clusters_have_youngs_bias(between):
    """Exactly for regressors of whole clusters, and otherwise nearly."""
    X, y = draw(2)
    X = X[IDS] if between else X
    mean, df, effective = written_out(with_ones(X), marks(IDS))
    fit = mf.ols(X, y - np.bincount(IDS, y)[IDS] / 5, cov=mf.Cluster(IDS))
    close(factors(fit) ** -2, mean * 12 / 11 * 47 / 45, 1e-8 if between else 0.05)
    close(fit.df_terms, np.minimum(df, effective), 0.2)


def test_a_balanced_design_has_the_textbooks_df():
    y = draw(3)[1]
    close(mf.ols(IDS % 2, y, cov="HC2").pvalue[1], mf.ols(IDS % 2, y).pvalue[1])
    means = y.reshape(12, 4).mean(axis=1)
    expected = stats.ttest_ind(means[::2], means[1::2]).pvalue
    for kind in "CR1", "CR2", "CR3":
        close(mf.ols(IDS % 2, y, cov=mf.Cluster(IDS, kind=kind)).pvalue[1], expected, 1e-8)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_two_small_cells_have_students_df(size):
    """The interaction rests on the exposed units alone, which are rows or clusters."""
    exposed = np.arange(2000) < 2 * size
    carrier = np.arange(2000) % 2
    X = np.c_[exposed, carrier, exposed * carrier]
    y = draw(3, 2000)[1]
    ids = np.arange(4000) // 2
    rows = [mf.ols(X, y, cov=cov) for cov in ("HC1", "HC3")]
    for fit in *rows, mf.ols(X[ids], y[ids], cov=mf.Cluster(ids)):
        close(fit.df_terms[3], 2 * (size - 1), 0.02)


def test_correlation_lets_a_large_cluster_count_for_more():
    ids = np.repeat(np.arange(20), np.resize([2, 2, 2, 20, 2], 20))
    rng = np.random.default_rng(0)
    noise = rng.normal(size=len(ids))
    noise -= (np.bincount(ids, noise) / np.bincount(ids))[ids] * 0.9
    apart, together = (
        mf.ols(ids % 2, noise + spread * rng.normal(size=20)[ids], cov=mf.Cluster(ids)).df_terms[1]
        for spread in (0, 100)
    )
    sizes = np.bincount(ids)
    close([apart, together], [sum(n) ** 2 / sum(n * n) - 1 for n in (sizes, sizes**2)], 1e-3)


@pytest.mark.parametrize("lags", [1, 4, 19])
def test_a_mean_under_hac_has_fixed_b_critical_values(lags):
    """Against the exact distribution of the statistic, by Craig's form of the normal tail."""
    fit = mf.ols(np.empty((100, 0)), draw(4, 100)[1], cov=mf.HAC(lags))
    centring = np.eye(100) - 0.01
    bartlett = linalg.toeplitz(np.maximum(1 - np.arange(100) / (lags + 1), 0))
    values = np.linalg.eigvalsh(centring @ bartlett @ centring).clip(0) / 100
    close(factors(fit) ** -2, [values.sum()], 1e-8)
    critical = factors(fit) * stats.t.isf(0.025, fit.df_terms)
    sines = np.sin((np.arange(200) + 0.5) * np.pi / 400)[:, None]
    level = np.prod((1 + values * (critical / sines) ** 2) ** -0.5, axis=1).mean()
    assert 0.04 < level < 0.0505


def test_fama_macbeth_with_lags_tests_a_mean_under_hac():
    X, y = draw(5, 240, 1)
    slopes = mf.ols(X, y, by=np.arange(240) // 8).coef
    expected = mf.ols(np.empty((30, 0)), slopes, cov=mf.HAC(3))
    close(mf.fama_macbeth(X, y, np.arange(240) // 8, lags=3).pvalue, expected.pvalue[:, 0], 1e-8)


@pytest.mark.parametrize("cov", ["HC1", "HC3", ALL["CR1"], ALL["CR2"]], ids=str)
def test_a_polynomial_is_tested_in_the_powers_that_it_reports(cov):
    x, y = draw(6, width=1)
    expected = mf.ols(np.c_[x + 1, (x + 1) ** 2], y, cov=cov)
    close(mf.polynomial(x[:, 0] + 1, y, 2, cov=cov).pvalue, expected.pvalue, 1e-7)


@pytest.mark.parametrize("cov", ["HC1", "HC3", ALL["CR1"], ALL["CR2"], mf.HAC(2, on=IDS)], ids=str)
def test_a_tall_fit_with_its_rows_dealt_over_the_lanes_equals_their_counts(cov):
    X, y = draw(7)
    copies = np.arange(48) % 3 * 100 + 1
    rows = np.random.default_rng(0).permutation(np.arange(48).repeat(copies))
    long = cov
    if not isinstance(cov, str):
        is_hac = isinstance(cov, mf.HAC)
        long = mf.HAC(2, on=IDS[rows]) if is_hac else mf.Cluster(IDS[rows], kind=cov.kind)
    counted = mf.ols(X, y, freq_weights=copies, cov=cov)
    fit = mf.ols(X[rows], y[rows], cov=long)
    close([fit.df_terms, factors(fit)], [counted.df_terms, factors(counted)], 1e-7)


@quiet
@every_covariance
def test_absorbed_effects_are_tested_nearly_as_dummies_are(cov):
    """Exactly where the errors need each row's leverage anyway."""
    X, y = draw(8)
    fit = mf.ols(X, y, absorb=PERIOD, cov=cov)
    dummies = mf.ols(np.c_[X, marks(PERIOD)[1:].T], y, cov=cov)
    exact = cov in ("HC3", ALL["CR2"], ALL["CR3"])
    close(factors(fit), factors(dummies)[1:3], 1e-7 if exact else 0.05)
    close(fit.df_terms, dummies.df_terms[1:3], 1e-7 if exact else 0.1)


@quiet
@pytest.mark.parametrize("cov", ["HC0", "HC1", ALL["CR1"], ALL["CR2"], ALL["CR3"]], ids=str)
def test_a_term_of_one_row_or_cluster_is_never_found_significant(cov):
    X, y = draw(9, width=1)
    alone = np.arange(48) < (1 if isinstance(cov, str) else 4)
    X = np.c_[alone, X]
    fit = mf.ols(X, y + 100 * alone, cov=cov)
    assert abs(fit.tstat[1]) > 100 and fit.pvalue[1] == fit.f_pvalue == 1
    assert fit.conf_int()[1].tolist() == [-np.inf, np.inf]
    assert fit.derive(lambda x1, x2: x1 + x2).pvalue == 1
    assert np.isfinite(fit.conf_int()[[0, 2]]).all()
    assert np.isfinite(fit.predict_interval(X[4:]).lower).all()


def test_one_treated_unit_of_a_panel_is_never_found_significant():
    treated = (IDS == 0) & (PERIOD >= 2)
    fit = mf.ols(treated, draw(10)[1] + 30 * treated, absorb=[IDS, PERIOD], cov=mf.Cluster(IDS))
    assert fit.tstat[0] > 30 and fit.pvalue[0] > 0.2


@pytest.mark.parametrize("spread", [1, 2])
def test_two_treated_clusters_of_twelve_make_no_discoveries(spread):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(48, 20_000)) + rng.normal(size=(12, 20_000))[IDS]
    y = noise * np.where(IDS < 2, spread, 1)[:, None]
    ours, textbook = (
        mf.ols(IDS < 2, y, cov=mf.Cluster(IDS), tests=tests).pvalue[:, 1]
        for tests in ("calibrated", "textbook")
    )
    assert np.mean(ours < 0.05) < 0.075 and mf.adjust_pvalues(ours).min() > 0.05
    assert np.sum(mf.adjust_pvalues(textbook) < 0.05) > 500


@every_covariance
def test_all_that_is_derived_agrees_with_the_tests(cov):
    X, y = draw(11)
    fit = mf.ols(X, y, cov=cov)
    textbook = mf.ols(X, y, cov=cov, tests="textbook")
    assert np.array_equal(fit.stderr, textbook.stderr) and fit.fstat == textbook.fstat
    close(fit.test("x1 = 0").pvalue, fit.pvalue[1])
    close(np.abs(fit.conf_int(1 - fit.pvalue[1])[1]).min(), 0, atol=1e-9)
    close(fit.derive(lambda x1: 3 * x1).conf_int(), 3 * fit.conf_int()[1])
    close(fit.derive(lambda x1, x2: x1 - x2).pvalue, fit.test("x1 = x2").pvalue)
    margins = fit.marginal_effects(X)
    close(margins.pvalue, fit.pvalue[1:])
    close(margins.conf_int(), fit.conf_int()[1:])
    mean = fit.predict_interval(X[:1], "confidence")
    assert fit.test([1, *X[0]], mean.upper[0]).pvalue <= 0.05 + 1e-9
    row = fit.predict_interval(X[:1])
    noise = (row.upper - row.mean) ** 2 - (mean.upper - mean.mean) ** 2
    assert 1.96 < np.sqrt(noise[0]) / fit.sigma < 2.5


@pytest.mark.parametrize("kind", ["pairs", "wild"])
def test_the_bootstrap_is_no_bolder_than_the_test(kind):
    y = np.random.default_rng(0).normal(size=(48, 20)) + 2 * (IDS < 2)[:, None]
    fit = mf.ols(IDS < 2, y, cov=mf.Cluster(IDS))
    found = fit.bootstrap(IDS < 2, y, kind=kind, draws=99, cluster=IDS)
    assert (found.pvalue >= fit.pvalue * (1 - 1e-9)).all()


def test_a_joint_test_of_balanced_clusters_is_hotellings():
    y = draw(12)[1]
    X = marks(PERIOD)[1:].T
    changes = y.reshape(12, 4)[:, 1:] - y.reshape(12, 4)[:, :1]
    mean = changes.mean(axis=0)
    squared = 12 * mean @ np.linalg.solve(np.cov(changes.T), mean)
    expected = stats.f.sf(squared * 9 / 33, 3, 9)
    close(mf.ols(X, y, cov=ALL["CR2"]).f_pvalue, expected, 1e-8)
    close(mf.gee(X, y, groups=IDS).f_pvalue, expected, 1e-7)


def test_a_joint_test_has_more_terms_than_any_has_df():
    X, y = draw(13, 60, 20)
    fit = mf.ols(X, y + 2 * X.sum(axis=1), cov="HC1")
    assert fit.df_terms.min() < 10 and fit.f_pvalue < 1e-3


@quiet
def test_two_ways_are_no_bolder_than_either_alone():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 48, 3)), rng.normal(size=(300, 48))
    ways = IDS, np.arange(48) % 7
    both = mf.ols(X, y, cov=mf.Cluster(*ways))
    for ids in ways:
        alone = mf.ols(X, y, cov=mf.Cluster(ids))
        assert not (both.pvalue < alone.pvalue * (1 - 1e-8)).any()
        assert not (both.f_pvalue < alone.f_pvalue * (1 - 1e-8)).any()


def test_a_margin_or_a_multiple_of_one_term_has_its_profiles_test():
    X, y = draw(14, 30)
    fit = mf.gls(X, np.cumsum(y) + X[:, 0], ar1="estimate")
    for found in fit.derive(lambda x1: np.expm1(x1)), fit.marginal_effects(X, "x1"):
        close(np.ravel(found.pvalue), fit.pvalue[1:2])
        close(np.abs(found.conf_int(1 - fit.pvalue[1])).min(), 0, atol=1e-6)


def test_sargans_test_is_basmanns_f():
    rng = np.random.default_rng(0)
    X, Z, y = rng.normal(size=(20, 4)), rng.normal(size=(20, 3)), rng.normal(size=20)
    endog = Z.sum(axis=1) + y
    fit = mf.iv(X, y, endog=endog, instruments=Z)
    share = mf.ols(np.c_[X, Z], y - fit.predict(np.c_[X, endog])).r2
    close(fit.sargan_pvalue, stats.f.sf(share / (1 - share) * 12 / 2, 2, 12), 1e-8)


def test_the_first_stage_is_tested_as_its_own_regression_is():
    X, y = draw(15, width=4)
    endog = X[:, 1] + y
    fit = mf.iv(X[:, :1], y, endog=endog, instruments=X[:, 1:], cov="HC1")
    close(fit.first_stage_pvalue, [mf.ols(X, endog, cov="HC1").test(np.eye(5)[2:]).pvalue], 1e-8)


@quiet
@pytest.mark.parametrize("kind", ["CR1", "CR2"])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
def test_dummies_for_the_clusters_leave_a_slope_its_test(family, kind):
    rng = np.random.default_rng(0)
    X = np.c_[1e4 + rng.normal(size=48), marks(IDS)[1:].T]
    y = 1 + rng.poisson(8, (48, 50))
    link = "identity" if family == "gaussian" else "log"
    pvalue = mf.glm(X, y, family, link, cov=mf.Cluster(IDS, kind=kind)).pvalue
    assert (pvalue[:, 1] < 1).all() and not (pvalue[:, 2:] < 1).any()


def test_shrink_does_not_take_the_bias_of_errors_for_real_differences():
    y = np.random.default_rng(0).normal(size=(12, 3000)).repeat(4, axis=0)
    ours, textbook = (
        mf.ols(IDS < 3, y, cov=mf.Cluster(IDS), tests=tests).shrink().tau
        for tests in ("calibrated", "textbook")
    )
    assert ours < 0.15 and textbook > 0.25
