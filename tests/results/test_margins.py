"""Marginal effects against brute force: differences of `predict`, and the delta method on `cov`."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime
from support import close, quiet
from test_conformance import BATCHED, estimate, own_arguments, predict
from test_conformance import rows as some_rows

import manyfit as mf

pytestmark = quiet


def people(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    x, z, u, e = rng.normal(size=(4, rows))
    frame = pd.DataFrame({"x": x, "z": z, "arm": rng.choice(list("abc"), rows)})
    frame["g"], frame["price"] = np.arange(rows) // 10, np.exp(z / 3)
    effects, slopes = rng.normal(size=(2, rows // 10))[:, frame.g]
    frame["y"] = 3 + x + (frame.arm == "c") + u
    frame["score"] = frame.y + effects + slopes * x / 2
    frame["count"], frame["yes"] = rng.poisson(np.exp(frame.score / 3)), frame.y > 3
    frame["grade"], frame["works"] = np.digitize(frame.y, [2.5, 4]), x + z + u / 2 + e > -0.5
    frame["wage"], frame["amount"] = frame.y.where(frame.works), np.exp(frame.y / 4)
    return frame.assign(day=pd.date_range("2020", periods=rows))


FRAME = people()


def by_differences(mean, frame, name, step=1e-4):
    """`mean` takes a frame to each row's prediction."""
    if name == "arm":
        a, b, c = (mean(frame.assign(arm=level)) for level in "abc")
        return np.ravel([np.nanmean(b - a, axis=0), np.nanmean(c - a, axis=0)])
    low, high = (mean(frame.assign(**{name: frame[name] + own})) for own in (-step, step))
    return np.ravel(np.nanmean(high - low, axis=0) / (2 * step))


def design(frame, intercept=True):
    """That of "~ x + arm"."""
    columns = [frame.x, frame.arm == "b", frame.arm == "c"]
    return np.column_stack([np.ones(len(frame))] * intercept + columns)


def linked(inverse):
    return lambda b, frame: inverse(design(frame) @ b[:4])


def ordered_shares(b, frame):
    below = special.expit(b[3:] - (design(frame, False) @ b[:3])[:, None])
    return np.diff(below, prepend=0, append=1)


def multinomial_shares(b, frame):
    return special.softmax(np.c_[np.zeros(len(frame)), design(frame) @ b.reshape(2, 4).T], axis=1)


def two_probits(b, frame):
    return special.ndtr(design(frame) @ b[:8].reshape(2, 4).T)


def selection_index(b, frame):
    return b[4] + b[5] * frame.x + b[6] * frame.z


def selected_mean(b, frame):
    index = selection_index(b, frame)
    return design(frame) @ b[:4] + np.prod(b[7:]) * stats.norm.pdf(index) / special.ndtr(index)


def case(estimator, response, mean, keywords=None, **options):
    label = f"{estimator.__name__} {options} {keywords or ''}"
    return pytest.param(estimator, response, options, mean, keywords or {}, id=label)


LINEAR, SELECTION = linked(lambda eta: eta), {"selection": "works ~ x + z"}
MODELS = [
    *(case(own, "y", LINEAR) for own in (mf.ols, mf.robust, mf.quantile, mf.bayes, mf.tls)),
    case(mf.ols, "y", LINEAR, cov=mf.Cluster("g")),
    case(mf.gls, "y", LINEAR, ar1="estimate"),
    case(mf.censored, "I(np.maximum(y, 2))", LINEAR, lower=2),
    case(mf.glm, "yes", linked(special.expit), family="binomial"),
    case(mf.glm, "yes", linked(special.ndtr), family="binomial", link="probit", cov="HC1"),
    case(
        mf.glm, "yes", linked(lambda e: 1 - np.exp(-np.exp(e))), family="binomial", link="cloglog"
    ),
    case(mf.glm, "count", linked(np.exp), family="negative_binomial"),
    case(mf.glm, "count", linked(np.square), family="poisson", link="sqrt"),
    case(mf.glm, "amount", linked(np.reciprocal), family="gamma"),
    case(mf.glm, "I(y + 9)", linked(lambda eta: eta**-0.5), family="inverse_gaussian"),
    case(mf.gee, "count", linked(np.exp), family="poisson", groups="g"),
    case(mf.mixed, "count", linked(np.exp), {"effects": False}, family="poisson", groups="g"),
    case(mf.ordered, "grade", ordered_shares),
    case(mf.multinomial, "grade", multinomial_shares),
    case(mf.multivariate_probit, "yes + works", two_probits),
    case(mf.heckman, "wage", LINEAR, **SELECTION),
    case(mf.heckman, "wage", selected_mean, {"kind": "selected"}, **SELECTION),
    case(mf.heckman, "wage", selected_mean, {"kind": "selected"}, method="twostep", **SELECTION),
]


