"""Arrays as users hold them, and calls that are mistakes."""

import datetime
import decimal
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from support import I6, SLOPE, Y6, close, problem, quiet, same_bits

import manyfit as mf

DTYPES = [
    "f2",
    "f4",
    ">f2",
    ">f4",
    ">f8",
    "g",
    "i1",
    "i2",
    "i4",
    "i8",
    ">i2",
    ">i8",
    "u1",
    "u2",
    "u4",
    "u8",
    "?",
    "O",
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(19, 45, 3), (45, 3)])
def test_any_real_dtype(dtype, shape):
    rng, low = np.random.default_rng(0), 0 if dtype[0] in "u?" else -100
    X, y = (rng.integers(low, 2 if dtype == "?" else 100, s) for s in (shape, (*shape[:-1], 17)))
    same_bits(mf.ols(X.astype(dtype), y.astype(dtype)), mf.ols(X.astype(float), y.astype(float)))


@quiet
def test_float16_gaps_infinities_and_subnormals():
    x = np.array([[0, 1, np.nan, 3, 4, 5], [0, 1, -np.inf, 3, 4, 5], I6 * 2.0**-24], "f2")
    close(mf.ols(x[..., None], Y6).coef[:, 1], [85 / 86, np.nan, SLOPE * 2**24])


def unaligned(array):
    return np.frombuffer(b" " + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


ARRANGEMENTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "every other": lambda a: (
        np.repeat(np.repeat(a, 2, 1), 3, -1)[:, ::2][..., ::3]
        if a.ndim > 2
        else np.repeat(a, 2, 1)[:, ::2]
    ),
    "rows last": lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1),
    "unaligned and read-only": unaligned,
    "unmasked": lambda a: np.ma.array(a, mask=np.zeros(a.shape, bool)),
    "lists": lambda a: a.tolist(),
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("shape", [(21, 43, 1), (21, 7, 4), (9, 85, 5), (2, 4100, 3)])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_any_memory_layout(arrange, shape, dtype):
    X, y = (a.astype(dtype) for a in problem(0, *shape))
    moved = arrange(X), arrange(y)
    same_bits(mf.ols(*moved), mf.ols(X, y))
    np.testing.assert_array_equal(moved[0], X)


