"""`pool`, `shrink` and `moderate` on catalogues with short series and wild values."""

import json
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, stats
from support import ROOT, close, quiet, same_bits

import manyfit as mf

pytestmark = quiet
R = json.loads((ROOT / "tests/references/many.json").read_text())


def test_with_known_errors_shrink_gives_metafors_numbers():
    """metafor takes tau as known. Prasad and Rao's third term, twice, allows for its error."""
    plain = mf.ols(np.array(R["design"]), np.array(R["responses"]["varied"], float))
    coef, variances = plain.coef[:, 0], plain.stderr[:, 0] ** 2
    known = mf.curve_fit(
        lambda x, level: level * x,
        np.ones((len(coef), 2)),
        coef[:, None] + [-0.1, 0.1],
        [0],
        weights=np.c_[0.5 / variances, 0.5 / variances],
        absolute_weights=True,
    )
    pooled, expected = known.shrink("level"), R["pooled"]
    for name in "mean", "tau", "estimate":
        close(getattr(pooled, name), expected[name], 1e-7)
    total = variances + pooled.tau**2
    third = variances**2 / total**3 * 2 / np.sum(total**-2.0)
    close(pooled.stderr**2, np.square(expected["stderr"]) + 2 * third, 1e-7)
    close(pooled.mean_stderr, np.sum(1 / total) ** -0.5)
    close(pooled.conf_int(0.9)[:, 1], pooled.estimate + stats.norm.ppf(0.95) * pooled.stderr)


def test_shrink_pools_wholly_where_the_groups_agree():
    x, y = np.tile(np.arange(6.0), 5), np.tile([1, 3, 2, 5, 4, 7.0], 5)
    y[18:24], y[24] = np.nan, np.inf
    pooled = mf.ols(x, y, by=np.repeat(list("abcde"), 6)).shrink("x1")
    assert pooled.tau == 0
    close(pooled.estimate, [36 / 35] * 4 + [np.nan])
    assert list(pooled.tidy().iloc[:, 0]) == list(pooled.keys) == list("abcde")


def catalogue(seed, sizes, tau=0.3, unequal=0.0):
    rng = np.random.default_rng(seed)
    slopes, keys = rng.normal(-1.5, tau, len(sizes)), np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(0, 0.1, len(keys))
    noise = 0.3 * rng.lognormal(0, unequal, len(sizes))[keys] * rng.normal(size=len(keys))
    return slopes, x, slopes[keys] * x + noise, keys


@pytest.mark.parametrize("unequal", [0, 0.5])
@pytest.mark.parametrize(
    ("estimator", "options"), [(mf.ols, {}), (mf.ols, {"cov": "HC3"}), (mf.robust, {})]
)
def test_short_series_do_not_inflate_tau(estimator, options, unequal):
    slopes, x, y, keys = catalogue(0, np.repeat([4, 50], [800, 3200]), unequal=unequal)
    x[keys == keys[-1]] = 0
    fits = estimator(x, y, by=keys, **options)
    pooled = fits.shrink()
    assert abs(pooled.tau - 0.3) < 0.04
    assert pooled.estimate[-1] == pooled.mean
    assert pooled.stderr[-1] >= pooled.tau
    lower, upper = pooled.conf_int().T
    covered = (lower < slopes) & (slopes < upper)
    assert min(covered[:800].mean(), covered[800:].mean()) > 0.91
    assert np.std(pooled.estimate - slopes) < 0.3


def test_intervals_of_a_few_pooled_fits_cover():
    covered = []
    for seed in range(150):
        slopes, x, y, keys = catalogue(seed, [100] * 8)
        lower, upper = mf.ols(x, y, by=keys).shrink().conf_int().T
        covered.append((lower < slopes) & (slopes < upper))
    assert np.mean(covered) > 0.925


