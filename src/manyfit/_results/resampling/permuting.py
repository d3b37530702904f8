"""The rules that every permutation test shares."""

from typing import Any

import numpy as np

TIE = 1e-9  # a draw that repeats the data must count, whatever its rounding
_SPANNED = 1e-9  # a model has a constant if it leaves less than this share of its squared length


def lacks_constant(basis: np.ndarray, roots: np.ndarray) -> Any:
    """No permutation moves a mean, so signs are flipped instead if the null model has no constant.

    `basis` is that model's (..., terms, rows), orthonormal. `roots` are those of the weights.
    """
    along_constant = np.einsum("...jn,...n->...j", basis, roots)
    return np.sum(along_constant**2, axis=-1) < (1 - _SPANNED) * np.sum(roots**2, axis=-1)


def single_step(statistics: np.ndarray, greatest: np.ndarray) -> np.ndarray:
    """Each T's family-wise p-value, (1 + #{T* ≥ T}) / (1 + draws), from each draw's greatest T*.

    It is the single-step method of Westfall and Young (1993), "Resampling-Based Multiple Testing".
    """
    below = np.searchsorted(np.sort(greatest), (1 - TIE) * statistics)
    return (1 + len(greatest) - below) / (1 + len(greatest))
