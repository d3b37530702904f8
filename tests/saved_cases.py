"""A small fit of each estimator in each layout, from which the saved fixtures are made.

`python tests/saved_cases.py FOLDER` saves each that the folder lacks with the installed manyfit,
beside all that it answers. A release that changes the format adds a folder, and a new estimator a
case; a file that is there never changes.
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
    df_terms knots levels tau mann_kendall censored correlation rho selected thresholds icc
    df_smooths loss_curve rate half_width first_stage_f first_stage_pvalue sargan sargan_pvalue
    wu_hausman wu_hausman_pvalue metric press path_alpha path_coef effect_size components
    pvalue_break frequency pvalue_peak power amplitude phase false_alarm frequencies error_cov
    r2_within absorbed dropped clusters df_prior var_prior stat lags half_life pvalue_fwer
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
    "day": pd.date_range("2020", periods=ROWS, unit="us"),
})  # fmt: skip
cube = xr.DataArray(
    many[:, :4].reshape(ROWS, 2, 2), {"t": x, "lat": [40.0, 41.0]}, ["t", "lat", "lon"]
)
troubled = np.tile(np.column_stack([x, table["z"]]), (6, 1, 1))
troubled[1, 1:], troubled[2, 0], troubled[3, :, 1], troubled[4, 3:] = np.nan, np.inf, 2 * x, np.nan
troubled[5, :, 1] = y


a, b, c, u, e = noise(7, 5, 240)
survey = pd.DataFrame({
    "a": a, "b": b, "c": c, "g": np.repeat(["north", "south"], 120), "id": np.arange(240) // 6,
    "y": 3 + a + u, "price": b + c + u / 2 + e, "works": b + e > -0.4,
    "rating": np.digitize(a + u, [-0.7, 0.7]), "grade": np.digitize(u + e, [-1, 0, 1]),
    "case": np.arange(240) // 3, "mode": list("xyz") * 80, "wave": np.arange(240) % 6,
})  # fmt: skip
survey["score"] = survey.y + noise(8, 40)[survey.id] * (1 + b / 2) + noise(9, 40)[survey.id]
survey["visits"] = np.round(np.exp(survey.score / 3))
survey["wage"] = (survey.y + e / 2).where(survey.works)
survey["chosen"] = survey.score == survey.groupby("case").score.transform("max")


def growth(x, height, rate):
    return height * np.exp(rate * x)


def counts(y, x, level, slope):
    return y * (level + slope * x) - np.exp(level + slope * x)


def mean_count(x, level, slope):
    return np.exp(level + slope * x)


def code_of(name):
    """What `mf.load` needs beside the file."""
    if name.startswith("mle"):
        return {"model": counts, "mean": mean_count}
    return {"model": growth} if name.startswith(("curve_fit", "mixed_curve")) else {}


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


def by_region(fit, text, *options, **more):
    return Case(lambda: fit(text, survey, *options, by="g", **more), survey)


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
    "absorbed": by_region(mf.ols, "score ~ a | id + wave", cov=mf.Cluster("id")),
    "absorbed_counts": by_region(mf.glm, "visits ~ a | id", "poisson"),
    "firth": by_region(mf.glm, "works ~ b", "binomial", firth=True),
    "moderated": Case(lambda: mf.ols(x, many).moderate(), x[:3]),
    "joint_bayes": Case(
        lambda: mf.bayes(x, many[:, 3:5], mf.MatrixNormalInverseWishart(precision=0.5, df=5)), x[:3]
    ),
    "scan": Case(lambda: mf.scan(many, y, x), None),
    "scan_hits": Case(lambda: mf.scan(many, many[:, 3:6], max_pvalue=1e-9), None),
    "scan_interaction": Case(lambda: mf.scan(many, y, interaction=x), None),
    "scan_near": Case(
        lambda: mf.scan(many[:, 3:], many[:, :3], near=(range(14), [0, 5, 9], 2), draws=19), None
    ),
    "scan_cox": Case(lambda: mf.scan(many, y, x, "cox", event=noise(4, ROWS) < 1), None),
    "iv": by_region(mf.iv, "y ~ a | price ~ b + c"),
    "mixed": by_region(mf.mixed, "score ~ a + (1 + b | id)"),
    "mixed_crossed": by_region(mf.mixed, "score ~ a + (1 | id) + (1 | wave)"),
    "mixed_counts": by_region(mf.mixed, "visits ~ a + (1 | id)", family="poisson"),
    "mixed_overdispersed": by_region(mf.mixed, "visits ~ a + (1 | id)", family="negative_binomial"),
    "mixed_unstructured": by_region(
        mf.mixed, "score ~ a", groups="id", on="wave", residual="unstructured"
    ),
    "mixed_ar1": by_region(mf.mixed, "score ~ a", groups="id", on="wave", residual="ar1"),
    "mixed_curve": Case(
        lambda: mf.mixed_curve(
            growth, a, survey.score.values, groups=survey.id.values, random=["height"], p0=[3, 0.3]
        ),
        a,
        {"groups": survey.id.values},
    ),
    "curve_fit_shared": Case(
        lambda: mf.curve_fit(growth, x, y, shared=["rate"], groups=table["s"].to_numpy()),
        x,
        {"groups": table["s"].to_numpy()},
    ),
    "gee": by_region(mf.gee, "visits ~ a", groups="id", family="poisson"),
    "gee_unstructured": by_region(mf.gee, "score ~ a", groups="id", corr="unstructured", on="wave"),
    "gam": by_region(mf.gam, "y ~ b + s(a)"),
    "gam_counts": by_region(mf.gam, "visits ~ s(a, k=6) + s(b, k=5)", "poisson"),
    "gam_cycle": by_region(mf.gam, "visits ~ s(a, k=5, by=mode) + s(b, k=6, period=3)", "poisson"),
    "multinomial": by_region(mf.multinomial, "rating ~ a"),
    "ordered": by_region(mf.ordered, "rating ~ a + b"),
    "censored": by_region(mf.censored, "I(np.maximum(y, 2.5)) ~ a", lower=2.5),
    "heckman": by_region(mf.heckman, "wage ~ a", selection="works ~ a + b"),
    "heckman_twostep": by_region(mf.heckman, "wage ~ a", selection="works ~ b", method="twostep"),
    "choice": by_region(mf.choice, "chosen ~ a + mode", case="case"),
    "choice_matched": by_region(mf.choice, "works ~ a + b", case="id"),
    "cox": by_region(mf.cox, "visits ~ a + b", event="works", strata="mode"),
    "choice_mixed": by_region(mf.choice, "chosen ~ a + b", case="case", random=["b"], draws=32),
    "choice_probit": Case(
        lambda: mf.choice("chosen ~ a", survey, case="case", alternative="mode", link="probit"),
        survey,
    ),
    "multivariate_probit": by_region(mf.multivariate_probit, "works + I(grade > 1) ~ b"),
    "polyserial": Case(lambda: mf.polyserial(survey.a, survey.rating, by=survey.g), None),
    "polychoric": Case(lambda: mf.polychoric(survey.grade, survey.rating, by=survey.g), None),
    "mle": Case(lambda: mf.mle(counts, a, survey.visits.values, [1, 0], mean=mean_count), a[:5]),
    "lasso": by_region(mf.lasso, "y ~ a + b + c"),
    "lasso_counts": by_region(mf.lasso, "visits ~ a + b + c", 0.1, family="poisson"),
    "lasso_kept": by_region(mf.lasso, "y ~ a + b + c", 0.5, penalty={"b": 0}),
    "lars": by_region(mf.lars, "y ~ a + b + c", "lasso"),
    "stepwise": by_region(mf.stepwise, "y ~ a + b + c"),
    "pcr": by_region(mf.pcr, "y ~ a + b + c", 2),
    "pls": by_region(mf.pls, "y ~ a + b + c", 2),
    "constrained": by_region(mf.constrained, "y ~ a + b + c", (0, 1), "a + b + c = 1"),
    "gradient_descent": by_region(mf.gradient_descent, "y ~ a + b"),
    "segmented": by_region(mf.segmented, "I(abs(a) + b / 9) ~ a"),
    "breaks": by_region(mf.breaks, "I(y + 9 * (b > 0)) ~ a", on="b"),
    "spectrum": by_region(mf.spectrum, "y ~ a", [0.1, 0.35, 0.7]),
    "kernel_regression": by_region(mf.kernel_regression, "y ~ a + b"),
    "interval_predictor": by_region(mf.interval_predictor, "y ~ a"),
    "specifications": Case(
        lambda: mf.specifications("y ~ a", survey, ["b", "c"], by="g", cov="HC1"), None
    ),
    "unit_root": Case(lambda: mf.unit_root("y", table, by="g", on="day"), None),
    "unit_root_kpss": Case(lambda: mf.unit_root(many.T, "kpss", "ct"), None),
    "cointegration": Case(lambda: mf.cointegration("y ~ x + z", table, by="g", on="day"), None),
    "cointegration_pairs": Case(lambda: mf.cointegration(table[["x", "y", "z"]].cumsum()), None),
    "necessity": by_region(mf.necessity, "y ~ a", draws=99),
    "autoregression": Case(
        lambda: mf.autoregression("y", table.drop(16), 3, select="aic", by="g", on="day"), None
    ),
    "var": Case(lambda: mf.var("y + z ~ 1", table.drop(16), 2, by="g", on="day"), None),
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
    if case.new_rows is None:
        del questions["predict"], questions["predict_interval"]
    if "groups" in case.keywords or hasattr(fit, "half_width"):  # neither has one for the mean
        del questions["predict_interval"]
    if hasattr(fit, "forecast"):
        questions["forecast"] = lambda: fit.forecast(3).conf_int()
        questions["times"] = lambda: fit.forecast(3).times.astype("M8[D]").astype(int)
    if hasattr(fit, "concordance"):
        questions["concordance"] = lambda: fit.concordance
        questions["survival"] = lambda: fit.survival(case.new_rows[::40], [2, 4]).conf_int()
    if hasattr(fit, "variances"):
        questions["variances"] = lambda: pd.DataFrame(fit.variances).select_dtypes(float)
    if hasattr(fit, "variances") or hasattr(fit, "absorbed"):
        questions["effects"] = lambda: pd.DataFrame(fit.effects())["effect"]
    found = {"terms": list(fit.terms), "keys": str(fit.keys), "responses": str(fit.responses)}
    for name, ask in questions.items():
        try:
            found[name] = np.asarray(ask(), float).tolist()
        except AttributeError:  # this estimator does not define it
            continue
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.FitWarning)
    folder = Path(sys.argv[1])
    record = folder / "answers.json"
    recorded = json.loads(record.read_text()) if record.exists() else {}
    for name, case in CASES.items():
        if name in recorded:
            continue
        made = case.make()
        made.save(folder / f"{name}.mf")
        recorded[name] = answers(made, case)
        lines = ",\n".join(f'"{name}": {json.dumps(own)}' for name, own in recorded.items())
        record.write_text(f"{{\n{lines}\n}}\n")
