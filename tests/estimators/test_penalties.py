"""Penalties, constraints and selection: against scikit-learn, SciPy, their conditions and brute
force.
"""

import _thread
import itertools
import signal
import threading
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from sklearn import linear_model as sk
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from support import close, quiet, some_weights, with_ones

import manyfit as mf

pytestmark = quiet
EXACT = {"tol": 1e-13, "max_iter": 10**6}
SHAPES = [(60, 7), (15, 40)]


def sparse(seed, *shape):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape) + rng.normal(size=(*shape[:-1], 1))
    y = 2 + X[..., :3] @ [1.5, -1, 0.4] + rng.normal(size=shape[:-1])
    return X * rng.uniform(0.5, 2, shape[-1]) + 1, y


def terms(model, intercept=True):
    return np.append(np.ravel(model.intercept_)[: int(intercept)], model.coef_)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ratio", [1, 0.4])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_elastic_net_gives_what_sklearn_gives(shape, ratio, intercept):
    (X, y), w = sparse(0, *shape), some_weights(0, shape[0])
    for alpha in 0.02, 0.3, 99:
        fit = mf.lasso(X, y, alpha, l1_ratio=ratio, weights=w, intercept=intercept)
        model = sk.ElasticNet(alpha, l1_ratio=ratio, fit_intercept=intercept, **EXACT).fit(X, y, w)
        close(fit.coef, terms(model, intercept), 1e-6, 1e-8)
        close(fit.rss, w @ (y - model.predict(X)) ** 2, 1e-6)
        close(fit.predict(X), model.predict(X), 1e-6, 1e-8)


@pytest.mark.parametrize("shape", [(300, 30, 6), (60, 12, 30)])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("alpha", [1e-3, 0.1, None])
def test_the_conditions_of_an_optimum_hold_on_awkward_designs(shape, family, alpha):
    X, y = sparse(1, *shape)
    X[::2, :, 3], X[::3, :, 4], X[::5] = X[::2, :, 0], 7, np.round(X[::5] / 2)
    X = X * np.geomspace(1e-4, 1e4, shape[-1]) + 100
    y = {"gaussian": y, "binomial": y > np.median(y, 1)[:, None], "poisson": np.rint(abs(y))}[
        family
    ]
    fit = mf.lasso(X, y, alpha, family=family, standardize=True)
    Z = (X - X.mean(axis=1, keepdims=True)) / np.where((sd := X.std(axis=1)) > 1e-9, sd, 1)[:, None]
    pull = np.einsum("fnp,fn->fp", Z, y - fit.predict(X)) / shape[1] / fit.alpha[:, None]
    slopes = fit.coef[:, 1:]
    assert not fit.status.any() and abs(pull).max() < 1 + 1e-5
    close(pull[slopes != 0], np.sign(slopes[slopes != 0]), 1e-5)
    close(np.mean(y - fit.predict(X), axis=1), 0, 0, 1e-7)


@pytest.mark.parametrize("ratio", [1, 0.5])
def test_each_fit_chooses_its_alpha(ratio):
    X, y = sparse(2, 4, 53, 8)
    y[1, :7] = np.nan
    fits, by_bic = (mf.lasso(X, y, l1_ratio=ratio, select=how) for how in ("cv", "bic"))
    for k, rows in enumerate(~np.isnan(y)):
        top = abs((y[k, rows] - y[k, rows].mean()) @ X[k, rows]).max() / rows.sum() / ratio
        grid = top * np.r_[np.geomspace(1, 1e-3, 100), np.geomspace(10**-3.5, 1e-9, 12)]
        model = sk.ElasticNetCV(l1_ratio=ratio, alphas=grid, **EXACT).fit(X[k, rows], y[k, rows])
        close(fits.alpha[k], model.alpha_, 1e-9, 1e-6)  # smaller ones tie
        close(fits.coef[k], terms(model), 1e-6, 1e-6)
    each = [mf.lasso(X[3], y[3], alpha, l1_ratio=ratio) for alpha in model.alphas_]
    merits = [53 * np.log(fit.rss) + np.log(53) * fit.df_effective for fit in each]
    close(by_bic.alpha[3], model.alphas_[np.argmin(merits)])
    close(mf.lasso(X, y, fits.alpha, l1_ratio=ratio).coef, fits.coef, 1e-9, 1e-12)


