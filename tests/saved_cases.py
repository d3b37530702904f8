"""A small fit of each estimator in each layout, from which the saved fixtures are made.

`python tests/saved_cases.py FOLDER` saves each with the installed manyfit, beside all that it
answers. A release that changes the format adds a folder; the old folders never change.
"""

import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr

import manyfit as mf

ROWS = 36
STATISTICS = """
    coef stderr tstat pvalue log_pvalue estimable cov vif standardized_coef status nobs rank
    df_resid rss sigma scale r2 r2_adj fstat f_pvalue loglik aic bic condition_number ar1 deviance
    null_deviance pseudo_r2 dispersion iterations loss alpha df_effective log_evidence
    df_terms knots levels tau mann_kendall
""".split()


def noise(seed, *shape):
    """RandomState, whose stream is frozen."""
    return np.random.RandomState(seed).standard_normal(shape)


x, stack = noise(0, ROWS), noise(1, 3, ROWS, 1)
y = np.exp(1 + 0.4 * x + 0.3 * noise(2, ROWS))
many = y[:, None] * np.exp(0.2 * noise(3, ROWS, 17))
many[4, 2] = np.nan
table = pd.DataFrame({
    "x": x, "y": y, "z": noise(4, ROWS), "w": 1 + np.arange(ROWS) % 3,
    "count": np.round(np.exp(1.5 + noise(5, ROWS))), "flag": noise(6, ROWS) + x > 0,
    "s": list("abc") * 12, "g": np.repeat(["north", "south"], 18), "id": np.arange(ROWS) % 6,
    "day": pd.date_range("2020", periods=ROWS),
})  # fmt: skip
cube = xr.DataArray(
    many[:, :4].reshape(ROWS, 2, 2), {"t": x, "lat": [40.0, 41.0]}, ["t", "lat", "lon"]
)
troubled = np.tile(np.column_stack([x, table["z"]]), (6, 1, 1))
troubled[1, 1:], troubled[2, 0], troubled[3, :, 1], troubled[4, 3:] = np.nan, np.inf, 2 * x, np.nan
troubled[5, :, 1] = y


def growth(x, height, rate):
    return height * np.exp(rate * x)


class Case(NamedTuple):
    make: Callable
    new_rows: object
    keywords: dict = {}  # noqa: RUF012


ESTIMATORS = {
    "ols": mf.ols,
    "polynomial": lambda X, y, **more: mf.polynomial(X, y, 2, **more),
    "glm": lambda X, y, **more: mf.glm(X, y, "gamma", "log", **more),
    "gls": lambda X, y, **more: mf.gls(X, y, ar1="estimate", **more),
    "robust": mf.robust,
    "quantile": mf.quantile,
    "ridge": lambda X, y, **more: mf.ridge(X, y, grid=[0.1, 10], **more),
    "bayes": lambda X, y, **more: mf.bayes(X, y, mf.NormalInverseGamma(0, 0.5, 2, 2), **more),
    "tls": mf.tls,
    "curve_fit": lambda X, y, **more: mf.curve_fit(growth, X, y, [2, 0.5], **more),
}


def layouts(name, fit):
    stacked = stack[..., 0] if name in ("polynomial", "curve_fit") else stack
    columns, window = table[["x"]], mf.Rolling(20, step=5)
    return {
        "single": Case(lambda: fit(x, y), x[:5]),
        "stack": Case(lambda: fit(stacked, y, weights=table["w"].to_numpy()), stacked[:, :5]),
        "responses": Case(lambda: fit(x, many), x[:2]),
        "groups": Case(
            lambda: fit(columns, table["y"], by=table["g"]), columns, {"by": table["g"]}
        ),
        "rolling": Case(lambda: fit(x, y, window=window), x),
        "cube": Case(lambda: fit("t", cube, dim="t"), cube["t"][:3]),
    }


def formula(fit, text, frame=table, **more):
    return Case(lambda: fit(text, frame, **more), frame)


def accumulate(*arguments, **options):
    return lambda *rows: mf.Accumulator(*arguments, **options).update(*rows)


