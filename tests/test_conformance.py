"""The three rules, for every estimator that has a spec. A new one is checked with no new test.

An estimator's answers are its statistics and outputs, and its predictions at the fitted rows.
"""

import inspect
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import EXAMPLES
from matplotlib.figure import Figure
from support import close, quiet

import manyfit as mf
from manyfit import plot
from manyfit._spec import NEW_ROW, SPECS

pytestmark = quiet
ROWS = 48
_OF_SERIES = "autoregression", "var", "unit_root", "cointegration"  # they take no X and y
BATCHED = [
    spec
    for spec in SPECS.values()
    if spec.takes("by") and spec.takes("window") and not spec.joint
    if spec.name not in _OF_SERIES
]


@pytest.fixture(params=BATCHED, ids=lambda spec: spec.name)
def spec(request):
    return request.param


def rows(seed, *shape, effect=0.4):
    """Counts, which any family can take."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*shape, ROWS))
    return x, 1.0 * rng.poisson(np.exp(2.5 + effect * x))


def own_arguments(spec, x, y):
    given = EXAMPLES[spec.name].keywords
    per_row = spec.row_arguments()
    return {name: value(x, y) if name in per_row else value for name, value in given.items()}


def recoded(spec, design):
    if EXAMPLES[spec.name].recode_x is None or design is None:
        return design
    if isinstance(design, str):
        pytest.skip("its x is no coordinate")
    return (
        design.map_partitions(lambda part: recoded(spec, part))
        if hasattr(design, "dask")
        else pd.Series(EXAMPLES[spec.name].x(design), design.index)
    )


def estimate(spec, x, y, design=None, response=None, rowwise=lambda values: values, **options):
    """x and y have the rows last. `design` and `response` stand for them if they are given."""
    function, y = getattr(mf, spec.name), EXAMPLES[spec.name].y(y)
    own = own_arguments(spec, x, y)
    own |= {name: rowwise(own[name]) for name in own.keys() & spec.row_arguments()}
    x, design = EXAMPLES[spec.name].x(x), recoded(spec, design)
    design = (x if spec.vector else x[..., None]) if design is None else design
    name = "x" if "x" in inspect.signature(function).parameters else "X"
    return function(**{name: design}, y=y if response is None else response(y), **own | options)


def answers(spec, fit):
    names = [name for name in ("stderr", "pvalue", "loglik", "r2") if name in spec.statistics]
    names += [own.name for own in spec.outputs if own.public and own.name != "iterations"]
    return {
        name: getattr(fit, name)
        for name in ("coef", "status", "nobs", *names)
        if hasattr(fit, name)
    }


def same(spec, fit, expected, rtol=1e-6, names=None):
    ours, theirs = answers(spec, fit), answers(spec, expected)
    for name in names or theirs:
        a, b = np.asarray(ours[name], float), np.asarray(theirs[name], float)
        if getattr(spec.output(name), "per", None) == "any":
            a, b = a[~np.isnan(a)], b[~np.isnan(b)]
        np.testing.assert_allclose(a, b, rtol, rtol * 1e-3, err_msg=name)


def predict(spec, fit, x, y, method="predict", **options):
    own = own_arguments(spec, x, y)
    X = np.stack([x, *(own[name] for name in spec.with_role("regressors"))], axis=-1)
    keys = spec.with_role("factors", "level", "combination")
    options |= {name: own[name] for name in keys if name in own}
    return getattr(fit, method)(x if spec.vector else X, offset=own.get("offset"), **options)


def test_a_stack_equals_each_problem_alone(spec):
    x, y = rows(0, 11)
    fits = estimate(spec, x, y)
    assert not (fits.status & ~mf.Status.BOUNDARY).any()
    for k in 0, 10:
        alone = estimate(spec, x[k], y[k])
        same(spec, fits[k], alone, 0)
        if "predict" in spec.statistics:
            close(predict(spec, fits, x, y)[k], predict(spec, alone, x[k], y[k]))


def test_many_responses(spec):
    x, Y = rows(0)[0], rows(1, 19)[1]
    Y[3, 5] = np.nan
    fits = estimate(spec, x, Y, response=np.transpose, rowwise=lambda v: v.T)
    for k in 3, 18:
        same(spec, fits[k], estimate(spec, x, Y[k]))


def test_interleaved_groups_of_unequal_sizes(spec):
    x, y = (np.ravel(values) for values in rows(0, 3))
    keys = np.array(list("abacabb"))[np.arange(len(x)) % 7]
    fits = estimate(spec, x, y, by=keys)
    for key in "ab":
        alone = estimate(spec, x[keys == key], y[keys == key])
        same(spec, fits.group(key), alone)
        if "predict" in spec.statistics:
            ours = predict(spec, fits, x, y, by=keys)[keys == key]
            close(ours, predict(spec, alone, x[keys == key], y[keys == key]), 1e-6, 1e-9)


@pytest.mark.parametrize("window", [mf.Rolling(40), mf.Expanding()], ids=["rolling", "expanding"])
def test_windows(spec, window):
    x, y = rows(0)
    first = 6 if isinstance(window, mf.Rolling) else 0
    same(spec, estimate(spec, x, y, window=window)[45], estimate(spec, x[first:46], y[first:46]))


def test_cubes_and_dask(spec):
    x, Y = rows(0)[0], rows(1, 5)[1]

    def cube(values):
        return xr.DataArray(values, {"t": x}, ["pixel", "t"][-values.ndim :])

    expected = estimate(spec, np.broadcast_to(x, Y.shape), Y)
    options = {"dim": "t", "rowwise": cube}
    if "order" not in spec.arguments.values():  # which would take the coordinate for the time
        same(spec, estimate(spec, x, Y, "t", cube, **options), expected)
        lazy = estimate(spec, x, Y, "t", lambda y: cube(y).chunk(pixel=2), **options)
        same(spec, lazy.compute(), expected)
    lazy = estimate(
        spec, np.broadcast_to(x, Y.shape), Y, response=lambda y: da.from_array(y, (2, -1))
    )
    assert isinstance(lazy, mf.LazyFit)
    same(spec, lazy.compute(), expected)


def test_frames_in_memory_and_in_dask(spec):
    (x, y), keys = (np.ravel(values) for values in rows(0, 3)), np.arange(3 * ROWS) % 3
    expected = estimate(spec, x, y, by=keys)

    def lazy(values):
        return dd.from_pandas(pd.Series(values, name="x"), 4)

    same(spec, estimate(spec, x, y, pd.Series(x), pd.Series, pd.Series, by=keys), expected)
    same(spec, estimate(spec, x, y, lazy(x), lazy, lazy, by=lazy(keys)).compute(), expected)


def test_a_gap_is_an_absent_row(spec):
    x, y = rows(0)
    expected = estimate(spec, x[2:], y[2:])
    x[0] = y[1] = np.nan
    same(spec, estimate(spec, x, y), expected)


def test_weights(spec):
    (x, y), weights = rows(0), np.arange(ROWS) % 3 + 1
    if "weights" in spec.without:
        with pytest.raises(TypeError, match="takes no weights"):
            estimate(spec, x, y, weights=weights)
        return
    same(spec, estimate(spec, x, y, weights=np.arange(ROWS) > 1), estimate(spec, x[2:], y[2:]))
    if EXAMPLES[spec.name].repeats and EXAMPLES[spec.name].copies:
        repeated = estimate(spec, np.repeat(x, weights), np.repeat(y, weights))
        same(spec, estimate(spec, x, y, weights=weights), repeated, 1e-5, ["coef"])


@pytest.mark.parametrize(
    "spec", [s for s in BATCHED if EXAMPLES[s.name].copies], ids=lambda s: s.name
)
def test_frequencies(spec):
    (x, y), counts = rows(0, 2), np.arange(2 * ROWS).reshape(2, -1) % 5 % 3
    counts[1] = counts[0] if "order" in spec.arguments.values() else counts[1]
    fits = estimate(spec, x, y, freq_weights=counts)
    same(
        spec, fits[1], estimate(spec, np.repeat(x[1], counts[1]), np.repeat(y[1], counts[1])), 1e-5
    )


def test_bad_neighbours_and_threads_change_no_bit(spec):
    x, y = rows(0, 40)
    expected = estimate(spec, x, y, threads=1)
    x[0], x[2, 3], y[4, 0], x[6], y[8], y[10, 1:] = np.nan, np.inf, -np.inf, 1, 3, np.nan
    before = x.copy(), y.copy()
    fits = estimate(spec, x, y, threads=3)
    np.testing.assert_equal((x, y), before)
    same(spec, fits[1::2], expected[1::2], 0)
    assert fits.status[[0, 2]].tolist() == [mf.Status.TOO_FEW_ROWS, mf.Status.INVALID_DATA]
    assert np.isnan(fits.coef[[0, 2]]).all()


EXTREMES = {
    "one far x": lambda x, y: (np.r_[1e300, x[1:]], y),
    "two far x": lambda x, y: (np.r_[1.7e308, -1.7e308, x[2:]], y),
    "denormal x": lambda x, y: (x * 1e-315, y),
    "tiny x": lambda x, y: (x * 1e-160, y),
    "huge x": lambda x, y: (x * 1e160, y),
    "one far y": lambda x, y: (x, np.r_[1e300, y[1:]]),
    "tiny y": lambda x, y: (x, y * 1e-170),
}


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:examples")
@pytest.mark.filterwarnings("ignore:invalid:RuntimeWarning:examples")
def test_ok_means_finite_at_the_ends_of_a_floats_range(spec):
    x, y = rows(0, 1 + len(EXTREMES))
    expected = estimate(spec, x, y)
    for k, change in enumerate(EXTREMES.values(), 1):
        x[k], y[k] = change(x[k], y[k])
    fits = estimate(spec, x, y)
    same(spec, fits[0], expected[0], 0)
    for name in {"coef", "stderr", "pvalue"} & {*answers(spec, fits)}:
        lost = np.isfinite(getattr(expected, name)) & ~np.isfinite(getattr(fits, name))
        cases = np.flatnonzero(lost.any(axis=1) & (fits.status == 0))
        assert not [(name, list(EXTREMES)[k - 1]) for k in cases]


def test_no_fits_and_no_rows(spec):
    x, y = rows(0, 2)
    assert estimate(spec, x[:0], y[:0]).shape == (0,)
    assert (estimate(spec, np.nan * x, y).status == mf.Status.TOO_FEW_ROWS).all()


def test_pickle_save_select_and_join(spec, tmp_path):
    x, y = rows(0, 5)
    fits = estimate(spec, x, y)
    fits.save(tmp_path / "fit.mf")
    given = EXAMPLES[spec.name].keywords
    code = given.get("model", given.get("logpdf"))
    loaded = mf.load(tmp_path / "fit.mf", model=code, mean=given.get("mean"))
    halves = [estimate(spec, x[part], y[part]) for part in (slice(2), slice(2, None))]
    for copy in (
        loaded,
        pickle.loads(pickle.dumps(fits)),
        mf.concat([fits[:2], fits[2:]]),
        mf.concat(halves),
    ):
        same(spec, copy, fits, 0)
        assert copy.summary() == fits.summary()
        if "predict" in spec.statistics:
            close(predict(spec, copy, x, y), predict(spec, fits, x, y), 0)


def test_tables_hold_what_the_spec_allows_and_no_more(spec):
    fits = estimate(spec, *rows(0, 12))
    tidy, glance, dataset = fits.tidy(), fits.glance(), fits.to_xarray()
    assert len(glance) == 12 and spec.title in fits[0].summary() and spec.name in repr(fits)
    close(tidy["coef"], fits.coef.ravel(), 0)
    close(dataset["coef"].values, fits.coef, 0)
    for name in "stderr", "pvalue", "r2", "loglik", "fstat":
        allowed = name in spec.statistics - {*fits._statistics.description.undefined}
        assert allowed == hasattr(fits, name) == (name in {*tidy, *glance})
    for output in spec.outputs:
        assert not output.public or (output.name in dir(fits)) == hasattr(fits, output.name)


@pytest.mark.parametrize(
    "spec", [s for s in BATCHED if "pvalue" in s.statistics], ids=lambda s: s.name
)
def test_a_true_null_is_seldom_rejected(spec):
    x, y = rows(0, 2000, effect=0)
    fits = (
        estimate(spec, x, y, **EXAMPLES[spec.name].null)
        if "offset" not in EXAMPLES[spec.name].keywords
        else estimate(spec, x, y, rowwise=np.zeros_like)
    )
    slopes = [
        k
        for k, term in enumerate(fits.terms)
        if term.split(":")[-1] in ("x1", "x", "slope", "rate", "rho")
    ]
    pvalue = fits.pvalue[:, slopes or 0]
    assert np.mean(pvalue < 0.05) < 0.075 and np.mean(pvalue >= 0) > 0.9


@pytest.mark.parametrize("layout", ["stack", "responses", "groups", "windows", "both"])
def test_small_slabs_and_chunks_change_nothing(spec, layout, monkeypatch):
    x, y = rows(0, 27)
    y[5, :9] = y[20] = np.nan
    flat, keys = (x.ravel(), y.ravel()), np.arange(x.size) % 1000 // 37
    arguments, options = {
        "stack": ((x, y), {}),
        "responses": ((x[0], y), {"response": np.transpose, "rowwise": np.transpose}),
        "groups": (flat, {"by": keys}),
        "windows": ((flat[0][:70], flat[1][:70]), {"window": 40}),
        "both": ((x, y), {"window": mf.Rolling(40, step=20)}),
    }[layout]
    expected = estimate(spec, *arguments, **options)
    monkeypatch.setattr("manyfit._engine.assembly._SLAB_BYTES", 1)
    monkeypatch.setattr("manyfit._engine.assembly._FEWEST_SLABS", 0)
    monkeypatch.setattr("manyfit._engine.panels.dense._CHUNK_CELLS", 1 << 12)
    # NumPy's sums over a dense chunk depend on its padding.
    small = estimate(spec, *arguments, **options)
    same(spec, small, expected, 1e-13 * (layout == "groups"))
    same(spec, estimate(spec, *arguments, **options, threads=16), small, 0)


def test_all_that_it_declares_can_be_had(spec):
    x, y = rows(1)
    fit = estimate(spec, x, y)
    lacks = fit._statistics.description.lacks
    listed = {*spec.statistics, *dir(spec.returns)} & {*dir(fit)}
    assert not [name for name in listed if not hasattr(fit, name) and not lacks(name)]
    if lacks("predict_interval"):
        return
    mean = predict(spec, fit, x, y)
    for kind in [None, *["prediction"] * (not lacks(NEW_ROW))]:
        band = predict(spec, fit, x, y, "predict_interval", kind=kind)
        close(band.mean, mean)
        assert (band.lower < mean).all() and (mean < band.upper).all()


@pytest.mark.parametrize(
    "spec",
    [
        s
        for s in BATCHED
        if "predict" in s.statistics and not s.with_role("regressors", "level", "combination")
    ],
    ids=lambda s: s.name,
)
def test_a_fit_on_one_variable_has_a_picture(spec):
    if spec.name == "breaks":
        pytest.skip("its curve depends on the time too, and plot.breaks draws it")
    x, y = rows(0)
    fit, ax = estimate(spec, x, y), Figure().subplots()
    plot.fit(fit, x if spec.vector else x[:, None], EXAMPLES[spec.name].y(y), ax=ax)
    assert ax.lines and all(np.isfinite(line.get_ydata()).any() for line in ax.lines)
