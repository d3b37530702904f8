"""The rows of fits that have one linear predictor, as dense arrays."""

from typing import NamedTuple

import numpy as np

from ...resampling.bundles import Bundle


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
