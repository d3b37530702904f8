"""Each result of a scan is that of the whole regression of its pair."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from support import close, quiet, reference, same_bits

import manyfit as mf

NAMES = "coef", "stderr", "pvalue", "df_terms"


def study(seed, rows=60, predictors=75, responses=5):
    rng = np.random.default_rng(seed)
    G, C = rng.binomial(2, 0.3, (rows, predictors)), rng.normal(size=(rows, 3)) + 5
    return G, C, rng.normal(size=(rows, responses)) + C[:, :1] + 0.8 * G[:, 3:4]


def whole_fits(G, C, y, estimator=mf.ols, **options):
    designs = np.dstack([np.broadcast_to(C, (G.shape[1], *C.shape)), G.T[..., None]])
    for name in options.keys() & {"weights"}:
        options[name] = options[name][None]
    return estimator(designs, y[None], **options)


def same_as_whole(found, whole, rtol=1e-8):
    assert found.shape == whole.shape
    for name in NAMES:
        close(getattr(found, name)[..., 0], getattr(whole, name)[..., -1], rtol, 1e-11)
    for name in "nobs", "df_resid", "status":
        np.testing.assert_array_equal(getattr(found, name), getattr(whole, name), name)
    close(found.conf_int(0.9)[..., 0, :], whole.conf_int(0.9)[..., -1, :], rtol, 1e-10)


def test_against_statsmodels_with_gaps_on_every_side():
    (G, C, Y), rng = study(0, predictors=12, responses=3), np.random.default_rng(0)
    G, weights = np.where(rng.random(G.shape) < 0.01, np.nan, G), rng.uniform(0.5, 2, 60)
    Y[:4, 1] = C[7, 0] = np.nan
    weights[9] = 0
    found = mf.scan(G, Y, C, weights=weights)
    assert (found.shape, found.terms, found.n_tests) == ((12, 3), ("x",), 36)
    for i, j in np.ndindex(found.shape):
        expected, ours = reference(np.c_[C, G[:, i]], Y[:, j], weights), found[i, j]
        close(ours.coef, expected.params[-1:])
        close(ours.pvalue, expected.pvalues[-1:])
        close([ours.sigma, ours.df_resid], [expected.scale**0.5, expected.df_resid])
        close(ours.test("x = 0.1").stat, (expected.params[-1] - 0.1) / expected.bse[-1])


@quiet
@pytest.mark.parametrize("predictors", [1, 7, 9, 75, 4200])
@pytest.mark.parametrize("intercept", [True, False])
def test_any_number_of_predictors(predictors, intercept):
    G, C, Y = study(1, 45, max(predictors, 4))
    G = G[:, :predictors]
    for own, y in (C, Y), (C, Y[:, 0]), (C[:, :1], Y), (C[:, :0], Y[:, 0]):
        same_as_whole(
            mf.scan(G, y, own, intercept=intercept), whole_fits(G, own, y, intercept=intercept)
        )


@quiet
def test_hard_predictors_and_responses():
    G, C, Y = study(2, responses=300)
    G = G.astype(float)
    G[:, 0], G[:, 1], G[:, 2], G[0, 4] = 2, np.nan, C @ [1, 2, 3], np.inf
    G[:, 5], G[:, 6], G[:, 7] = G[:, 5] + 1e9, G[:, 6] * 1e-150, C[:, 0] + 1e-7 * G[:, 7]
    Y[:, 0], Y[:, 1], Y[:, 2], Y[:, 3] = 3 * G[:, 9] + C[:, 1], 4, np.nan, Y[:, 3] * 1e200
    Y[0, 4], Y[5:, 5], Y[:, 6] = np.inf, np.nan, Y[:, 6] + 1e12
    found = mf.scan(G, Y, C)
    whole = whole_fits(G, C, Y)
    np.testing.assert_array_equal(found.status, whole.status)
    close(found.pvalue[..., 0], whole.pvalue[..., -1], 1e-6)
    close(found.coef[:, 3:, 0], whole.coef[:, 3:, -1], 1e-6)
    assert list(found.status[:5, 9]) == [4, 1, 4, 0, 2]


@quiet
@pytest.mark.parametrize("cov", ["classical", "HC3", mf.Cluster(np.arange(60) % 12, kind="CR2")])
@pytest.mark.parametrize("absorb", [None, np.arange(60) % 4])
def test_covariances_and_effects(cov, absorb):
    G, C, Y = study(3, predictors=20)
    same_as_whole(
        mf.scan(G, Y, C, cov=cov, absorb=absorb), whole_fits(G, C, Y, cov=cov, absorb=absorb)
    )


@quiet
@pytest.mark.parametrize(
    "options",
    [
        {"family": "binomial"},
        {"family": "binomial", "firth": True},
        {"family": "poisson", "offset": np.arange(60) / 60},
    ],
)
def test_families(options):
    G, C, Y = study(4, responses=2)
    cases = Y > np.median(Y)
    G[:, 0], G[:, 1] = cases[:, 0], 1
    found = mf.scan(G, cases, C, **options)
    same_as_whole(found, whole_fits(G, C, cases, mf.glm, **options))
    assert bool(found.status[0, 0] & mf.Status.SEPARATED) == ("firth" not in options)


def test_a_redundant_covariate_spoils_nothing():
    G, C, Y = study(5)
    found, expected = mf.scan(G, Y, np.c_[np.ones(60), C, C[:, 0]]), mf.scan(G, Y, C)
    close(found.pvalue, expected.pvalue)
    assert not found.status.any()


@quiet
def test_missing():
    G, C, Y = study(6)
    masked = np.ma.array(G.astype(np.int8), mask=np.random.default_rng(0).random(G.shape) < 0.05)
    masked[:, 1] = np.ma.masked
    filled = masked.astype(float).filled(np.nan)
    close(mf.scan(masked, Y, C).pvalue, mf.scan(filled, Y, C).pvalue)
    filled = np.where(masked.mask, masked.mean(axis=0).filled(np.nan), filled)
    close(mf.scan(masked, Y, C, missing="mean").pvalue, mf.scan(filled, Y, C).pvalue)
    with pytest.raises(ValueError, match="G has a missing value"):
        mf.scan(masked, Y, C, missing="raise")


def test_any_dtype_order_and_threads_give_the_same_bits(tmp_path):
    G, C, Y = study(7, predictors=9000)
    np.save(tmp_path / "G.npy", G.astype(np.int8))
    expected = mf.scan(G.astype(float), Y, C, threads=1)
    for given in G, G.astype(np.float32, order="F"), np.load(tmp_path / "G.npy", mmap_mode="r"):
        same_bits(mf.scan(given, Y, C, threads=3), expected, NAMES)
    same_bits(mf.scan(G[:, 5], Y, C)[0], expected[5], NAMES)


@quiet
@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}])
@pytest.mark.parametrize("limit", [0, 1e-3, 0.3, 1])
def test_hits(limit, options, tmp_path):
    G, C, Y = study(8, predictors=300, responses=7)
    G = G.astype(float)
    G[0, 3], G[:, 4], Y[:3, 2], Y[:, 6] = np.nan, 1, np.nan, G[:, 9]
    whole, hits = mf.scan(G, Y, C, **options), mf.scan(G, Y, C, max_pvalue=limit, **options)
    i, j = np.nonzero(whole.pvalue[..., 0] <= limit)
    assert (hits.shape, hits.n_tests) == (i.shape, 2100)
    assert hits.keys.tolist() == list(zip(i, j, strict=True))
    hits.save(tmp_path / "hits.mf")
    for fit in hits, mf.load(tmp_path / "hits.mf"):
        close(fit.pvalue, whole.pvalue[i, j])
        close(fit.top(1)["fdr"], np.minimum(fit.pvalue.min() * 2100, 1), 0.5)


@pytest.mark.parametrize("library", [pd, pl])
def test_names(library):
    G, C, Y = study(9)
    snps = library.DataFrame({f"rs{k}": own for k, own in enumerate(G.T)})
    genes = library.DataFrame(dict(zip("abcde", Y.T, strict=True)))
    samples = library.DataFrame({"age": C[:, 0], "site": np.array(["x", "y", "z"] * 20)})
    found = mf.scan(snps, genes, ("~ age + site", samples))
    dummies = np.c_[C[:, 0], np.arange(60) % 3 == 1, np.arange(60) % 3 == 2]
    close(found.pvalue, mf.scan(G, Y, dummies).pvalue)
    close(mf.scan(snps, genes, ("~ age | site", samples)).pvalue, found.pvalue)
    assert found.group("rs3").group("c").coef == found.coef[3, 2]
    assert list(found.top(1)["predictor"]) == ["rs3"]
    hits = mf.scan(snps, genes, ("~ age + site", samples), max_pvalue=found.pvalue[3, 0, 0])
    assert ("rs3", "a") in hits.keys.tolist()
    assert isinstance(hits.tidy(), library.DataFrame)
    assert "rs3" in hits.summary() + found[3:5, 0].summary()
    assert found.to_xarray()["pvalue"].dims == ("predictor", "response", "term")


@pytest.mark.parametrize("limit", [None, 0.05, 0])
def test_dask(limit):
    G, C, Y = study(10)
    lazy, expected = (mf.scan(g, Y, C, max_pvalue=limit) for g in (da.from_array(G, (60, 20)), G))
    found = lazy.compute()
    same_bits(found, expected, NAMES)
    assert found.n_tests == 375
    pd.testing.assert_frame_equal(
        lazy.tidy().compute().reset_index(drop=True), expected.tidy(), check_dtype=False
    )


def test_hits_need_no_memory_for_the_rest():
    G, C, Y = study(11, 40, 40_000, 250)
    G = G.astype(np.int8)
    mf.scan(G[:, :9], Y, C, max_pvalue=1e-6)
    tracemalloc.start()
    hits = mf.scan(G, Y, C, max_pvalue=1e-6, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * hits.n_tests


def test_one_warning_names_the_predictor():
    G, C, Y = study(12)
    G[:, 7] = 0
    for limit in None, 0.01:
        with pytest.warns(mf.FitWarning, match="ALIASED.*predictor=7") as caught:
            mf.scan(G, Y, C, max_pvalue=limit)
        assert len(caught) == 1


@quiet
def test_empty_and_bad_calls():
    G, C, Y = study(13)
    assert mf.scan(G[:, :0], Y, C).pvalue.shape == (0, 5, 1)
    assert mf.scan(G, Y[:, :0], C, max_pvalue=0.1).shape == (0,)
    assert (mf.scan(G[:0], Y[:0], C[:0]).status == mf.Status.TOO_FEW_ROWS).all()
    with pytest.raises(MemoryError, match="max_pvalue"):
        mf.scan(np.broadcast_to(G[:, :1], (60, 10**8)), np.broadcast_to(Y[:, :1], (60, 10**5)))
    for arguments, options, message in [
        ((G.T, Y), {}, "column of G"),
        ((G, Y, C[:9]), {}, "rows"),
        ((G, Y), {"max_pvalue": 2}, "probability"),
        ((G, Y), {"missing": "zero"}, "mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.scan(*arguments, **options)


def test_xarray_and_copies():
    G, C, Y = study(14)
    cube = xr.DataArray(G.T, {"snp": [f"rs{k}" for k in range(75)], "id": np.arange(60)})
    y, covariates = xr.DataArray(Y, dims=["id", "gene"]), xr.Dataset({"age": ("id", C[:, 0])})
    found = mf.scan(cube, y, covariates, dim="id")
    close(found.group("rs3").group(2).pvalue, mf.scan(G, Y, C[:, 0]).pvalue[3, 2])
    close(mf.scan(cube.chunk(snp=30), y, covariates, dim="id").compute().pvalue, found.pvalue)
    G, copies = np.where(np.eye(60, 75), np.nan, G), np.arange(60) % 3
    expected = mf.scan(G.repeat(copies, 0), Y.repeat(copies, 0), missing="mean")
    close(mf.scan(G, Y, freq_weights=copies, missing="mean").pvalue, expected.pvalue, 1e-7)


def test_joined_hits_are_numbered_as_the_whole_scans():
    rng = np.random.default_rng(0)
    G, Y = rng.normal(size=(40, 30)), rng.normal(size=(40, 6))

    def hits(predictors, responses):
        return mf.scan(G[:, predictors], Y[:, responses], max_pvalue=0.3)

    def pairs(fit):
        table = fit.tidy()
        return sorted(
            zip(table["predictor"], table["response"], fit.coef[:, 0].round(9), strict=True)
        )

    whole = hits(slice(None), slice(None))
    rows = [
        mf.concat([hits(own, slice(2)), hits(own, slice(2, None))])
        for own in (slice(10), slice(10, 20), slice(20, None))
    ]
    joined = mf.concat([rows[0], mf.concat(rows[1:])])
    assert pairs(joined) == pairs(whole) and joined.n_tests == whole.n_tests
    assert pairs(mf.concat([whole[:5], whole[5:]])) == pairs(whole)


@pytest.mark.filterwarnings("ignore::manyfit.FitWarning")
@pytest.mark.parametrize("kinship", [None, np.eye(30) + 1])
def test_a_slope_beyond_a_float_gets_a_status(kinship):
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    fit = mf.scan(np.column_stack([x * 1e-320, x]), y, kinship=kinship)
    assert fit.status.tolist() == [mf.Status.INVALID_DATA, 0] and np.isnan(fit.coef[0]).all()


@pytest.mark.parametrize("options", [{"max_pvalue": True}, {"dim": "sample"}])
def test_an_option_that_would_be_ignored_or_misread_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mf.scan(np.eye(6), np.arange(6.0), **options)


@pytest.mark.parametrize("method", ["bh", "by", "holm", "bonferroni"])
def test_hits_are_adjusted_for_all_the_tests(method):
    G, C, Y = study(8, predictors=300, responses=7)
    hits = mf.scan(G, Y, C, max_pvalue=0.01)
    padded = np.pad(hits.pvalue[:, 0], (0, 2100 - len(hits)), constant_values=1)
    expected = mf.adjust_pvalues(padded, method)[: len(hits)]
    for result in hits, hits.term(), hits.test("x = 0"):
        close(np.ravel(mf.adjust_pvalues(result, method)), expected)
    close(mf.adjust_pvalues(hits.tidy(), method, tests=2100), expected)
    label = mf.plot.volcano(hits, method=method).get_legend_handles_labels()[1][0]
    assert label.startswith(f"{np.sum(expected <= 0.05)} of 2,100")


def test_hits_refuse_what_needs_the_other_tests():
    G, C, Y = study(8)
    hits = mf.scan(G, Y, C, max_pvalue=0.05)
    with pytest.raises(ValueError, match="kept for their small p-values"):
        hits.shrink()
    with pytest.raises(ValueError, match="hits among 375 tests"):
        mf.adjust_pvalues(hits, within="response")
    with pytest.raises(ValueError, match="tests is 2, and a family has"):
        mf.adjust_pvalues(hits, tests=2)
