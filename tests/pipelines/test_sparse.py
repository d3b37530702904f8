"""Sparse responses give the dense call's result, a block at a time."""

import inspect
import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from examples import EXAMPLES
from scipy import sparse
from support import close, quiet, same_bits

import manyfit as mf
from manyfit._inputs.containers.sparse import SparseColumns
from manyfit._pipelines import sparse as pipeline
from manyfit._spec import SPECS

NAMES = "coef", "stderr", "pvalue", "status", "nobs"
OF_SERIES = "autoregression", "unit_root", "var", "cointegration"
MANY = [
    spec
    for spec in SPECS.values()
    if "by" not in spec.without and not spec.joint
    if spec.name not in (*OF_SERIES, "specifications")  # which takes only a formula and a frame
]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(pipeline, "_MOST_FITS", 1)


def cells(seed, rows=90, genes=40):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"arm": rng.choice(["a", "b"], rows), "donor": rng.integers(0, 6, rows)})
    frame["depth"] = rng.normal(0, 0.3, rows)
    frame["kind"] = rng.choice(["T", "B"], rows)
    return frame, rng.poisson(rng.gamma(2, 0.4, (rows, genes))).astype(np.float32)


def shuffled(matrix):
    coo = matrix.tocoo()
    order = np.random.default_rng(0).permutation(coo.nnz)
    return sparse.coo_array((coo.data[order], (coo.row[order], coo.col[order])), coo.shape)


def with_long_indices(dense):
    matrix = sparse.csr_array(dense)
    matrix.indices = matrix.indices.astype(np.int64)
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


def in_halves(dense):
    coo = sparse.coo_array(dense)
    values = np.column_stack([coo.data - 1, np.ones_like(coo.data)]).ravel()
    return sparse.coo_array((values, (coo.row.repeat(2), coo.col.repeat(2))), dense.shape)


FORMS = {
    "csr array": sparse.csr_array,
    "csr matrix": sparse.csr_matrix,
    "csc": sparse.csc_matrix,
    "genes by cells": lambda dense: sparse.csr_array(dense.T).T,
    "coo by rows": sparse.coo_matrix,
    "coo by columns": lambda dense: sparse.coo_array(dense.T).T,
    "coo in no order": lambda dense: shuffled(sparse.csr_array(dense)),
    "repeated entries": in_halves,
    "unsorted csr": lambda dense: sparse.csr_array(dense[:, ::-1])[:, np.arange(40)[::-1]],
    "long indices": with_long_indices,
    "lil": sparse.lil_array,
}


def stored(matrix):
    names = [name for name in ("data", "indices", "indptr", "coords") if hasattr(matrix, name)]
    return [np.array(getattr(matrix, name)).tolist() for name in names]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.uint8])
def test_any_columns_of_any_form_and_the_input_stays(form, dtype):
    dense = cells(0)[1].astype(dtype)
    dense[[0, 7, -1]] = dense[:, [0, -1]] = 0
    matrix = FORMS[form](dense)
    before = stored(matrix)
    reader = SparseColumns(matrix, "y")
    for chosen in slice(16), slice(16, 99), slice(3, 5), np.array([39, 2, 17]), slice(0):
        np.testing.assert_array_equal(reader.read(chosen), dense[:, chosen], strict=True)
    assert stored(matrix) == before


@pytest.mark.parametrize("name", OF_SERIES)
def test_sparse_series_are_refused(name):
    with pytest.raises(TypeError, match=r"sparse.*toarray"):
        getattr(mf, name)(sparse.csr_array(np.eye(40)))


@quiet
@pytest.mark.parametrize("spec", MANY, ids=lambda spec: spec.name)
def test_every_estimator(spec, monkeypatch):
    monkeypatch.setattr(pipeline, "_MOST_FITS", 1)
    monkeypatch.setattr(pipeline, "_FEWEST_FITS", 2)
    rng = np.random.default_rng(0)
    example = EXAMPLES[spec.name]
    x = rng.normal(size=48)
    Y = 1.0 * rng.poisson(np.exp(2.5 + 0.4 * x), (3, 48))
    Y[1, 5] = np.nan
    Y[2, 6] = 0
    own = {
        name: value(x, Y).T if name in spec.row_arguments() else value
        for name, value in example.keywords.items()
    }
    function = getattr(mf, spec.name)
    name = "x" if "x" in inspect.signature(function).parameters else "X"
    own[name] = example.x(x) if spec.vector else example.x(x)[:, None]
    dense = function(y=example.y(Y).T, **own)
    found = function(y=sparse.csr_array(example.y(Y).T), **own)
    assert (type(found), found.terms, found.shape) == (type(dense), dense.terms, dense.shape)
    pd.testing.assert_frame_equal(found.glance(), dense.glance(), rtol=1e-9)
    pd.testing.assert_frame_equal(found.tidy(), dense.tidy(), rtol=1e-9)


