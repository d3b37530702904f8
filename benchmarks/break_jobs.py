"""Jobs of `breaks`. `breaks.R` times strucchange on the same model."""

import numpy as np

import manyfit as mf

from .job import Case, job, loop, make_stack, with_ones


def numpy_partitions(X, y, shortest, most=5):
    """The least squares with each number of breaks, from running sums of products."""
    Z = np.column_stack([with_ones(X), y])
    sums = np.pad(np.cumsum(Z[:, :, None] * Z[:, None], axis=0), [(1, 0), (0, 0), (0, 0)])
    first, stop = np.triu_indices(len(sums), shortest)
    squares = np.full((len(sums), len(sums)), np.inf)
    squares[first, stop] = np.linalg.cholesky(sums[stop] - sums[first])[:, -1, -1] ** 2
    tails = [squares[:, -1]]
    for _ in range(most):
        tails.append((squares + tails[-1]).min(axis=1))
    return [own[0] for own in tails]


@job("breaks 20kx200x4", 20_000, 200, 4, {})
@job("breaks 3kx500x7", 3000, 500, 7, {})
@job("breaks with AR(1) errors 3kx200x4", 3000, 200, 4, {"ar1": "estimate"})
def breaks(count, rows, terms, options):
    X, y = make_stack(count, rows, terms)
    y[::2, 3 * rows // 5 :] += 1.5
    shortest = int(0.15 * rows)
    peer = loop("NumPy loop", lambda i: numpy_partitions(X[i], y[i], shortest), count, 20)
    return Case(lambda: mf.breaks(X, y, **options).pvalue_break, [peer])
