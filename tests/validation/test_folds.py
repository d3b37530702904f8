"""Which rows each fold trains on and tests, and that nothing else reaches it."""

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import linear_model, model_selection
from support import close, quiet

import manyfit as mf

pytestmark = quiet
NAMES = "nobs", "rmse", "mae", "r2", "deviance", "coverage", "auc", "status"
TOO_FEW = mf.Status.TOO_FEW_ROWS


def catalogue(seed=0):
    """Ragged weekly series in any order, with gaps, a fixed price and two that are too short."""
    rng = np.random.default_rng(seed)
    lengths = [60, 47, 33, 90, 25, 41, 52, 38, 29, 44, 4, 1]
    frame = pd.DataFrame({"sku": np.repeat([f"p{k:02}" for k in range(12)], lengths)})
    frame["week"] = pd.Timestamp("2024") + pd.to_timedelta(frame.groupby("sku").cumcount(), "W")
    frame["x"] = np.where(frame["sku"] == "p02", 3, rng.normal(3, 1, len(frame)))
    frame["w"] = rng.integers(0, 9, len(frame))
    frame["y"] = (5 - frame["x"] + rng.normal(size=len(frame))).mask(rng.random(len(frame)) < 0.1)
    frame["fold"] = pd.Series(rng.choice(list("abcd"), len(frame))).mask(frame.index % 31 == 0)
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


FRAME = catalogue()
FOLDS = [5, "loo", "fold", mf.Forward(3, 4, "week"), mf.Forward(3, 2, "week", gap=3)]


def splits(own, folds):
    """Of one group's complete rows: each fold's training and test."""
    if isinstance(folds, mf.Forward):
        split = model_selection.TimeSeriesSplit(folds.folds, test_size=folds.size, gap=folds.gap)
        own = own.sort_values("week")
    elif folds == "fold":
        own = own.dropna(subset="fold")
        split = model_selection.PredefinedSplit(own["fold"].factorize()[0])
    else:
        split = model_selection.KFold(len(own) if folds == "loo" else folds)
    return [(own.iloc[train], own.iloc[test]) for train, test in split.split(own)]


def same_scores(found, expected):
    for name in NAMES:
        close(getattr(found, name), getattr(expected, name), 1e-8)
    close(found.predictions, expected.predictions, 1e-8)


@pytest.mark.parametrize("folds", FOLDS, ids=str)
@pytest.mark.parametrize("weights", [None, "w"])
def test_merged_sums_give_the_fits_of_scikit_learns_folds(folds, weights):
    options = {"by": "sku", "weights": weights, "folds": folds}
    found = mf.cross_validate(mf.ols, "y ~ x", FRAME, **options)
    complete = FRAME.dropna(subset="y").query("w > 0" if weights else "w >= 0")
    for train, test in splits(complete[complete["sku"] == "p01"], folds):
        model = linear_model.LinearRegression()
        model.fit(train[["x"]], train["y"], train[weights] if weights else None)
        close(found.predictions[test.index], model.predict(test[["x"]]))
    assert found.status[[1, 2, 11]].tolist() == [0, mf.Status.ALIASED, TOO_FEW]
    assert found.nobs[1] == np.isfinite(found.predictions[FRAME["sku"] == "p01"]).sum()
    # An offset takes the way that every other estimator does.
    same_scores(found, mf.cross_validate(mf.ols, "y ~ x + offset(0 * x)", FRAME, **options))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(19, 45, 3), (1, 4200, 2), (9, 30, 9), (3, 7, 0)], ids=str)
@pytest.mark.parametrize("folds", [4, mf.Forward(2, 2)], ids=["runs", "forward"])
def test_merged_sums_of_stacks_with_several_responses(shape, intercept, folds):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) + 100 * intercept
    X = X if shape[2] or intercept else np.ones((*shape[:2], 1))
    Y = np.stack([rng.normal(size=shape[:2]), rng.integers(0, 2, shape[:2])], axis=-1)
    Y[0, 3, 0] = np.nan
    options = {"intercept": intercept, "folds": folds}
    found = mf.cross_validate(mf.ols, X, Y, **options)
    same_scores(found, mf.cross_validate(mf.ols, X, Y, freq_weights=1, **options))
    close(mf.cross_validate(mf.ols, X, Y, threads=1, **options).rmse, found.rmse, 0)