@pytest.mark.parametrize(("estimator", "response", "options", "mean", "keywords"), MODELS)
def test_effects_and_errors_follow_from_the_models_formula(
    estimator, response, options, mean, keywords
):
    fit = estimator(f"{response} ~ x + arm", FRAME, **options)
    close(fit.predict(FRAME, **keywords), np.asarray(mean(fit.coef, FRAME)), 1e-7)

    def effects(b):
        parts = [by_differences(lambda own: mean(b, own), FRAME, name) for name in ("x", "arm")]
        return np.concatenate(parts)

    found = fit.marginal_effects(FRAME, ["x", "arm"], **keywords)
    gradient = approx_fprime(fit.coef, effects, 1e-4 * fit.stderr, centered=True)
    close(found.estimate, effects(fit.coef), 1e-6, 1e-9)
    close(found.stderr, np.sqrt(np.diag(gradient @ fit.cov @ gradient.T)), 1e-3)


@pytest.mark.parametrize("spec", BATCHED, ids=lambda spec: spec.name)
def test_every_estimator_has_the_slope_of_its_predictions_or_refuses(spec):
    x, y = some_rows(0, 3)
    fits, own = estimate(spec, x, y), own_arguments(spec, x, y)
    if spec.name in ("breaks", "choice", "isotonic", "necessity", "polychoric"):
        with pytest.raises(ValueError, match="does not define"):
            fits.marginal_effects(x if spec.vector else x[..., None])
        return
    fixed = {name: own[name] for name in own.keys() & {"offset", "groups"} if spec.name != "gee"}

    def rows_at(values):
        extra = [own[name] for name in spec.with_role("regressors")]
        return values if spec.vector else np.stack([values, *extra], axis=-1)

    close(fits.predict(rows_at(x), **fixed), predict(spec, fits, x, y))
    low, high = (fits.predict(rows_at(x + step), **fixed) for step in (-1e-6, 1e-6))
    expected = np.mean(high - low, axis=1).reshape(3, -1) / 2e-6
    found = fits.marginal_effects(rows_at(x), **fixed)
    close(
        found.estimate[:, : expected.shape[1]],
        expected,
        0.05 if "break1" in fits.terms else 1e-6,
        1e-8,
    )
    alone = fits[1].marginal_effects(rows_at(x)[1], **{k: v[1] for k, v in fixed.items()})
    close([alone.estimate, alone.stderr], [found.estimate[1], found.stderr[1]], 1e-9, 1e-14)


def decay(x, height, rate):
    return height * np.exp(rate * x)


def test_a_curves_slope_has_the_delta_methods_error():
    x, y = FRAME.x.values, FRAME.amount.values
    for fit, keywords in (
        (mf.curve_fit(decay, x, y, [1, 1]), {}),
        (mf.mle(lambda y, x, h, r: -8 * (y - decay(x, h, r)) ** 2, x, y, [1, 1], mean=decay), {}),
        (
            mf.mixed_curve(decay, x, y, groups=FRAME.g, p0=[2, 0.2], random="height"),
            {"effects": False},
        ),
    ):
        gradient = approx_fprime(fit.coef, lambda b: np.mean(b[1] * decay(x, *b)), centered=True)
        expected = np.sqrt(gradient @ fit.cov @ gradient)
        close(fit.marginal_effects(x, **keywords).stderr, [expected], 1e-6)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_polynomials_slope_is_that_of_the_same_formula(offset):
    found = mf.polynomial(FRAME.x + offset, FRAME.y, 3).marginal_effects(FRAME.x + offset)
    expected = mf.ols("y ~ x + I(x**2) + I(x**3)", FRAME).marginal_effects(FRAME)
    close([found.estimate, found.stderr], [expected.estimate, expected.stderr], 1e-8)


def bend(values):
    return np.interp(values, [-9, 0.123, 9], [0, 1, 9])


