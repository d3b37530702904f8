"""Scans of nearby pairs and of sparse matrices are parts of the whole dense scan."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse
from support import close, quiet, same_bits

import manyfit as mf
from manyfit._estimators.scan import collect, responses, tiles
from manyfit._estimators.scan.near import read_nearness
from manyfit._results.resampling.draws import uniforms

NAMES = "coef", "stderr", "pvalue", "status", "nobs"


def study(seed, rows=50, predictors=90, count=12):
    rng = np.random.default_rng(seed)
    G = rng.binomial(2, 0.2, (rows, predictors)).astype(float)
    C = rng.normal(size=(rows, 2))
    Y = 1.0 * rng.poisson(np.exp(0.3 * C[:, :1] + 0.5 * G[:, :count]))
    return G, Y, C, (rng.integers(0, 100, predictors), rng.integers(0, 130, count), 12)


def is_near(near):
    return np.abs(np.subtract.outer(near[0], near[1])) <= near[2]


def same(found, expected):
    for name in NAMES:
        close(getattr(found, name), getattr(expected, name), 1e-8, 1e-12)


def pairs_of(fit):
    return fit.keys["predictor"], fit.keys["response"]


MODELS = {
    "linear": {},
    "weights": {"weights": np.arange(600).reshape(50, 12) % 7},
    "sandwich": {"cov": "HC1", "absorb": np.arange(50) % 3},
    "poisson": {"family": "poisson", "offset": np.linspace(0, 1, 50)},
    "interaction": {"interaction": np.arange(50) % 2},
    "kinship": {"kinship": np.eye(50) + np.kron(np.eye(10), np.ones((5, 5)))},
    "filled": {"missing": "mean"},
}


@quiet
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("spare", [0, 1 << 22])
def test_nearby_pairs_and_their_hits(model, spare, monkeypatch):
    monkeypatch.setattr(collect, "_START_OF_PRODUCTS", spare)
    monkeypatch.setattr(collect, "_START_OF_FITS", spare)
    G, Y, C, near = study(0)
    G[:, 1] = 0
    G[2, ::5] = Y[3, 4] = np.nan
    everything = mf.scan(G, Y, C, **MODELS[model])
    found = mf.scan(G, Y, C, near=near, **MODELS[model])
    assert sorted(found.keys.tolist()) == list(zip(*np.nonzero(is_near(near)), strict=True))
    same(found, everything[pairs_of(found)])
    hits = mf.scan(G, Y, C, near=near, max_pvalue=0.1, **MODELS[model])
    passing = found[found.pvalue[:, -1] <= 0.1]
    assert hits.keys.tolist() == passing.keys.tolist()
    same(hits, passing)
    assert hits.n_tests == found.n_tests == is_near(near).sum()


@pytest.mark.parametrize("seed", range(8))
def test_tiles_cover_each_pair_once_with_little_waste(seed):
    rng = np.random.default_rng(seed)
    sides = [(rng.integers(0, 2, size), rng.normal(size=size).round(1)) for size in (300, 40)]
    sides[0][1][5] = sides[1][1][7] = np.nan
    distance = [0, 0.125, 1.05, np.inf][seed % 4]
    tiling = tiles.NearbyPairs(read_nearness((*sides, distance), (300, 40), (None, None)).windows())
    expected = is_near((sides[0][1], sides[1][1], distance)) & (sides[0][0][:, None] == sides[1][0])
    covered = np.zeros((300, 40), int)
    cells = 0
    for block in tiling.blocks(np.arange(40), 9, 0):
        for first in range(0, tiling.height(block), 17):
            predictors, wanted = tiling.tile(block, first, first + 17)
            covered[np.ix_(predictors, block)] += wanted
            cells += wanted.size
    np.testing.assert_array_equal(covered, expected)
    assert cells <= 1.5 * expected.sum()
    np.testing.assert_array_equal(tiling.places(*tiling.numbers()), np.arange(expected.sum()))


def test_chromosomes_names_and_lazy_predictors(convert):
    G, Y, C, (at_G, at_Y, distance) = study(1)
    on_G = np.resize(["1", "X", None], 90)
    on_Y = np.resize(["X", "1", "Y", None], 12)
    wanted = is_near((at_G, at_Y, distance)) & (on_G[:, None] == on_Y) & (on_Y != None)  # noqa: E711
    near = convert({"chrom": on_G, "pos": at_G}), (on_Y, at_Y), distance
    found = mf.scan(G, Y, C, near=near)
    assert sorted(found.keys.tolist()) == list(zip(*np.nonzero(wanted), strict=True))
    lazy = mf.scan(da.from_array(G, (-1, 25)), Y, C, near=near).compute()
    assert lazy.keys.tolist() == found.keys.tolist()
    same(lazy, found)

    genes = pd.DataFrame(Y).add_prefix("gene")
    table = pd.DataFrame({"chrom": on_Y, "tss": at_Y}, genes.columns).iloc[::-1]
    named = mf.scan(G, genes, C, near=(near[0], table, distance))
    assert named.keys["response"].tolist() == [f"gene{k}" for k in found.keys["response"]]
    same(named, found)


def test_one_response_and_no_pairs():
    G, Y, C, (at_G, at_Y, distance) = study(2)
    found = mf.scan(G, Y[:, 0], C, near=(at_G, 40, distance), draws=9)
    assert found.keys.tolist() == np.flatnonzero(abs(at_G - 40) <= distance).tolist()
    same(found, mf.scan(G, Y[:, 0], C)[found.keys])
    for options in {}, {"max_pvalue": 0.5}, {"draws": 9}, {"interaction": C[:, 0]}:
        assert len(mf.scan(G, Y, C, near=(at_G, at_Y + 1000, 1), **options).tidy()) == 0


def greatest_t_by_hand(G, y, C, weights, orders):
    """Freedman and Lane's draws, with least squares for each pair."""
    roots = np.sqrt(weights)
    null = np.column_stack([np.ones(len(y)), C]) * roots[:, None]
    residuals = y * roots - null @ np.linalg.lstsq(null, y * roots)[0]
    drawn = np.column_stack([y * roots, residuals[np.argsort(orders)].T])
    found = []
    for g in G.T:
        X = np.column_stack([null, (g - np.nanmean(g)) * roots])[~np.isnan(g)]
        Q = np.linalg.qr(X).Q
        along = Q.T @ drawn[~np.isnan(g)]
        left = np.sum((drawn[~np.isnan(g)] - Q @ along) ** 2, axis=0)
        found.append(along[-1] ** 2 / left * (len(X) - X.shape[1]))
    return np.array(found)[:, 0], np.max(found, axis=0)[1:]


