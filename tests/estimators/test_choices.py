"""Selection, choice and joint probits: against published values and likelihoods in SciPy."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats
from support import ROOT, close, is_maximum, quiet, read_csv, same_bits, with_ones

import manyfit as mf

pytestmark = quiet
R = json.loads((ROOT / "tests/references/likelihoods.json").read_text())


def test_mroz_gives_greenes_estimates():
    """Greene, Econometric Analysis (5th edition), table 22.7."""
    frame = read_csv("psid1976").assign(kids=lambda own: own.youngkids + own.oldkids > 0)
    call = "wage ~ experience + I(experience**2) + education + city", frame
    selection = "participation ~ age + I(age**2) + fincome + kids + education"
    fit = mf.heckman(*call, selection=selection)
    greene = mf.heckman(*call, selection=selection, method="twostep")
    close(greene.coef[[0, 1, 3, 4, -1]], [-0.971, 0.021, 0.417, 0.444, -1.098], 0, 1e-3)
    close(greene.stderr[[0, 3, 4, -1]], [2.059, 0.100, 0.316, 1.266], 0, 1e-3)
    close([greene.rho, greene.sigma], [-0.343, 3.200], 0, 1e-3)
    # His maximum likelihood, −1581.258 at ρ = −0.13, is the lower of two peaks.
    assert fit.loglik > -1581.258 and fit.status == 0 and fit.selected == 428


def selected(seed, rows):
    x, z, u, e = np.random.default_rng(seed).normal(size=(4, rows))
    return x, np.c_[x, z], np.where(0.3 + x + z + u > 0, 1 + 2 * x + u + 1.3 * e, np.nan)


@pytest.mark.parametrize("rows", [300, 6000])
def test_heckman_is_at_its_maximum(rows):
    x, Z, y = selected(0, rows)

    def loglik(b):
        chance, z = with_ones(Z) @ b[2:5], (y - b[0] - b[1] * x) / b[6]
        seen = special.log_ndtr((chance + b[5] * z) / np.sqrt(1 - b[5] ** 2))
        return np.where(
            y == y, seen + stats.norm.logpdf(z) - np.log(b[6]), special.log_ndtr(-chance)
        )

    is_maximum(fit := mf.heckman(x, y, selection=Z), loglik)
    chance = with_ones(Z) @ fit.coef[2:5]
    close(fit.predict(x, kind="probability", selection=Z), special.ndtr(chance))
    shift = fit.rho * fit.sigma * stats.norm.pdf(chance) / special.ndtr(chance)
    close(fit.predict(x, kind="selected", selection=Z), fit.predict(x) + shift)


def test_two_steps_are_a_probit_and_least_squares():
    x, Z, y = selected(1, 4000)
    probit = sm.Probit(y == y, with_ones(Z)).fit(disp=0)
    ratio = stats.norm.pdf(probit.fittedvalues) / probit.predict()
    second = sm.OLS(y, with_ones(np.c_[x, ratio]), missing="drop").fit()
    fit = mf.heckman(x, y, selection=Z, method="twostep")
    close(fit.coef, [*second.params[:2], *probit.params, second.params[2]], 1e-6)
    close(fit.stderr[2:5], probit.bse, 1e-6)
    close(mf.heckman(x, y, selection=Z, method="twostep", cov="HC1").stderr, fit.stderr, 0.1)


def test_heckman_at_the_edges():
    x, z, u = np.random.default_rng(0).normal(size=(3, 200))
    fit = mf.heckman(x, np.where(z + u > 0, x + u, np.nan), selection=z)
    assert fit.status == mf.Status.BOUNDARY and fit.rho == 1 and np.isnan(fit.stderr).all()
    x, Z, y = selected(2, 60)
    assert np.abs(mf.heckman(x, y, selection=Z).conf_int(0.9999)[-2]).max() < 1
    for method in "ml", "twostep":
        for y in x + u[:60], x + np.nan:
            fit = mf.heckman(x, y, selection=z[:60], method=method)
            assert fit.status and np.isnan(fit.pvalue[2:4]).all()


def test_travel_gives_what_r_gives():
    frame = read_csv("travelmode").sample(frac=1, random_state=0)
    fit = mf.choice("choice ~ mode + gcost + wait", frame, case="individual")
    for name, expected in R["clogit"].items():
        close(getattr(fit, name), expected, 1e-7)
    shares = pd.Series(np.asarray(fit.predict(frame)), frame.index).groupby(frame["mode"]).sum()
    close(shares, frame.choice.eq("yes").groupby(frame["mode"]).sum(), 1e-7)
    lazy = mf.choice("choice ~ mode + gcost + wait", dd.from_pandas(frame, 3), case="individual")
    close(lazy.compute().coef, fit.coef)
    keys = {"case": "individual", "alternative": "mode"}
    probit = mf.choice("choice ~ mode * income + gcost + wait", frame, link="probit", **keys)
    close(probit.loglik, -190.09, 0, 0.1)  # as in the manual of Stata's cmmprobit
    assert probit.status == mf.Status.ALIASED and probit.nobs == 210


def choices(seed, people, turns, options, spread=0.0, errors="gumbel"):
    """As (people, turns, options, regressors), what was chosen, and the long frame."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(people, turns, options, 2))
    slopes = [1, -0.5] + rng.normal(size=(people, 1, 1, 2)) * [spread, 0]
    utility = np.vecdot(X, slopes) + getattr(rng, errors)(size=X.shape[:3])
    y = utility == utility.max(axis=2, keepdims=True)
    columns = [*np.indices(y.shape), X[..., 0], X[..., 1], y]
    names = "person", "turn", "option", "a", "b", "y"
    return X, y, pd.DataFrame({k: v.ravel() for k, v in zip(names, columns, strict=True)})


