"""Looks for slow corners: every estimator and method, through every interface, at three sizes.

python benchmarks/survey.py           1, 1,000 and 1,000,000 fits
python benchmarks/survey.py 50000     other counts

Times are in milliseconds. The data has 13 rows a fit, correlated columns, gaps and text keys.
"""

import copy
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import xarray as xr

import manyfit as mf

ROWS, NAMES = 13, ["a", "b"]
ESTIMATORS = {
    "ols": mf.ols,
    "ols HC3": lambda *a, **k: mf.ols(*a, cov="HC3", **k),
    "ols window": lambda *a, **k: mf.ols(*a, window=mf.Rolling(9, step=6), **k),
    "gls": lambda *a, **k: mf.gls(*a, ar1="estimate", **k),
    "glm": lambda *a, **k: mf.glm(*a, "gamma", "log", **k),
    "robust": mf.robust,
    "quantile": mf.quantile,
    "ridge": mf.ridge,
    "bayes": mf.bayes,
    "tls": mf.tls,
}
ATTRIBUTES = "pvalue r2_adj f_pvalue aic cov estimable vif standardized_coef condition_number keys"
METHODS = {
    name: lambda fit, new, old, name=name: getattr(fit, name) for name in ATTRIBUTES.split()
} | {
    "conf_int": lambda fit, new, old: fit.conf_int(),
    "test": lambda fit, new, old: fit.test([[0, 1, 0], [0, 0, 1]]),
    "anova": lambda fit, new, old: fit.anova(),
    "tidy": lambda fit, new, old: fit.tidy(),
    "glance": lambda fit, new, old: fit.glance(),
    "to_xarray": lambda fit, new, old: fit.to_xarray(),
    "summary": lambda fit, new, old: fit.summary(),
    "select": lambda fit, new, old: fit[::2],
    "concat": lambda fit, new, old: mf.concat([fit, fit]),
    "save, load": lambda fit, new, old: reopen(fit),
    "adjust_pvalues": lambda fit, new, old: mf.adjust_pvalues(fit.pvalue[:, 1]),
    "predict": lambda fit, new, old: new(fit.predict),
    "predict_interval": lambda fit, new, old: new(fit.predict_interval),
    "residuals": lambda fit, new, old: old(fit.residuals),
    **{
        name: lambda fit, new, old, name=name: getattr(old(fit.diagnostics), name)
        for name in ("cooks_distance", "press", "durbin_watson", "jarque_bera", "breusch_pagan")
    },
}


def reopen(fit):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder, "fit"))
        return mf.load(Path(folder, "fit"))


def interfaces(count):
    """For each, the arguments of an estimator and its keywords."""
    rng = np.random.default_rng(11)
    X = rng.normal(size=(count, ROWS, 2)) @ [[1, 0.9], [0, 0.4]] + 20
    y = np.where(
        rng.random((count, ROWS)) < 0.1, np.nan, X.sum(axis=2) + rng.normal(size=(count, ROWS))
    )
    keys = ("key" + pl.Series(np.repeat(np.arange(count), ROWS)).cast(pl.String)).alias("g")
    polars = pl.DataFrame(
        {"a": X[..., 0].ravel(), "b": X[..., 1].ravel(), "y": y.ravel(), "g": keys}
    )
    pandas, arrow, dims = polars.to_pandas(), polars.to_arrow(), ("place", "time")
    cube = (
        xr.Dataset({name: (dims, X[..., k]) for k, name in enumerate(NAMES)}),
        xr.DataArray(y, dims=dims),
    )
    return {
        "arrays": ((X, y), {}),
        "pandas": ((pandas[NAMES], pandas["y"]), {"by": pandas["g"]}),
        "polars": ((polars[NAMES], polars["y"]), {"by": polars["g"]}),
        "arrow": ((arrow.select(NAMES), arrow["y"]), {"by": arrow["g"]}),
        "formula": (("y ~ a + b", polars), {"by": "g"}),
        "xarray": (cube, {"dim": "time"}),
    }


def milliseconds(run, *arguments, **keywords):
    times = []
    while len(times) < 2 or (sum(times[1:]) < 0.2 and len(times) < 20):
        start = time.perf_counter()
        run(*arguments, **keywords)
        times.append(time.perf_counter() - start)
    return f"{1e3 * min(times):10.2f}"


def method_time(method, fit, arguments, keywords):
    data = arguments[1:] if isinstance(arguments[0], str) else arguments
    by = {name: value for name, value in keywords.items() if name == "by"}
    return milliseconds(
        lambda: method(copy.copy(fit), lambda f: f(data[0], **by), lambda f: f(*data, **by))
    )


def main():
    warnings.simplefilter("ignore")
    for count in map(int, sys.argv[1:] or (1, 1000, 1_000_000)):
        calls = interfaces(count)
        print(f"\n{f'{count:,} fits':20}", *(f"{name:>10}" for name in calls))
        for name, estimator in ESTIMATORS.items():
            print(
                f"{name:20}",
                *(milliseconds(estimator, *a, **k) for a, k in calls.values()),
                flush=True,
            )
        fits = [(mf.ols(*a, **k), a, k) for a, k in calls.values()]
        for name, method in METHODS.items():
            print(f"{name:20}", *(method_time(method, *fit) for fit in fits), flush=True)


if __name__ == "__main__":
    main()