@quiet
@pytest.mark.parametrize(
    ("estimator", "formula", "options"),
    [
        (mf.ols, "~ arm + offset(depth)", {"cov": mf.Cluster("donor")}),
        (mf.ols, "~ scale(depth) + arm", {"by": "kind", "weights": "depth ** 2"}),
        (mf.ols, "~ arm | donor", {}),
        (mf.ols, "~ depth", {"window": 80}),
        (mf.glm, "~ arm + offset(depth)", {"family": "negative_binomial"}),
        (mf.glm, "~ arm", {"family": "poisson", "offset": "depth", "threads": 1}),
        (mf.mixed, "~ arm + (1 | donor)", {}),
        (mf.quantile, "~ depth", {"q": [0.5, 0.8]}),
    ],
)
def test_beside_a_formula(estimator, formula, options, small_blocks, tmp_path):
    frame, Y = cells(1)
    frame.loc[3, "depth"] = np.nan
    dense = estimator(formula, frame, y=Y, **options)
    estimator(formula, frame, y=sparse.csr_matrix(Y), **options).save(tmp_path / "fit.mf")
    found = mf.load(tmp_path / "fit.mf")
    same_bits(found, dense, NAMES)
    pd.testing.assert_frame_equal(found.tidy(), dense.tidy())
    close(found.predict(frame), dense.predict(frame))


def test_arguments_of_each_response_are_cut_with_it(small_blocks):
    frame, Y = cells(2)
    x = frame["depth"].to_numpy()
    trials = Y + (np.random.default_rng(0).random(Y.shape) < 0.5)
    shares = Y / np.maximum(trials, 1)
    found = mf.glm(x, sparse.csr_array(shares), "binomial", weights=sparse.csc_array(trials))
    same_bits(found, mf.glm(x, shares, "binomial", weights=trials), NAMES)
    for alpha in np.linspace(1, 9, 40), np.linspace(1, 9, 16), [1, 5]:
        same_bits(mf.ridge(x, sparse.csr_array(Y), alpha), mf.ridge(x, Y, alpha), ["coef", "alpha"])
    with pytest.raises(ValueError, match=r"offset has shape \(90, 16\)"):
        mf.glm(x, sparse.csr_array(Y), "poisson", offset=Y[:, :16])


@quiet
def test_moderated_dispersions_keep_their_degrees_of_freedom(small_blocks):
    frame, Y = cells(3, 12)

    def fit(y, **options):
        return mf.glm("~ arm", frame, "negative_binomial", y=y, **options)

    first = fit(sparse.csr_array(Y)).moderate()
    same_bits(first, fit(Y).moderate(), NAMES)
    again = fit(sparse.csr_array(Y), dispersion=first.dispersion)
    same_bits(again, fit(Y, dispersion=first.dispersion), NAMES)
    assert np.isfinite(again.df_terms).any()


def test_a_stack_and_one_fit(small_blocks):
    Y = cells(4)[1]
    X = np.random.default_rng(0).normal(size=(40, 90, 2))
    for design in X, X[:1]:
        same_bits(mf.ols(design, sparse.csr_array(Y.T)), mf.ols(design, Y.T), NAMES)
    same_bits(mf.ols(X[0], sparse.coo_array(Y[:, 0])), mf.ols(X[0], Y[:, 0]), NAMES)
    assert mf.ols(X[0], sparse.csr_array(Y[:, :0])).shape == (0,)
    blocks = da.from_array(Y, (-1, 20)).map_blocks(sparse.csr_array)
    same_bits(mf.ols(X[0], blocks, cov="HC1").compute(), mf.ols(X[0], Y, cov="HC1"), NAMES)


def test_one_warning_as_from_the_dense_call(small_blocks):
    frame, Y = cells(5)
    Y[:, [3, 20, 21, 39]] = 0
    Y[4, 33] = -1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for y in Y, sparse.csr_array(Y):
            mf.glm("~ arm", frame, "poisson", y=y)
    dense, found = caught
    assert (str(found.message), found.filename) == (str(dense.message), __file__)


def test_it_is_never_dense_whole():
    Y = sparse.random_array((5000, 4000), density=0.005, format="csr", rng=0)
    x = np.arange(5000.0)
    mf.ols(x, Y[:, :20])
    tracemalloc.start()
    mf.ols(x, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32e6 < 8 * 5000 * 4000 / 4


def test_refusals():
    frame, dense = cells(6)
    Y = sparse.csr_array(dense)
    x = frame["depth"].to_numpy()
    fit = mf.ols("~ arm", frame, y=Y)
    for method in fit.residuals, fit.diagnostics, fit.score, fit.bootstrap:
        with pytest.raises(TypeError, match=r"y\[:, :100\].toarray"):
            method(frame, Y)
    close(fit[:5].residuals(frame, Y[:, :5].toarray()), dense[:, :5] - fit[:5].predict(frame))
    for call, message in [
        (lambda: fit.permutation_test(frame, Y, "arm"), "toarray"),
        (lambda: mf.cross_validate(mf.ols, x, Y), "toarray"),
        (lambda: mf.ols(Y, x), "X is a sparse matrix"),
        (lambda: mf.ols("depth ~ arm", Y), "beside a formula with none"),
        (lambda: mf.ols(da.from_array(x), Y), "in memory"),
        (lambda: mf.ols(x, Y.T), r"y has 40 rows but X has 90.*y\.T"),
        (lambda: mf.ols("~ arm", frame, y=Y.T), r"y has 40 rows but X has 90.*y\.T"),
        (lambda: mf.ols(x, Y * 1j), "complex"),
        (lambda: mf.ordered(x, Y), "pass levels="),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