def test_cross_validated_logistic_and_poisson_nets():
    (X, y), grid = sparse(3, 83, 5), [0.3, 0.1, 0.03, 0.01, 0.003]
    yes, folds = 1.0 * (y > 2), np.array_split(np.arange(83), 5)

    def error(alpha, fold):
        rest = np.delete(np.arange(83), fold)
        p = mf.lasso(X[rest], yes[rest], alpha, family="binomial").predict(X[fold])
        return -np.mean(special.xlogy(yes[fold], p) + special.xlog1py(1 - yes[fold], -p))

    best = min(grid, key=lambda alpha: sum(error(alpha, fold) for fold in folds))
    assert mf.lasso(X, yes, grid, family="binomial", select="cv").alpha == best
    counts, exposure = np.rint(abs(y)), np.linspace(1, 3, 83)
    fit = mf.lasso(
        X, counts, 0.2 * exposure.mean(), l1_ratio=0, family="poisson", offset=np.log(exposure)
    )
    model = sk.PoissonRegressor(alpha=0.2, solver="newton-cholesky", tol=1e-12)
    close(fit.coef, terms(model.fit(X, counts / exposure, exposure)), 1e-6)
    fits = mf.lasso(X, np.c_[0 * yes, 2 * yes, yes], family="binomial")
    assert fits.status.tolist() == [mf.Status.SEPARATED, mf.Status.INVALID_DATA, 0]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_path_of_least_angles(shape):
    X, y = sparse(4, 9, *shape)
    X, y = X - X.mean(axis=1, keepdims=True), y - y.mean(axis=1, keepdims=True)
    fits, lars = mf.lars(X, y, "lasso"), mf.lars(X, y)
    for k in range(9):
        alphas, _, coef = sk.lars_path(X[k], y[k], method="lasso")
        close(fits.path_alpha[k, : len(alphas)], alphas, 1e-6, 1e-9)
        close(fits.path_coef[k, : len(alphas), 1:], coef.T, 1e-6, 1e-8)
        assert np.isnan(fits.path_alpha[k, len(alphas) :]).all()
        pulls = abs((y[k] - lars.path_coef[k, :, 1:] @ X[k].T) @ X[k]) / shape[0]
        tied = np.isclose(pulls, lars.path_alpha[k, :, None], 1e-8, 0).sum(axis=1)
        assert (tied[:-1] == np.arange(1, len(tied))).all()
        close(pulls.max(axis=1), lars.path_alpha[k], 1e-8, 1e-10)
    close(mf.lars(X, y, "lasso", alpha=0.1).coef, mf.lasso(X, y, 0.1).coef, 1e-9, 1e-12)


@pytest.mark.parametrize("shape", [(30, 8), (6, 20), (1, 3)])
def test_nnls_gives_what_scipy_gives(shape):
    A, b = sparse(5, 100, *shape)
    A[::3] = np.exp(-np.linspace(0, 4, shape[0])[:, None] * np.geomspace(0.1, 9, shape[1]))
    A[1::3], b[::6] = np.round(A[1::3]), A[0].sum(axis=1) + b[::6] / 1e3
    (x, rnorm), expected = mf.nnls(A, b), list(map(optimize.nnls, A, b))
    close(
        rnorm,
        [np.linalg.norm(a @ own[0] - c) for a, c, own in zip(A, b, expected, strict=True)],
        1e-6,
        1e-9,
    )
    assert x.min() == 0
    if shape[0] > shape[1]:
        close(x[2], expected[2][0])
    with pytest.raises(ValueError, match="no NaN"):
        mf.nnls(A, b * np.nan)


def least_on_faces(X, y, low, high, R, q):
    """Each slope is on a bound, or free."""
    least = np.inf
    for face in itertools.product([low, high, None], repeat=X.shape[1]):
        held = [k for k, side in enumerate(face) if side is not None]
        rows, targets = np.vstack([R, np.eye(len(face))[held]]), [*q, *(face[k] for k in held)]
        kkt = np.block([[X.T @ X, rows.T], [rows, np.zeros((len(rows),) * 2)]])
        b = np.linalg.lstsq(kkt, np.r_[X.T @ y, targets])[0][: len(face)]
        if (
            np.allclose(rows @ b, targets, 0, 1e-9)
            and low - 1e-9 <= b.min() <= b.max() <= high + 1e-9
        ):
            least = min(least, np.sum((y - X @ b) ** 2))
    return least