@pytest.mark.parametrize("folds", [5, "loo"])
def test_a_wild_row_costs_its_own_fold_no_digits(folds):
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    clean = mf.cross_validate(mf.ols, x, y, folds=folds).predictions
    y[0] = 1e15
    close(mf.cross_validate(mf.ols, x, y, folds=folds).predictions[0], clean[0])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ scale(x) + lag(x, on=week)",
        "y ~ poly(x, 2) + lag(y, 4, on=week)",
        "diff(y, on=week) ~ cr(x, df=3)",
        "y ~ bs(x, df=4)",
    ],
)
@pytest.mark.parametrize("estimator", [mf.ols, mf.ridge, mf.lasso])
def test_a_backtest_learns_transforms_penalties_and_lags_from_the_past(estimator, formula):
    frame = FRAME[FRAME["sku"].isin(["p00", "p03"])].fillna({"y": 2}).reset_index(drop=True)
    folds = mf.Forward(1, 4, "week")
    own = {"select": "cv"} if estimator is mf.lasso else {}
    found = mf.cross_validate(estimator, formula, frame, by="sku", folds=folds, **own)
    is_past = frame.groupby("sku")["week"].rank(ascending=False) > 4
    expected = estimator(formula, frame[is_past], by="sku", **own).predict(frame)
    assert found.nobs.min() >= 3
    close(found.predictions[~is_past], expected[~is_past], 1e-7)
    assert np.isnan(found.predictions[is_past]).all()


def test_a_training_row_takes_no_lag_from_a_fold_that_is_held_out():
    y = np.random.default_rng(0).normal(size=41)
    poisoned = np.where((np.arange(41) > 12) & (np.arange(41) < 23), 1e6, y)
    clean, found = (
        mf.cross_validate(mf.ols, "y ~ center(lag(y))", {"y": own}, folds=np.arange(41) // 12)
        for own in (y, np.append(poisoned[:23], [1e6, *y[24:]]))
    )
    close(found.predictions[12:14], clean.predictions[12:14])


@pytest.mark.parametrize("folds", [3, mf.Forward(2, 4)], ids=["runs", "forward"])
@pytest.mark.parametrize("term", ["lag(x)", "cr(x, df=3)"])
def test_the_gaps_of_one_response_change_no_fold_of_another(term, folds):
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    frame = {"x": x, "y": y, "early": np.where(np.arange(40) < 20, y, np.nan), "none": np.nan * y}
    found = mf.cross_validate(mf.ols, f"y + early + none ~ {term}", frame, folds=folds)
    for k, name in enumerate(["y", "early"]):
        alone = mf.cross_validate(mf.ols, f"{name} ~ {term}", frame, folds=folds)
        close(found.predictions[:, k], alone.predictions)
        assert found.nobs[k] == alone.nobs > 0
    assert found.status[2] == TOO_FEW
    assert mf.cross_validate(mf.ols, f"none ~ {term}", frame, folds=folds).status == TOO_FEW


@pytest.mark.parametrize("folds", [5, "loo"])
def test_columns_in_single_precision_are_aliased_in_every_fold(folds):
    a, b, y = np.random.default_rng(0).normal(size=(3, 30)).astype(np.float32)
    found = mf.cross_validate(mf.ols, np.c_[a, b, a + b], y, folds=folds)
    assert found.status == mf.Status.ALIASED
    close(found.predictions, mf.cross_validate(mf.ols, np.c_[a, b], y, folds=folds).predictions)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_very_tall_fit_is_cut_to_its_training_rows(shuffled):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 135_000))
    keys = np.arange(len(x)) // 45_000
    keys = rng.permutation(keys) if shuffled else keys
    split = model_selection.PredefinedSplit(keys)
    model = linear_model.LinearRegression()
    expected = model_selection.cross_val_predict(model, x[:, None], y, cv=split)
    close(mf.cross_validate(mf.ols, x, y, folds=keys).predictions, expected, 1e-8, 1e-12)


def test_a_gap_in_a_regressor_moves_no_fold_of_a_backtest():
    frame = FRAME[FRAME["sku"] == "p00"].dropna(subset="y").sort_values("week")
    frame["z"] = np.sin(np.arange(len(frame)))
    frame.iloc[-1, -1] = np.nan
    for estimator in mf.ols, mf.robust:
        found = mf.cross_validate(estimator, "y ~ z", frame, folds=mf.Forward(2, 2, "week"))
        assert np.isfinite(found.predictions[-5:]).tolist() == [False, True, True, True, False]


def test_a_function_of_an_estimator_is_validated_whole():
    def pooled(*arguments, **keywords):
        return mf.ols(*arguments, **keywords).pool()

    found = mf.cross_validate(pooled, "y ~ x", FRAME, by="sku", folds="fold")
    held = FRAME["fold"].eq("a") & FRAME["y"].notna()
    training = FRAME.assign(y=FRAME["y"].mask(held | FRAME["fold"].isna()))
    close(found.predictions[held], pooled("y ~ x", training, by="sku").predict(FRAME)[held], 1e-6)


