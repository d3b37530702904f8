"""Each window gives the answer of a fresh fit on its rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.regression.rolling import RollingOLS
from support import (
    Y6,
    close,
    problem,
    quiet,
    read_csv,
    reference,
    same_bits,
    some_weights,
    with_ones,
)

import manyfit as mf

Y10 = np.array([*Y6, 6, 9, 8, 12])


def rough_series(seed, rows=700):
    """Spikes, a level shift, a constant stretch, gaps, an infinity and a raw timestamp."""
    X, y = problem(seed, rows, 3, gaps=0.05)
    X[:, 2] = 1.7e9 + 60 * np.arange(rows)
    X[[0, 90], 0], y[200], y[-20] = 1e12, -1e11, np.inf
    X[300:, 0] += 1e6
    X[400:480, 1] = 0.1
    y[500:580] = 2 * X[500:580, 1]
    return X, y


def fresh_fits(X, y, members, weights=None, **options):
    """A stack in which problem i has only the rows in members[i]."""
    return mf.ols(
        X[None], y[None], weights=members * (1 if weights is None else weights), **options
    )


def same_fits(ours, fresh):
    assert (ours.status == fresh.status).all() and (ours.nobs == fresh.nobs).all()
    errors = np.nan_to_num(
        np.abs(ours.coef - fresh.coef) / (np.abs(fresh.coef) + np.fmax(fresh.stderr, 0) + 1e-5)
    )
    assert errors.max() < 1e-9 and (np.isnan(ours.coef) == np.isnan(fresh.coef)).all()
    for name in "stderr", "sigma", "loglik":
        close(getattr(ours, name), getattr(fresh, name))
    close(ours.r2, fresh.r2, 1e-9, 1e-12)


@quiet
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"weights": some_weights(0, 700)}, {"cov": "HC1"}]
)
@pytest.mark.parametrize("size", [5, 39, 41, 252, 600, None])
def test_every_window_equals_a_fresh_fit(size, options):
    X, y = rough_series(size or 0)
    age = np.arange(700)[:, None] - np.arange(700)
    fit = mf.ols(X, y, window=size or mf.Expanding(), min_obs=4, **options)
    same_fits(fit, fresh_fits(X, y, (age >= 0) & (age < (size or 700)), min_obs=4, **options))


@quiet
@pytest.mark.parametrize("closed", ["right", "left", "both", "neither"])
@pytest.mark.parametrize("days", [20, 500])
def test_time_spans_in_any_order_with_ties_groups_and_null_dates(closed, days):
    rng = np.random.default_rng(0)
    (X, y), keys = problem(0, 900, 2, gaps=0.05), rng.integers(0, 2, 900)
    dates = np.datetime64("2020-01-01") + rng.integers(0, 700, 900)
    dates[:5] = "NaT"
    age = (dates[:, None] - dates) / np.timedelta64(1, "D")
    inside = (age >= 0 if closed in ("right", "both") else age > 0) & (
        age <= days if closed in ("left", "both") else age < days
    )
    window = mf.Rolling(f"{days}d", on=dates, closed=closed)
    fit = mf.ols(X, y, by=keys, window=window)
    same_fits(fit, fresh_fits(X, y, inside & (keys[:, None] == keys)))
    stepped = mf.ols(
        X,
        y,
        by=keys,
        window=mf.Rolling(pd.Timedelta(days=days), dates.astype("M8[ns]"), closed, step=7),
    )
    ranks = pd.Series(dates).groupby(keys).rank(method="first")
    assert stepped.keys.tolist() == np.flatnonzero(ranks % 7 == 1).tolist()
    same_fits(stepped, fit[stepped.keys])


@pytest.mark.parametrize("closed", ["right", "left", "both", "neither"])
def test_row_counts_close_as_in_pandas(closed):
    y = problem(0, 30, 1)[1]
    fit = mf.ols(np.empty((30, 0)), y, window=mf.Rolling(5, closed=closed, step=2), min_obs=3)
    close(
        fit.coef[:, 0],
        pd.Series(y).rolling(5, min_periods=3, closed=closed, step=2).mean().to_numpy(),
    )


def test_stacks_and_many_responses():
    X, Y = problem(0, 3, 630, 2)[0], np.random.default_rng(0).normal(size=(3, 630, 5))
    for window in 20, 300, mf.Expanding(), mf.Decay(50):
        fit = mf.ols(X, Y, window=window)
        assert fit.coef.shape == (3, 630, 5, 3)
        same_bits(fit[2, :, 3], mf.ols(X[2], Y[2, :, 3], window=window))
        close(fit.predict(X, ahead=True)[2, :, 3], fit[2, :, 3].predict(X[2], ahead=True), 0)


@quiet
@pytest.mark.parametrize(("x1", "y1"), [(1e12, 3), (1, np.nan), (1, np.inf), (1e300, 3)])
def test_a_bad_value_leaves_with_its_window(x1, y1):
    x, y = np.arange(10.0), Y10.copy()
    x[1], y[1] = x1, y1
    close(mf.ols(x, y, window=4).coef[-4:, 1], [0.6, 1.4, 0.6, 1.7], 1e-13)


def test_singular_window():
    with pytest.warns(mf.FitWarning, match="^1 of 10"):
        fit = mf.ols([0.3, 0.7, 0.1, 0.1, 0.1, 0.1, 0.5, 0.9, 0.2, 0.6], Y10, window=4)
    assert fit.status.tolist() == [1, 1, 1, 0, 0, mf.Status.ALIASED, 0, 0, 0, 0]
    close(fit.coef[-1, 1], 2.6)


def test_a_short_series_and_the_warm_up_do_not_warn():
    (X, y), keys = problem(0, 120, 1), np.arange(120) % 6 == 0
    fit = mf.ols(X, y, by=keys, window=60)
    assert np.isnan(fit.coef[keys]).all()
    same_bits(fit[~keys], mf.ols(X[~keys], y[~keys], window=60))
    y[70:100] = np.nan
    with pytest.warns(mf.FitWarning, match="TOO_FEW_ROWS"):
        mf.ols(X, y, window=10)


@quiet
@pytest.mark.parametrize("window", [30, 300, 560, mf.Expanding(), mf.Decay(20)])
def test_later_rows_change_no_earlier_result(window):
    X, y = rough_series(1)
    whole, changed = mf.ols(X, y, window=window), y.copy()
    changed[657:] = 1e200
    same_bits(mf.ols(X, changed, window=window, threads=1)[:657], whole[:657])
    same_bits(mf.ols(X[:657], y[:657], window=window), whole[:657])


def test_rolling_betas_match_statsmodels():
    table = read_csv("french_monthly")
    fit = mf.ols("NoDur + Enrgy ~ MktRF + SMB + HML", table, window=mf.Rolling(60, on="dates"))
    expected = RollingOLS(table["Enrgy"], sm.add_constant(table[["MktRF", "SMB", "HML"]]), 60).fit(
        use_t=True
    )
    close(fit.coef[:, 1], expected.params.to_numpy(), 1e-8)
    close(fit.pvalue[:, 1], np.asarray(expected.pvalues), 1e-8)


def test_predictions_in_sample_and_ahead(convert):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": rng.choice(["a", "b"], 120),
            "day": pd.to_datetime(rng.integers(0, 50, 120), unit="D"),
            "x": rng.normal(size=120),
            "y": rng.normal(size=120),
        }
    )
    frame = convert(table)
    fit = mf.ols("y ~ x", frame, by="id", window=mf.Expanding(on="day"), min_obs=5)
    inside, ahead = fit.predict(frame), fit.residuals(frame, ahead=True)
    for k, row in table.iterrows():
        own = table[table["id"] == row["id"]]
        for rows, found in (
            (own[own["day"] <= row["day"]], inside[k]),
            (own[own["day"] < row["day"]], row["y"] - ahead[k]),
        ):
            close(
                found,
                np.polyval(np.polyfit(rows["x"], rows["y"], 1), row["x"])
                if len(rows) >= 5
                else np.nan,
            )
    tidy = fit.tidy()
    assert list(getattr(tidy, "column_names", None) or tidy.columns)[:4] == [
        "id",
        "day",
        "row",
        "term",
    ]
    assert np.asarray(tidy["id"]).tolist() == table["id"].repeat(2).tolist()
    assert fit.group("b").keys.tolist() == np.flatnonzero(table["id"] == "b").tolist()


def equal_variance_errors(X, y, kernel):
    design = with_ones(X)
    bread = np.linalg.inv(design.T * kernel @ design)
    meat, residuals = design.T * kernel**2 @ design, y - design @ bread @ (design.T * kernel) @ y
    return np.sqrt(
        np.diag(bread @ meat @ bread)
        * (kernel @ residuals**2)
        / (kernel.sum() - np.trace(bread @ meat))
    )


@quiet
@pytest.mark.parametrize("by_time", [False, True])
def test_decay_is_weighted_least_squares(by_time):
    X, y = problem(0, 600, 2)
    X[:, 1] += 1.7e9 + np.arange(600)
    X[50, 0] = 1e9
    time = np.cumsum(np.random.default_rng(0).integers(0, 3, 600)) if by_time else np.arange(600)
    window = mf.Decay("7h", on=time.astype("M8[h]")) if by_time else mf.Decay(7)
    age = time[:, None] - time
    kernel = np.where(age >= 0, 0.5 ** (age / 7), 0)
    for fit in mf.ols(X, y, window=window), mf.glm(X, y, window=window):
        close(fit.coef[5:, 1:], fresh_fits(X, y, kernel).coef[5:, 1:], 1e-7, 1e-10)
    robust = mf.ols(X, y, window=window, cov="HC0")
    close(robust.stderr[-1, 1:], reference(X - X[-1], y, kernel[-1], cov_type="HC0").bse[1:], 1e-7)
    close(
        mf.ols(X, y, window=window).stderr[-1, 1:],
        equal_variance_errors(X - X[-1], y, kernel[-1])[1:],
        1e-7,
    )


@pytest.mark.parametrize("kernel", ["bisquare", "gaussian"])
def test_nearest_is_weighted_least_squares(kernel):
    (X, y), rng = problem(0, 150, 2), np.random.default_rng(1)
    coords, keys = rng.random((150, 2)), rng.integers(0, 2, 150)
    coords[3] = np.nan
    with pytest.warns(mf.FitWarning, match="1 TOO_FEW_ROWS"):
        fit = mf.ols(X, y, by=keys, window=mf.Nearest(coords, 25, kernel))
    for k in 0, 77:
        distance = np.where(keys == keys[k], np.linalg.norm(coords - coords[k], axis=1), np.inf)
        u = np.nan_to_num(distance / np.sort(distance)[24], nan=2, posinf=2)
        weights = (u <= 1) * ((1 - u * u) ** 2 if kernel == "bisquare" else np.exp(-u * u / 2))
        close(fit.coef[k], reference(X, y, weights).params)
        close(fit.stderr[k], equal_variance_errors(X, y, weights))
        close(fit.predict(X)[k], fit.coef[k] @ [1, *X[k]])


@pytest.mark.parametrize("window", [mf.Decay(8), mf.Nearest(np.arange(80.0), 30)])
def test_kernel_weighted_intervals_cover(window):
    x, noise = np.random.default_rng(0).normal(size=(2, 1500, 80))
    lower, upper = mf.ols(x[..., None], 2 * x + noise, window=window).conf_int()[:, 40::13, 1].T
    assert 0.94 < np.mean((lower < 2) & (2 < upper)) < 0.96


@pytest.mark.parametrize(
    "make",
    [
        lambda: 0,
        lambda: -3,
        lambda: 2.5,
        lambda: "30d",
        lambda: mf.Rolling("0d", on=Y6),
        lambda: mf.Rolling("-1d", on=Y6),
        lambda: mf.Rolling("3M", on=Y6),
        lambda: mf.Rolling("3d", on=Y6),
        lambda: mf.Decay(0),
        lambda: mf.Rolling(3, step=0),
    ],
)
def test_bad_windows(make):
    with pytest.raises((ValueError, TypeError), match=r"positive|on"):
        mf.ols(Y6, Y6, window=make())


def test_fama_macbeth_with_newey_west_errors():
    table = read_csv("petersen").sample(frac=1, random_state=0)
    table.loc[table.index[:50], "year"] = np.nan
    slopes = mf.ols("y ~ x", table.dropna(), by="year").coef
    fit = mf.fama_macbeth("y ~ x", table, time="year", lags=2, tests="textbook")
    for k in 0, 1:
        expected = sm.OLS(slopes[:, k], np.ones(10)).fit(
            cov_type="HAC", cov_kwds={"maxlags": 2, "use_correction": True}, use_t=True
        )
        close(
            [fit.coef[k], fit.stderr[k], fit.pvalue[k]],
            [*expected.params, *expected.bse, *expected.pvalues],
        )
    close(mf.fama_macbeth("y ~ x", table, time="year").cov, np.cov(slopes.T) / 10)
    close(fit.test("x = 1").stat, (fit.coef[1] - 1) / fit.stderr[1])


def test_windows_predict_only_their_own_rows():
    frame = pd.DataFrame(
        {"x": np.arange(10.0) ** 1.5, "y": Y10, "g": list("ab") * 5, "t": np.arange(10)}
    )
    fit = mf.ols("y ~ x", frame, by="g", window=mf.Rolling(3, on="t"))
    close(fit.group("b").predict(frame[1::2], ahead=True), fit.predict(frame, ahead=True)[1::2], 0)
    with pytest.raises(ValueError, match="same order"):
        fit.predict(frame[::-1])
    levels = mf.quantile("y ~ x", frame, [0.45, 0.5], by="g", window=5).glance()
    assert levels["g"].tolist() == frame["g"].repeat(2).tolist()


@pytest.mark.parametrize("window", [5000, mf.Expanding()])
def test_long_windows_at_an_extreme_scale(window):
    X, Y = problem(0, 12_000, 2, gaps=0.05)[0], np.random.default_rng(1).normal(size=(12_000, 2))
    plain = mf.ols(X, Y, window=window, min_obs=9)
    scaled = mf.ols(X * 2.0**600, Y, window=window, min_obs=9)
    close(scaled.tstat, plain.tstat, 1e-9, 1e-10)
    close(scaled.coef[..., 1:] * 2.0**600, plain.coef[..., 1:], 1e-9, 1e-12)


@quiet
@pytest.mark.parametrize("closed", ["right", "left", "both", "neither"])
@pytest.mark.parametrize("span", ["3d", "1w", "1d12h", "72h"])
def test_days_follow_the_calendar_of_the_zone(span, closed):
    pl = pytest.importorskip("polars", "2", "older ones cannot step into a skipped hour")
    stretches = [
        pd.date_range(day, periods=700, freq="30min") for day in ("2023-03-23", "2023-10-26")
    ]
    dates = pd.Series(stretches[0].append(stretches[1])).dt.tz_localize("UTC")
    dates = dates.dt.tz_convert("Europe/Berlin")
    frame = pl.DataFrame({"t": dates, "y": np.random.default_rng(0).normal(size=1400)})
    now, then = (
        t.to_physical().to_numpy() for t in (frame["t"], frame["t"].dt.offset_by("-" + span))
    )
    inside = (now > then[:, None] - (closed in ("left", "both"))) & (
        now < now[:, None] + (closed in ("right", "both"))
    )
    with np.errstate(invalid="ignore"):
        expected = inside @ frame["y"].to_numpy() / inside.sum(axis=1)
    for on in dates, pd.Index(dates), frame["t"], frame["t"].to_arrow(), frame["t"].to_list():
        fit = mf.ols(np.empty((1400, 0)), frame["y"], window=mf.Rolling(span, on, closed))
        close(fit.coef[:, 0], expected, 1e-9, 1e-12)


def test_daily_midnights_across_a_clock_change(convert):
    days = pd.date_range("2023-03-23", periods=10, tz="Europe/Berlin")
    frame = convert(pd.DataFrame({"day": days, "x": np.arange(10.0) ** 2, "y": Y10})[::-1])
    fit = mf.ols("y ~ x", frame, window=mf.Rolling("3d", on="day"))
    assert fit.nobs.tolist() == [3] * 8 + [2, 1]


@quiet
@pytest.mark.parametrize("zone", ["America/New_York", "dateutil/America/New_York"])
def test_a_named_column_keeps_the_zone_of_any_library(zone):
    frame = pd.DataFrame({"day": pd.date_range("2023-03-05", periods=10, tz=zone), "y": Y10})
    assert mf.ols("y ~ 1", frame, window=mf.Rolling("3d", on="day")).nobs.max() == 3


@quiet
@pytest.mark.parametrize("closed", ["right", "left"])
def test_a_row_window_never_cuts_a_date_in_two(closed):
    (X, y), day = problem(0, 90, 1), np.random.default_rng(0).permutation(90) // 3
    age = day[:, None] - day - (closed == "left")
    fit = mf.ols(X, y, window=mf.Rolling(10, on=day, closed=closed), min_obs=3)
    same_fits(fit, fresh_fits(X, y, (age >= 0) & (age < 4), min_obs=3))


@quiet
@pytest.mark.parametrize("kernel", ["bisquare", "gaussian", "uniform"])
@pytest.mark.parametrize("k", [6, 20, 500])
def test_rows_as_far_as_the_kth_are_neighbours_too(kernel, k):
    (X, y), rng = problem(0, 200, 1), np.random.default_rng(0)
    coords, keys = (
        rng.integers(0, 8, (200, 2)) * (np.arange(200) >= 60)[:, None],
        np.arange(200) % 2,
    )
    distance = np.linalg.norm(coords[:, None] - coords, axis=2)
    distance[keys[:, None] != keys] = 1e9
    radius = np.sort(distance)[:, min(k, 100) - 1, None]
    u = distance / np.maximum(radius, 1e-9)
    shape = {"bisquare": (1 - u * u) ** 2, "gaussian": np.exp(-u * u / 2), "uniform": 1}[kernel]
    window = mf.Nearest(coords, k, kernel)
    fit = mf.ols(X[None], np.c_[y, y][None], by=keys, window=window)[0, :, 1]
    fresh = fresh_fits(X, y, (u <= 1) * shape)
    close(fit.coef, fresh.coef, 1e-7)
    assert (fit.nobs == fresh.nobs).all()
    alphas = np.arange(200.0)
    assert (mf.ridge(X, y, alphas, by=keys, window=window).alpha == alphas).all()


def test_many_rows_at_one_place_are_fitted_once():
    (X, y), coords = problem(0, 200_000, 1), np.arange(200_000) % 2
    fit = mf.ols(X, y, window=mf.Nearest(coords, 30))
    close(fit.pvalue[:2], mf.ols(X, y, by=coords).pvalue, 1e-7)


@quiet
@pytest.mark.parametrize("zone", [None, "America/New_York", "dateutil/America/New_York"])
@pytest.mark.parametrize("closed", ["right", "both"])
@pytest.mark.parametrize(("size", "months"), [("1mo", 1), ("2q", 6), ("1y1mo", 13)])
def test_calendar_windows(size, months, closed, zone):
    rng = np.random.default_rng(0)
    hours = np.sort(rng.choice(np.arange(10, 24 * 700, 12), 900, replace=False))
    dates = pd.Series(pd.Timestamp("2019-06-01") + pd.to_timedelta(hours, "h")).dt.tz_localize(zone)
    X, y = problem(0, 900, 1)
    fits = mf.ols(X, y, window=mf.Rolling(size, on=dates, closed=closed))
    earlier = dates - pd.DateOffset(months=months)
    starts = np.searchsorted(dates.values, earlier.values, "right" if closed == "right" else "left")
    assert np.array_equal(fits.nobs, np.arange(1, 901) - starts)
    for k in np.flatnonzero(np.diff(starts) < 0)[:3] + 1:
        close(fits[k].stderr, mf.ols(X[starts[k] : k + 1], y[starts[k] : k + 1]).stderr)
    quarters = mf.ols(X, y, window=mf.Rolling(size, on=dates, closed=closed, step="1q"))
    last = np.flatnonzero(dates.dt.quarter != dates.dt.quarter.shift(-1))
    assert np.array_equal(quarters.keys, last)
    close(quarters.coef, fits.coef[last])


@pytest.mark.parametrize("frequency", ["ME", "BME", "MS"])
def test_monthly_rows_fill_a_window_of_months(frequency):
    dates = pd.date_range("1999-01-01", periods=150, freq=frequency)
    fits = mf.ols(*problem(0, 150, 1), window=mf.Rolling("11mo", on=dates, step="1mo"))
    assert (fits.nobs[10:] == 11).all()
    with pytest.raises(ValueError, match="alone"):
        mf.Decay("1mo", on=dates)


@pytest.mark.filterwarnings("ignore::manyfit.FitWarning")
@pytest.mark.parametrize("dates", ["BME", "BMS", "ME", "MS"])
@pytest.mark.parametrize(("closed", "rows"), [("right", 6), ("left", 6), ("both", 7)])
def test_a_monthly_series_counts_whole_months_whatever_comes_later(dates, closed, rows):
    on = pd.date_range("2019", periods=30, freq=dates).append(pd.DatetimeIndex(["2021-07-15"]))
    fit = mf.ols(
        np.arange(31.0), np.sin(np.arange(31)), window=mf.Rolling("6mo", on=on, closed=closed)
    )
    assert set(fit.nobs[6:30]) == {rows}