@pytest.mark.parametrize("rows", [20, 3])
@pytest.mark.parametrize("equations", [0, 1, 2, 4])
def test_bounds_and_equations_match_a_search_of_the_faces(rows, equations):
    X, y = sparse(6, 12, rows, 5)
    X[::4, :, 1] = X[::4, :, 0]
    R = np.array([[1.0] * 5, [1, -1, 0, 0, 0], [2, 2, 2, 2, 2], [0, 0, 1, 0, 0]])[:equations]
    q = np.array([1, 0.1, 2, 0])[:equations]
    fits = mf.constrained(X, y, (0, 0.6), (R, q) if equations else None, intercept=False)
    close(
        fits.rss,
        [least_on_faces(a, b, 0, 0.6, R, q) for a, b in zip(X, y, strict=True)],
        1e-8,
        1e-12,
    )
    close(fits.coef @ R.T - q, 0, 0, 1e-12)
    assert (
        fits.coef.min() >= 0
        and fits.coef.max() <= 0.6
        and not (fits.status & ~mf.Status.ALIASED).any()
    )


def test_constraints_by_name_and_in_wild_units():
    X, y = sparse(7, 40, 3)
    frame = pd.DataFrame(X * [1e-5, 1, 1e5], columns=list("abc")).assign(y=y)
    fit = mf.constrained("y ~ a + b + c", frame, equal="a + b + c = 1")
    close(fit.coef[:3], mf.ols("I(y - c) ~ I(a - c) + I(b - c)", frame).coef, 1e-5)
    close(fit.coef[1:].sum(), 1)
    assert mf.constrained("y ~ a + b + c", frame, ({"b": 0}, None)).coef[2] == 0
    with pytest.raises(ValueError, match="No slopes within the bounds"):
        mf.constrained(X, y, (0, 0.1), "x1 + x2 = 1")


@pytest.mark.parametrize("direction", ["both", "forward", "backward", "exhaustive"])
@pytest.mark.parametrize("criterion", ["bic", "aic"])
def test_selection_matches_a_plain_search(direction, criterion):
    X, y = sparse(8, 24, 40, 4)
    frame = pd.DataFrame(X.reshape(-1, 4), columns=list("abcd")).assign(g=np.repeat(range(24), 40))
    frame["f"] = np.resize(list("uvw"), 960)
    frame["y"] = y.ravel() + (frame.f == "v") * 0.8 + frame.a * frame.d / 6
    fits = mf.stepwise("y ~ a + b + c + d + f + a:d", frame, direction, criterion, by="g")
    columns = {"a": [1], "b": [2], "c": [3], "d": [4], "f": [5, 6], "a:d": [7]}
    design = with_ones(
        np.c_[frame[list("abcd")], frame.f == "v", frame.f == "w", frame.a * frame.d]
    )
    for k in range(24):
        rows = (frame.g == k).to_numpy()

        def solve(names, rows=rows):
            used, coef = [0, *itertools.chain(*map(columns.get, names))], np.zeros(8)
            coef[used], (rss,) = np.linalg.lstsq(design[rows][:, used], frame.y[rows])[:2]
            merit = 40 * np.log(rss) + (2 if criterion == "aic" else np.log(40)) * len(used)
            return np.inf if "a:d" in names and not {"a", "d"} <= names else merit, coef

        here, last = set(columns if direction == "backward" else ()), None
        while here != last:
            moves = {"forward": columns.keys() - here, "backward": here}.get(direction, columns)
            options = [here, *(here ^ {name} for name in moves)]
            if direction == "exhaustive":
                options = [set(c) for n in range(7) for c in itertools.combinations(columns, n)]
            here, last = min(options, key=lambda names: solve(names)[0]), here
        close(fits.coef[k], solve(here)[1], 1e-8)
    assert (fits.selected == (fits.coef != 0)).all() and not hasattr(fits, "pvalue")


def test_selection_with_more_columns_than_rows_and_too_many_subsets():
    X, y = sparse(9, 50, 40, 120)
    for fits in mf.stepwise(X, y), mf.lasso(X, y, standardize=True):
        assert np.mean(fits.coef[:, 1] != 0) > 0.7 and np.mean(fits.rank) < 6
    assert (mf.stepwise(X, y, "backward").status == mf.Status.TOO_FEW_ROWS).all()
    with pytest.raises(ValueError, match="too many"):
        mf.stepwise(X, y, "exhaustive")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("standardize", [False, True])