@pytest.mark.parametrize(
    "model",
    [
        "poly(x, 4) * arm + scale(z):center(x)",
        "poly(x, 3, raw=True) + log(price) * x + offset(sqrt(price + x**2))",
        "bs(x, df=6, extrapolation='extend'):z + bs(z, df=3, degree=2, extrapolation='extend')",
        "cr(x, df=4, constraints='center') + cc(np.tanh(x) * z, df=3, constraints='center')",
        "lag(x) + lag(I(x * z), 2) + diff(x)",
        "bend(x) + I(x * (arm == 'b')) + special.expit(x * z) + np.maximum(x, 0.123)",
        "I(x**2) + z | g[x, log(price + x**2)]",
    ],
)
def test_slopes_through_a_formula(model):
    frame = FRAME.assign(half=FRAME.g // 20)
    fits = mf.glm(f"count ~ {model}", frame, "poisson", by="half")
    found = fits.marginal_effects(frame, "x")
    for k in 0, 1:
        own = frame[frame.half == k]
        expected = by_differences(fits.predict, own, "x", 1e-6)
        close(found.estimate[k], expected, 1e-6)


def test_no_row_is_lost_at_the_edge_of_a_transform():
    rng = np.random.default_rng(0)
    frame = FRAME.assign(spent=rng.lognormal(10, 1, 400) * (rng.random(400) < 0.7))
    fit = mf.ols("y ~ log1p(spent) + I(spent**1.5)", frame)
    slopes = fit.coef[1] / (1 + frame.spent) + 1.5 * fit.coef[2] * np.sqrt(frame.spent)
    close(fit.marginal_effects(frame).estimate, [slopes.mean()])
    assert not np.isfinite(mf.ols("y ~ sqrt(spent)", frame).marginal_effects(frame).estimate)
    cubic = np.polyval(np.polyder(np.polyfit(frame.x, frame.y, 3)), frame.x).mean()
    close(mf.ols("y ~ bs(x, df=3)", frame).marginal_effects(frame).estimate, [cubic])


@pytest.mark.parametrize("unit", ["D", "s", "Y"])
def test_a_dates_slope_is_by_the_day(unit):
    found = mf.ols("y ~ day", FRAME, time_unit=unit).marginal_effects(FRAME)
    close(found.estimate, mf.ols("y ~ day", FRAME).coef[1:], 2e-3 if unit == "Y" else 1e-9)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_mixed_models_effects_follow_its_predictions(family):
    fit = mf.mixed("count ~ x + arm + (1 + x | g)", FRAME, family=family)
    some = FRAME[FRAME.g < 9]
    expected = [by_differences(fit.predict, some, name) for name in ("x", "arm")]
    found = fit.marginal_effects(some)
    close(found.estimate, np.concatenate(expected), 1e-6)
    if family == "gaussian":
        close([found.stderr, found.df], [fit.stderr[1:], fit.df_terms[1:]], 1e-6)


def test_a_linear_mixed_models_margin_is_its_contrast():
    rows = pd.DataFrame({"id": np.repeat(np.arange(8), 3), "visit": list("abc") * 8})
    rows["arm"] = np.where(rows.id < 4, "ctl", "drug")
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(8, 20))[rows.id] + rng.normal(size=(24, 20))
    fits = mf.mixed("~ arm * visit + (1 | id)", rows, y=Y)
    weights = {term: 1 / 3 if ":" in term else 1 for term in fits.terms if term.startswith("arm")}
    close(fits.marginal_effects(rows, "arm").pvalue[:, 0], fits.test(weights).pvalue, 1e-7)


def test_a_smooths_slope_on_a_crowded_variable():
    frame = FRAME.assign(size=np.exp(2 * FRAME.z), y=FRAME.y + np.sin(2 * FRAME.z))
    fit = mf.gam("y ~ s(size) + s(x) + arm", frame)
    expected = [by_differences(fit.predict, frame, name, 1e-7) for name in ("size", "x", "arm")]
    found = fit.marginal_effects(frame)
    close(found.estimate, np.concatenate(expected), 1e-5)
    close(found.stderr[2:], fit.stderr[[fit.terms.index(f"arm[T.{k}]") for k in "bc"]])


@pytest.mark.parametrize(
    ("estimator", "model", "options"),
    [
        (mf.censored, "y ~ x", {"lower": -99}),
        (mf.mixed, "y ~ x + (1 | g)", {}),
        (mf.gam, "y ~ s(x)", {}),
        (mf.heckman, "wage ~ x", SELECTION),
    ],
)
def test_a_far_response_changes_no_slope(estimator, model, options):
    far = FRAME.assign(y=FRAME.y + 1e10, wage=FRAME.wage + 1e10)
    near, found = (estimator(model, own, **options).marginal_effects(own) for own in (FRAME, far))
    close([found.estimate, found.stderr], [near.estimate, near.stderr], 1e-4)