@pytest.mark.parametrize("fill", [1e15, 1e20, 9.97e36, 1e160, -1.7e308])
def test_a_fill_value_in_one_response_spoils_no_other(fill):
    rng = np.random.default_rng(0)
    x = rng.normal(size=24)
    Y = rng.normal(size=(24, 60)) + x[:, None] * rng.normal(size=60)
    Y[3, 0] = fill
    fits = mf.ols(x, Y)
    close(fits.shrink().tau, fits[1:].shrink().tau, 0.01)
    close(fits.shrink().estimate[1:], fits[1:].shrink().estimate, 0, 0.01)
    for robust in False, True:
        # At worst the prior is lost, and each fit keeps its own test.
        ours = fits.moderate(robust=robust).tstat[1:, 1]
        ends = np.abs([fits.tstat[1:, 1], fits[1:].moderate(robust=robust).tstat[:, 1]])
        assert (abs(ours) > 0.95 * ends.min(axis=0)).all()
        assert (abs(ours) < 1.05 * ends.max(axis=0)).all()


def pool_with_known_errors(designs, coef, within=None):
    """Of fits with these estimates, and the covariances (XᵀX)⁻¹."""
    y = np.einsum("fnk,fk->fn", designs, coef)
    x = designs[..., 0], designs[..., 1]
    weights = np.ones(y.shape)
    fits = mf.curve_fit(
        lambda x, a, b: a * x[0] + b * x[1], x, y, [0, 0], weights=weights, absolute_weights=True
    )
    return fits.pool(within, X=x, y=y, weights=weights)


def test_with_known_errors_pool_gives_metafors_numbers():
    expected = json.loads((ROOT / "tests/references/pooling.json").read_text())
    designs = np.array([*expected["designs"], np.full((4, 2), np.nan)])
    pooled = pool_with_known_errors(designs, np.array([*expected["coef"], [0, 0]]))
    close(pooled.coef, [*expected["pooled"], expected["mean"]], 0, 1e-5)


def plain_reml(coef, covs, families):
    """Σ about fixed family means, by a general optimiser: the gains, means and covariances."""

    def parts(cells):
        root = np.array([[cells[0], 0], cells[1:]])
        weights = np.linalg.inv(covs + root @ root.T)
        totals = np.array([weights[families == f].sum(0) for f in np.unique(families)])
        sums = np.array(
            [(weights @ coef[..., None])[families == f].sum(0) for f in np.unique(families)]
        )
        return root @ root.T, weights, np.linalg.solve(totals, sums)[..., 0], totals

    def deviance(cells):
        _, weights, means, totals = parts(cells)
        left = coef - means[families]
        logs = np.linalg.slogdet(totals)[1].sum() - np.linalg.slogdet(weights)[1].sum()
        return logs + np.einsum("fj,fjk,fk", left, weights, left)

    found = optimize.minimize(deviance, [1, 0, 1], method="Nelder-Mead", tol=1e-8)
    spread, weights, means, totals = parts(found.x)
    return spread @ weights, means, np.linalg.inv(totals)


@pytest.mark.parametrize("tau", [0.7, 0], ids=["inside", "on the boundary"])
def test_families_are_pooled_as_by_plain_reml_at_both_levels(tau):
    rng = np.random.default_rng(3)
    families = np.repeat(np.arange(9), np.arange(1, 10))
    designs = 1.5 * rng.normal(size=(45, 5, 2))
    covs = np.linalg.inv(designs.mT @ designs)
    coef = rng.normal(size=(9, 2))[families] + rng.normal(size=(45, 2)) * [0.5, tau]
    coef += (np.linalg.cholesky(covs) @ rng.normal(0, 0.8, (45, 2, 1)))[..., 0]
    gains, means, mean_covs = plain_reml(coef, covs, families)
    of_means, overall, _ = plain_reml(means, mean_covs, np.zeros(9, int))
    means = (overall + np.einsum("fjk,fk->fj", of_means, means - overall))[families]
    expected = means + np.einsum("fjk,fk->fj", gains, coef - means)
    close(pool_with_known_errors(designs, coef, families).coef, expected, 0, 1e-5)