@quiet
@pytest.mark.parametrize("gaps", [0, 0.002, 0.1])
def test_permutations_against_least_squares_of_each_draw(gaps):
    G, Y, C, near = study(3, count=4)
    rng = np.random.default_rng(0)
    G[rng.random(G.shape) < gaps] = np.nan
    G[:, ::9] = C[:, :1] + 1e-4 * G[:, ::9]  # too near a covariate for a product
    G[:, 10] = 1
    Y[:5, 1] = np.nan
    weights = rng.uniform(0.5, 2, 50)
    found = mf.scan(G, Y, C, near=near, weights=weights, draws=299, seed=5)
    i, j = pairs_of(found)
    assert np.isnan(found.pvalue_fwer[i == 10]).all()
    for response in np.unique(j):
        own = (j == response) & (i != 10)
        rows = ~np.isnan(Y[:, response])
        orders = np.argsort(uniforms(5, 0, 299, rows.sum()))
        data = G[rows][:, i[own]], Y[rows, response], C[rows], weights[rows]
        observed, greatest = greatest_t_by_hand(*data, orders)
        close(found.pvalue_fwer[own], (1 + np.sum(greatest >= observed[:, None], axis=1)) / 300)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_draws_are_those_of_permutation_test(intercept):
    G, Y, C, _ = study(4, predictors=20, count=5)
    options = {"intercept": intercept, "draws": 99}
    found = mf.scan(G, Y, C, threads=1, **options)
    same_bits(found, mf.scan(G, Y, C, threads=3, **options), ["pvalue_fwer"])
    hits = mf.scan(G, Y, C, max_pvalue=0.05, **options)
    close(hits.pvalue_fwer, found.pvalue_fwer[pairs_of(hits)])
    X = np.stack([np.column_stack([C, g]) for g in G.T])
    stack = mf.ols(X, Y[:, 2], intercept=intercept)
    close(found.pvalue_fwer[:, 2], stack.permutation_test(X, Y[:, 2], "x3", 99).pvalue_fwer)
    assert not hasattr(mf.scan(G, Y, C), "pvalue_fwer")


