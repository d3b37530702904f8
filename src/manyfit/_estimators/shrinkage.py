"""Adds a penalty or a prior to least squares."""

import numpy as np

from .._engine.machine import check_memory
from .._engine.runner import Runner, all_flags, call
from .._engine.solving.iteration import Sheet
from .._engine.tables import Tables, allocate
from .._kernels.refit import shrink
from .._spec import Spec


def fit_shrunk(
    runner: Runner,
    spec: Spec,
    fitted: Tables,
    prior: shrink.Prior,
    shared: bool,
    reuse: bool = True,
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
    sheet = Sheet(spec, names, Tables(results, {}))
    seen = runner.split(
        lambda i, j: call(shrink.add_prior, old, prior, i, j, results, sheet.table),
        count,
        100 + terms**3,
    )
    return sheet.close(all_flags(seen))
