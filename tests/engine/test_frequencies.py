"""A row with a frequency is that many rows. The conformance test covers each estimator."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import close, problem, quiet

import manyfit as mf

pytestmark = quiet
COVARIANCES = [
    *("classical", "HC0", "HC1", "HC2", "HC3", mf.HAC(2), mf.HAC(1, on="year")),
    *(mf.Cluster("firm", kind=kind) for kind in ("CR1", "CR2", "CR3")),
]
MODELS = {
    "ols": lambda frame, **k: mf.ols("y ~ x", frame, **k),
    "absorbed": lambda frame, **k: mf.ols("y ~ x | firm + year", frame, **k),
    "iv": lambda frame, **k: mf.iv("y ~ 1 | x ~ z + w", frame, **k),
    "gamma": lambda frame, **k: mf.glm("y ~ x", frame, "gamma", "log", **k),
    "binomial": lambda frame, **k: mf.glm("I(y / 40) ~ x + offset(z)", frame, "binomial", **k),
    "absorbed gamma": lambda frame, **k: mf.glm("y ~ x | firm", frame, "gamma", "log", **k),
}


@pytest.fixture
def frames():
    rng = np.random.default_rng(0)
    z, rows = rng.normal(size=90), np.arange(90)
    frame = pd.DataFrame({"z": z, "x": z + rng.normal(size=90), "y": rng.gamma(5, 1, 90)})
    frame = frame.assign(
        firm=rows % 9, year=rows // 15, w=rng.uniform(1, 3, 90), f=rng.integers(0, 4, 90)
    )
    frame.loc[7, "x"] = np.nan
    return frame, frame.loc[frame.index.repeat(frame.f)]


@pytest.mark.parametrize("cov", COVARIANCES, ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_it_equals_the_repeated_rows(frames, model, cov):
    fit = MODELS[model](frames[0], freq_weights="f", weights="w", cov=cov)
    repeated = MODELS[model](frames[1], weights="w", cov=cov)
    for name in (
        "coef",
        "stderr",
        "pvalue",
        "nobs",
        "df_resid",
        "aic",
        "r2_adj",
        "sargan",
        "f_pvalue",
    ):
        if hasattr(repeated, name):
            close(getattr(fit, name), getattr(repeated, name), 1e-6)


def test_huge_counts_take_no_memory():
    x, y, counts = [0, 0, 1, 1], [0, 1, 0, 1], np.array([4, 1, 2, 3]) * 10**12
    fit = mf.glm(x, y, "binomial", freq_weights=counts)
    close([fit.coef[1], fit.stderr[1]], [np.log(6), np.sqrt(np.sum(1 / counts))], 1e-7)
    assert fit.nobs == mf.ols(x, y, freq_weights=counts).nobs == 10**13
    with pytest.raises(MemoryError, match="copies"):
        mf.robust(x, y, freq_weights=counts)


def test_windows_count_the_tables_rows(frames):
    frame, repeated = frames
    for estimator in mf.ols, mf.robust:
        fit = estimator("y ~ x", frame, freq_weights="f", window=30)
        close(fit[59].stderr, estimator("y ~ x", repeated.loc[30:59]).stderr, 1e-7)
    decay = mf.Decay("3d", on="day")
    dated = [
        own.assign(day=pd.to_datetime(own.index, unit="D"))
        for own in (frame.query("f > 0"), repeated)
    ]
    close(
        mf.ols("y ~ x", dated[0], freq_weights="f", window=decay)[-1].pvalue,
        mf.ols("y ~ x", dated[1], window=decay)[-1].pvalue,
    )


def test_streams_and_periods(frames):
    frame, repeated = frames
    stream = mf.Accumulator("y ~ x", by="year", weights="w", freq_weights="f")
    for chunk in frame[:31], frame[31:40], frame[40:]:
        stream.update(chunk)
    lazy = mf.ols("y ~ x", dd.from_pandas(frame, 3), by="year", weights="w", freq_weights="f")
    for fit in stream.fit(), lazy.compute():
        close(fit.aic, mf.ols("y ~ x", repeated, by="year", weights="w").aic)
    close(
        mf.fama_macbeth("y ~ x", frame, "year", freq_weights="f").stderr,
        mf.fama_macbeth("y ~ x", repeated, "year").stderr,
    )


def test_few_distinct_rows_and_bad_counts():
    counts = [
        [3, 2, 0],
        [1, 1, 0],
        [1, 0, 0],
        [4, 0, 0],
        [1, -1, 2],
        [np.nan, 2, 2],
        [2, 2, np.inf],
    ]
    fits = mf.ols(np.tile([[1.0], [2], [4]], (7, 1, 1)), [1, 3, 2], freq_weights=counts)
    assert fits.status.tolist() == [32, 8, 1, 36, 2, 32, 2]
    with pytest.raises(ValueError, match="whole numbers"):
        mf.ols([1, 2, 4], [1, 3, 2], freq_weights=[1, 0.5, 2])


@pytest.mark.parametrize(
    "estimate",
    [
        lambda *rows, **options: mf.gls(*rows, ar1=0.5, **options),
        lambda *rows, **options: mf.ols(*rows, cov=mf.HAC(2), **options),
    ],
)
def test_other_fits_copies_take_no_time(estimate):
    (X, y), copies = problem(0, 3, 60, 1), np.random.default_rng(0).integers(0, 4, (3, 60))
    alone = estimate(X[1].repeat(copies[1], axis=0), y[1].repeat(copies[1]))
    close(estimate(X, y, freq_weights=copies).stderr[1], alone.stderr)


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "bs(x, df=5)"])
def test_a_transform_learns_from_the_copies(term):
    X, y = problem(0, 60, 1)
    frame = pd.DataFrame({"x": X[:, 0], "y": y, "k": np.arange(60) % 4 + 1, "g": np.arange(60) % 3})
    expected = mf.ols(f"y ~ {term}", frame.loc[frame.index.repeat(frame["k"])], by="g")
    close(mf.ols(f"y ~ {term}", frame, freq_weights="k + 0", by="g").coef, expected.coef, 1e-7)
