"""Adds a penalty or a prior to least squares."""

import numpy as np

from .._kernels import shrink
from .iteration import with_statistics
from .machine import check_memory
from .runner import Runner, call
from .tables import Tables, allocate


def fit_shrunk(
    runner: Runner, fitted: Tables, prior: shrink.Prior, shared: bool, reuse: bool = True
) -> Tables:
    """From least squares, whose tables are overwritten if `reuse`. Fits that share a factor
    still do if the prior is `shared`.
    """
    old, count, terms = fitted.results, len(fitted), fitted.regressors + 1
    results = old
    if not reuse:
        results = allocate(count, terms - 1, old.coef.shape[1] == terms, old.summary.shape[1] > 4)
    elif len(old.slots):
        slots = len(old.factors) if shared else count
        check_memory(8 * slots * old.factors.shape[1], f"The factors of {count:,} fits")
        results = old._replace(
            factors=np.empty((slots, old.factors.shape[1])), slots=old.slots[: count * shared]
        )
    names = shrink.RIDGE_STATISTICS if prior.flat < 0 else shrink.BAYES_STATISTICS
    statistics = np.empty((count, len(names)))
    seen = runner.split(
        lambda i, j: call(shrink.fit_shrunk, old, prior, i, j, results, statistics),
        count,
        100 + terms**3,
    )
    return with_statistics(
        Tables(results, {}, int(np.bitwise_or.reduce([0, *seen]))), names, statistics
    )