def test_components_give_what_sklearn_gives(shape, standardize):
    X, y = sparse(10, *shape)
    Z = X / (X.std(axis=0) if standardize else 1)
    pipeline = make_pipeline(PCA(svd_solver="full"), sk.LinearRegression())
    for ours, model, key in (mf.pls, PLSRegression(scale=False), ""), (mf.pcr, pipeline, "pca__"):
        for count in 1, 3, 6:
            expected = model.set_params(**{f"{key}n_components": count}).fit(Z, y).predict(Z)
            close(ours(X, y, count, standardize=standardize).predict(X), expected, 1e-8)
        search = GridSearchCV(
            model, {f"{key}n_components": [1, 2, 4, 6]}, scoring="neg_mean_squared_error"
        )
        assert [ours(Z, y, [1, 2, 4, 6]).components] == [*search.fit(Z, y).best_params_.values()]
        whole = ours(X, y, shape[1])
        assert whole.components == min(shape[0] - 1, shape[1])
        close(whole.coef, terms(sk.LinearRegression().fit(X, y)), 1e-7)


def test_gradient_descent():
    X, y = sparse(11, 20, 50, 4)
    fits, exact = mf.gradient_descent(X * [1e6, 1, 1e-6, 1], y), mf.ols(X * [1e6, 1, 1e-6, 1], y)
    close((fits.coef - exact.coef) / exact.stderr, 0, 0, 1e-6)
    assert not fits.status.any() and np.nanmax(np.diff(fits.loss_curve)) < 1e-14
    close(np.nanmin(fits.loss_curve, axis=1), exact.rss / 50)
    Z, b = (X[0] - X[0].mean(axis=0)) / X[0].std(axis=0), np.zeros(4)
    for _ in range(3):
        b += 0.1 * Z.T @ (y[0] - Z @ b) / 50
    early = mf.gradient_descent(X[0], y[0], 0.1, 3)
    close(early.coef[1:] * X[0].std(axis=0), b)
    assert early.status == mf.gradient_descent(X[0], y[0], 9).status == mf.Status.NOT_CONVERGED


@pytest.mark.parametrize("formula", ["y ~ a + b + c", "y ~ a + b + c - 1"])
@pytest.mark.parametrize(
    ("estimator", "own"),
    [
        (mf.lasso, {}),
        (mf.lars, {}),
        (mf.constrained, {"bounds": (0, 1)}),
        (mf.stepwise, {}),
        (mf.pls, {"components": 2}),
    ],
)
def test_streams_and_dask_need_only_the_sums(formula, estimator, own):
    X, y = sparse(12, 300, 3)
    frame = pd.DataFrame(X, columns=list("abc")).assign(
        y=y, g=np.arange(300) % 3, w=some_weights(0, 300)
    )
    expected, stream = (
        estimator(formula, frame, by="g", weights="w", **own),
        mf.Accumulator(formula, "g", weights="w"),
    )
    fit = stream.update(frame[:99]).update(frame[99:]).fit(estimator, **own)
    lazy = estimator(formula, dd.from_pandas(frame, 4), by="g", weights="w", **own)
    assert "1 parts" in repr(lazy)
    for found in fit, lazy.compute():
        close(found.predict(frame), expected.predict(frame), 1e-8)
    with pytest.raises(ValueError, match="needs the rows"):
        stream.fit(mf.lasso, select="cv")


@pytest.mark.parametrize("high", [1, np.inf])
@pytest.mark.parametrize("kind", ["alike", "peaks", "wide", "units"])
def test_shares_of_awkward_columns(kind, high):
    rng = np.random.default_rng(0)
    X, y = (
        rng.normal(size=(300, 10, 30) if kind == "wide" else (300, 50, 12)),
        rng.normal(size=(300, 50)),
    )
    peaks = np.exp(-((np.linspace(0, 1, 50)[:, None] - np.linspace(0, 1, 12)) ** 2) / 0.05)
    if kind == "peaks":
        X, y = 0 * X + peaks, rng.dirichlet(np.ones(12), 300) @ peaks.T + y / 100
    X = {"alike": X[..., :1] + X / 100, "units": X * np.geomspace(1, 1e4, X.shape[2])}.get(kind, X)
    y = y[:, : X.shape[1]]
    fits = mf.constrained(X, y, (0, high), (np.ones(X.shape[2]), 1), intercept=False)
    assert not (fits.status & ~mf.Status.ALIASED).any() and fits.coef.min() >= 0
    close(fits.coef.sum(axis=1), 1)
    pulls = np.einsum("fnp,fn->fp", X, fits.residuals(X, y))
    gap = pulls.max(axis=1) - np.vecdot(pulls, fits.coef)  # bounds what any other shares gain
    assert (gap < 1e-7 * (1 + fits.rss)).all()


