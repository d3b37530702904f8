"""Repeated measures and overdispersed counts, against loops in R with nlme and glmmTMB."""

import io
import subprocess
import time

import numpy as np
import pandas as pd

import manyfit as mf

from .job import Case, beat, job, noise

_IN_R = """
suppressMessages(library({package})); d <- na.omit(read.csv(file("stdin")))
fit <- function() coef(summary({call}))
invisible(fit()); seconds <- min(replicate(2, system.time(fit())[[3]]))
cat(seconds, unlist(fit(){part})[2])
"""


def one_fit_in_r(frame, package, call, part, count, target, slope):
    """R times one fit itself, so that its start is not counted. A pause stands for that."""
    script = _IN_R.format(package=package, call=call, part=part)
    done = subprocess.run(
        ["Rscript", "-e", script], input=frame.to_csv(), capture_output=True, text=True, check=True
    )
    seconds, theirs = np.loadtxt(io.StringIO(done.stdout))
    assert abs(theirs - slope) < 1e-3
    return beat(package, lambda: time.sleep(seconds / 10), target, 10 * count)


@job("MMRM, 3k x 100 subjects x 4 visits", 3000, 100, 4)
@job("MMRM, 500 x 230 subjects x 7 visits", 500, 230, 7)
def visits(count, subjects, size):
    subject, visit = np.divmod(np.arange(subjects * size), size)
    Y = noise(0, subjects, size, count).cumsum(axis=1)
    Y[:, 1:][(noise(1, subjects, size - 1, count) > 1.4).cumsum(axis=1) > 0] = np.nan
    Y = Y.reshape(-1, count)
    frame = pd.DataFrame({"id": subject, "t": visit + 1, "arm": subject % 2, "y": Y[:, 0]})

    def fit(Y):
        return mf.mixed("~ arm * C(t)", frame, y=Y, groups="id", on="t", residual="unstructured")

    call = "gls(y ~ arm * factor(t), d, corSymm(form = ~ t | id), varIdent(form = ~ 1 | t))"
    theirs = one_fit_in_r(frame, "nlme", call, "", count, 1000, fit(Y[:, 0]).coef[1])
    return Case(lambda: fit(Y).pvalue, [theirs])


@job("mixed negative binomial, 2k x 600 rows, 20 groups", 2000, 600, 20)
@job("mixed negative binomial, 500 x 1,900 rows, 9 groups", 500, 1900, 9)
def overdispersed(count, rows, donors):
    rng = np.random.default_rng(0)
    donor = np.arange(rows) % donors
    x = noise(0, rows)
    means = np.exp(1 + 0.3 * x[:, None] + noise(1, donors, count)[donor] / 2)
    Y = rng.poisson(means * rng.gamma(2, 0.5, means.shape))
    frame = pd.DataFrame({"donor": donor, "arm": donor % 2, "x": x, "y": Y[:, 0]})

    def fit(Y):
        return mf.mixed("~ arm + x + (1 | donor)", frame, y=Y, family="negative_binomial")

    call = "glmmTMB(y ~ arm + x + (1 | donor), d, family = nbinom2)"
    theirs = one_fit_in_r(frame, "glmmTMB", call, "$cond", count, 500, fit(Y[:, 0]).coef[1])
    return Case(lambda: fit(Y).pvalue, [theirs])