def test_shrink_is_the_pool_of_one_term():
    _, x, y, keys = catalogue(1, np.arange(300) % 20 + 3, unequal=0.4)
    fits = mf.ols(x, y, by=keys, intercept=False)
    close(fits.shrink().estimate, fits.pool().coef[:, 0], 1e-6)
    close(fits.shrink().stderr, fits.pool().stderr[:, 0], 1e-6)


class Products(NamedTuple):
    rows: pd.DataFrame
    later: pd.DataFrame  # a row of each product, with its true mean
    coef: np.ndarray
    sizes: np.ndarray


def products(seed, count=1500, families=1, taus=(0.3,), longest=25):
    """Ragged series of unequal noise, with correlated terms. A tenth never change their price."""
    rng = np.random.default_rng(seed)
    family = np.arange(count) % families
    first, second = rng.normal(size=(2, count))
    slopes = np.resize(taus, families)[family] * (0.7 * second - 0.7 * first)
    coef = np.c_[3 + 0.5 * first, slopes - 1.5] + rng.normal(0, 0.6, (families, 2))[family]
    noise = 0.3 * rng.lognormal(0, 0.5, count)
    sizes = rng.integers(1, longest, count)

    def table(sku, x):
        mean = coef[sku, 0] + coef[sku, 1] * x
        y = mean + noise[sku] * rng.normal(size=len(sku))
        return pd.DataFrame({"sku": sku, "family": family[sku], "x": x, "y": y, "mean": mean})

    sku = np.repeat(np.arange(count), sizes)
    rows = table(sku, np.where(sku % 10, rng.normal(1, 0.3, len(sku)), 1.2))
    return Products(rows, table(np.arange(count), rng.normal(1, 0.3, count)), coef, sizes)


def covered(lower, upper, truth):
    return np.mean((lower <= truth) & (truth <= upper), axis=0)


@pytest.mark.parametrize(
    ("families", "options"),
    [(1, {}), (200, {}), (1, {"cov": "HC1"}), (1, {"cov": "HC3"}), (1, {"min_obs": 1})],
)
def test_pool_beats_separate_and_common_fits_with_intervals_that_cover(families, options):
    rows, later, coef, sizes = products(0, families=families)
    tame = later["sku"] != sizes.argmax()
    rows.loc[rows["sku"] == sizes.argmax(), "y"] += 1000
    separate = mf.ols("y ~ x", rows, by=["sku", "family"], **options)
    pooled = separate.pool("family")
    common = mf.ols("y ~ x", rows[rows["sku"] != sizes.argmax()])
    errors = [(fit.predict(later) - later["mean"])[tame] ** 2 for fit in (pooled, separate, common)]
    assert not pooled.status.any() and errors[0].notna().all()
    assert errors[0][errors[1].notna()].mean() < 0.7 * errors[1].mean()
    assert errors[0].mean() < 0.25 * errors[2].mean()

    shares = [*covered(*np.moveaxis(pooled.conf_int(), -1, 0), coef)]
    for kind, truth in ("confidence", "mean"), ("prediction", "y"):
        band = pooled.predict_interval(later, kind)
        shares.append(covered(band.lower, band.upper, later[truth]))
        assert covered(band.lower[sizes < 4], band.upper[sizes < 4], later[truth][sizes < 4]) > 0.9
    close(shares, 0.95, 0, 0.02)


@pytest.mark.parametrize("wild", [lambda y: y + 7, lambda y: 1000 * y, lambda y: y + 1e150])
def test_wild_fits_move_no_other_and_keep_their_own(wild):
    rows, _, _, sizes = products(1, 400)
    is_wild = np.isin(np.arange(400), np.flatnonzero(sizes > 20)[:4])
    rows["y"] = rows["y"].where(~is_wild[rows["sku"]], wild(rows["y"]))
    fits = mf.ols("y ~ x", rows, by="sku")
    pooled, without = fits.pool(), fits[~is_wild].pool()
    moves = abs(pooled.coef[~is_wild] - without.coef) / without.stderr
    assert moves.mean() < 0.03 and moves.max() < 0.5  # the noisiest are moderated less
    known = is_wild & (fits.status == 0)
    assert pooled.unpooled[is_wild].all() and not pooled.unpooled[~is_wild].any()
    assert (abs(pooled.coef - fits.coef) <= 2 * fits.stderr + 1e-6 * abs(fits.coef))[known].all()


