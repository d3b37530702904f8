"""Tests of smooths, and a lasso's penalty factors, beside the same fits without them."""

import numpy as np

import manyfit as mf

from .job import Case, beat, job, noise


def tested_smooth(family, smooth):
    X = np.dstack([noise(0, 10_000, 200), noise(1, 10_000, 200) > 0])
    y = np.sin(X[..., 0]) + noise(2, 10_000, 200)
    y = y if family == "gaussian" else y > 0

    def fit():
        return mf.gam(X, y, family, smooth={0: smooth})

    return Case(lambda: fit().test("s(x1)").pvalue, [beat("own fit", lambda: fit().pvalue)])


job("gam, tested 10kx200", "gaussian", 10)(tested_smooth)
job("gam, logit tested 10kx200", "binomial", 10)(tested_smooth)
job("gam, cycle tested 10kx200", "gaussian", {"period": 2 * np.pi})(tested_smooth)
job("gam, two levels tested 10kx200", "gaussian", {"by": 1})(tested_smooth)


def kept_terms(shape):
    X = noise(0, *shape)
    y = X[..., :4] @ [1, -1, 0.5, 0.2] + noise(1, *shape[:-1])
    penalty = np.arange(shape[-1]) >= 2
    plain = beat("own, with no factors", lambda: mf.lasso(X, y).coef)
    return Case(lambda: mf.lasso(X, y, penalty=penalty).coef, [plain])


job("lasso_path, kept terms 20kx100x10", (20_000, 100, 9))(kept_terms)
job("wide lasso_path, kept terms 100x20000", (100, 20_000))(kept_terms)
