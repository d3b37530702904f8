import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import close, problem, quiet

import manyfit as mf
from manyfit import plot

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_a_fit_with_its_bands(convert):
    X, y = problem(0, 40, 1, gaps=0.1)
    frame, (_, given) = convert({"$x^{": X[:, 0], "y": y}), plt.subplots()
    fit = mf.ols("y ~ `$x^{` + I(`$x^{` ** 2)", frame)
    assert plot.fit(fit, frame, ax=given) is given
    grid, curve = given.lines[0].get_data()
    close(curve, np.polyval(fit.coef[::-1], grid))
    band = given.collections[-1].get_paths()[0].vertices[:, 1]
    close(band.max(), fit.predict_interval({"$x^{": grid}).upper.max())
    given.figure.canvas.draw()


def test_other_estimators_draw_the_bands_that_they_have():
    x, y = np.arange(20.0), np.random.default_rng(0).poisson(5, 20)
    dates = pd.Series(pd.date_range("2020", periods=20))
    for fit, X, bands in [
        (mf.glm(x, y, "poisson"), x, 1),
        (mf.ridge(x, y), x, 0),
        (mf.polynomial(dates, y, 2), dates, 2),
    ]:
        assert len(plot.fit(fit, X, y).get_legend().texts) == 1 + bands


def test_residual_panels():
    X, y = problem(0, 40, 3)
    fit = mf.ols(X, y)
    axes, found = plot.residuals(fit, X, y), fit.diagnostics(X, y)
    close(
        axes[0, 0].collections[0].get_offsets().data,
        np.column_stack([fit.predict(X), found.residuals]),
    )
    close(
        axes[1, 1].collections[0].get_offsets().data,
        np.column_stack([found.leverage, found.standardized]),
    )
    with pytest.raises(ValueError, match="select one"):
        plot.residuals(mf.ols(X[None], y[None]), X, y)


def test_large_batches_draw_few_marks_and_keep_the_extremes():
    fit = mf.ols(*problem(0, 200_000, 8, 1))
    slopes, marks = fit.coef[:, 1], plot.forest(fit).lines[0].get_xdata()
    assert len(marks) == 25 and (marks[0], marks[-1]) == (slopes.min(), slopes.max())
    points = np.concatenate(
        [dots.get_offsets().data for dots in plot.volcano(fit, "x1").collections]
    )
    assert len(points) < 60_000
    close(points.max(axis=0), [slopes.max(), -np.log10(fit.pvalue[:, 1].min())], 1e-2)


def test_a_forest_names_its_groups():
    X, y = problem(0, 30, 1)
    fit = mf.ols(X, y, by=pd.Series(list("abc") * 10, name="shop"))
    names = [label.get_text() for label in plot.forest(fit).get_yticklabels()]
    assert names == [f"shop='{key}'" for key in fit.keys[np.argsort(fit.coef[:, 1])]]
    with pytest.raises(ValueError, match="the terms are"):
        plot.forest(fit, "z")


def test_one_pixel_of_a_cube():
    cube = xr.DataArray(problem(0, 2, 30, 1)[1], {"t": np.arange(30.0)}, ("place", "t"))
    fit = mf.ols("t", cube, dim="t")[1]
    close(plot.fit(fit, "t", cube[1]).collections[0].get_offsets().data[:, 1], cube.values[1])
    assert len(plot.residuals(fit, cube[1])[0, 0].collections[0].get_offsets()) == 30


@quiet
def test_failed_fits_are_neither_drawn_nor_counted():
    X, y = problem(0, 30, 10, 2)
    y[:4], X[4, :, 1] = np.nan, X[4, :, 0]
    fit = mf.ols(X, y)
    assert " of 25 with" in plot.volcano(fit).get_legend().texts[0].get_text()
    ax = plot.forest(fit, most=60)
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) == 25 and all(a.y1 < b.y0 for a, b in itertools.pairwise(boxes))


def test_manhattan_and_qq_thin_a_crowd_and_keep_every_peak():
    rng = np.random.default_rng(0)
    pvalue, names = rng.random(400_000), np.repeat(["chr1", "chr10", "chr2", "chrX"], 100_000)
    pvalue[[5, 150_000, 7]] = 1e-20, 0, np.nan
    ax = plot.manhattan(pvalue, chromosome=names, position=np.arange(400_000) % 100_000)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["chr1", "chr2", "chr10", "chrX"]
    assert sum(len(points.get_offsets()) for points in ax.collections) < 150_000
    assert list(ax.collections[-1].get_offsets()[:, 1]) == [20, 21]
    ax = plot.qq(pvalue)
    assert len(ax.collections[-1].get_offsets()) < 2001
    assert "399,999 tests, λ = 1.00" in ax.get_legend().get_texts()[1].get_text()


def test_pictures_of_a_scans_hits_count_all_its_tests():
    rng = np.random.default_rng(0)
    G = rng.normal(size=(50, 900))
    Y = rng.normal(size=(50, 2)) + 3 * G[:, 700:701]
    for fit in (
        mf.scan(G, Y),
        mf.scan(G, Y, max_pvalue=0.01),
        mf.scan(G, Y, max_pvalue=0.01).test("x"),
    ):
        for places, expected in ({}, 700), ({"position": 2 * np.arange(900)}, 1400):
            assert set(plot.manhattan(fit, **places).collections[-1].get_offsets()[:, 0]) == {
                expected
            }
        assert np.isclose(plot.qq(fit).collections[-1].get_offsets()[0, 0], np.log10(3600))


def test_pictures_of_paths_spectra_and_bands():
    X, y = problem(0, 40, 3)
    path = mf.lars(X, y)
    close(mf.plot.path(path).lines[1].get_ydata(), path.path_coef[:, 2])
    assert mf.plot.path(mf.gradient_descent(X, y)).get_xlabel() == "step"
    waves = mf.spectrum(X[:, 0], y, [0.3, 0.1, 0.2])
    close(mf.plot.spectrum(waves).lines[0].get_ydata(), waves.power[[1, 2, 0]])
    for estimator in (
        mf.segmented,
        mf.interval_predictor,
        mf.necessity,
        mf.kernel_regression,
        mf.lasso,
    ):
        x, line = mf.plot.fit(fit := estimator(X[:, 0], y), X[:, 0], y).lines[0].get_data()
        close(line, fit.predict(x))
    close(mf.plot.fit(path, X, y).collections[0].get_offsets().data, np.c_[path.predict(X), y])