def test_memory_map_is_not_copied(tmp_path):
    X, y = problem(0, 4000, 200, 3)
    np.save(tmp_path / "X.npy", X.astype(">f4"))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    expected = mf.ols(np.array(mapped), y)
    tracemalloc.start()
    fit = mf.ols(mapped, y, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    same_bits(fit, expected)
    assert peak < mapped.nbytes / 3


@pytest.mark.parametrize(
    "y",
    [
        [1, 3, None, 5, 4, 7],
        [1, 3, np.ma.masked, 5, 4, 7],
        [decimal.Decimal(v) for v in ("1", "3", "NaN", "5", "4", "7")],
        np.ma.array(np.array([1, 3, "?", 5, 4, 7], object), mask=I6 == 2),
    ],
)
def test_nulls_in_lists(y):
    close(mf.ols(I6, y).coef[1], 85 / 86)


def test_list_of_masked_arrays_keeps_its_masks():
    close(
        mf.ols(I6[None, :, None], [np.ma.array(Y6, mask=I6 == 2), Y6]).coef[:, 1], [85 / 86, SLOPE]
    )


def test_python_dates_months_and_durations():
    zone = datetime.timezone(datetime.timedelta(hours=2))
    for days in (
        [datetime.date(2024, 1, k + 1) for k in range(6)],
        [datetime.datetime(2024, 1, k + 1, 2, tzinfo=zone) for k in range(6)],
    ):
        close(mf.ols(days, Y6).coef, mf.ols(19723 + I6, Y6).coef)
    close(mf.ols([datetime.timedelta(hours=k) for k in range(6)], Y6, time_unit="h").coef[1], SLOPE)
    months = np.arange("2024-01", "2024-07", dtype="M8[M]")
    close(mf.ols(months, Y6).coef, mf.ols(months.astype("M8[D]").astype(float), Y6).coef)


def test_shapes_are_read_from_the_number_of_axes():
    X, y = problem(0, 6, 6, 2)
    assert mf.ols(X, y[0]).shape == mf.ols(X[:1], y).shape == mf.ols(X[0], y).shape == (6,)
    same_bits(mf.ols(X, y[0])[4], mf.ols(X[4], y[0]))
    same_bits(mf.ols(X[:1], y)[4], mf.ols(X[0], y[4]))
    same_bits(mf.ols(X[0], y)[4], mf.ols(X[0], y[:, 4]))


@pytest.mark.parametrize(
    "shapes", [((0, 9, 2), (0, 9)), ((9, 2), (9, 0)), ((3, 0, 9, 2), (3, 0, 9, 20))]
)
def test_empty_batch(shapes):
    X, y = map(np.ones, shapes)
    fit = mf.ols(X, y, cov="HC3")
    assert fit.pvalue.shape == (*fit.shape, 3) and fit.r2.size == 0
    assert fit.predict(X).shape == y.shape and len(fit.tidy()) == 0 and "0 fits" in fit.summary()


def test_no_rows():
    with pytest.warns(mf.FitWarning, match="20 TOO_FEW_ROWS"):
        assert np.isnan(mf.ols(np.empty((0, 2)), np.empty((0, 20))).coef).all()


@pytest.mark.parametrize(
    ("X", "y", "options", "error", "message"),
    [
        (np.ones((100, 3)), np.ones(99), {}, ValueError, "y has 99 rows but X has 100"),
        (np.ones((100, 3)), np.ones((5, 100)), {}, ValueError, r"did you mean y\.T"),
        (np.ones((4, 9, 3)), np.ones((5, 9)), {}, ValueError, r"y must be \(4, 9\)"),
        (["a"] * 6, Y6, {}, TypeError, "X holds text such as 'a'"),
        ([1, 2, "3", None, 5, 6], Y6, {}, TypeError, "X holds text such as '3'"),
        (I6, Y6 + 1j, {}, TypeError, "y holds complex"),
        ([[1, 2], [3]], [1, 2], {}, ValueError, "different lengths"),
        (scipy.sparse.eye(6), Y6, {}, TypeError, "toarray"),
        (I6, None, {}, TypeError, "y is missing"),
        (None, Y6, {}, TypeError, "X is None"),
        (np.ones((6, 0)), Y6, {"intercept": False}, ValueError, "nothing to fit"),
        (I6, Y6, {"weights": [1, 2]}, ValueError, r"weights has shape \(2,\); it must be \(6,\)"),
        ("y ~ x", None, {"data": {}}, TypeError, "by position"),
        (I6, Y6, {"missing": "skip"}, ValueError, "one of drop, raise"),
        (
            I6,
            [1, 2, 3, np.nan, 5, 6],
            {"missing": "raise"},
            ValueError,
            "y has a missing value in row 3",
        ),
        (I6, Y6, {"min_obs": -1}, ValueError, "min_obs"),
        (I6, Y6, {"threads": 0}, ValueError, "threads"),
        (I6, Y6, {"cov": "HC9"}, ValueError, "HC3"),
        (I6, Y6, {"time_unit": "year"}, ValueError, "time_unit"),
        (I6, Y6, {"by": [1, 2]}, ValueError, "by has 2 values for 6 rows"),
        (I6, Y6, {"by": "g"}, TypeError, "no frame"),
    ],
)
def test_bad_calls_say_what_to_do(X, y, options, error, message):
    with pytest.raises(error, match=message):
        mf.ols(X, y, **options)


def test_a_result_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"[\d,]+\.\d GB"):
        mf.ols(np.broadcast_to(np.eye(6, 3), (10**12, 6, 3)), Y6)
    with pytest.raises(MemoryError, match="GB"):
        mf.ols(np.ones((6, 10**6)), Y6)