def test_conditional_logit_with_ragged_cases_and_frequencies():
    X, y, frame = choices(0, 150, 1, 4)
    offered = y | (np.random.default_rng(0).random(y.shape) < 0.8)
    frame = frame[offered.ravel()].assign(n=lambda own: own.person % 3)
    fit = mf.choice("y ~ a + b", frame, case="person")
    is_maximum(fit, lambda b: special.log_softmax(np.where(offered, X @ b, -np.inf), 2)[y])
    copies = pd.concat([frame[frame.n > k].assign(turn=k) for k in range(2)])
    for cov in "classical", "HC1":
        counted = mf.choice("y ~ a + b", frame, case="person", freq_weights="n", cov=cov)
        expected = mf.choice("y ~ a + b", copies, case="turn", panel="person", cov=cov)
        close(
            [*counted.stderr, counted.loglik, counted.nobs],
            [*expected.stderr, expected.loglik, 150],
        )
    several = mf.choice("y ~ a", frame.assign(y=True), case="person", random="a")
    assert several.status == mf.Status.INVALID_DATA
    assert mf.choice("y ~ a + n", frame, case="person").status == mf.Status.ALIASED


def trips(site, kinds, cases=200):
    rng = np.random.default_rng(site)
    cost = rng.normal(size=(cases, 3))
    kind = rng.choice(list(kinds), (cases, 3))
    utility = rng.gumbel(size=cost.shape) - cost * rng.normal(1, 1, (cases, 1)) + (kind == "b")
    chosen = utility == utility.max(axis=1, keepdims=True)
    trip, mode = np.indices(cost.shape)
    columns = {"trip": trip, "mode": mode, "cost": cost, "kind": kind, "y": chosen}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}).assign(
        site=site
    )


