"""What the likelihoods of some fits can be made from."""

from typing import Self

import numpy as np

from ...statistics import Statistics
from ..coefficients.evidence import Weighting
from ..coefficients.matrices import Evidence
from .iteration import LocalLikelihood

_SAME_DEVIANCE = 1e-5  # the share of it by which the fitted rows may differ, as in 32 bits


class RowSource:
    def take(self, fits: np.ndarray) -> Self:
        """For a set of the fits that is pooled on its own."""
        return self

    def design(self, own: Evidence, weighting: Weighting) -> Evidence:
        """Evidence whose roots span all that the likelihoods can say."""
        return own

    def likelihood(
        self, statistics: Statistics, own: Evidence, weighting: Weighting, bases: np.ndarray
    ) -> LocalLikelihood:
        """Of γ, where β = bases·γ. `own` is the evidence about γ at the fits' own estimates."""
        raise NotImplementedError


def check_same_rows(deviances: np.ndarray, fitted: np.ndarray, sizes: np.ndarray) -> None:
    """`fitted` is NaN where it is not to be compared, and `sizes` bound its rounding."""
    if (np.abs(deviances - fitted) > _SAME_DEVIANCE * (fitted + sizes)).any():
        raise ValueError(
            "These are not the rows that were fitted; pass the same X, y, weights and offset. "
            "Any freq_weights go into weights= here."
        )
