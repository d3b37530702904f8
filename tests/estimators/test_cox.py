"""Cox's model, against R's survival package and a slow, obvious partial likelihood."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, special, stats
from support import close, quiet, same_bits

import manyfit as mf
from manyfit._estimators.cox import solving

R = json.loads((Path(__file__).parents[1] / "references" / "survival.json").read_text())
PATIENTS = pd.DataFrame(R["data"])
NEW = pd.DataFrame(R["new"]).assign(shift=0.0)
MODELS = {
    "untied": {},
    "tied": {},
    "strata": {"strata": "site"},
    "weights": {"weights": "w"},
    "entry": {"entry": "start"},
    "everything": {"strata": "site", "weights": "w", "entry": "start", "offset": "shift"},
}
ANSWERS = "coef", "stderr", "status", "pvalue", "loglik", "concordance"
each_model = pytest.mark.parametrize("name", MODELS)


def fit_patients(name="tied", frame=PATIENTS, **options):
    response = "exact" if name == "untied" else "time"
    return mf.cox(f"{response} ~ age + dose + arm", frame, event="died", **MODELS[name] | options)


def draw(seed, shape, coef, longest=2.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(*shape, len(coef)))
    return X, *follow(rng, X @ coef, longest)


def follow(rng, eta, longest):
    life = rng.exponential(size=eta.shape) * np.exp(-eta)
    limit = longest * rng.random(eta.shape)
    return np.minimum(life, limit), life <= limit


def loglik(eta, time, event, entry=-np.inf):
    """For times that are not tied."""
    at_risk = (time >= time[event, None]) & (entry < time[event, None])
    return np.sum(eta[event] - special.logsumexp(np.where(at_risk, eta, -np.inf), axis=1))


@each_model
def test_estimates_and_errors_are_those_of_coxph(name):
    expected = R["cox"][name]
    fit = fit_patients(name, tests="textbook")
    close(fit.coef, expected["coef"])
    close(fit.stderr, expected["stderr"], 1e-6)
    close(fit.pvalue, 2 * stats.norm.sf(np.abs(fit.coef) / expected["stderr"]), 1e-5)
    close([fit.null_loglik, fit.loglik], expected["loglik"])
    close([fit.bic, fit.concordance], [expected["bic"], expected["concordance"]])
    close(fit_patients(name, cov="HC0").stderr, expected["robust"], 1e-6)
    clustered = fit_patients(name, cov=mf.Cluster("family"))
    factor = clustered.clusters / (clustered.clusters - 1) * 89 / 86
    close(clustered.stderr, np.sqrt(factor) * np.array(expected["clustered"]), 1e-6)


@each_model
def test_curves_are_those_of_survfit(name):
    curves = fit_patients(name).survival(NEW, R["times"])
    table = curves.tidy()
    assert table["time"].tolist() == R["times"] * 2
    for column in "estimate", "stderr", "lower", "upper":
        expected = np.array([own[column] for own in R["cox"][name]["curves"]], float)
        close(table[column], np.nan_to_num(expected, nan=1).ravel(), 0, 1e-7)


def fit_weights(X, time, weights, **own):
    """A fit for each set of weights."""
    X = np.broadcast_to(X, (len(weights), *X.shape))
    return mf.cox(X, np.broadcast_to(time, weights.shape), weights=weights, tests="textbook", **own)


def hazard_influences(X, time, new, times, weights, **own):
    """Each row's, on the log cumulative hazards: the derivative by its log weight."""
    logs = []
    for step in 1e-4, -1e-4:
        moved = weights * np.exp(step * np.eye(len(time)))
        fits = fit_weights(X, time, moved, **own)
        logs.append(np.log(fits.survival(times=times, **new).cumulative_hazard))
    return (logs[0] - logs[1]) / 2e-4


def squares_by(influences, ids):
    sums = np.array([influences[ids == one].sum(axis=0) for one in np.unique(ids)])
    return len(sums) / (len(sums) - 1) * np.sum(sums**2, axis=0)


def log_variances(curves):
    return (curves.stderr / curves.estimate / curves.cumulative_hazard) ** 2


