"""Reference data, seeded problems, and one problem placed in every layout."""

import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.tools import numdiff

import manyfit as mf

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("MANYFIT_TEST_DATA", ROOT.parent / "shared" / "data"))

# The base problem of the hard cases, and its exact answers.
I6 = np.arange(6.0)
Y6 = np.array([1.0, 3, 2, 5, 4, 7])
Z6 = np.array([1.0, 0, 0, 1, 1, 0])
SLOPE, SLOPE_ERROR, SLOPE_P, R2 = 36 / 35, 0.2623805203, 0.01724548115, 972 / 1225

KEYS = {
    "text": ["b", "", "é", None],
    "long text": ["x" * 40 + "b", "x" * 40 + "a", "x" * 16, None],
    "integers": pd.array([7, -3, 2**62, None], "Int64"),
    "unsigned": np.array([2**64 - 1, 0, 5, 2**63], np.uint64),
    "floats": [0.5, -2.0, -0.25, np.nan],
    "dates": pd.to_datetime(["2024-03-01", "1960-01-01", "2024-01-01", None]).tz_localize(
        "Europe/Paris"
    ),
    "categories": pd.Categorical(["b", "c", "a", None]),
}

quiet = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"the reference data set {name} is absent; set MANYFIT_TEST_DATA")
    return DATA / name


def read_csv(name):
    return pd.read_csv(data_file(f"real/{name}.csv")).drop(columns="rownames", errors="ignore")


def close(actual, expected, rtol=1e-9, atol=0.0):
    assert np.shape(actual) == np.shape(expected) or not np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def same_bits(a, b, names=("coef", "stderr", "status", "r2")):
    for name in names:
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name), err_msg=name)


def same_results(ours, expected):
    """To 1e-9, from different arithmetic."""
    assert (ours.terms, ours.shape) == (expected.terms, expected.shape)
    if expected.keys is not None:
        pd.testing.assert_frame_equal(
            pd.DataFrame(ours.keys), pd.DataFrame(expected.keys), check_dtype=False
        )
    same_bits(ours, expected, ("status", "nobs"))
    close(ours.stderr, expected.stderr)
    unit = np.abs(expected.coef) + np.nan_to_num(expected.stderr)
    close(ours.coef / unit, expected.coef / unit, 0, 1e-9)


def is_maximum(fit, loglik, rtol=1e-4):
    """`loglik` gives the rows' from the terms. Its derivatives are taken by differences."""

    def total(step):
        return np.sum(loglik(fit.coef + step * fit.stderr))

    zero = np.zeros(len(fit.terms))
    slope, bend = (
        numdiff.approx_fprime(zero, total, 1e-4, centered=True),
        numdiff.approx_hess(zero, total, 2e-3),
    )
    assert fit.status == 0
    close(fit.loglik, total(zero), rtol**2)
    close(np.linalg.solve(bend, slope.ravel()), zero, 0, rtol)
    close(np.linalg.inv(-bend), fit.cov / np.outer(fit.stderr, fit.stderr), 0, 10 * rtol)