@pytest.mark.parametrize(
    "options", [{}, {"cov": "HC1"}, {"random": "cost"}, {"link": "probit", "alternative": "mode"}]
)
def test_a_case_with_a_level_that_its_group_lacks_has_no_prediction(options):
    sites = pd.concat([trips(0, "abc"), trips(1, "ab"), trips(2, "bc")], ignore_index=True)
    fits = mf.choice("y ~ cost + kind", sites, case="trip", by="site", **options)
    assert (fits.status & mf.Status.ALIASED != 0).tolist() == [False, True, True]
    for site, absent in (1, "c"), (2, "a"):
        rows = sites[sites.site == site]
        alone = mf.choice("y ~ cost + kind", rows, case="trip", **options)
        expected = np.asarray(alone.predict(rows))
        close(fits.predict(rows), expected, 1e-5)
        close(fits.stderr[site, 0], alone.stderr[0], 1e-5)

        one_option = (rows.trip == 0) & (rows["mode"] == 1)
        found = np.asarray(fits.predict(rows.assign(kind=rows.kind.mask(one_option, absent))))
        assert np.isnan(found[:3]).all()
        close(found[3:], expected[3:], 1e-5)

        # A level that all of a case's options have is no difference between them.
        close(fits.predict(rows.assign(kind=absent)), alone.predict(rows.assign(kind="b")), 1e-5)
    assert np.isnan(fits.coef[2, 1:3]).all()  # they compare with a level that the group lacks


def test_a_repeated_column_changes_no_prediction_of_a_choice():
    rows = trips(0, "ab").assign(price=lambda rows: 3.3 * rows.cost + 7)
    fit = mf.choice("y ~ cost + kind + price", rows, case="trip")
    plain = mf.choice("y ~ cost + kind", rows, case="trip")
    close(fit.predict(rows), plain.predict(rows))
    close([fit.coef[:2], fit.stderr[:2]], [plain.coef, plain.stderr])
    assert np.isnan(fit.predict(rows.assign(price=0.0))).all()


def test_mixed_logit_matches_quadrature():
    X, y, frame = choices(1, 200, 5, 3, spread=1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def loglik(b):
        utility = (X @ b[:2])[..., None] + b[2] * X[..., :1] * nodes
        each = special.log_softmax(utility, 2)[y].reshape(200, 5, -1).sum(axis=1)
        return special.logsumexp(each, 1, weights / weights.sum())

    fit = mf.choice("y ~ a + b", frame, case="turn", panel="person", random="a", draws=2048)
    is_maximum(fit, loglik, 0.02)
    assert fit.terms[-1] == "sd:a"
    assert mf.compare(mf.choice("y ~ a + b", frame, case="turn", panel="person"), fit).pvalue < 1e-6
    close(np.reshape(fit.predict(frame), y.shape).sum(axis=2), 1)


@pytest.mark.parametrize("options", [2, 3, 4])
def test_multinomial_probit(options):
    X, y, frame = choices(2, 400, 1, options, errors="normal")
    fit = mf.choice("y ~ a + b", frame, case="person", alternative="option", link="probit")
    factor = np.zeros((options, options - 1))
    factor[1:][np.tril_indices(options - 1)] = 1, *fit.coef[2:]
    shares = np.reshape(fit.predict(frame), y.shape)
    close(np.log(shares[y]).sum(), fit.loglik, 1e-3)
    for person, k in (0, 0), (1, options - 1):
        rivals = np.delete(np.eye(options), k, 0) - np.eye(options)[k]
        law = stats.multivariate_normal(cov=rivals @ factor @ factor.T @ rivals.T, seed=0)
        close(shares[person, 0, k], law.cdf(-rivals @ X[person, 0] @ fit.coef[:2]), 0.01)
    assert (abs(fit.coef[:2] - np.array([1, -0.5]) / 2**0.5) < 3 * fit.stderr[:2]).all()


def answers(seed, *shape):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*shape[:-1], 1))
    return x, 1.0 * (0.5 * x + rng.normal(size=x.shape) + rng.normal(size=shape) > 0.3)


def test_bivariate_probit_is_at_its_maximum():
    x, Y = answers(0, 120, 2)

    def loglik(b):
        signs = 2 * Y - 1
        limits, same = signs * (with_ones(x) @ b[:4].reshape(2, 2).T), signs.prod(axis=1) > 0
        laws = (stats.multivariate_normal(cov=[[1, r], [r, 1]]) for r in (b[4], -b[4]))
        return np.log(np.where(same, *(law.cdf(limits) for law in laws)))

    is_maximum(fit := mf.multivariate_probit(x, Y), loglik)
    close(fit.predict(x)[:, 1], special.ndtr(with_ones(x) @ fit.coef[2:4]))
    twins = mf.multivariate_probit(x, Y[:, [0, 0]])
    assert twins.status & mf.Status.BOUNDARY and twins.correlation[0, 1] == 1