@pytest.mark.parametrize("name", ["untied", "tied", "entry", "everything"])
def test_sandwich_curves_are_the_infinitesimal_jackknife(name):
    X = PATIENTS[["age", "dose"]].to_numpy()
    time = PATIENTS["exact" if name == "untied" else "time"].to_numpy()
    own = {k: PATIENTS[v].to_numpy() for k, v in (MODELS[name] | {"event": "died"}).items()}
    weights = own.pop("weights", np.ones(90))
    new = {"X": X[:3]} | {k: own[k][:3] for k in own.keys() & {"strata", "offset"}}
    times = [4.5, 9, 30]
    influences = hazard_influences(X, time, new, times, weights, **own)

    def variances(cov, unit=1):
        fit = mf.cox(X, time, weights=unit * weights, cov=cov, **own)
        return log_variances(fit.survival(times=times, **new))

    close(variances("HC0"), np.sum(influences**2, axis=0), 1e-5)
    close(variances("HC1", 5000), np.sum(influences**2, axis=0) * 90 / 88, 1e-5)
    a, b = np.arange(90) % 5, np.arange(90) // 23  # every stratum has them all
    close(variances(mf.Cluster(a), 1e-3), squares_by(influences, a) * 89 / 88, 1e-5)
    if name != "everything":
        both = squares_by(influences, a) + squares_by(influences, b)
        both = (both - squares_by(influences, 5 * b + a)) * 89 / 88
        close(variances(mf.Cluster(a, b)), np.where(both > 0, both, np.nan), 1e-4)


@pytest.mark.parametrize(("far", "late"), [(40, False), (5000, False), (40, True)])
def test_sandwich_curves_lose_no_digits_to_risks_far_apart(far, late):
    X, time, event = draw(2, (60,), [1.0])
    outlier = np.argsort(time)[20 * late]
    X[outlier] = far
    event[outlier] = True
    own = {"event": event}
    if late:
        own["entry"] = time * np.where(X[:, 0] == far, 1 - 1e-9, np.linspace(0, 0.9, 60))
    times = np.quantile(time, [0.3, 0.6, 1])
    influences = hazard_influences(X, time, {"X": X[:2]}, times, np.ones(60), **own)
    ids = np.arange(60) % 7
    curves = mf.cox(X, time, cov=mf.Cluster(ids), **own).survival(X[:2], times)
    close(log_variances(curves), squares_by(influences, ids), 1e-4)