def test_a_family_holds_its_level_with_many_covariates(long):
    if not long:
        pytest.skip("it needs --long")
    rng = np.random.default_rng(0)
    G = rng.binomial(1, 0.3, (40, 30)) + rng.binomial(1, 0.3, (40, 1))
    C = rng.normal(size=(40, 15))
    Y = rng.exponential(size=(40, 2000)) + C[:, :1]
    least = mf.scan(G, Y, C, draws=39).pvalue_fwer.min(axis=0)
    assert 0.035 < np.mean(least <= 0.05) < 0.07


@quiet
@pytest.mark.parametrize("model", MODELS)
def test_sparse_predictors_and_responses(model, monkeypatch):
    monkeypatch.setattr(responses, "_DENSE_CELLS", 1)
    G, Y, C, near = study(5, predictors=30)
    G[2, ::5] = Y[3, 4] = np.nan
    covariates = "~ a + b", pd.DataFrame(C, columns=["a", "b"])
    for form, more in (sparse.csr_array, {"near": near}), (sparse.csc_matrix, {}):
        options = MODELS[model] | more
        found = mf.scan(form(G), form(Y), covariates, **options)
        same(found, mf.scan(G, Y, covariates, **options))


def test_sparse_hits_join_with_dense_ones():
    G, Y, C, _ = study(6)
    options = {"max_pvalue": 0.01, "draws": 19}
    dense = mf.scan(G, Y, C, **options)
    found = mf.scan(sparse.coo_array(G), sparse.csr_array(Y), C, **options)
    assert mf.concat([dense, found]).keys.tolist() == 2 * dense.keys.tolist()
    close(found.pvalue_fwer, dense.pvalue_fwer)


def test_hits_count_all_their_tests_wherever_they_are_joined():
    G, Y, _, near = study(6)
    parts = [mf.scan(G, Y, near=near), mf.scan(G + 1, Y, near=near, max_pvalue=0.05)]
    assert mf.concat(parts).n_tests == mf.concat(parts[::-1]).n_tests == 2 * len(parts[0])


