"""A curve at work: inverted for new readings, saved beside others, and tested on its own x."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special
from support import close, quiet

import manyfit as mf

pytestmark = quiet
X = np.repeat([1.0, 2, 5, 10, 20, 50, 100], 2)


def line(x, a, b):
    return a + b * x


def wear(t, a, b):
    return a * np.exp(b * t)


def power(t, a, b):
    return a * (1 + t) ** b


def noisy(x, *shape, seed=0):
    """With a constant coefficient of variation."""
    return 1 + 2 * x + 0.05 * x * np.random.default_rng(seed).normal(size=(*shape, np.size(x)))


STANDARDS = pd.DataFrame({"unit": np.repeat(["b", "a"], 14), "x": np.tile(X, 2)})
STANDARDS["y"] = noisy(STANDARDS.x.to_numpy()) * np.repeat([1, 3], 14)
T = np.arange(20.0)
AGEING = pd.DataFrame({"m": np.repeat(["a", "b"], 20), "t": np.tile(T, 2)})
AGEING["y"] = np.r_[power(T, 1, 0.5), wear(T, 1, 0.1)] + 0.02 * np.sin(np.arange(40) ** 2)


@pytest.mark.parametrize("unit", [1, 1e4])
def test_a_weighted_line_is_inverted_by_the_textbook_formula(unit):
    """Miller and Miller, Statistics and Chemometrics for Analytical Chemistry."""
    y, w = noisy(X), 1 / X**2
    b, a = np.polyfit(X, y, 1, w=w**0.5)
    x0 = (90 - a) / b
    mean = np.average(X, weights=w)
    leverage = 1 / w.sum() + (x0 - mean) ** 2 / (w @ (X - mean) ** 2)
    expected = np.sqrt(w @ (y - a - b * X) ** 2 / 12 * (x0**2 / 3 + leverage)) / b
    fit = mf.curve_fit(line, X, y, weights=unit * w)
    for weights in unit / x0**2, lambda x: unit / x**2:
        close(fit.invert_interval(90, weights=weights, replicates=3).stderr, expected, 1e-6)
    assert fit.invert_interval(90, replicates=np.inf).stderr < expected
    with pytest.raises(ValueError, match="need theirs too"):
        fit.invert_interval(90)
    with pytest.raises(ValueError, match="one for each reading"):
        fit.invert_interval([80, 90], weights=[1, 2, 3])
    assert np.isnan(fit.invert_interval([9, 9], weights=[1, -1]).lower).tolist() == [False, True]


@pytest.mark.parametrize("x0", [2.0, 50.0])
def test_the_interval_of_a_weighted_reading_covers(x0):
    fits = mf.curve_fit(line, X[None], noisy(X, 3000), weights=1 / X**2)
    found = fits.invert_interval(noisy(x0, 3000, seed=1), weights=lambda x: 1 / x**2)
    assert 0.935 < np.mean((found.lower < x0) & (x0 < found.upper)) < 0.965


def test_each_reading_is_inverted_by_its_own_groups_curve():
    fit = mf.curve_fit(line, STANDARDS.assign(w=1 / STANDARDS.x**2), "y", by="unit", weights="w")
    new = {"unit": ["b", "z", "a", "b"], "y": [30.0, 5, 90, 8], "w": [0.1, 1, 0.2, 0.3]}
    alone = [
        fit.group(key).invert_interval(y, weights=w) if key != "z" else None
        for key, y, w in zip(*new.values(), strict=True)
    ]
    expected = np.array([own.conf_int() if own else [np.nan] * 2 for own in alone])
    with pytest.warns(mf.FitWarning, match="has not seen"):
        found = fit.invert_interval(new["y"], by=new["unit"], weights=new["w"])
    close(found.conf_int(), expected)
    assert found.tidy()["unit"].tolist() == new["unit"]
    for table in new, pd.DataFrame(new), pl.DataFrame(new):
        close(fit.invert_interval(table).conf_int(), expected)
        close(fit.invert(table), expected.mean(axis=1))
    close(fit.group("b").invert(new)[0], expected[0].mean())
    with pytest.raises(ValueError, match="need a column 'y'"):
        fit.invert({"unit": "a", "signal": 3})
    with pytest.raises(ValueError, match="no groups"):
        mf.curve_fit(line, X, noisy(X)).invert([3], by=["a"])


def test_readings_of_curves_that_share_a_parameter():
    table = pd.concat([STANDARDS.assign(day=1), STANDARDS.assign(day=2, y=STANDARDS.y * 2)])
    options = {"groups": "unit", "shared": "a", "by": "day", "weights": "1 / x**2"}
    fit = mf.curve_fit(line, table.reset_index(drop=True), "y", **options)
    found = fit.invert_interval([40, 20], by=[2, 1], weights=lambda x: 1 / x**2)
    alone = fit[0].invert_interval(20, weights=lambda x: 1 / x**2)
    close(found.conf_int(), np.array([alone.conf_int()] * 2), 1e-6)


def test_a_saved_best_takes_a_function_for_each_candidate(tmp_path):
    path = tmp_path / "best.mf"
    fits = {own.__name__: mf.curve_fit(own, AGEING, "y", by="m") for own in (wear, power)}
    best = mf.best(fits | {"line": mf.ols("y ~ t", AGEING, by="m")})
    best.save(path)
    assert best.chosen.tolist() == ["power", "wear"]
    loaded = mf.load(path, model={"power": power, "wear": wear})
    close(loaded.predict(AGEING), best.predict(AGEING), 0)
    close(loaded.predict({"m": "b", "t": 25}), [wear(25, *fits["wear"].coef[1])])
    for model in wear, {"wear": wear}, {"wear": wear, "line": line}:
        with pytest.raises(ValueError, match=r"pass model=\{'wear': ..., 'power': ...\}"):
            mf.load(path, model=model)
    with pytest.raises(ValueError, match="'wear': model= is not the function"):
        mf.load(path, model={"power": wear, "wear": power})


def test_a_function_may_be_rewritten_but_not_changed(tmp_path):
    def rewritten(x, left, right, middle, slope):
        return right + (left - right) / (1 + np.exp(slope * (x - middle)))

    def changed(x, left, right, middle, slope):
        return left + (right - left) * special.ndtr(slope * (x - middle))

    path = tmp_path / "fit.mf"
    fit = mf.curve_fit(mf.curves.logistic4, T, np.tanh(T / 4 - 2) + 0.01 * np.sin(T**2))
    fit.save(path)
    close(mf.load(path, model=rewritten).predict(T), fit.predict(T))
    mf.load(path).save(path)  # which has no code, and keeps what it knew of it
    with pytest.raises(ValueError, match="not the function that was fitted"):
        mf.load(path, model=changed)
    with pytest.raises(TypeError, match="is for a Best"):
        mf.load(path, model={"a": rewritten})


def test_a_likelihood_and_its_mean_are_known_again(tmp_path):
    def waiting(y, x, rate):
        return np.log(rate) - rate * y

    path = tmp_path / "fit.mf"
    mf.mle(waiting, None, [1, 2, 3], p0=[1], mean=lambda x, rate: 1 / rate).save(path)
    close(mf.load(path, model=waiting, mean=lambda x, rate: rate**-1).predict([0]), [2], 1e-6)
    with pytest.raises(ValueError, match="mean= is not"):
        mf.load(path, model=waiting, mean=lambda x, rate: rate)
    with pytest.raises(ValueError, match="model= is not"):
        mf.load(path, model=lambda y, x, rate: y * np.log(rate) - rate)


def test_x_may_be_the_time_or_give_the_weights():
    def plane(x, a, b):
        return a * x[0] + b * x[1]

    timed = AGEING.assign(day=AGEING.t)
    for model, table in (wear, timed), (plane, timed.assign(u=np.cos(timed.t))):
        found = []
        for frame, on in (table, "day"), (table.drop(columns="day"), "t"):
            call = model, frame, "y", [1, 0.1]
            scores = mf.cross_validate(mf.curve_fit, *call, by="m", folds=mf.Forward(2, 3, on=on))
            windows = mf.curve_fit(*call, by="m", window=mf.Expanding(on=on))
            weighted = mf.curve_fit(*call, by="m", weights=f"1 / (1 + {on})")
            found.append(np.r_[scores.rmse, windows.coef[-1], weighted.coef[0]])
        close(*found)
    with pytest.raises(ValueError, match="leaves the model no x"):
        mf.curve_fit(wear, AGEING, "y", by=["m", "t"])
    with pytest.raises(ValueError, match="x may be"):
        mf.curve_fit(wear, timed, "y", by="m", weights="1 + day", window=mf.Expanding(on="t"))


def test_a_dict_serves_as_a_frame():
    fit = mf.curve_fit(wear, AGEING.to_dict("list"), "y", by="m")
    close(fit.predict({"m": "b", "t": 25.0}), [wear(25, *fit.coef[1])])
    rows = {"m": ["b", "a"], "t": [1, 2], "y": [1, 2]}
    close(fit.predict_interval(rows).upper, fit.predict_interval(pd.DataFrame(rows)).upper)
    close(fit.score(rows).rmse, fit.score(pd.DataFrame(rows)).rmse)
