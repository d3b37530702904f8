"""`pool` and `shrink` of GLMs and curves, whose information depends on their coefficients."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from support import close, quiet, same_bits

import manyfit as mf

pytestmark = quiet


def covered(lower, upper, truth):
    return np.mean((lower <= truth) & (truth <= upper), axis=0)


@pytest.mark.parametrize(
    ("family", "level", "options"),
    [("poisson", 0.5, {}), ("negative_binomial", 2, {}), ("binomial", 0, {"firth": True})],
)
def test_pooled_glms_are_not_biased_by_their_own_weights(family, level, options):
    rng = np.random.default_rng(0)
    sku = np.repeat(np.arange(1500), rng.integers(1, 50, 1500))
    coef = rng.normal([level, -1], [0.5, 0.4], (1500, 2))
    x = rng.normal(0, 0.6, len(sku))
    mean = np.exp(coef[sku, 0] + coef[sku, 1] * x)
    mean *= rng.gamma(4, 0.25, len(sku)) if family == "negative_binomial" else 1
    y = rng.binomial(1, mean / (1 + mean)) if family == "binomial" else rng.poisson(mean)
    pooled = mf.glm(x, y, family, by=sku, **options).pool(X=x, y=y, by=sku)
    close(np.mean(pooled.coef - coef, axis=0), 0, 0, 0.05)
    close(covered(*np.moveaxis(pooled.conf_int(), -1, 0), coef), 0.95, 0, 0.03)
    band = pooled.predict_interval(np.zeros(1500), "prediction", by=np.arange(1500))
    assert np.isfinite(band.upper).all()


def often_separated(family, means, draw_x, seed=1):
    count = 1500
    rng = np.random.default_rng(seed)
    sku = np.repeat(np.arange(count), rng.integers(10, 45, count))
    coef = rng.normal(means, [0.5, 0.4], (count, 2))
    x = draw_x(rng, len(sku))
    mean = np.exp(coef[sku, 0] + coef[sku, 1] * x)
    y = rng.binomial(1, mean / (1 + mean)) if family == "binomial" else rng.poisson(mean)
    fits = mf.glm(x, y, family, by=sku)
    return fits.pool(X=x, y=y, by=sku), coef, fits.status == mf.Status.SEPARATED


def test_separated_logits_count_towards_the_slopes():
    """One catalogue's coverage varies by 3%, with its estimate of Σ."""
    shares = []
    for seed in range(4):
        pooled, coef, separated = often_separated(
            "binomial", [-0.7, -1], lambda rng, n: rng.random(n) < 0.5, seed
        )
        assert separated.mean() > 0.1
        close(np.mean(pooled.coef - coef, axis=0), 0, 0, 0.1)
        shares.append(covered(*np.moveaxis(pooled.conf_int(), -1, 0), coef))
    assert np.mean(shares, axis=0).min() > 0.93


def test_counts_with_an_empty_cell_count_towards_the_slopes():
    """Without them the mean slope is over 0.2 too flat."""
    pooled, coef, separated = often_separated(
        "poisson", [-0.5, -1], lambda rng, n: rng.random(n) < 0.5
    )
    assert separated.mean() > 0.1
    close(np.mean(pooled.coef - coef, axis=0), 0, 0, 0.05)
    assert covered(*np.moveaxis(pooled.conf_int(), -1, 0), coef).min() > 0.93


def test_a_wholly_separated_logit_gets_a_level_like_the_others():
    pooled, coef, separated = often_separated(
        "binomial", [0, -2], lambda rng, n: rng.normal(size=n)
    )
    assert separated.sum() > 30 and abs(pooled.coef).max() < 10
    assert covered(*pooled.conf_int()[separated, 0].T, coef[separated, 0]) > 0.85


def test_a_product_that_never_sold_does_not_get_its_familys_sales():
    rng = np.random.default_rng(0)
    sku, x = np.repeat(np.arange(60), 30), rng.normal(0, 0.3, 1800)
    y = rng.poisson(np.exp(rng.normal(1, 1, 60)[sku] - x)) * (sku > 0)
    for offset in None, x:
        pooled = mf.glm(x, y, "poisson", by=sku, offset=offset).pool(
            X=x, y=y, by=sku, offset=offset
        )
        assert 0 < np.exp(pooled.coef[0, 0]) < 0.25 and not pooled.status.any()


def areas(seed, count, weights_vary=0.0):
    """Small samples of a rare event, with sampling weights; and each area's log odds."""
    rng = np.random.default_rng(seed)
    area = np.repeat(np.arange(count), rng.integers(3, 50, count))
    logits = rng.normal(-1.8, 0.5, count)
    weights = rng.lognormal(0, 0.5, len(area)) * rng.lognormal(0, weights_vary, count)[area]
    y = rng.binomial(1, special.expit(logits[area]))
    return pd.DataFrame({"area": area, "y": y, "w": weights, "x": rng.normal(size=len(y))}), logits