def test_rows_that_share_a_time_stay_together():
    twice = pd.concat([FRAME, FRAME.assign(y=FRAME["y"] + 1)], ignore_index=True)
    found = mf.cross_validate(mf.ols, "y ~ x | sku", twice, folds=mf.Forward(1, 2, "week"))
    last = twice["week"] >= np.unique(twice.dropna(subset="y")["week"])[-2]
    expected = mf.ols("y ~ x | sku", twice[~last]).score(twice[last])
    assert found.nobs == expected.nobs == 4
    close(found.rmse, expected.rmse)


def test_the_column_of_folds_is_no_regressor():
    frame = FRAME[["x", "y", "fold"]]
    expected = mf.cross_validate(mf.ols, "y ~ x", frame, folds=frame["fold"])
    same_scores(mf.cross_validate(mf.ols, "y ~ .", frame, folds="fold"), expected)
    same_scores(mf.cross_validate(mf.ols, frame, "y", folds="fold"), expected)
    same_scores(mf.cross_validate(mf.ols, "~ x", frame, y=frame["y"], folds="fold"), expected)


def test_short_groups_get_one_warning():
    with pytest.warns(mf.FitWarning, match=r"scores\.status[\s\S]*2 TOO_FEW_ROWS.*p10") as caught:
        found = mf.cross_validate(mf.glm, "y ~ 1", FRAME, by="sku")
    assert len(caught) == 1 and np.isnan(found.rmse[10:]).all() and not found.nobs[10:].any()


@pytest.mark.parametrize("folds", FOLDS, ids=str)
@pytest.mark.parametrize("estimator", [mf.ols, mf.glm])
def test_no_rows(estimator, folds):
    assert mf.cross_validate(estimator, "y ~ x", FRAME[:0], folds=folds).status == TOO_FEW
    assert mf.cross_validate(estimator, "y ~ x", FRAME[:0], by="sku", folds=folds).shape == (0,)


WINDOWS = [mf.Rolling(12, on="week"), mf.Expanding("week", step=5), mf.Decay("60d", on="week")]


@pytest.mark.parametrize("window", WINDOWS, ids=["rolling", "expanding", "decay"])
def test_a_backtest_of_windows_uses_the_latest_of_the_past(window):
    options = {"by": "sku", "window": window}
    found = mf.cross_validate(mf.ols, "y ~ x", FRAME, folds=mf.Forward(1, 3), **options)
    is_past = FRAME.groupby("sku")["week"].rank(ascending=False) > 3
    expected = mf.ols("y ~ x", FRAME[is_past], **options).latest().score(FRAME[~is_past])
    close(found.rmse[:10], expected.rmse[:10])
    assert found.status[11] == TOO_FEW


def test_latest_is_a_plain_fit_of_each_series_last_rows(tmp_path):
    undated = FRAME.assign(week=FRAME["week"].mask(FRAME.index < 3))
    windows = mf.ols("y + w ~ x", undated, by="sku", window=mf.Rolling(12, on="week"), min_obs=3)
    rows = undated.dropna(subset="week").sort_values("week").groupby("sku").tail(12)
    expected = mf.ols("y + w ~ x", rows, by="sku", min_obs=3)
    windows.latest().save(tmp_path / "latest.mf")
    for latest in windows.latest(), mf.load(tmp_path / "latest.mf"):
        pd.testing.assert_frame_equal(latest.tidy(), expected.tidy())
        close(latest.predict({"sku": "p03", "x": 2}), expected.predict({"sku": "p03", "x": 2}))
    close(windows.group("p03").latest().coef[0], expected.group("p03").coef)
    with pytest.raises(ValueError, match="window="):
        expected.latest()


def test_windows_are_scored_for_each_series_so_many_steps_ahead():
    fit = mf.ols("y ~ x", FRAME, by="sku", window=mf.Expanding("week"), min_obs=10)
    scores = fit.score(FRAME, ahead=2)
    errors = (FRAME["y"] - fit.predict(FRAME, ahead=2)).abs().groupby(FRAME["sku"])
    close(scores.mae, errors.mean())
    assert scores.keys.tolist() == sorted(set(FRAME["sku"]))
    own = FRAME[FRAME["sku"] == "p00"]
    alone = mf.ols("y ~ x", own, window=mf.Expanding("week"), min_obs=10).score(own, ahead=2)
    close(alone.mae, scores.mae[0])


@pytest.mark.parametrize("step", [7, "1q"])
def test_an_expanding_window_with_a_step_keeps_some_of_the_fits(step):
    every = mf.ols("y ~ x", FRAME, by="sku", window=mf.Expanding("week"))
    some = mf.ols("y ~ x", FRAME, by="sku", window=mf.Expanding("week", step))
    assert 12 <= len(some) < len(every) / 5
    close(some.coef, every.coef[some.keys])