LEVELS = {
    "5% slow": lambda rng, count: rng.normal(0, 0.2, count) - 2.2 * (rng.random(count) < 0.05),
    "20% slow": lambda rng, count: rng.normal(0, 0.2, count) - 2.2 * (rng.random(count) < 0.2),
    "skewed": lambda rng, count: 0.2 * rng.lognormal(0, 1.2, count),
    "heavy": lambda rng, count: 0.2 * rng.standard_t(1.5, count),
}


@pytest.mark.parametrize("levels", LEVELS)
def test_a_fit_that_is_far_out_in_its_level_has_its_slope_pooled(levels):
    sizes = np.resize([12, 12, 12, 3, 1], 2000)
    slopes, x, y, keys = catalogue(0, sizes)
    level = LEVELS[levels](np.random.default_rng(1), 2000)
    pooled = mf.ols(x + 2, y + level[keys], by=keys).pool()
    far = (abs(level) > 1.5) & (sizes > 1)
    assert np.sqrt(np.mean((pooled.coef[far, 1] - slopes[far]) ** 2)) < 0.35
    assert pooled.glance()["unpooled"].max() <= 1
    assert not pooled.unpooled[abs(level) < 0.3].any()
    assert covered(*pooled.conf_int()[far, 1].T, slopes[far]) > 0.9
    band = pooled.predict_interval(np.full(2000, 2), "confidence", by=np.arange(2000))
    for size in 1, 3, 12:
        own = sizes == size
        assert covered(band.lower[own], band.upper[own], level[own]) > 0.92


@pytest.mark.parametrize("term", [0, 1, 2])
def test_a_fit_that_keeps_one_term_has_the_posterior_of_a_flat_prior_on_it(term):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 8, 2))
    coef = rng.normal(0, 0.3, (2000, 3))
    coef[0, term] += 20
    design = np.insert(X, 0, 1, axis=2)
    y = np.einsum("fnk,fk->fn", design, coef) + rng.normal(size=(2000, 8))
    pooled = mf.ols(X, y).pool()
    precision = design[0].T @ design[0] + np.diag(np.arange(3) != term) / 0.3**2
    close(pooled.coef[0], np.linalg.solve(precision, design[0].T @ y[0]), 0, 0.15)
    close(pooled.stderr[0], np.sqrt(np.diag(np.linalg.inv(precision))), 0.15)
    assert pooled.unpooled.tolist() == [1] + [0] * 1999


@pytest.mark.parametrize("fill", [1e12, 9.97e36, 1e160])
def test_a_fill_value_in_one_regressor_spoils_no_other_fit(fill):
    rows = products(1, 200).rows
    row = rows.index[rows["sku"] == 8][3]
    clean = mf.ols("y ~ x", rows, by="sku").pool()
    rows.loc[row, "x"] = fill
    pooled = mf.ols("y ~ x", rows, by="sku").pool()
    assert np.flatnonzero(pooled.status).tolist() == [8]
    close(np.delete(pooled.coef, 8, 0), np.delete(clean.coef, 8, 0), 0, 0.05)