def test_paths_through_ties_and_near_dependences():
    rng = np.random.default_rng(0)
    X, y = np.eye(8)[rng.integers(0, 8, (500, 30))], rng.integers(0, 3, (500, 30))
    path = mf.lars(X, y, "lasso")
    knots = path.path_alpha[:, 1:3].mean(axis=1), path.path_coef[:, 1:3, 1:].mean(axis=1)
    exact = mf.lasso(X, y, np.nan_to_num(knots[0]))
    long = knots[0] > 0
    close(abs(knots[1][long]).sum(axis=1), abs(exact.coef[long, 1:]).sum(axis=1), 1e-6, 1e-7)
    assert long.mean() > 0.9 and not path.status.any()
    x = rng.uniform(size=(50, 50, 1))
    X, y = x ** np.arange(1, 9), np.sin(6 * x[..., 0]) + rng.normal(0, 0.3, (50, 50))
    close(mf.lars(X, y, "lasso").r2, mf.ols(X, y).r2, 1e-7)


def test_a_large_term_hides_no_other_and_an_empty_one_is_not_chosen():
    X, y = sparse(13, 200, 3)
    assert mf.lasso(X * [1000, 1, 1], y + 1000 * X[:, 0]).coef[2] < -0.3
    assert not mf.stepwise(np.c_[0 * y, X], y, "exhaustive").selected[1]


def test_a_descent_of_thousands_of_steps_keeps_each():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 40, 2)) @ [[1, 1], [0, 0.1]]
    y = X @ [1, -2] + rng.normal(size=(30, 40))
    fit, short = mf.gradient_descent(X, y, max_iter=50_000), mf.gradient_descent(X, y, max_iter=900)
    assert fit.iterations.max() > 8000 and not fit.status.any()
    assert (np.isfinite(fit.loss_curve).sum(axis=1) == fit.iterations + 1).all()
    close(fit.loss_curve[:, :901], short.loss_curve)
    close(fit.coef, mf.ols(X, y).coef, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: mf.lasso(X, y, 0.1, select="cv"), "each fit has one alpha"),
        (lambda X, y: mf.lasso(X, y, folds=10), "nothing is cross-validated"),
        (lambda X, y: mf.lasso(X, y, l1_ratio=True), "l1_ratio is True"),
        (lambda X, y: mf.lars(X, y, alpha=True), "alpha is True"),
        (lambda X, y: mf.pls(X, y, 2, folds=10), "list of components"),
        (lambda X, y: mf.ridge(X, y, grid=[[1, 2], [3, 4]]), "one list"),
        (lambda X, y: mf.nnls(X, y, maxiter=2.5), "maxiter"),
        (lambda X, y: mf.NormalInverseGamma(shape=True), "pass a number"),
        (lambda X, y: mf.MatrixNormalInverseWishart(df=-1), "df is -1"),
    ],
)
def test_an_argument_is_not_ignored_or_misread(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*sparse(14, 30, 4))


@pytest.mark.parametrize("name", ["pcr", "lasso"])
def test_a_stopped_call_leaves_no_thread_at_work(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a Spark session leaves its own
    X, y = sparse(15, 320, 300)
    own = {"select": "cv", "folds": 20, "l1_ratio": 0.5} if name == "lasso" else {"folds": 99}
    getattr(mf, name)(X[:, :3], y, **own)
    timer = threading.Timer(1, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        try:
            getattr(mf, name)(X, y, **own)
        finally:
            timer.cancel()
    spent = time.process_time()
    time.sleep(1.2)
    assert time.process_time() - spent < 0.6


@pytest.mark.parametrize("estimator", [mf.lasso, mf.stepwise])
@pytest.mark.parametrize("rows, regressors", [(12, 8), (30, 20), (50, 45), (100, 60)])
@pytest.mark.parametrize("effects", [0, 3])
def test_few_spare_rows_seldom_keep_all_the_noise(estimator, rows, regressors, effects):
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(300, rows, regressors))
    y = 4 * X[..., :effects].sum(axis=-1) + rng.normal(size=(300, rows))
    kept = np.count_nonzero(np.nan_to_num(estimator(X, y).coef[:, 1:]), axis=1)
    assert np.mean(kept == regressors) < 0.2
    assert effects <= np.median(kept) <= effects + 2
