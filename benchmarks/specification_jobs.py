"""Every subset of some controls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
from scipy.special import stdtr

import manyfit as mf

from .job import Case, beat, job, noise

_TERMS = 3  # the intercept, x and a
_SAMPLE = 1 << 16  # of the subsets, on which NumPy is timed
_AT_ONCE = 2048


def make_table(rows, count):
    values = noise(0, rows, count + 3) + 0.5 * noise(1, rows, 1)
    controls = [f"c{j}" for j in range(count)]
    return pd.DataFrame(values, columns=["x", "a", *controls, "y"]), controls


def numpy_subsets(frame, subsets):
    """The p-values of the first terms. Subsets of one size are solved together, on all cores."""
    design = np.column_stack([np.ones(len(frame)), frame])
    products = design.T @ design
    marks = subsets[:, None] >> np.arange(design.shape[1] - _TERMS - 1) & 1
    sizes = marks.sum(axis=1)
    pvalue = np.empty((len(subsets), _TERMS))

    def solve(fits):
        columns = np.nonzero(np.pad(marks[fits], [(0, 0), (_TERMS, 0)], constant_values=1))[1]
        columns = columns.reshape(len(fits), -1)
        sides = np.zeros((*columns.shape, _TERMS + 1))
        sides[:, :_TERMS, :_TERMS] = np.eye(_TERMS)
        sides[..., -1] = products[columns, -1]
        solved = np.linalg.solve(products[columns[:, :, None], columns[:, None]], sides)
        df = len(frame) - columns.shape[1]
        variance = (products[-1, -1] - np.vecdot(solved[..., -1], sides[..., -1])) / df
        stderr = np.sqrt(variance[:, None] * np.diagonal(solved, 0, 1, 2)[:, :_TERMS])
        pvalue[fits] = 2 * stdtr(df, -np.abs(solved[:, :_TERMS, -1] / stderr))

    alike = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
    tasks = [own[k : k + _AT_ONCE] for own in alike for k in range(0, len(own), _AT_ONCE)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(solve, tasks))
    return pvalue


def specifications(rows, count):
    frame, controls = make_table(rows, count)
    sample = np.random.default_rng(0).choice(2**count, min(_SAMPLE, 2**count), replace=False)

    def ours():
        return mf.specifications("y ~ x + a", frame, controls).pvalue

    assert np.allclose(ours()[sample], numpy_subsets(frame, sample), rtol=1e-8, atol=0)
    peer = beat("NumPy's solves", lambda: numpy_subsets(frame, sample), 20, 2**count / len(sample))
    return Case(ours, [peer])


for size in (1000, 20), (300, 18):
    job(f"specifications {size[1]} controls, {size[0]} rows", *size)(specifications)
