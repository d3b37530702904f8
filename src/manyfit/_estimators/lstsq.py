from typing import Any

import numpy as np

from .._engine.data import Block, Data
from .._engine.minimum_norm import minimum_norm, single_solver
from .._engine.runner import Runner
from .._inputs.arrays import as_block
from .._inputs.shapes import broadcast

_EPSILON = 2.0**-52


def _read(value: Any, name: str) -> Block:
    block = as_block(value, name)
    if block.values.dtype.kind in "mM" or block.values.dtype == np.float16:
        raise TypeError(
            f"array type {block.values.dtype} is unsupported in linalg; convert {name} to float64."
        )
    return block


def _batch_shape(a: tuple, b: tuple) -> tuple:
    if len(a) < 2 or len(b) not in (len(a) - 1, len(a)):
        raise np.linalg.LinAlgError(
            f"a has shape {a} and b has shape {b}. a must be (..., m, n), and b (..., m) or "
            "(..., m, k) with as many leading axes."
        )
    batch = broadcast(a[:-2], b[: len(a) - 2])
    if batch is None or b[len(a) - 2] != a[-2]:
        raise np.linalg.LinAlgError(
            f"Incompatible dimensions: a has shape {a} and b has shape {b}."
        )
    return batch


def _empty(a: Block, b: Block, batch: tuple) -> tuple:
    """With no rows or no unknowns, nothing is explained."""
    (rows, unknowns), responses = a.values.shape[-2:], b.values.shape[-1]
    left = np.square(b.floats()).sum(axis=-2) if rows else np.full(responses, np.nan)
    return (
        np.zeros((*batch, unknowns, responses)),
        np.broadcast_to(left, (*batch, responses)).copy(),
        np.empty((*batch, 0)),
        np.zeros(batch),
    )


def _cutoff(rcond: float | None, shape: tuple) -> float:
    if rcond is None:
        return _EPSILON * max(shape[-2:])
    return float(rcond) if 0 < rcond < 1 else _EPSILON / 2  # LAPACK's reading


def _of_one(residuals: np.ndarray, ranks: np.ndarray, shape: tuple) -> tuple:
    rank = ranks.item()
    if rank != rank:
        raise np.linalg.LinAlgError(
            "SVD did not converge in Linear Least Squares: a has a NaN or an infinity."
        )
    return residuals if rank == shape[1] < shape[0] else residuals[:0], np.int32(rank)


def lstsq(
    a: Any, b: Any, rcond: float | None = None, *, threads: int | None = None
) -> tuple[Any, Any, Any, Any]:
    """`numpy.linalg.lstsq` for real input, which also takes stacks.

    Parameters
    ----------
    a : (..., m, n) array
    b : (..., m) or (..., m, k) array
        It holds vectors exactly when ``b.ndim == a.ndim - 1``.
    rcond : float, optional
        Singular values at most this share of the largest count as zero. By default,
        float64's epsilon times max(m, n).

    Returns
    -------
    x : (..., n) or (..., n, k) array
        The solution of least norm.
    residuals : (..., k) array, with k = 1 for vectors
        Sums of squares. If the rank is under n or m ≤ n it is empty, or NaN in a stack.
    rank : (...) int32
    s : (..., min(m, n)) array
        The singular values.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the shapes disagree, or a single `a` is not finite. In a stack that problem's results
        are NaN, with rank 0.

    Examples
    --------
    >>> mf.lstsq([[1, 0], [1, 1], [1, 2]], [1, 2, 4])[0].round(4)
    array([0.8333, 1.5   ])
    """
    if type(a) is np.ndarray is type(b) and threads is None:
        solve = single_solver(a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype)
        if solve is not None:
            x, residuals, singular, rank = solve(a, b, _cutoff(rcond, a.shape))
            return (
                x[0] if b.ndim == 1 else x.reshape(a.shape[1], -1),
                *_of_one(residuals[0], rank, a.shape),
                singular[0],
            )
    a, b = _read(a, "a"), _read(b, "b")
    shape, vectors = a.values.shape, b.values.ndim < a.values.ndim
    batch, (rows, unknowns) = _batch_shape(shape, b.values.shape), shape[-2:]
    b = b.at((..., None)) if vectors else b
    responses = b.values.shape[-1]
    if rows and unknowns:
        data = Data(
            [a], b if responses else Block(np.zeros((*b.values.shape[:-1], 1))), batch, rows
        )
        x, residuals, singular, rank = minimum_norm(Runner(threads), data, _cutoff(rcond, shape))
        if not responses:
            x, residuals = x[:, :0], residuals[:, :0]
    else:
        x, residuals, singular, rank = _empty(a, b, batch)
    x = x.reshape((*batch, unknowns) if vectors else (*batch, unknowns, responses))
    residuals = residuals.reshape(*batch, responses)
    singular = singular.reshape(*batch, min(rows, unknowns))
    if batch:
        rank = np.fmax(rank, 0).astype(np.int32).reshape(batch)
    else:
        residuals, rank = _of_one(residuals, rank, shape)
    if a.values.dtype.char == "f" == b.values.dtype.char:
        with np.errstate(over="ignore"):
            x, residuals, singular = (
                values.astype(np.float32) for values in (x, residuals, singular)
            )
    return x, residuals, rank, singular
