"""SciPy's sparse matrices, whose columns are made dense a few at a time."""

import sys
import threading
from typing import Any

import numpy as np

from ..._engine.describe import address
from ..._kernels.batch.sparse import ChosenColumns, CompressedRows, Packed, copy_columns

_STRETCH = 1 << 20  # entries compared at a time


def is_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def _is_sorted(major: np.ndarray, minor: np.ndarray) -> bool:
    """By the first coordinate and then by the second, with no pair repeated."""
    for first in range(0, len(major), _STRETCH):
        steps, within = (np.diff(own[first : first + _STRETCH + 1]) for own in (major, minor))
        if not ((steps > 0) | ((steps == 0) & (within > 0))).all():
            return False
    return True


def _compressed(matrix: Any) -> Any:
    """Coordinates that are sorted either way, as CSR or CSC that shares their memory."""
    from scipy.sparse import csr_array

    for turned in False, True:
        major, minor = matrix.coords[::-1] if turned else matrix.coords
        if _is_sorted(major, minor):
            compressed = csr_array(matrix.shape[::-1] if turned else matrix.shape)
            edges = np.searchsorted(major, np.arange(compressed.shape[0] + 1, dtype=major.dtype))
            compressed.indptr = edges.astype(minor.dtype)
            compressed.indices = minor
            compressed.data = matrix.data
            return compressed.T if turned else compressed
    return matrix


def _by_rows(matrix: Any) -> CompressedRows | None:
    """A view of the matrix's own arrays, or None if the kernel cannot read those."""
    if matrix.format != "csr" or matrix.dtype.itemsize > 8:
        return None
    arrays = matrix.indices, matrix.data
    if not (all(own.flags.c_contiguous for own in arrays) and matrix.has_canonical_format):
        return None
    columns, values = (Packed(address(own), own.itemsize) for own in arrays)
    return CompressedRows(matrix.indptr.astype(np.int64), columns, values)


class SparseColumns:
    """A matrix that is read where it lies, unless its entries are out of order or repeated. Then
    it is copied once, and stays sparse.
    """

    def __init__(self, matrix: Any, name: str) -> None:
        if matrix.ndim != 2:
            raise ValueError(f"{name} has shape {matrix.shape}; a sparse one must have two axes.")
        self.shape = matrix.shape
        self.dtype = matrix.dtype
        matrix = _compressed(matrix) if matrix.format == "coo" else matrix
        self._rows = _by_rows(matrix)
        self._matrix = matrix.tocsc() if self._rows is None else matrix
        self._thread = threading.local()  # each mostly reads on from where it stopped

    def read(self, columns: slice | np.ndarray) -> np.ndarray:
        """As (rows, columns), in the matrix's dtype. No column may be listed twice."""
        if self._rows is None:
            return self._matrix[:, columns].toarray()
        if isinstance(columns, slice):
            columns = np.arange(*columns.indices(self.shape[1]))
        dense = np.zeros((self.shape[0], len(columns)), self.dtype)
        if not dense.size:
            return dense
        if not hasattr(self._thread, "cursors"):
            self._thread.cursors = self._rows.edges[:-1].copy()
        first = int(columns.min())
        places = np.full(columns.max() + 1 - first, -1)
        places[columns - first] = np.arange(len(columns))
        wanted = ChosenColumns(first, places, len(columns), address(dense))
        copy_columns(self._rows, self._thread.cursors, wanted)
        return dense
