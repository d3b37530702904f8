"""Five-fold cross-validation, beside one fit of the same rows and a scikit-learn loop."""

import numpy as np
import pandas as pd

import manyfit as mf

from .job import Case, beat, job, loop, make_stack, noise, size_name


def beside_own_fit(estimator, *arguments, folds=5, times, **keywords):
    def fit():
        return getattr(estimator(*arguments, **keywords), "pvalue", None)

    def validate():
        return mf.cross_validate(estimator, *arguments, folds=folds, **keywords).rmse

    return Case(validate, [beat("own fit", fit, 1 / times)])


def stack(count, rows, terms):
    from sklearn import linear_model, model_selection

    X, y = make_stack(count, rows, terms)
    model = linear_model.LinearRegression()
    case = beside_own_fit(mf.ols, X, y, times=3)
    peer = loop(
        "scikit-learn", lambda i: model_selection.cross_val_predict(model, X[i], y[i]), count, 20
    )
    return Case(case.ours, [*case.baselines, peer])


for size in (1_000_000, 20, 4), (90_000, 87, 9):
    job(f"cross_validate ols {size_name(*size)}", *size)(stack)


@job("cross_validate ols, a backtest of 30k products", mf.Forward(5, 4, "week"))
def backtest(folds):
    keys = np.repeat(np.random.default_rng(0).choice(10**9, 30_000, False), 104)
    table = pd.DataFrame({"sku": keys, "week": np.arange(len(keys)) % 104})
    table["price"], table["units"] = np.exp(noise(0, 2, len(keys)))
    return beside_own_fit(mf.ols, "log(units) ~ log(price)", table, by="sku", folds=folds, times=3)


@job("cross_validate robust 50kx87x9", mf.robust)
@job("cross_validate ridge 50kx87x9", mf.ridge, 1.0)
@job("cross_validate lasso 50kx87x9", mf.lasso, 0.1)
def others(estimator, *own):
    return beside_own_fit(estimator, *make_stack(50_000, 87, 9), *own, times=6)


@job("cross_validate logit 10kx200x4")
def logit():
    X, y = make_stack(10_000, 200, 4)
    return beside_own_fit(mf.glm, X / 3, y + 3 * noise(2, *y.shape) > 0, "binomial", times=6)
