"""Permutation tests, the bootstrap and MANOVA, against plain loops and their null laws."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.multivariate.manova import MANOVA
from support import ROOT, close, problem, quiet, some_weights, with_ones

import manyfit as mf
from manyfit._results.resampling.draws import uniforms
from manyfit._results.resampling.roots import largest_root_tail

KINDS = "pairs", "residual", "wild"


def f_statistics(Z, Y, kept):
    big, small = (np.sum((Y - A @ np.linalg.lstsq(A, Y)[0]) ** 2, axis=0) for A in (Z, Z[:, kept]))
    return (small - big) / (Z.shape[1] - len(kept)) / (big / (len(Z) - Z.shape[1]))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize(
    ("hypothesis", "kept"), [("x1", [0, 2]), ("x1, x2", [0]), ("intercept", [1, 2])]
)
def test_permutations_match_a_plain_loop(hypothesis, kept, blocked, weighted):
    rng, draws = np.random.default_rng(0), 99
    X, Y, blocks = (
        rng.normal(size=(21, 2)),
        rng.normal(size=(21, 53)),
        np.arange(21) % (7 if blocked else 1),
    )
    weights = rng.uniform(1, 3, 21) if weighted else np.ones(21)
    Z, scaled = (a * np.sqrt(weights)[:, None] for a in (with_ones(X), Y))
    residuals = scaled - Z[:, kept] @ np.linalg.lstsq(Z[:, kept], scaled)[0]
    found = []
    for keys in uniforms(5, 0, draws, 21):
        moved = np.empty_like(residuals)
        for block in np.unique(blocks):
            own = np.flatnonzero(blocks == block)
            moved[own[np.argsort(keys[own])]] = residuals[own]
        flipped = residuals * np.sign(keys[blocks if blocked else slice(None)] - 0.5)[:, None]
        found.append(f_statistics(Z, moved if 0 in kept else flipped, kept))
    found, observed = np.array(found), f_statistics(Z, scaled, kept) * (1 - 1e-10)
    fit = mf.ols(X, Y, weights=weights if weighted else None)
    ours = fit.permutation_test(
        X,
        Y,
        hypothesis,
        draws,
        blocks if blocked else None,
        5,
        weights=weights if weighted else None,
    )
    close(ours.stat, fit.test(hypothesis).stat)
    close(ours.pvalue, (1 + np.sum(found >= observed, axis=0)) / 100)
    close(ours.pvalue_fwer, (1 + np.sum(found.max(axis=1)[:, None] >= observed, axis=0)) / 100)


def test_a_permutation_test_nears_the_exact_one():
    arm, y = np.repeat([0, 1], 4), np.array([1.0, 2, 3, 5, 4, 6, 7, 9])
    exact = stats.permutation_test((y[:4], y[4:]), lambda a, b: b.mean() - a.mean()).pvalue
    close(mf.ols(arm, y).permutation_test(arm, y, "x1", 40_000).pvalue, exact, 0.06)
    shifted = mf.ols(arm, y + 3 * arm).permutation_test(arm, y + 3 * arm, "x1 = 3", 40_000)
    close(shifted.pvalue, exact, 0.06)


def resample(fit, *rows, method, **options):
    if method == "permutation":
        return [fit.permutation_test(*rows, fit.terms[1], draws=199, **options).pvalue]
    found = fit.bootstrap(*rows, kind=method, draws=199, **options)
    return [found.pvalue, found.stderr, found.conf_int(0.85)]


@quiet
@pytest.mark.parametrize("method", ["permutation", *KINDS])
def test_a_fit_in_a_batch_draws_as_it_would_alone(method):
    (X, y), weights = problem(0, 4, 30, 2, gaps=0.1), some_weights(0, 4, 30)
    Y = np.stack([y, y[::-1], y + X[..., 0], np.nan * y], axis=-1)
    batch = resample(mf.ols(X, Y, weights=weights), X, Y, method=method, weights=weights)
    frame = pd.DataFrame(
        {"a": X[..., 0].ravel(), "b": X[..., 1].ravel(), "y": y.ravel(), "w": weights.ravel()}
    )
    frame["g"] = np.arange(4).repeat(30)
    frame = frame.iloc[np.arange(120).reshape(4, 30).T.ravel()[:-2]]
    groups = resample(mf.ols("y ~ a + b", frame, weights="w", by="g"), frame, method=method)
    for k in range(3):
        alone = mf.ols(X[1], Y[1, :, k], weights=weights[1], threads=1)
        for each, own, grouped in zip(
            batch,
            resample(alone, X[1], Y[1, :, k], method=method, weights=weights[1]),
            groups,
            strict=True,
        ):
            close(each[1, k], own)
            close(grouped[1], each[1, 0])
            assert np.isnan(each[:, 3]).all()


@pytest.mark.parametrize("method", ["permutation", *KINDS])
def test_any_threads_give_the_same_bits_and_other_rows_are_refused(method):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(200, 2)), rng.normal(size=(200, 700 if method == "permutation" else 40))
    one, many = (resample(mf.ols(X, Y, threads=count), X, Y, method=method) for count in (1, 3))
    for ours, theirs in zip(one, many, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(ValueError, match="not the rows"):
        resample(mf.ols(X, Y), X, Y[::-1], method=method)


@quiet
@pytest.mark.parametrize("method", ["permutation", *KINDS])
def test_degenerate_fits_have_no_pvalue(method):
    X, y = problem(0, 4, 12, 2)
    X[0, :, 0], y[1], y[2, 3:] = 1, 7, np.nan
    pvalue = resample(mf.ols(X, y), X, y, method=method)[0].reshape(4, -1)
    assert list(np.isnan(pvalue[:, min(1, pvalue.shape[1] - 1)])) == [True, True, True, False]


def test_the_greatest_statistic_holds_the_family_wise_level():
    rng, rejected = np.random.default_rng(0), 0
    for seed in range(300):
        X, Y = rng.normal(size=(10, 2)), rng.normal(size=(10, 30)) + rng.normal(size=(10, 1))
        rejected += (
            mf.ols(X, Y).permutation_test(X, Y, "x1", 99, seed=seed).pvalue_fwer.min() <= 0.1
        )
    assert 17 < rejected < 45


@pytest.mark.parametrize(
    ("kind", "cov"), [("pairs", "HC1"), ("residual", "classical"), ("wild", "HC2")]
)
def test_bootstrap_errors_near_their_limits(kind, cov):
    X, y = problem(1, 400, 2)
    found, expected = mf.ols(X, y).bootstrap(X, y, kind, 4000), mf.ols(X, y, cov=cov)
    close(found.stderr, expected.stderr, 0.05)
    close(np.diff(found.conf_int(0.93)), np.diff(expected.conf_int(0.93)), 0.08)
    assert list(found.tidy()) == ["term", "coef", "stderr", "pvalue", "lower", "upper"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_clustered_fit_draws_clusters(kind, tmp_path):
    rng, ids = np.random.default_rng(0), np.arange(1800) % 600
    x, y = rng.normal(size=(2, 600))[:, ids] + rng.normal(size=(2, 1800)) / 3
    fit, frame = (
        mf.ols(x, y, cov=mf.Cluster(ids)),
        pd.DataFrame({"x": x, "y": y, "firm": ids.astype(str)}),
    )
    fit.save(tmp_path / "fit.mf")
    found = mf.load(tmp_path / "fit.mf").bootstrap(x, y, kind, 1999)
    close(found.stderr, fit.stderr, 0.12)
    close(found.pvalue, fit.pvalue, 0, 0.05)
    close(
        mf.ols("y ~ x", frame, cov=mf.Cluster("firm"))
        .bootstrap(frame, kind=kind, draws=1999)
        .stderr,
        found.stderr,
    )


@pytest.mark.parametrize(
    "estimator",
    [
        mf.ols,
        lambda X, y: mf.glm(X, y, "negative_binomial", dispersion=0.3),
        lambda X, y: mf.robust(X, y, "huber", tuning=1.0),
        lambda X, y: mf.quantile(X, y, [0.3, 0.6]),
    ],
)
def test_pairs_match_a_plain_loop(estimator):
    X, y = problem(2, 50, 1)
    y, picks = abs(y), (uniforms(0, 0, 49, 50) * 50).astype(int)
    found = estimator(X, y).bootstrap(X, y, draws=49)
    close(found.stderr, estimator(X[picks], y[picks]).coef.std(axis=0, ddof=1), 1e-6)


def test_bad_calls():
    X, y = problem(0, 30, 1)
    fit, ids = mf.ols(X, y), np.arange(30) % 4
    for call, message in [
        (lambda: fit.bootstrap(X, y, "block"), "kind"),
        (lambda: fit.bootstrap(X, y, draws=0), "draws"),
        (lambda: fit.permutation_test(X, y, "x1", seed=-1), "seed"),
        (lambda: mf.ols(X, y, cov=mf.HAC(1)).bootstrap(X, y), "HAC"),
        (lambda: mf.ols(X, y, cov=mf.Cluster(ids)).bootstrap(X, y, "residual"), "one size"),
        (lambda: mf.ols(X, y, cov="HC1").permutation_test(X, y, "x1"), "wild"),
        (lambda: mf.ols(X, y, window=9).bootstrap(X, y), "windows"),
        (lambda: mf.robust(X, y).bootstrap(X, y, "wild"), "pairs"),
        (lambda: mf.ols(X, y, absorb=ids).bootstrap(X, y), "absorb="),
        (lambda: mf.ols(X, np.eye(30)).manova(X, np.eye(30), "x1"), "spare rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_manova_gives_rs_and_statsmodels_numbers():
    R = json.loads((ROOT / "tests/references/many.json").read_text())
    frame, Y = (
        pd.DataFrame({"x": np.array(R["x"])[:, 0], "arm": list("abcd") * 5}),
        np.array(R["Y"]),
    )
    found = mf.ols("~ x + arm", frame, y=Y).manova(frame, Y, "arm")
    for name, kept in ("pillai", 5), ("wilks", 5), ("hotelling", 1), ("roy", 4):
        close(getattr(found, name)[:kept], R["manova"][name][:kept], 1e-8)
    textbook = mf.ols("~ x + arm", frame, y=Y, tests="textbook").manova(frame, Y, "arm")
    close(textbook.roy, R["manova"]["roy"], 1e-8)
    frame[["p", "q", "r"]] = Y
    table = MANOVA.from_formula("p + q + r ~ x + arm", frame).mv_test()
    for term in "arm", "x":
        ours = mf.ols("p + q + r ~ x + arm", frame).manova(frame, term)
        close(ours.hotelling.pvalue, table[term]["stat"].iloc[2, -1], 1e-8)
    close(ours.tidy()["pvalue"], np.full(4, ours.wilks.pvalue))


@quiet
def test_manova_in_groups_uses_the_rows_with_every_response():
    rng = np.random.default_rng(0)
    X, Y, keys = rng.normal(size=(60, 2)), rng.normal(size=(60, 3)), np.arange(60) % 3
    Y[0, 1], Y[keys == 2, 2] = np.nan, Y[keys == 2, 0]
    found = mf.ols(X, Y, by=keys).manova(X, Y, "x1, x2", by=keys)
    close(
        found.roy.pvalue[0], mf.ols(X[3::3], Y[3::3]).manova(X[3::3], Y[3::3], "x1, x2").roy.pvalue
    )
    assert np.isnan(found.wilks.stat[2]) and list(found.keys) == [0, 1, 2]


@pytest.mark.parametrize(("rows", "responses", "tested"), [(9, 2, 2), (12, 5, 3), (300, 4, 6)])
def test_each_criterion_holds_its_level(rows, responses, tested):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(rows, tested)), rng.normal(size=(6000, rows, responses))
    found = mf.ols(X[None], Y).manova(X[None], Y, np.eye(tested + 1)[1:])
    assert stats.kstest(found.roy.pvalue, "uniform").pvalue > 0.01
    for criterion in found.pillai, found.wilks, found.hotelling:
        assert 0.02 < np.mean(criterion.pvalue < 0.05) < 0.07


def test_a_trace_is_never_rarer_than_a_root_of_its_size():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(7, 2))
    Y = 30 * X[:, :1] + rng.normal(size=(7, 2))
    found, textbook = (
        mf.ols(X, Y, tests=own).manova(X, Y, "x1, x2") for own in ("calibrated", "textbook")
    )
    assert textbook.hotelling.pvalue < 0.5 * found.hotelling.pvalue
    close(found.hotelling.pvalue, found.roy.pvalue, 0.02)


@pytest.mark.parametrize(("m", "n"), [(-0.5, -0.5), (0, 3), (4.5, 5000)])
def test_the_law_of_one_root_is_a_beta(m, n):
    ratios = stats.betaprime(m + 1, n + 1).isf([0.9, 0.05, 1e-3, 1e-5])
    ratios = np.append(ratios, [4 * ratios[-1]] * (n > 0))
    close(largest_root_tail(ratios, 1, m, n), stats.betaprime(m + 1, n + 1).sf(ratios), 1e-3)


def test_a_stack_in_any_order_and_unit():
    X, y = problem(0, 5, 14, 2)
    expected = mf.ols(X, y).permutation_test(X, y, "x1", 99).pvalue
    X, y = np.asfortranarray(X * 1e-90), np.asfortranarray(y * 1e180)
    close(mf.ols(X, y).permutation_test(X, y, "x1", 99).pvalue, expected)


@pytest.mark.parametrize("kind", ["pairs", "wild"])
def test_a_term_that_rests_on_one_row_has_no_bootstrap(kind):
    X, y = problem(0, 60, 2)
    X[:, 1] = np.arange(60) == 0
    fit = mf.ols(X, y)
    found = fit.bootstrap(X, y, kind, 99)
    assert list(np.isnan(found.stderr)) == list(np.isnan(found.pvalue)) == [False, False, True]
    close(fit.term("x1").bootstrap(X, y, kind, 99).conf_int(), found.conf_int()[1])


def test_clusters_may_be_the_combinations_of_two_columns():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame(rng.normal(size=(120, 2)), columns=["x", "y"])
    frame["stratum"] = np.arange(120) // 12
    frame["unit"] = pd.array([None, *np.arange(119) % 2], "Int8")
    frame["both"] = 2 * frame.stratum + frame.unit
    fit, expected = (mf.ols("y ~ x", frame, cov=mf.Cluster(k)) for k in ("stratum^unit", "both"))
    assert fit.nobs == 119
    close(fit.pvalue, expected.pvalue)
    close(fit.bootstrap(frame, kind="wild").stderr, expected.bootstrap(frame, kind="wild").stderr)
