"""Runs the README's code, and then a job that needs just one extra. `package` calls it."""

import re
import sys
from pathlib import Path

import numpy as np

import manyfit as mf

ROOT = Path(__file__).resolve().parent.parent
rng = np.random.default_rng(0)
x = rng.uniform(1, 2, 40)
Y = x[:, None] + rng.normal(size=(40, 3))
SLOPES = np.polyfit(x, Y, 1)[0]
LONG = {"x": np.tile(x, 3), "y": Y.T.ravel(), "key": np.arange(3).repeat(40)}


def core():
    assert 0 < mf.unit_root(x).pvalue < 0.05  # its tables are the package's one data file
    return mf.ols(x, Y).coef[:, 1]


def frames():
    import pandas as pd

    return mf.ols("y ~ x", pd.DataFrame(LONG), by="key", cov="HC3").tidy().query("term == 'x'").coef


def xarray():
    import xarray as xr

    cube = xr.DataArray(Y, {"time": x}, ("time", "pixel"))
    return mf.ols(cube.time, cube, dim="time").to_xarray().coef[:, 1]


def plot():
    fit = mf.ols(x, Y)
    mf.plot.forest(fit).figure.savefig("forest.png")
    return fit.coef[:, 1]


def dask():
    import dask.dataframe as dd

    return mf.ols("y ~ x", dd.from_dict(LONG, 2), by="key").compute().coef[:, 1]


def spark():
    import os

    import pandas as pd
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    with (
        SparkSession.builder.master("local[1]")
        .config("spark.ui.enabled", False)
        .getOrCreate() as own
    ):
        return (
            mf.ols("y ~ x", own.createDataFrame(pd.DataFrame(LONG)), by="key").compute().coef[:, 1]
        )


def sklearn():
    from manyfit.sklearn import LinearRegression

    return LinearRegression().fit(x[:, None], Y).coef_[:, 0]


def progress():
    return mf.ols(x, Y, progress=True).coef[:, 1]


JOBS = {job.__name__: job for job in (core, frames, xarray, plot, dask, spark, sklearn, progress)}

if __name__ == "__main__":
    assert ROOT not in Path(mf.__file__).parents
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)), {})
    for job in JOBS.values() if sys.argv[1] == "all" else [JOBS[sys.argv[1]]]:
        np.testing.assert_allclose(job(), SLOPES)
