"""The fast path for a fit with so many terms that BLAS and LAPACK beat the lanes."""

import itertools

import numpy as np

from ..._jit.lanes import WIDTH
from ..._kernels.batch.problems import BLOCK, Problems, Work
from ..._kernels.batch.results import DOUBTFUL, Results
from ..._kernels.ols.wide import fit_factored, weigh_blocks
from ..data import NO_INTS
from ..machine import check_memory
from ..runner import call

_BLOCKS_AT_ONCE = 4  # rows enough for BLAS to reach its peak


def _cross_products(problems: Problems, fit: int, state: np.ndarray) -> np.ndarray:
    from scipy.linalg.blas import dsyrk

    size, work = problems.regressors + 2, Work(NO_INTS, fit, fit + 1, True)
    columns = np.empty((size, _BLOCKS_AT_ONCE * WIDTH * BLOCK))
    products = np.zeros((size, size), order="F")
    for first in itertools.count(0, _BLOCKS_AT_ONCE):
        filled = call(weigh_blocks, problems, work, first, state, columns)
        if not filled:
            break
        products = dsyrk(1.0, columns[:, :filled].T, 1.0, products, trans=True, overwrite_c=True)
    return products.T


def fit_wide(problems: Problems, fit: int, results: Results) -> int:
    """Returns the fit's flags."""
    from scipy.linalg.lapack import dpotrf, dtrtri

    size, first = problems.regressors + 2, int(not problems.intercept)
    check_memory(120 * size**2, "The workspace for this many terms")
    state, inside = np.zeros((3, size)), np.tri(size, dtype=bool)
    square = _cross_products(problems, fit, state)
    triangles, terms = np.empty((3, size * (size + 1) // 2)), slice(first, size - 1)
    triangles[0] = square[inside]
    upper, failed = dpotrf(square[terms, terms].T)
    if failed or not np.isfinite(triangles[0]).all():
        results.flags[fit] = DOUBTFUL
        return DOUBTFUL
    square[:, :first], square[terms, terms] = 0, upper.T
    np.fill_diagonal(square[terms, terms], 1 / upper.diagonal())
    triangles[1] = square[inside]
    square[terms, terms] = dtrtri(upper, overwrite_c=True)[0].T
    triangles[2] = square[inside]
    del square, upper
    return call(fit_factored, problems, fit, state, triangles, results)