def test_sandwich_curves_of_a_tall_fit_and_of_a_batch():
    """The reference moves each cluster's weight by a little."""
    X, time, event = draw(6, (3, 4500), [0.5, 0])
    X[1, ::7, 0] = np.nan
    own = {"event": event, "strata": np.arange(4500) % 2, "cov": mf.Cluster(np.arange(4500) // 50)}
    new = {"X": [[0.5, 1]], "times": [0.2, 1], "strata": [1]}
    tall = mf.cox(X, time.round(3), **own).survival(**new).stderr
    moved = np.exp(1e-4 * (np.arange(4500) // 50 == np.arange(90)[:, None]))
    own = {"event": event[1], "strata": own["strata"]}
    fits = fit_weights(X[1], time[1].round(3), moved, **own)
    curves = fits.survival(**new).estimate
    close(tall[1], np.sqrt(90 * curves.var(axis=0, ddof=1)) / 1e-4, 1e-3)
    few = mf.cox(X[:, :50], time[:, :50].round(1), event=event[:, :50], cov="HC1")
    alone = mf.cox(X[1, :50], time[1, :50].round(1), event=event[1, :50], cov="HC1")
    close(few.survival([[0.5, 1]], 0.5).stderr[1], alone.survival([[0.5, 1]], 0.5).stderr, 0)


def test_a_row_with_no_cluster_is_in_no_curve():
    frame = PATIENTS.assign(family=PATIENTS.family.where(PATIENTS.index > 4))
    fits = (fit_patients("everything", own, cov=mf.Cluster("family")) for own in (frame, frame[5:]))
    close(*(fit.survival(NEW, 9).conf_int() for fit in fits), 1e-7)


def test_a_stratum_of_one_cluster_has_no_errors():
    fit = fit_patients("strata", cov=mf.Cluster("site"))
    with pytest.warns(mf.FitWarning, match="one cluster"):
        curves = fit.survival(NEW, 5)
    assert np.isnan(curves.conf_int()).all() and np.isnan(curves.stderr).all()
    close(curves.estimate, fit_patients("strata").survival(NEW, 5).estimate)


@each_model
def test_the_fitted_rows_score_as_in_coxph(name):
    expected = R["cox"][name]
    frame = PATIENTS.assign(w=PATIENTS.w * 1000)
    scores = fit_patients(name).score(frame)
    weights = PATIENTS.w if "weights" in MODELS[name] else np.ones(90)
    loglik = expected["loglik"][1] + weights @ PATIENTS.died * np.log(weights.mean())
    close([scores.auc, scores.deviance], [expected["concordance"], -2 * loglik / weights.sum()])
    assert scores.nobs == 90 and np.isnan([scores.rmse, scores.r2]).all()


def test_held_out_rows_are_compared_within_their_fold():
    X, time, event = draw(7, (90,), [0.8, 0])
    folds = np.arange(90) % 3
    found = mf.cross_validate(mf.cox, X + 2000, time, event=event, folds=folds)
    total = 0
    pairs = []
    for fold in range(3):
        out = folds == fold
        eta = X[out] @ mf.cox(X[~out], time[~out], event=event[~out]).coef
        total += loglik(eta, time[out], event[out])
        outlasts = event[out, None] & (time[out, None] < time[out])
        pairs += list((eta[:, None] > eta)[outlasts])
    close([found.auc, found.deviance], [np.mean(pairs), -2 * total / 90], 1e-7)
    with pytest.warns(mf.FitWarning, match="TOO_FEW_ROWS"):
        assert np.isnan(mf.cross_validate(mf.cox, X[:9], time[:9], event=1, folds="loo").auc)


def test_groups_are_scored_apart_and_bad_rows_spoil_only_their_own():
    frame = pd.concat([PATIENTS.assign(g=g) for g in range(4)]).sample(frac=1, random_state=0)
    fits = fit_patients("everything", frame.reset_index(), by="g")
    first = frame.index == 0
    frame["died"] = np.select([first & (frame.g == 1), frame.g == 2], [2, 0], frame.died)
    frame["start"] = np.where(first & (frame.g == 3), np.nan, frame.start)
    scores = fits.score(pl.from_pandas(frame))
    assert scores.status.tolist() == [0, mf.Status.INVALID_DATA, mf.Status.TOO_FEW_ROWS, 0]
    alone = fit_patients("everything")
    for g, rows in (0, PATIENTS), (3, PATIENTS[1:]):
        expected = alone.score(rows)
        close([scores.auc[g], scores.deviance[g]], [expected.auc, expected.deviance], 1e-7)
    twice = alone.score(PATIENTS, freq_weights=np.full(90, 2))
    close(twice.deviance, alone.score(pd.concat([PATIENTS] * 2)).deviance)


def test_scores_choose_a_model_only_over_the_same_risk_sets():
    fits = {"plain": fit_patients(), "null": mf.cox("time ~ 1", PATIENTS, event="died")}
    scores = {name: fit.score(PATIENTS) for name, fit in fits.items()}
    assert mf.best(fits, criterion=scores).chosen == "plain"
    fits["strata"] = fit_patients("strata")
    with pytest.raises(ValueError, match="different kinds"):
        mf.best(fits, criterion=scores | {"strata": fits["strata"].score(PATIENTS)})


def test_entries_may_be_dates_if_the_times_are():
    origin = pd.Timestamp("2020-01-01")
    dates = {k: origin + pd.to_timedelta(PATIENTS[k], "h") for k in ("time", "start")}
    frame = PATIENTS.assign(**dates)
    fit = fit_patients("entry", frame)
    expected = fit_patients("entry")
    close(fit.coef, expected.coef)
    close(fit.score(frame).auc, expected.concordance)
    close(fit.test_proportional(frame).stat, expected.test_proportional(PATIENTS).stat, 1e-6)
    with pytest.raises(TypeError, match="entry holds dates"):
        fit_patients("entry", PATIENTS.assign(start=frame.start))


@each_model
def test_proportional_hazards_are_tested_as_by_cox_zph(name):
    fit = fit_patients(name, tests="textbook")
    for transform, expected in R["cox"][name]["proportional"].items():
        found = fit.test_proportional(PATIENTS, transform=transform)
        close(np.column_stack([found.stat, found.df, found.pvalue]), expected, 1e-4, 1e-6)
    calibrated = fit_patients(name).test_proportional(PATIENTS, transform="log")
    assert calibrated.terms == ("age", "dose", "arm", "all")
    close(calibrated.pvalue, stats.f.sf(found.stat / found.df, found.df, calibrated.df_resid))


def test_groups_have_their_own_curves_and_tests_in_any_order_and_library():
    frame = pd.concat([PATIENTS.assign(g="x"), PATIENTS[20:].assign(g="y")], ignore_index=True)
    frame = frame.sample(frac=1, random_state=0)
    fits = fit_patients("everything", pl.from_pandas(frame), by="g")
    for key, own in frame.groupby("g"):
        alone = fit_patients("everything", own.sort_index())
        close(fits.group(key).pvalue, alone.pvalue, 1e-7)
        curves = fits.survival(NEW.assign(g=key), [3, 8])
        close(curves.conf_int(), alone.survival(NEW, [3, 8]).conf_int(), 1e-7)
        tests = fits.test_proportional(frame).pvalue["xy".index(key)]
        close(tests, alone.test_proportional(own).pvalue, 1e-7)


def test_curves_survive_saving_and_joining_fits_of_other_strata(tmp_path):
    frames = PATIENTS.assign(g=0), PATIENTS[PATIENTS.site != "north"].assign(g=1)
    parts = [fit_patients("strata", frame, by="g") for frame in frames]
    mf.concat(parts).save(tmp_path / "fit.mf")
    joined = mf.load(tmp_path / "fit.mf")
    west = NEW[:1].assign(g=1)
    close(joined.survival(west, 5).estimate, parts[1].survival(west, 5).estimate, 0)
    with pytest.warns(mf.FitWarning, match="saw no event"):
        assert np.isnan(joined.survival(NEW[1:].assign(g=1), 5).estimate).all()


def test_a_tall_fit_equals_the_stack_of_its_strata():
    """Its rows are spread over the lanes. 50 copies of each stratum have the same estimate."""
    copies = [PATIENTS.assign(site=PATIENTS.site + str(k)) for k in range(50)]
    frame = pd.concat(copies, ignore_index=True)
    tall = fit_patients("everything", frame)
    expected = R["cox"]["everything"]
    close(tall.coef, expected["coef"])
    close(tall.stderr * 50**0.5, expected["stderr"], 1e-6)
    close(tall.concordance, expected["concordance"])
    close(fit_patients("everything", frame, cov="HC0").stderr * 50**0.5, expected["robust"], 1e-6)
    curves = tall.survival(NEW.assign(site=NEW.site + "31"), R["times"])
    close(curves.estimate, [own["estimate"] for own in expected["curves"]], 1e-6)


@quiet
@pytest.mark.parametrize("rows", [40, 4500])
def test_shared_times_ties_and_gaps_change_no_bit(rows):
    X, time, event = draw(0, (10, rows), [0.5, 0])
    time = time[0].round(2)
    X[3, ::5, 1] = time[7] = np.nan
    X[5, :, 1] = np.arange(rows) < 2
    own = {"event": event[0], "strata": np.arange(rows) % 3}
    fits = mf.cox(X, np.broadcast_to(time, (10, rows)), **own)
    for k in 0, 3, 5:
        same_bits(fits[k], mf.cox(X[k], time, **own), ANSWERS)
    kept = ~np.isnan(X[3, :, 1] + time)
    without = mf.cox(X[3, kept], time[kept], **{name: own[name][kept] for name in own})
    close([fits.pvalue[3, 1], fits.concordance[3]], [without.pvalue[1], without.concordance], 1e-7)


def test_only_the_order_of_the_times_matters():
    X, time, event = draw(1, (50,), [0.5, 0])
    crowded = 1e6 * (time == time.max()) + stats.rankdata(time) * 1e-9
    same_bits(mf.cox(X, crowded, event=event), mf.cox(X, time, event=event), ANSWERS)


@pytest.mark.parametrize("late", [False, True])
def test_risks_far_apart_lose_no_digits(late):
    X, time, event = draw(2, (60,), [1.0])
    X[time.argmin()] = 400 if late else 5000
    event[time.argmin()] = True
    entry = time * np.linspace(0, 0.9, 60) if late else None
    fit = mf.cox(X, time, event=event, entry=entry)

    def loss(b):
        return -loglik(b * X[:, 0], time, event, entry if late else -np.inf)

    best = optimize.minimize_scalar(loss, bounds=(0.1, 3), options={"xatol": 1e-10})
    close([fit.coef[0], fit.loglik], [best.x, -best.fun], 1e-6)


@quiet
def test_an_exposure_without_events_is_infinite_and_still_tested():
    X, time, event = draw(3, (80,), [0.7, 0])
    X[:, 1] = exposed = np.arange(80) < 12
    event[exposed] = False
    fit = mf.cox(X, time, event=event)
    limit = mf.cox(X[~exposed, 0], time[~exposed], event=event[~exposed])
    assert fit.status == mf.Status.SEPARATED and np.isnan(fit.coef[1])
    close(
        [fit.coef[0], fit.stderr[0], fit.loglik], [*limit.coef, *limit.stderr, limit.loglik], 1e-6
    )
    close(fit.pvalue[0], limit.pvalue[0], 0.2)
    small = mf.cox(X[:, 0], time, event=event)
    close(fit.pvalue[1], np.exp(small.loglik - fit.loglik), 0.3)
    close(mf.compare(small, fit).pvalue, fit.pvalue[1])
    lower, upper = fit.conf_int()[1]
    assert lower == -np.inf and upper < 0
    curves = fit.survival([[0.3, 0], [0.3, 1]], 0.5).estimate[:, 0]
    close(curves, [limit.survival([0.3], 0.5).estimate[0, 0], np.nan], 1e-6)


@quiet
def test_the_first_to_die_has_the_mid_p_of_that_order():
    fit = mf.cox(np.arange(200) < 2, np.arange(200.0), event=np.ones(200))
    close(fit.pvalue, [1 / special.comb(200, 2)], 1e-5)
    assert fit.conf_int()[0, 1] == np.inf


@quiet
def test_a_column_that_is_constant_in_each_stratum_is_aliased():
    frame = PATIENTS.assign(size=PATIENTS.site.str.len() + 2 * PATIENTS.age)
    fit = mf.cox("time ~ age + size + dose + arm", frame, event="died", strata="site")
    expected = fit_patients("strata")
    assert fit.status == mf.Status.ALIASED
    close(fit.coef, np.insert(expected.coef, 1, np.nan), 1e-7)
    close(fit.pvalue[2:], expected.pvalue[1:], 1e-5)
    close(fit.survival(frame[:3], 4).stderr, expected.survival(frame[:3], 4).stderr, 1e-6)
    assert np.isnan(fit.survival(frame[:3].assign(size=0), 4).estimate).all()


def test_the_expansion_agrees_with_refits(monkeypatch):
    X, time, event = draw(4, (16, 150), [0.4, 0.2, 0], 5)
    X[..., 1] = X[..., 1] > 0.5
    expanded = mf.cox(X, time, event=event)
    monkeypatch.setattr(solving, "_TRUSTED_MOVE", 0.0)
    refitted = mf.cox(X, time, event=event)
    close(stats.norm.isf(expanded.pvalue / 2), stats.norm.isf(refitted.pvalue / 2), 0.02, 0.05)
    close(expanded.conf_int(), refitted.conf_int(), 0, 0.015)


@quiet
def test_every_order_of_six_rows_gives_a_valid_test():
    x = stats.norm.ppf(np.arange(1, 7) / 7)[:, None]
    times = np.array(list(itertools.permutations(range(6))), float)
    pvalue = mf.cox(x, times.T, event=np.ones(6)).pvalue
    assert 0.03 < np.mean(pvalue < 0.05) < 0.07 and pvalue.min() > 1 / 721


@quiet
@pytest.mark.parametrize("cov", ["classical", "HC0"])
@pytest.mark.parametrize(("exposed", "longest"), [(2, 50), (6, 0.2), (0, 0.15)])
def test_few_events_and_a_rare_exposure_hold_the_level(exposed, longest, cov):
    X, time, event = draw(5, (1500, 50), [0.0], longest)
    X = (np.arange(50) < exposed)[:, None] * np.ones_like(X) if exposed else X
    pvalue = mf.cox(X, time, event=event, cov=cov).pvalue
    assert np.mean(pvalue < 0.05) < 0.07 and np.sum(pvalue < 1e-3) <= 5


def test_a_model_without_terms_is_the_nelson_aalen_curve():
    fit = mf.cox("exact ~ 1", PATIENTS, event="died")
    times = PATIENTS.exact[(PATIENTS.died == 1) & (PATIENTS.exact <= 5)]
    hazard = sum(1 / (PATIENTS.exact >= time).sum() for time in times)
    close(fit.survival(PATIENTS[:1], 5).cumulative_hazard, [[hazard]])
    close(
        mf.compare(fit, fit_patients("untied")).stat, 2 * np.diff(R["cox"]["untied"]["loglik"])[0]
    )


def test_several_keys_are_the_strata_of_their_combinations(tmp_path):
    frame = PATIENTS[["time", "died", "age", "dose", "site", "arm"]].copy()
    frame.loc[3, "site"] = None
    joined = frame.assign(both=frame.site + frame.arm)
    expected = mf.cox("time ~ age + dose", joined, event="died", strata="both")
    for strata in [frame.site, frame.arm], frame[["site", "arm"]]:
        fit = mf.cox("time ~ age + dose", frame, event="died", strata=strata)
        close(fit.coef, expected.coef)
    mf.cox("time ~ .", frame, event="died", strata=["site", "arm"]).save(tmp_path / "fit.mf")
    fit = mf.load(tmp_path / "fit.mf")
    assert fit.nobs == 89 and fit.terms == ("age", "dose")
    curves = fit.survival(pl.from_pandas(frame[4:6]), 5)
    close(curves.estimate, expected.survival(joined[4:6], 5).estimate, 1e-7)
    close(fit.test_proportional(frame).stat, expected.test_proportional(joined).stat, 1e-6)
    with pytest.raises(ValueError, match="strata has a missing value in row 3"):
        mf.cox("time ~ .", frame, event="died", strata=["site", "arm"], missing="raise")


def test_an_event_at_its_entry_is_left_out_with_a_warning():
    row = PATIENTS.died.idxmax()
    frame = PATIENTS.assign(start=PATIENTS.start.mask(PATIENTS.index == row, PATIENTS.time))
    with pytest.warns(mf.FitWarning, match="In 1 of the rows the event is at the time of entry"):
        fit = fit_patients("entry", frame)
    rest = frame.drop(row)
    expected = fit_patients("entry", rest)
    assert fit.status == 0 and fit.nobs == 89
    close(fit.pvalue, expected.pvalue, 1e-7)
    close(fit.test_proportional(frame).stat, expected.test_proportional(rest).stat, 1e-6)


def test_fits_of_other_risk_sets_are_not_compared():
    for name, ours, theirs in [
        ("strata", "site", None),
        ("strata", "site", "arm"),
        ("strata", PATIENTS.site, PATIENTS.arm),
        ("entry", "start", None),
    ]:
        small = mf.cox("time ~ age", PATIENTS, event="died", **{name: ours})
        big = mf.cox("time ~ age + dose", PATIENTS, event="died", **{name: theirs})
        with pytest.raises(ValueError, match=f"their {name}= differ"):
            mf.compare(small, big)
    small = mf.cox("time ~ age", PATIENTS, event="died", strata=PATIENTS.site)
    assert mf.compare(small, fit_patients("strata")).stat > 0


def test_bad_rows_spoil_only_their_own_fit():
    X, time, event = draw(6, (5, 30), [0.5])
    event = 1.0 * event
    entry = 0 * time
    event[1] += 1
    event[2] = 0
    entry[3, 0] = time[3, 0] + 1
    with pytest.warns(mf.FitWarning, match="event is not 0"):
        fits = mf.cox(X, time, event=event, entry=entry)
    invalid = mf.Status.INVALID_DATA
    assert fits.status.tolist() == [0, invalid, mf.Status.TOO_FEW_ROWS, invalid, 0]
    assert np.isnan(fits.survival([0.0], 0.5).estimate[1:4]).all()
    close(fits.pvalue[4], mf.cox(X[4], time[4], event=event[4]).pvalue, 1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.cox("Surv(time, died) ~ age", PATIENTS, event="died"), "pass event="),
        (lambda: mf.cox("time ~ age + strata(site)", PATIENTS, event="died"), "strata='site'"),
        (lambda: fit_patients(cov="HC3"), "takes as cov="),
        (lambda: fit_patients(baseline=False).survival(NEW, 3), "baseline=True"),
        (lambda: fit_patients().survival(NEW, 3, strata="site"), "did not use strata="),
        (lambda: fit_patients().survival(NEW, [[1], [2]]), "one list"),
        (lambda: fit_patients().test_proportional(PATIENTS[1:]), "not the rows"),
        (lambda: fit_patients(cov="HC0").test_proportional(PATIENTS), "without cov="),
        (lambda: fit_patients().score(PATIENTS.drop(columns="died")), "pass event="),
        (lambda: fit_patients().score(PATIENTS, strata="site"), "did not use strata="),
    ],
)
def test_a_bad_call_says_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call()