def test_a_short_fit_gives_what_it_knows_and_takes_the_rest_from_its_family():
    rows = products(2, 300, 3).rows
    extra = pd.DataFrame(
        [
            (300, 1, np.nan),
            (301, 1, 0),
            *[(302, 1, y) for y in [0.9, 1.1] * 20],
            *[(303, 0.5, 1.2), (303, 1.5, 0.8)],
            *[(304, 1, np.inf), (304, 2, 1), (304, 3, 1)],
        ],
        columns=["sku", "x", "y"],
    )
    rows = pd.concat([rows, extra.assign(family=1)])
    typical = rows.query("family == 1 and sku < 300")["y"].mean()
    rows.loc[rows["sku"] >= 300, "y"] += typical
    fits = mf.ols("y ~ x", rows, by=["sku", "family"])
    pooled = fits.pool("family")
    assert pooled.status[300:].tolist() == [0, 0, 0, 0, mf.Status.INVALID_DATA]
    assert np.isnan(pooled.coef[304]).all()
    close(pooled.coef[300], pooled.coef[1:300:3].mean(axis=0), 0, 0.03)
    close(pooled.coef[301], pooled.coef[300])
    levels = pooled.coef.sum(axis=1) - typical
    assert abs(levels[302] - 1) < 0.01 and 0.4 < levels[303] < 1
    assert pooled.stderr[302, 1] > 0.15  # its price never changed
    with_one_row = mf.ols("y ~ x", rows, by=["sku", "family"], min_obs=1).pool("family")
    assert with_one_row.cov[301].sum() < 0.7 * pooled.cov[301].sum()


def test_large_families_get_their_own_spreads():
    rows, _, coef, _ = products(3, 2000, 4, taus=(0.1, 1))
    pooled = mf.ols("y ~ x", rows, by=["sku", "family"]).pool("family")
    lower, upper = pooled.conf_int()[:, 1].T
    assert np.median(pooled.stderr[::2, 1]) < 0.17
    for family in slice(0, None, 2), slice(1, None, 2):
        assert covered(lower[family], upper[family], coef[family, 1]) > 0.92


def test_families_of_one_are_pooled_with_each_other():
    fits = mf.ols("y ~ x", products(4, 200).rows, by="sku")
    close(fits.pool("sku").coef, fits.pool().coef, 0, 1e-5)


def test_intervals_of_four_pooled_fits_cover(long):
    rng = np.random.default_rng(0)
    shares = []
    for _ in range(600 if long else 30):
        x, slopes = rng.normal(size=(4, 30)), rng.normal(0, 2 / 30**0.5, (4, 1))
        y = slopes * x + rng.normal(size=x.shape)
        limits = mf.ols(x[..., None], y, intercept=False).pool().conf_int()
        shares.append(covered(limits[..., 0], limits[..., 1], slopes))
    assert np.mean(shares) > 0.93


def test_a_large_fit_among_a_few_small_ones_keeps_about_its_own_errors():
    rng = np.random.default_rng(0)
    keys = np.repeat(np.arange(10), [40_000] + [200] * 9)
    X = rng.normal(size=(len(keys), 4))
    y = np.vecdot(X, rng.normal(0, 0.1, (10, 4))[keys]) + rng.normal(size=len(keys))
    fits = mf.ols(X, y, by=keys)
    assert (fits.pool().stderr[0] < 1.15 * fits.stderr[0]).all()


def test_autoregressions_are_not_shrunk():
    with pytest.raises(ValueError, match="share a bias"):
        mf.autoregression(np.random.default_rng(0).normal(size=(20, 16)), 1).shrink("lag1")


ROWS = products(5, 60, 4).rows.assign(sku=lambda rows: "s" + rows["sku"].astype(str))
FAMILY = dict(zip(ROWS["sku"], ROWS["family"], strict=True))


@pytest.mark.parametrize(
    "within",
    [
        FAMILY | {"unused": 9},
        pd.Series(FAMILY)[::-1],
        ROWS.set_index("sku")["family"],
        pl.from_pandas(ROWS[["sku", "family"]]),
        [f"f{FAMILY[key]}" for key in sorted(FAMILY)],
        pd.Series([FAMILY[key] or None for key in sorted(FAMILY)]),
    ],
)
def test_families_may_be_given_in_any_usual_way(within):
    expected = mf.ols("y ~ x", ROWS, by=["sku", "family"]).pool("family")
    close(mf.ols("y ~ x", ROWS, by="sku").pool(within).coef, expected.coef, 1e-6)


