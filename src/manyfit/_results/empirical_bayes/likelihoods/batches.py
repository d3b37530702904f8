"""The rows of fits that have one linear predictor, as dense arrays."""

from typing import NamedTuple

import numpy as np

from ...resampling.bundles import Bundle

BATCH_CELLS = 1 << 15  # of y, so that a batch's working arrays stay in cache


class RowBatch(NamedTuple):
    """Designs with equally many rows. One that is not usable has a weight of 0."""

    fits: np.ndarray  # (designs, responses)
    columns: np.ndarray  # (designs, terms, rows)
    y: np.ndarray  # (designs, responses, rows)
    weights: np.ndarray  # (designs, 1, rows)
    offset: np.ndarray  # the same

    @classmethod
    def of(cls, bundle: Bundle) -> "RowBatch":
        weights = bundle.weights[:, None]
        columns = np.concatenate([weights > 0] * bundle.intercept + [bundle.X.mT], axis=1)
        offset = bundle.named.get("offset", np.zeros(bundle.weights.shape))[:, None]
        return cls(bundle.fits, columns, bundle.y, weights, offset)

    def renumbered(self, numbers: np.ndarray) -> "RowBatch":
        """Without the fits whose new number is −1."""
        designs, responses = np.nonzero(numbers[self.fits] >= 0)
        return RowBatch(
            numbers[self.fits[designs, responses, None]],
            self.columns[designs],
            self.y[designs, responses, None],
            self.weights[designs],
            self.offset[designs],
        )

    def predictors(self, coef: np.ndarray) -> np.ndarray:
        return coef[self.fits] @ self.columns + self.offset

    def products(self) -> np.ndarray:
        """Each row's xxᵀ, packed."""
        first, second = np.tril_indices(self.columns.shape[1])
        return self.columns[:, first] * self.columns[:, second]

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.weights > 0, self.weights * values, 0)


def _padded(batches: list[RowBatch]) -> RowBatch:
    """As one, with as many rows as the last."""
    rows = batches[-1].y.shape[2]
    fits, *by_row = zip(*batches, strict=True)

    def lengthened(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, 0), (0, 0), (0, rows - array.shape[2])])

    joined = [np.concatenate([*map(lengthened, arrays)]) for arrays in by_row]
    return RowBatch(np.concatenate(fits), *joined)


def join_small(batches: list[RowBatch]) -> list[RowBatch]:
    """Ragged groups come as many small batches, whose calls would cost more than their padding."""
    runs: list[list[RowBatch]] = []
    fits = responses = 0
    for batch in sorted((own for own in batches if own.y.size), key=lambda own: own.y.shape[1:]):
        fits += batch.fits.size
        if batch.y.shape[1] != responses or fits * batch.y.shape[2] > BATCH_CELLS:
            runs.append([])
            fits = batch.fits.size
            responses = batch.y.shape[1]
        runs[-1].append(batch)
    return [run[0] if len(run) == 1 else _padded(run) for run in runs]