def problem(seed, *shape, gaps=0.0):
    """X of this shape and a y that depends on it, with unequal variance."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape) + rng.normal(size=shape[-1])
    y = 1 + X @ rng.normal(size=shape[-1]) + rng.normal(size=shape[:-1]) * (1 + abs(X[..., 0]))
    X[rng.random(shape) < gaps / shape[-1] / 2] = np.nan
    y[rng.random(y.shape) < gaps / 2] = np.nan
    return X, y


def sales():
    """With a gap, a null key, a level that comes late, and a name that needs quoting."""
    x, other, noise = np.random.default_rng(0).normal(size=(3, 600))
    frame = pd.DataFrame({"x": x, "price": np.exp(1.6 + (other + noise) / 4), 'odd "name".': other})
    frame["y"] = np.where(np.arange(600) == 7, np.nan, 1 + x + np.roll(noise, 1))
    frame["store"], frame["day"] = (
        np.resize(["a", "b", "c", "d", None], 600),
        pd.date_range("2020", periods=600),
    )
    return frame.assign(season=np.r_[np.resize(["winter", "spring"], 400), ["autumn"] * 200])


def same_tables(ours, expected):
    """In any order of the rows, and from any library."""
    ours = ours if isinstance(ours, pd.DataFrame) else ours.to_pandas()
    assert list(ours) == list(expected)
    keys = [name for name in ("store", "season", "row", "term") if name in expected]
    tables = [
        own.fillna(dict.fromkeys({"store"} & {*keys}, "")).sort_values(keys).reset_index(drop=True)
        for own in (ours, expected)
    ]
    pd.testing.assert_frame_equal(*tables, check_dtype=False, rtol=1e-6, atol=1e-9)


def some_weights(seed, *shape):
    rng = np.random.default_rng(seed)
    return rng.uniform(0.2, 3, shape) * (rng.random(shape) > 0.1)


def usable(X, y, weights=None):
    return ~np.isnan(X).any(axis=1) & ~np.isnan(y) & (True if weights is None else weights > 0)


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def reference(X, y, weights=None, intercept=True, **options):
    """statsmodels on the usable rows."""
    keep = usable(X, y, weights)
    design = with_ones(X[keep]) if intercept else X[keep]
    return sm.WLS(y[keep], design, 1.0 if weights is None else weights[keep]).fit(
        use_t=True, **options
    )


def matches_statsmodels(fit, expected, rtol=1e-9):
    pairs = {
        "coef": "params", "stderr": "bse", "tstat": "tvalues", "pvalue": "pvalues", "nobs": "nobs",
        "df_resid": "df_resid", "rss": "ssr", "r2": "rsquared", "r2_adj": "rsquared_adj",
        "loglik": "llf", "aic": "aic", "bic": "bic", "fstat": "fvalue", "f_pvalue": "f_pvalue",
    }  # fmt: skip
    for ours, theirs in pairs.items():
        np.testing.assert_allclose(
            getattr(fit, ours), np.squeeze(getattr(expected, theirs)), rtol, 1e-300, err_msg=ours
        )
    close(fit.sigma, np.sqrt(expected.scale), rtol)
    close(
        fit.conf_int(0.9),
        np.asarray(expected.conf_int(0.1)),
        rtol,
        1e-3 * rtol * np.max(fit.stderr),
    )
    close(
        fit.cov / np.outer(fit.stderr, fit.stderr),
        np.asarray(expected.cov_params()) / np.outer(expected.bse, expected.bse),
        0,
        rtol,
    )


def _columns(X):
    X = np.asanyarray(X)
    return X[:, None] if X.ndim == 1 else X


def _join(parts):
    masked = any(isinstance(part, np.ma.MaskedArray) for part in parts)
    return (np.ma if masked else np).concatenate(parts)


def _other(values):
    """Like these values, in another order."""
    return np.asanyarray(values)[np.random.default_rng(1).permutation(len(values))]


def single(estimator, X, y, **options):
    return estimator(X, y, **options)


def stack(estimator, X, y, **options):
    X, y = _columns(X), np.asanyarray(y)
    designs = _join([(X if k == 9 else _other(X))[None] for k in range(11)])
    return estimator(designs, _join([y[None]] * 11), **options)[9]


def responses(estimator, X, y, **options):
    columns = _join([np.asanyarray(y if k == 17 else _other(y))[None] for k in range(21)])
    return estimator(X, columns.T, **options)[17]


def _interleaved(X, y, options):
    """Three groups' rows in turn. Group 1 is the problem."""
    order = np.arange(3 * len(y)).reshape(3, -1).T.ravel()

    def spread(values):
        return _join([_other(values), np.asanyarray(values), _other(values)])[order]

    for name in options.keys() & {"weights", "offset"}:
        options[name] = None if options[name] is None else spread(options[name])
    if isinstance(cov := options.get("cov"), mf.Cluster):
        options["cov"] = mf.Cluster(
            *(spread(ids) for ids in (cov.ids, cov.ids2) if ids is not None)
        )
    return spread(X), spread(y), np.tile([0, 1, 2], len(y))


def groups(estimator, X, y, **options):
    X, y, keys = _interleaved(X, y, options)
    return estimator(X, y, by=keys, **options).group(1)


def rolling(estimator, X, y, **options):
    size = len(y)
    X, y, keys = _interleaved(X, y, options)
    return estimator(X, y, by=keys, window=mf.Rolling(size), **options)[-2]


def expanding(estimator, X, y, **options):
    return estimator(X, y, window=mf.Expanding(), **options)[-1]


def stream(estimator, X, y, weights=None, **options):
    """In chunks of 1, 2, 3... rows, dealt to two accumulators."""
    assert estimator is mf.ols
    rows = {"weights": weights}
    X, y, keys = _interleaved(X, y, rows)
    halves = [mf.Accumulator(**options) for _ in range(2)]
    for k, chunk in enumerate(
        np.split(np.arange(len(y)), np.cumsum(np.arange(1, np.sqrt(2 * len(y)), dtype=int)))
    ):
        halves[k % 2].update(
            X[chunk],
            y[chunk],
            by=keys[chunk],
            weights=None if weights is None else rows["weights"][chunk],
        )
    return halves[0].merge(halves[1]).fit().group(1)


def fit_in(layout, estimator=mf.ols):
    """A function that fits one problem among others, and returns its own result."""

    def fit(X, y, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mf.FitWarning)
            return layout(estimator, X, y, **options)

    return fit


BATCHES = [single, stack, responses, groups]
WINDOWS = [rolling, expanding]


def run_python(code, timeout=300, **environment):
    """Run a script in a new process, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment, capture_output=True, text=True, timeout=timeout,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