def test_sparse_predictors_are_never_dense_whole():
    G = sparse.random_array((5000, 6000), density=0.005, format="csr", rng=0)
    y = np.arange(5000.0)
    mf.scan(G[:, :20], y)
    tracemalloc.start()
    mf.scan(G, y, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32e6


def test_bad_calls():
    G, Y, C, (at_G, at_Y, distance) = study(7)
    on_G = np.full(90, "chr1"), at_G
    genes = pd.DataFrame(Y).add_prefix("gene")
    for options, message in [
        ({"near": (at_G, at_Y)}, "near must be"),
        ({"near": (at_Y, at_G, 1)}, "each of the 90 columns"),
        ({"near": (at_G, at_Y, -1)}, "distance is -1"),
        ({"near": (at_G, at_Y, np.nan)}, "distance is nan"),
        ({"near": (at_G, at_Y + np.inf, 1)}, "infinite position"),
        ({"near": (at_G, at_Y.astype(str), 1)}, "holds text"),
        ({"near": (on_G, at_Y, 1)}, "for only one"),
        ({"near": (on_G, (np.full(12, "1"), at_Y), 1)}, "share no chromosome.*'chr1'.*'1'"),
        ({"near": (at_G, pd.Series(at_Y, list("abcdefghijkl")), 1)}, "lacks the column 'gene0'"),
        ({"draws": 1}, "draws"),
        ({"seed": 1}, "pass draws="),
        ({"draws": 99, "family": "poisson"}, "draws= permutes"),
        ({"draws": 99, "cov": "HC3"}, "draws= permutes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mf.scan(G, genes, C, **options)
    with pytest.raises(ValueError, match="compute G first"):
        mf.scan(da.from_array(G), Y, draws=99)
    with pytest.raises(ValueError, match=r"y has shape \(12, 50\)"):
        mf.scan(G, sparse.csr_array(Y.T))
    with pytest.raises(MemoryError, match="max_pvalue"):
        many = np.zeros(300_000)
        mf.scan(*[np.broadcast_to(1.0, (3, len(many)))] * 2, near=(many, many, distance))


def test_a_frame_of_positions_is_read_by_its_names(convert):
    G, Y, _, _ = study(8, predictors=3, count=3)
    for position, chromosome in ("pos", "chrom"), ("BP", "group"), ("where", "#CHROM"):
        side = convert({position: np.array([10, 20, 30]), chromosome: np.array([1, 1, 2])})
        found = mf.scan(G, Y, near=(side, ([1, 2, 2], [20, 20, 30]), 5))
        assert found.keys.tolist() == [(1, 0), (2, 2)]
    side = convert({"start": np.arange(3), "end": np.arange(3)})
    with pytest.raises(ValueError, match="which is the chromosome"):
        mf.scan(G, Y, near=(side, side, 5))


def test_no_chromosome_is_lost_to_its_spelling():
    G, Y, _, _ = study(8, predictors=3, count=3)

    def scan(predictors, chromosomes):
        return mf.scan(predictors, Y, near=((["1", "2", "X"], [0] * 3), (chromosomes, [0] * 3), 5))

    for other in "23", "chrX", "x":
        with pytest.raises(ValueError, match=f"'X' only for G, and '{other}' only for y"):
            scan(G, ["1", "2", other])
    with pytest.raises(TypeError, match="'1' for G, the predictors, and 1 for y, the responses"):
        scan(G, [1, 2, 23])
    for predictors in G, da.from_array(G):
        with pytest.warns(mf.FitWarning, match=r"\['X'\] only for G, and \['Z'\] only for y"):
            scan(predictors, ["1", "2", "Z"])
    assert len(scan(G, ["1", "2", "2"])) == 3


def test_positions_follow_their_labels_in_any_container():
    G, Y, _, _ = study(9, predictors=6, count=2)
    cube = xr.DataArray(G, {"id": np.arange(50), "snp": list("abcdef")})
    genes = xr.DataArray(Y, {"id": np.arange(50), "gene": ["g", "h"]})
    at_G = pd.Series(np.arange(6), list("abcdef")).iloc[::-1]
    at_Y = pd.Series({"h": 99, "g": 1})
    for given in at_G, at_G.set_axis(pd.CategoricalIndex(at_G.index)), xr.DataArray(at_G):
        found = mf.scan(cube, genes.chunk(), near=(given, at_Y, 0), dim="id")
        assert found.keys.tolist() == [("b", "g")]
    lazy = mf.scan(cube.chunk(snp=4), genes, near=(at_G, at_Y, 0), dim="id").compute()
    assert lazy.keys.tolist() == [(1, "g")]

    numbered = pd.DataFrame(Y, columns=[7157, 672])
    with pytest.raises(ValueError, match="numbers in another order"):
        mf.scan(G, numbered, near=(range(6), pd.Series({672: 99, 7157: 1}), 0))
    filtered = pd.Series({40: 1, 3: 99})
    assert mf.scan(G, numbered, near=(range(6), filtered, 0)).keys.tolist() == [(1, "7157")]


def test_lazy_and_sparse_input_is_checked_as_dense_input_is():
    G, Y, C, _ = study(9, predictors=6, count=2)
    cube = xr.DataArray(G, {"id": np.arange(50)}, ("id", "snp"))
    for predictors, y in (cube.chunk(snp=4), cube[::-1, 0]), (cube, cube[::-1, 0].chunk()):
        with pytest.raises(ValueError, match="index of G differs"):
            mf.scan(predictors, y, dim="id")
    with pytest.raises(ValueError, match="index of weights differs"):
        mf.scan(G, sparse.csr_array(Y), pd.DataFrame(C), weights=pd.DataFrame(Y).iloc[::-1])
    G[2, 5] = np.nan
    with pytest.raises(ValueError, match="row 2 of column 5"):
        mf.scan(da.from_array(G, (-1, 4)), Y, missing="raise").compute()


@pytest.mark.parametrize("max_pvalue", [None, 0.5])
def test_joined_scans_keep_a_family_wise_p_value_only_if_its_family_is_whole(max_pvalue, tmp_path):
    G, Y, _, _ = study(9, predictors=6, count=4)
    options = {"draws": 19, "max_pvalue": max_pvalue}
    by_responses = [mf.scan(G, Y[:, k : k + 2], **options) for k in (0, 2)]
    joined = mf.concat(by_responses, axis=-1)
    close(joined.pvalue_fwer, np.hstack([own.pvalue_fwer for own in by_responses]))
    joined = mf.concat([mf.scan(G[:, k : k + 3], Y, **options) for k in (0, 3)])
    joined.save(tmp_path / "joined.mf")
    for fit in joined, joined[:2], mf.load(tmp_path / "joined.mf"):
        assert not hasattr(fit, "pvalue_fwer")
        assert "pvalue_fwer" not in fit.glance()