def sorted_table(table):
    return table.astype({"sku": str, "status": str}).sort_values("sku").reset_index(drop=True)


def check_engine(lazy, collect):
    """`lazy` makes an engine's frame, and `collect` undoes that."""
    past, future = FRAME[:300], FRAME[300:].query("sku != 'p04'")
    backtest = mf.Forward(2, 3, "week")
    jobs = [
        lambda make: mf.ols("y ~ x", make(past), by="sku").score(make(future)),
        lambda make: mf.ols("y ~ x", make(past), by="sku", cov="HC1").score(make(future)),
        lambda make: mf.cross_validate(mf.ols, "y ~ x", make(FRAME), by="sku", folds=backtest),
        lambda make: mf.cross_validate(
            mf.ridge, make(FRAME[["x", "y", "sku", "fold"]]), "y", by="sku", folds="fold"
        ),
    ]
    for job in jobs:
        expected = sorted_table(job(lambda frame: frame).tidy())
        pd.testing.assert_frame_equal(sorted_table(collect(job(lazy))), expected, check_dtype=False)
    options = {"by": "sku", "window": WINDOWS[0]}
    found = collect(mf.ols("y ~ x", lazy(FRAME), **options).score(ahead=1))
    close(sorted_table(found)["mae"], mf.ols("y ~ x", FRAME, **options).score(FRAME, ahead=1).mae)


def test_dask_gives_the_scores_in_memory():
    check_engine(lambda frame: dd.from_pandas(frame, 3, sort=False), lambda own: own.compute())


def test_queries_are_collected_once():
    expected = mf.cross_validate(mf.glm, "y ~ x", FRAME, by="sku", folds="fold")
    for query in pl.from_pandas(FRAME).lazy(), duckdb.from_df(FRAME):
        same_scores(mf.cross_validate(mf.glm, "y ~ x", query, by="sku", folds="fold"), expected)
    with pytest.raises(ValueError, match="keeps no order"):
        mf.cross_validate(mf.ols, "y ~ x", duckdb.from_df(FRAME).distinct())


LAZY = dd.from_pandas(FRAME, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.cross_validate(mf.ols("y ~ x", FRAME), FRAME), "the estimator itself"),
        (lambda: mf.cross_validate(mf.polychoric, [1], [1]), "does not predict"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, folds=1), "whole number from 2"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, folds=2.5), "whole number from 2"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, folds=10**6), "is the most"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, folds="LOO"), "LOO"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, folds=[1, 2]), "one for each row"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, fold=3), "takes no fold="),
        (lambda: mf.cross_validate(mf.ols, "y ~ I(x - x.mean())", FRAME), "held-out ones too"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, window=9), "mf.Forward"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, window=9, folds=FOLDS[3]), "the same"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, missing="raise"), "missing value"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", LAZY), "needs by="),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", LAZY, by="sku", folds="k"), "frame lacks"),
        (lambda: mf.cross_validate(mf.ols, "y ~ lag(y)", FRAME, folds=FOLDS[3]), "on=week"),
        (lambda: mf.cross_validate(mf.ols, "y ~ x", FRAME, cv=3), "pass folds="),
        (lambda: mf.cross_validate(mf.ols, [1], [1], folds=model_selection.KFold()), "each row"),
        (lambda: mf.cross_validate(lambda X, y: mf.ols(X, y), [1], [1]), "keywords"),
        (lambda: mf.cross_validate(mf.lstsq, [[1]], [1]), "returns a Fit"),
        (lambda: mf.Forward(size="4w"), "whole number"),
        (lambda: mf.Forward(gap=-1), "whole number"),
        (lambda: mf.Expanding(step=0), "positive integer"),
        (lambda: mf.ols("y ~ x", FRAME).score(FRAME[["x"]]), "'y'"),
    ],
)
def test_a_bad_call_is_told_why(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("folds", [3, "fold", mf.Forward(2, 2, "week", gap=1)], ids=str)
@pytest.mark.parametrize("estimator", [mf.ridge, mf.lasso, mf.pls, mf.stepwise])
def test_what_starts_from_least_squares_gets_it_from_merged_sums(estimator, folds):
    frame = FRAME[FRAME["sku"] < "p10"].assign(z=lambda own: np.sin(own.index))
    options = {"by": "sku", "weights": "w", "folds": folds}
    found = mf.cross_validate(estimator, "y ~ x + z", frame, **options)
    from_rows = mf.cross_validate(estimator, "y ~ x + center(z)", frame, **options)
    same_scores(found, from_rows)