def test_three_probits_agree_with_their_pairs():
    x, Y = answers(1, 1500, 3)
    fit, pair = mf.multivariate_probit(x, Y), mf.multivariate_probit(x, Y[:, 1:])
    close(fit.coef[[2, 3, 4, 5, 8]], pair.coef, 0, 0.01)
    close(fit.stderr[[2, 3, 4, 5, 8]], pair.stderr, 0.03)


def test_joint_responses_in_every_layout(tmp_path):
    import dask.array as da

    x, Y = answers(2, 3, 80, 2)
    Y[1, 5, 1] = np.nan
    fits, alone = (
        mf.multivariate_probit(x, Y),
        mf.multivariate_probit(np.delete(x[1], 5, 0), np.delete(Y[1], 5, 0)),
    )
    frame = pd.DataFrame(np.dstack([x, Y]).reshape(-1, 3), columns=list("xab"))
    frame["g"] = np.repeat([0, 1, 2], 80)
    grouped = mf.multivariate_probit("a + b ~ x", frame, by="g")
    rolled = mf.multivariate_probit("a + b ~ x", frame, window=mf.Rolling(80), min_obs=70)
    lazy = mf.multivariate_probit(da.from_array(x, (1, -1, -1)), da.from_array(Y, (1, -1, -1)))
    for own in fits[1], grouped[1], rolled[159], lazy.compute()[1]:
        close([own.coef, own.stderr], [alone.coef, alone.stderr], 1e-7)
    assert grouped.terms[-2:] == ("b:x", "rho:a:b")
    grouped.save(tmp_path / "fit.mf")
    same_bits(mf.load(tmp_path / "fit.mf"), grouped, ["coef", "correlation"])


def test_a_case_may_be_several_keys_together():
    rng = np.random.default_rng(4)
    rows = np.arange(360)
    frame = pd.DataFrame({"person": rows // 12, "task": rows // 3 % 4, "x": rng.normal(size=360)})
    utility = frame.x + rng.gumbel(size=360)
    frame["chosen"] = utility == utility.groupby(rows // 3).transform("max")
    expected = mf.choice("chosen ~ x", frame, case=rows // 3)
    fit = mf.choice("chosen ~ .", frame, case=["person", "task"])
    close(fit.coef, expected.coef)
    close(fit.predict(frame), expected.predict(frame, case=rows // 3))


@pytest.mark.filterwarnings("ignore::manyfit.FitWarning")
def test_a_deviation_of_zero_is_on_the_boundary_in_any_unit_of_the_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(24, 60, 2))
    utility = x + rng.gumbel(size=x.shape)
    chosen = (utility == utility.max(axis=2, keepdims=True)).reshape(24, -1)
    keys = {"case": np.arange(120) // 2, "panel": np.arange(120) // 12}
    options = {"random": "x1", "draws": 32, "tests": "textbook", **keys}
    fits = [
        mf.choice(x.reshape(24, -1, 1), chosen, weights=np.full(120, unit), **options)
        for unit in (1.0, 1263.1, 0.07)
    ]
    at_zero = fits[0].coef[:, 1] < 1e-6
    assert at_zero.any()
    for fit in fits:
        assert (fit.status == np.where(at_zero, mf.Status.BOUNDARY, 0)).all()


@pytest.mark.parametrize("options", [3, 4])
def test_a_probit_of_constants_alone_does_not_identify_its_covariance(options):
    rng = np.random.default_rng(0)
    trip, mode = np.divmod(np.arange(60 * options), options)
    trips = {"trip": trip, "mode": mode, "chosen": mode == rng.integers(0, options, 60)[trip]}
    with pytest.warns(mf.FitWarning, match="identify the errors' covariance"):
        fit = mf.choice("chosen ~ C(mode)", trips, case="trip", alternative="mode", link="probit")
    assert fit.status == mf.Status.TOO_FEW_ROWS
    assert np.isnan(fit.coef).all()