def test_shrunk_logits_are_those_of_the_mixed_model_by_quadrature():
    rows, _ = areas(0, 400)
    events, trials = rows.groupby("area")["y"].agg(["sum", "size"]).to_numpy().T[..., None]
    nodes, shares = np.polynomial.hermite_e.hermegauss(40)

    def posteriors(prior):
        logits = prior[0] + prior[1] * nodes
        return logits, shares * np.exp(events * logits - trials * np.logaddexp(0, logits))

    best = optimize.minimize(lambda prior: -np.log(posteriors(prior)[1].sum(1)).sum(), [-1, 1]).x
    logits, masses = posteriors(best)
    fits = mf.glm("y ~ 1", rows, "binomial", by="area")
    shrunk = fits.shrink("intercept")
    assert np.count_nonzero(events == 0) > 20
    close([shrunk.mean, shrunk.tau], best, 0, 0.01)
    close(shrunk.estimate, masses @ logits / masses.sum(1), 0, 0.02)
    firth = mf.glm("y ~ 1", rows, "binomial", by="area", firth=True)
    close(firth.shrink(0).estimate, shrunk.estimate, 0, 1e-3)
    for pooled, tolerance in (fits.pool(), 1e-6), (fits.pool(X=rows), 1e-3):
        close(pooled.coef[:, 0], shrunk.estimate, 0, tolerance)
        close(pooled.stderr[:, 0], shrunk.stderr, 0, tolerance)


@pytest.mark.parametrize(
    ("formula", "family", "cov"),
    [
        ("y ~ 1", "binomial", "HC1"),
        ("y ~ 1", "quasibinomial", "classical"),
        ("y ~ x", "poisson", "HC1"),
    ],
)
def test_the_unit_of_sampling_weights_does_not_matter(formula, family, cov):
    rows, _ = areas(1, 150)
    found = []
    for unit in 1, 20_000:
        scaled = rows.assign(w=rows["w"] * unit)
        fits = mf.glm(formula, scaled, family, by="area", weights="w", cov=cov)
        found.append(fits.pool(X=scaled if "x" in formula else None))
    assert not found[0].status.any()
    close(found[0].conf_int(), found[1].conf_int(), 0, 1e-4)


def test_areas_may_have_weights_of_different_sizes():
    rows, logits = areas(2, 1500, weights_vary=1.5)
    shrunk = mf.glm("y ~ 1", rows, "binomial", by="area", weights="w", cov="HC1").shrink(0)
    close([shrunk.mean, shrunk.tau], [-1.8, 0.5], 0, 0.08)
    assert covered(*shrunk.conf_int().T, logits) > 0.92


def test_an_exposure_may_be_an_offset_or_a_weight():
    rng = np.random.default_rng(0)
    fleet, years = np.arange(3000) // 30, rng.uniform(0.3, 1, 3000)
    claims = rng.poisson(years * rng.lognormal(-2.8, 0.6, 100)[fleet])
    rows = pd.DataFrame({"fleet": fleet, "years": years, "n": claims, "rate": claims / years})
    by_offset = mf.glm("n ~ offset(log(years))", rows, "poisson", by="fleet")
    by_weight = mf.glm("rate ~ 1", rows, "poisson", by="fleet", weights="years")
    expected = by_offset.pool(X=rows).coef[:, 0]
    assert np.count_nonzero(by_offset.status) > 10
    close(by_offset.pool().coef[:, 0], expected, 0, 0.005)
    close(by_offset.shrink(0).estimate, expected, 0, 0.005)
    close(by_weight.pool().coef[:, 0], expected, 0, 0.01)


@pytest.mark.parametrize("firth", [False, True])
def test_shrunk_slopes_of_rare_species_cover(firth):
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=40), rng.normal(0.5, 0.3, 4000)
    present = rng.binomial(1, special.expit(rng.normal(-1.5, 1.5, 4000) + np.outer(x, slopes)))
    shrunk = mf.glm(x, present, "binomial", firth=firth).shrink()
    close([shrunk.mean, shrunk.tau], [0.5, 0.3], 0, 0.04)
    assert covered(*shrunk.conf_int().T, slopes) > 0.92


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_rare_species_in_several_habitats_are_predicted_near_their_totals(family):
    rng = np.random.default_rng(0)
    plots = pd.DataFrame({"x": rng.normal(size=24), "habitat": list("aaabbc") * 4})
    effects = rng.normal(0, 0.7, (3, 40))[np.tile([0, 0, 0, 1, 1, 2], 4)]
    counts = rng.poisson(np.exp(rng.normal(-1.5, 1.5, 40) + effects + plots[["x"]].to_numpy() / 2))
    y = counts if family == "poisson" else np.minimum(counts, 1)
    fits = mf.glm("~ x + habitat", plots, family, y=y)
    pooled = fits.pool(X=plots, y=y)
    assert np.count_nonzero(fits.status) > 15 and not pooled.status.any()
    close(np.sum(np.asarray(pooled.predict(plots)), axis=0), y.sum(axis=0), 0.2, 1.5)


