"""`Fit.score`, against scikit-learn's metrics and SciPy's laws."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from sklearn import metrics
from support import close, quiet

import manyfit as mf
from manyfit._estimators.families.new_counts import binomial_bounds, negative_binomial_bounds

pytestmark = quiet


def shops(seed, rows=300):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"shop": rng.choice(list("abc"), rows), "x": rng.normal(size=rows)})
    frame["w"] = rng.integers(1, 5, rows)
    frame["y"] = 1e6 + frame["x"] + rng.normal(size=rows) / np.sqrt(frame["w"])
    frame["n"] = rng.poisson(np.exp(1 + frame["x"] / 2))
    frame["yes"] = 1 * (frame["x"].round() + rng.logistic(size=rows) > 0)
    frame["kind"] = pd.cut(frame["x"] + rng.normal(size=rows), [-9, -1, 1, 9], labels=list("lmh"))
    return frame


OLD, NEW = shops(0), shops(1)


def test_weighted_scores_of_each_group(convert):
    fit = mf.ols("y ~ x", convert(OLD), by="shop", weights="w")
    new = NEW.assign(shop=NEW["shop"].replace("a", "unseen"), y=NEW["y"].mask(NEW.index < 9))
    scores = fit.score(convert(new))
    assert scores.status.tolist() == [mf.Status.TOO_FEW_ROWS, 0, 0]
    own = new[new["shop"] == "b"].dropna()
    band = fit.predict_interval(convert(own))
    pair = {"y_true": own["y"], "y_pred": band.mean, "sample_weight": own["w"]}
    assert scores.nobs.tolist()[:2] == [0, len(own)]
    close(scores.rmse[1], metrics.root_mean_squared_error(**pair))
    close(scores.deviance[1], metrics.mean_squared_error(**pair))
    close(scores.mae[1], metrics.mean_absolute_error(**pair))
    close(scores.r2[1], metrics.r2_score(**pair))
    close(scores.coverage[1], own["y"].between(band.lower, band.upper).mean())
    assert np.isnan([scores.auc[1], scores.rmse[0]]).all()
    assert type(scores.tidy()) is type(convert(OLD))
    assert "TOO_FEW_ROWS" in repr(scores) and "auc" not in repr(scores)


def test_a_tall_fit_and_frequencies():
    big = shops(2, 5000)
    fit = mf.ols("y ~ x", OLD, freq_weights="w")
    copies = big.loc[big.index.repeat(big["w"])]
    scores = fit.score(big)
    assert scores.nobs == len(copies)
    close(scores.r2, metrics.r2_score(copies["y"], fit.predict(copies)))
    close(scores.coverage, fit.score(copies, freq_weights=1).coverage)


@pytest.mark.parametrize(("family", "power"), [("poisson", 1), ("gamma", 2), ("tweedie", 1.4)])
def test_a_familys_deviance(family, power):
    own = {"power": power} if family == "tweedie" else {}
    fit = mf.glm("I(n + 1) ~ x", OLD, family, "log", **own)
    expected = metrics.mean_tweedie_deviance(NEW["n"] + 1, fit.predict(NEW), power=power)
    close(fit.score(NEW).deviance, expected)
    assert fit.score(NEW.assign(n=-3)).status == mf.Status.INVALID_DATA


def test_yes_or_no_with_ties_and_trials():
    fit = mf.glm("yes ~ np.round(x)", OLD, "binomial", by="shop")
    own = NEW[NEW["shop"] == "c"]
    scores = fit.score(NEW)
    close(scores.auc[2], metrics.roc_auc_score(own["yes"], fit.predict(own)))
    close(scores.deviance[2], 2 * metrics.log_loss(own["yes"], fit.predict(own)))
    shares = NEW.groupby(["shop", NEW["x"].round()])["yes"].agg(yes="mean", trials="size")
    close(fit.score(shares.reset_index(), weights="trials").auc, scores.auc)
    line = mf.ols("yes ~ x", OLD)
    close(line.score(NEW).auc, metrics.roc_auc_score(NEW["yes"], line.predict(NEW)))


@pytest.mark.parametrize("estimator", [mf.multinomial, mf.ordered])
def test_levels_are_scored_by_their_names(estimator):
    fit = estimator("kind ~ x", OLD)
    new = NEW[NEW["kind"] != "l"].astype({"kind": str})
    own = fit.predict(new)[np.arange(len(new)), new["kind"].map(fit.levels.index)]
    scores = fit.score(new)
    close(scores.deviance, -2 * np.log(own).mean())
    assert np.isnan([scores.rmse, scores.auc]).all()
    of_arrays = estimator(OLD["x"], OLD["kind"]).score(new["x"], new["kind"].tolist())
    close(of_arrays.deviance, scores.deviance)


def test_quantiles_by_their_own_loss():
    fit = mf.quantile("y ~ x + offset(w)", OLD, [0.1, 0.5])
    predicted = fit.predict(NEW)
    expected = [metrics.mean_pinball_loss(NEW["y"], predicted[:, 0], alpha=0.1)]
    close(fit.score(NEW).deviance, [2 * expected[0], fit.score(NEW).mae[1]])
    assert mf.cross_validate(mf.quantile, "y ~ x", OLD, [0.1, 0.5], by="shop").shape == (3, 2)


def test_responses_that_are_fitted_jointly_are_averaged():
    formula = "yes + I(1 * (n > 2)) ~ x"
    fit = mf.multivariate_probit(formula, OLD)
    pairs = zip([NEW["yes"], NEW["n"] > 2], fit.predict(NEW).T, strict=True)
    close(fit.score(NEW).auc, np.mean([metrics.roc_auc_score(*pair) for pair in pairs]))
    found = mf.cross_validate(mf.multivariate_probit, formula, OLD, folds=2)
    close(found.predictions[150:], mf.multivariate_probit(formula, OLD[:150]).predict(OLD[150:]))


def test_limits_and_selection():
    limited = mf.censored("n ~ x", OLD, lower=1)
    error = NEW["n"].clip(1) - limited.predict(NEW).clip(1)
    close(limited.score(NEW, lower=1).mae, error.abs().mean())
    with pytest.raises(ValueError, match="pass lower="):
        limited.score(NEW)
    selection = {"selection": "yes ~ x + n", "method": "twostep"}
    fit = mf.heckman("y ~ x", OLD, **selection)
    seen = NEW[NEW["yes"] == 1]
    close(fit.score(NEW).mae, (seen["y"] - fit.predict(seen, kind="selected")).abs().mean())
    hidden = OLD.assign(y=OLD["y"].where(OLD["yes"] == 1))
    found = mf.cross_validate(mf.heckman, "y ~ x", hidden, folds=2, **selection)
    half = mf.heckman("y ~ x", hidden[:150], **selection)
    close(found.predictions[150:], half.predict(hidden[150:], kind="selected"))


def test_a_cube_keeps_its_labels():
    rng = np.random.default_rng(0)
    coords = {"time": np.arange(30.0), "lat": [5, 6], "lon": [1, 2, 3]}
    cube = xr.DataArray(rng.normal(size=(30, 2, 3)), coords, name="v")
    scores = mf.ols("time", cube[:20], dim="time").score(cube[20:])
    close(scores.to_xarray()["mae"], abs(cube[20:] - scores.predictions).mean("time"))
    for estimator in mf.ols, mf.glm:
        found = mf.cross_validate(estimator, "time", cube, dim="time", folds=mf.Forward(1, 10))
        close(found.to_xarray()["mae"], scores.mae)
        close(found.predictions.sel(time=slice(20, None)), scores.predictions)


def test_bad_rows_spoil_only_their_own_scores():
    new = NEW.assign(y=NEW["y"].mask(NEW["shop"] == "a", np.inf), w=1 - 2 * (NEW["shop"] == "b"))
    scores = mf.ols("y ~ x", OLD, by="shop").score(new, weights="w")
    assert scores.status.tolist() == [mf.Status.INVALID_DATA] * 2 + [0]
    assert np.isnan(scores.rmse).tolist() == [True, True, False]


def test_bounds_for_a_new_count_are_the_laws_quantiles():
    rng = np.random.default_rng(0)
    mean, excess = 10 ** rng.uniform(-2, 4, 300), 10 ** rng.uniform(-6, 1, 300)
    law = stats.nbinom(mean / excess, 1 / (1 + excess))
    close(negative_binomial_bounds(mean, excess, 0.025), law.interval(0.95))
    share, trials = rng.uniform(0.01, 0.99, 40), np.rint(10 ** rng.uniform(0.7, 2.9, 40))
    excess = rng.uniform(0.01, 2, 40)
    precision = (trials - 1) / excess - 1
    law = stats.betabinom(trials, share * precision, (1 - share) * precision)
    found = binomial_bounds(share, trials, excess, law.var() / trials**2, 0.025)
    close(found, law.interval(0.95))
