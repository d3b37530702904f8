"""Least squares by the singular value decomposition, as `numpy.linalg.lstsq` defines it."""

import numpy as np

from .._kernels.svd import Answers, least_squares
from .data import Block, Data, describe
from .machine import check_memory
from .runner import Runner, call
from .schedule import for_each

# Past these, LAPACK on one problem at a time is faster than Jacobi rotations in lanes.
_MOST_UNKNOWNS, _MOST_COLUMNS = 40, 64


def _by_lapack(runner: Runner, data: Data, rcond: float, answers: Answers) -> None:
    def solve(problem: int) -> None:
        place = np.unravel_index(problem, data.axes)
        a, b = (
            block.at(
                tuple(i % size for i, size in zip(place, block.values.shape, strict=False))
            ).floats()
            for block in (data.regressors[0], data.response)
        )
        for table in answers:
            table[problem] = np.nan
        if not np.isfinite(a).all():
            return
        left, singular, right = np.linalg.svd(a, full_matrices=False)
        rank = np.count_nonzero(singular > rcond * singular[0])
        with np.errstate(all="ignore"):
            projected = left[:, :rank].T @ b
            answers.solution[problem] = ((right[:rank].T / singular[:rank]) @ projected).ravel()
            if rank == a.shape[1] < len(a):
                residuals = left @ projected
                residuals -= b
                answers.residuals[problem] = np.einsum("ij,ij->j", residuals, residuals)
        answers.singular[problem], answers.rank[problem] = singular, rank

    for problem in range(data.count):  # LAPACK brings its own threads
        solve(problem)


def minimum_norm(runner: Runner, data: Data, rcond: float) -> Answers:
    """The response block may have several columns. There must be rows and unknowns."""
    count, unknowns, responses = data.count, data.width, data.response.values.shape[-1]
    check_memory(
        8 * count * (unknowns + 1) * (responses + 1), f"The solutions of {count:,} problems"
    )
    answers = Answers(
        np.empty((count, unknowns * responses)),
        np.empty((count, responses)),
        np.empty((count, min(data.rows, unknowns))),
        np.empty((count, 1)),
    )
    if unknowns > _MOST_UNKNOWNS or unknowns + responses > _MOST_COLUMNS:
        _by_lapack(runner, data, rcond, answers)
    else:
        problems = describe(data, runner.stop)
        for_each(
            runner, data, lambda work: call(least_squares, problems, work, rcond, answers), effort=6
        )
    return answers


def singular_values(runner: Runner, matrices: np.ndarray) -> np.ndarray:
    count, rows, _ = matrices.shape
    data = Data([Block(matrices)], Block(np.zeros((1, rows, 1))), (count,), rows)
    return minimum_norm(runner, data, 0.0).singular
