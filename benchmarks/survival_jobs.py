"""Cox models. The time of R's coxph.fit is from `peers.R`."""

import numpy as np

import manyfit as mf

from .job import Case, job, loop, noise, size_name


def cox(count, rows, terms, days=False):
    from statsmodels.duration.hazard_regression import PHReg

    rng = np.random.default_rng(1)
    X = noise(0, count, rows, terms)
    life = rng.exponential(size=(count, rows)) * np.exp(-X @ np.linspace(0.5, -0.2, terms))
    limit = rng.exponential(2.5, life.shape)
    time = np.minimum(life, limit)
    time = np.ceil(100 * time) if days else time
    event = life <= limit

    def fit_one(i):
        return PHReg(time[i], X[i], event[i], ties="efron").fit().pvalues

    peer = loop("statsmodels", fit_one, count, 10, 50)
    return Case(lambda: mf.cox(X, time, event=event).pvalue, [peer])


for size in (20_000, 300, 4), (2_000, 2_000, 8):
    job(f"cox {size_name(*size)}", *size)(cox)
job("cox 20kx300x4, tied times", 20_000, 300, 4, True)(cox)