@pytest.mark.parametrize(
    ("formula", "within", "message"),
    [
        ("y ~ x", "family", "Add it to by="),
        ("y ~ x", ROWS["family"], "not for each row"),
        ("y ~ x", {"s1": 0}, "no family for 59"),
        ("y ~ x", ROWS[["sku", "y"]], r"two families .* sku='s0'.* \['y'\] vary"),
        ("y ~ x", ROWS, "Every column but"),
        ("y ~ x + I(2 * x)", None, "aliased in the same way"),
        ("y ~ bs(x, df=4)", None, "same knots"),
        ("y ~ x | family", None, "from effects"),
        ("I(2 * x) ~ x", None, "two fits with standard errors"),
    ],
)
def test_pool_says_what_it_cannot_do(formula, within, message):
    with pytest.raises(ValueError, match=message):
        mf.ols(formula, ROWS, by="sku").pool(within)


def test_pool_refuses_fits_that_are_no_sample_of_estimates():
    fits = mf.ols("y ~ x", ROWS, by="sku")
    refused = {
        "no covariance": mf.ridge("y ~ x", ROWS, by="sku"),
        "Windows": mf.ols("y ~ x", ROWS, window=9),
        "two fits or more": fits[0],
        "pooled already": fits.pool(),
    }
    for message, fit in refused.items():
        with pytest.raises(ValueError, match=message):
            fit.pool()


def test_pooling_does_not_depend_on_units_or_on_what_each_group_learned():
    rows = ROWS.groupby("sku").filter(lambda own: own["x"].nunique() > 3)

    def fitted(formula):
        return mf.ols(formula, rows, by="sku").pool().predict(rows)

    close(fitted("y ~ I(1e6 + 1e3 * x)"), fitted("y ~ x"), 0, 1e-5)
    for formula in "y ~ scale(x)", "y ~ poly(x, 1)":
        close(fitted(formula), fitted("y ~ center(x)"), 0, 1e-6)
    powers = mf.polynomial(rows["x"] + 2000, rows["y"], 2, by=rows["sku"]).pool()
    close(powers.predict(rows["x"] + 2000, by=rows["sku"]), fitted("y ~ x + I(x**2)"), 0, 1e-5)


def test_each_response_of_grouped_fits_is_pooled_on_its_own():
    both = mf.ols("y + I(100 * y) ~ x", ROWS, by="sku").pool()
    close(both.coef, mf.ols("y ~ x", ROWS, by="sku").pool().coef[:, None] * [[1], [100]], 1e-6)


def test_pooling_has_the_same_bits_on_any_number_of_threads():
    rows = products(6, 6000, 50, longest=8).rows
    one, two = (mf.ols("y ~ x", rows, by=["sku", "family"], threads=k) for k in (1, 2))
    same_bits(one.pool("family"), two.pool("family"), ("coef", "stderr"))


@pytest.mark.parametrize("estimator", [mf.ols, mf.glm, mf.robust])
def test_a_pooled_fit_has_nothing_stale_and_serves_once_loaded(estimator, tmp_path):
    pooled = estimator("y ~ x", ROWS, by="sku").pool(FAMILY)
    pooled.save(tmp_path / "pooled.mf")
    loaded = mf.load(tmp_path / "pooled.mf")
    for name in "r2", "aic", "rss", "deviance", "pseudo_r2", "pvalue", "df_resid", "test":
        assert name not in dir(loaded) and name not in loaded.glance()
    with pytest.raises(AttributeError, match="pooled"):
        loaded.fstat  # noqa: B018
    assert loaded.tidy().equals(pooled.tidy()) and "pooled" in loaded.summary()
    row = {"sku": "s7", "x": 0.8}
    band = loaded.predict_interval(row, "confidence")
    assert "server" in vars(loaded._statistics)
    own = pooled.group("s7")
    close(band.mean, [own.coef @ [1, 0.8]])
    close(band.stderr**2, [[1, 0.8] @ own.cov @ [1, 0.8]])