CASES = {
    f"{name}_{layout}": case
    for name, fit in ESTIMATORS.items()
    for layout, case in layouts(name, fit).items()
} | {
    "transforms": formula(
        mf.ols, "log(y) ~ center(x) + scale(z) + bs(w, df=3, degree=1) + poly(day, 2)", by="g"
    ),
    "factors": formula(mf.ols, "y + z ~ x * s + C(id, contr.sum) + np.tanh(x)", weights="w"),
    "lags": formula(mf.ols, "y ~ lag(x) + lag(x, 2)", by="g", cov=mf.HAC(2, on="day")),
    "hc3": formula(mf.ols, "y ~ x", pl.from_pandas(table), by=["g", "s"], cov="HC3"),
    "clusters": formula(mf.ols, "y ~ x", pa.Table.from_pandas(table), cov=mf.Cluster("id", "s")),
    "span": formula(mf.ols, "y ~ x", by="g", window=mf.Rolling("9d", on="day"), min_obs=4),
    "expanding": formula(mf.ols, "y ~ x - 1", window=mf.Expanding("day")),
    "decay": formula(mf.ols, "y ~ x", window=mf.Decay(9)),
    "nearest": formula(mf.ols, "y ~ x", window=mf.Nearest(["z"], 15)),
    "statuses": Case(lambda: mf.ols(troubled, y), troubled[0, :3]),
    "selection": Case(lambda: mf.ols(x, many)[3:9:2], x[:3]),
    "gaussian": formula(mf.glm, "y ~ x", by="g"),
    "logistic": formula(mf.glm, "flag ~ x", family="binomial", by="s", cov="HC1"),
    "separated": formula(mf.glm, "I(x > 0) ~ x", family="binomial"),
    "unconverged": formula(mf.glm, "count ~ x", family="poisson", max_iter=1),
    "poisson": formula(mf.glm, "count ~ x", family="poisson", offset="z", cov=mf.Cluster("id")),
    "negative_binomial": formula(mf.glm, "count ~ x", family="negative_binomial", by="g"),
    "tukey": formula(mf.robust, "y ~ x + s", loss="tukey"),
    "quantiles": formula(mf.quantile, "y ~ x", q=[0.02, 0.3, 0.6], by="g"),
    "known_covariance": formula(mf.gls, "y ~ x", error_cov=np.eye(ROWS) + 0.5),
    "fama_macbeth": formula(mf.fama_macbeth, "y ~ x", time="id", lags=1),
    "isotonic": formula(mf.isotonic, "y ~ x", by="g"),
    "theil_sen": formula(mf.theil_sen, "y ~ x", by="g", seasons="s"),
    "accumulator_arrays": Case(lambda: accumulate()(x, many[:, :3]), x[:5]),
    "accumulator_groups": Case(
        lambda: accumulate("log(y) ~ x + s", by="g", weights="w")(table), table
    ),
}


def answers(saved, case):
    """Every number and table that a fit or an accumulator gives, as JSON holds them."""
    fit = saved.fit() if isinstance(saved, mf.Accumulator) else saved
    questions = {name: lambda name=name: getattr(fit, name) for name in STATISTICS} | {
        "conf_int": fit.conf_int,
        "test": lambda: fit.test(np.ones(len(fit.terms))).pvalue,
        "predict": lambda: fit.predict(case.new_rows, **case.keywords),
        "predict_interval": lambda: (
            fit.predict_interval(case.new_rows, "confidence", **case.keywords).upper
        ),
    }
    found = {"terms": list(fit.terms), "keys": str(fit.keys), "responses": str(fit.responses)}
    for name, ask in questions.items():
        try:
            found[name] = np.asarray(ask(), float).tolist()
        except AttributeError:  # this estimator does not define it
            continue
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.FitWarning)
    folder, recorded = Path(sys.argv[1]), {}
    for name, case in CASES.items():
        made = case.make()
        made.save(folder / f"{name}.mf")
        recorded[name] = json.dumps(answers(made, case))
    lines = ",\n".join(f'"{name}": {text}' for name, text in recorded.items())
    (folder / "answers.json").write_text(f"{{\n{lines}\n}}\n")