def test_pooled_curves_are_not_biased_by_their_own_information():
    rng = np.random.default_rng(0)
    light = rng.uniform(0, 1500, (1000, 14))
    top, half = rng.normal([13, 200], [2.5, 40], (1000, 2)).T
    y = top[:, None] * light / (half[:, None] + light) + rng.normal(size=light.shape)
    fits = mf.curve_fit(mf.curves.michaelis_menten, light, y)
    pooled, shrunk = fits.pool(X=light, y=y), fits.shrink(1)
    close([pooled.coef[:, 1].mean(), shrunk.mean], half.mean(), 0, 6)
    assert covered(*pooled.conf_int()[:, 1].T, half) > 0.92
    assert covered(*shrunk.conf_int().T, half) > 0.92
    with pytest.raises(ValueError, match="not the rows that were fitted"):
        fits.pool(X=light, y=y[::-1])


ROWS = areas(3, 60)[0].assign(n=lambda rows: np.random.default_rng(0).poisson(1 + rows["area"] % 3))


def test_each_response_is_pooled_on_its_own_rows():
    rows = ROWS.assign(n=ROWS["n"].where(ROWS.index % 7 > 0))
    both = mf.glm("y + n ~ x", rows, "poisson", by="area").pool(X=rows[::-1])
    for k, name in enumerate("yn"):
        alone = mf.glm(f"{name} ~ x", rows, "poisson", by="area").pool(X=rows)
        close(both.coef[:, k], alone.coef, 0, 1e-6)


@pytest.mark.parametrize(("column", "value"), [("n", -1), ("x", 9.97e36)])
def test_a_bad_cell_spoils_no_other_fit(column, value):
    clean = mf.glm("n ~ x", ROWS, "poisson", by="area")[1:].pool(X=ROWS)
    rows = ROWS.copy()
    rows.loc[0, column] = value
    pooled = mf.glm("n ~ x", rows, "poisson", by="area").pool(X=rows)
    assert pooled.status.tolist() == [mf.Status.INVALID_DATA] + [0] * 59
    close(pooled.coef[1:], clean.coef, 0, 0.01)


def test_a_glm_that_is_far_out_keeps_its_level():
    rows = ROWS.assign(n=ROWS["n"] * np.where(ROWS["area"] == 5, 10_000, 1))
    fits = mf.glm("n ~ x", rows, "poisson", by="area")
    pooled = fits.pool(X=rows)
    assert np.flatnonzero(pooled.unpooled).tolist() == [5]
    close(pooled.coef[5], fits.coef[5], 0, 0.01)


def test_frequencies_are_given_again_as_weights():
    rows = ROWS.assign(copies=ROWS.index % 3 + 1)
    copied = rows.loc[rows.index.repeat(rows["copies"])]
    fits = mf.glm("n ~ x", rows, "poisson", by="area", freq_weights="copies")
    expected = mf.glm("n ~ x", copied, "poisson", by="area").pool(X=copied)
    close(fits.pool(X=rows, weights="copies").coef, expected.coef, 0, 1e-6)


def test_pooled_glms_have_the_same_bits_on_any_number_of_threads():
    rows, _ = areas(4, 300)
    one, two = (mf.glm("y ~ x", rows, "binomial", by="area", threads=k) for k in (1, 2))
    same_bits(one.pool(X=rows), two.pool(X=rows), ("coef", "stderr"))


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_fits_of_many_events_need_no_rows_unless_pooling_leaves_little_but_their_bias(family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 300, 1))

    def draw(spread):
        level, slope = rng.normal([-0.5, 0.5], spread, (200, 1, 2)).transpose(2, 0, 1)
        counts = rng.poisson(np.exp(level + slope * x[..., 0]))
        return counts if family == "poisson" else counts > 0

    y = draw(0.3)
    fits = mf.glm(x, y, family)
    by_rows = fits.pool(X=x, y=y)
    assert np.abs(np.mean((fits.pool().coef - by_rows.coef) / by_rows.stderr, axis=0)).max() < 0.15
    with pytest.raises(ValueError, match="needs the fitted rows again"):
        mf.glm(x[:, :60], draw(0)[:, :60], family).pool()


def test_pool_says_which_rows_it_needs():
    fits = mf.glm("n ~ x", ROWS, "poisson", by="area")
    with pytest.raises(ValueError, match="needs the fitted rows again"):
        fits.pool()
    with pytest.raises(ValueError, match="not the rows that were fitted"):
        fits.pool(X=ROWS[5:])
    with pytest.raises(TypeError, match="without X="):
        fits.pool(y=ROWS["n"])
    with pytest.raises(TypeError, match="leave out X="):
        mf.ols("n ~ x", ROWS, by="area").pool(X=ROWS)
    with pytest.raises(ValueError, match="too few to shrink by sandwich"):
        mf.glm("y ~ x", ROWS, "binomial", by="area", cov="HC1").shrink()


def test_sandwiches_are_not_pooled_where_most_fits_have_no_events():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 12, 1))
    y = rng.poisson(0.03, (100, 12))
    with pytest.raises(ValueError, match="without cov="):
        mf.glm(x, y, "poisson", cov="HC1").pool(X=x, y=y)