def test_a_selection_has_effects_of_its_own_variables():
    fit = mf.heckman("wage ~ x + arm", FRAME, **SELECTION)
    found = fit.marginal_effects(FRAME, kind="probability")
    assert found.terms == ("x", "z")
    close(found.estimate, stats.norm.pdf(selection_index(fit.coef, FRAME)).mean() * fit.coef[5:7])


def test_the_fits_weights_count_in_the_average():
    table = pd.DataFrame({"x": [-3, -2, 0.0, 1], "n": [1000, 1000, 10, 10], "k": [20, 60, 4, 7]})
    fit = mf.glm("I(k / n) ~ x", table, "binomial", weights="n")
    chance = fit.predict(table)
    slopes = fit.coef[1] * chance * (1 - chance)
    close(fit.marginal_effects(table).estimate, [np.average(slopes, weights=table.n)])
    close(fit.marginal_effects(table, weights=1).estimate, [slopes.mean()])
    for name in "weights", "freq_weights":
        unnamed = mf.glm(table.x.values, table.k / table.n, "binomial", **{name: table.n.values})
        with pytest.raises(ValueError, match=f"used {name}="):
            unnamed.marginal_effects(table.x.values)


def test_within_splits_the_average_and_by_does_not(convert):
    frame = convert(FRAME.assign(site=FRAME.g % 2))
    fits = mf.glm("yes ~ x * arm", frame, "binomial", by="site")
    found = fits.marginal_effects(frame, "x", within="arm")
    assert found.terms == ("x | arm=a", "x | arm=b", "x | arm=c")
    for k, arm in enumerate("abc"):
        alone = fits.marginal_effects(FRAME.assign(site=FRAME.g % 2)[FRAME.arm == arm], "x")
        close([found.estimate[:, [k]], found.stderr[:, [k]]], [alone.estimate, alone.stderr])
    for fit in fits, mf.ols("y ~ x", frame):
        with pytest.raises(ValueError, match="within="):
            fit.marginal_effects(frame, by="works")


@pytest.mark.parametrize("estimator", [mf.ols, mf.ordered, mf.multinomial])
def test_an_effect_that_the_data_do_not_identify_is_nan(estimator):
    frame = FRAME.assign(twice=2 * FRAME.z)
    found = estimator("grade ~ x + z + twice", frame).marginal_effects(frame)
    expected = estimator("grade ~ x + z", frame).marginal_effects(frame, "x")
    size = len(expected.terms)
    close([found.estimate[:size], found.stderr[:size]], [expected.estimate, expected.stderr], 1e-6)
    assert np.isnan(found.estimate[size:]).all()


def test_a_contrast_with_an_empty_cell_is_nan():
    frame = FRAME[(FRAME.arm != "c") | FRAME.works]
    found = mf.ols("y ~ arm * works", frame).marginal_effects(frame, "arm")
    assert np.isnan(found.estimate).tolist() == [False, True]


def test_steps_and_choices_are_refused():
    frame = FRAME.assign(case=np.arange(400) // 4)
    frame["chosen"] = frame.y == frame.groupby("case").y.transform("max")
    for fit in (
        mf.necessity("y ~ x", frame, draws=9),
        mf.isotonic("y ~ x", frame),
        mf.choice("chosen ~ x", frame, case="case"),
    ):
        with pytest.raises(ValueError, match="does not define marginal_effects"):
            fit.marginal_effects(frame)


def test_a_populations_prediction_needs_no_column_that_is_only_random():
    fit = mf.mixed("score ~ z + (1 + x | g)", FRAME)
    close(fit.predict(FRAME[["z"]], effects=False), fit.coef[0] + fit.coef[1] * FRAME.z.values)
    assert fit.marginal_effects(FRAME, effects=False).terms == ("z",)


@pytest.mark.parametrize("keys", [int, str])
def test_a_lags_keys_are_no_variables(keys):
    panel = FRAME.assign(sku=FRAME.g.astype(keys), week=np.arange(400) % 10)
    fit = mf.ols("y ~ x + lag(x, by=sku, on=week)", panel)
    found = fit.marginal_effects(panel)
    assert found.terms == ("x",)
    close(found.estimate, [fit.coef[1:].sum()])
