"""`fourier(t, period, k)`: sin(2πjt / period) and cos(2πjt / period), for j from 1 to k."""

import dataclasses
from typing import Any

import numpy as np

from ..partition import Partition

_TURN = 360.0  # in degrees, whose sines are exact at each right angle


@dataclasses.dataclass
class Harmonics:
    """A transform as in `learned.py`, with nothing to learn."""

    period: float
    k: int = 1

    @property
    def fields(self) -> tuple[str, ...]:
        """At half the period, whole times have no sine. Its column is then zero, and aliased."""
        return tuple(f"{wave}{j}" for j in range(1, self.k + 1) for wave in ("sin", "cos"))

    def learn(self, x: np.ndarray, groups: Partition, noise: np.ndarray) -> dict:
        return {}

    def _waves(self, x: np.ndarray) -> np.ndarray:
        """As (k, 2, rows)."""
        from scipy.special import cosdg, sindg

        waves = np.empty((self.k, 2, len(x)))
        within_period = np.mod(x, self.period)
        for j in range(self.k):
            angle = _TURN * (j + 1) * within_period / self.period
            sindg(angle, out=waves[j, 0])
            cosdg(angle, out=waves[j, 1])
        return waves

    def apply(self, x: np.ndarray, state: dict, owners: Any) -> np.ndarray:
        return self._waves(x).reshape(2 * self.k, len(x)).T

    def derivative(self, x: np.ndarray, state: dict, owners: Any) -> np.ndarray:
        rates = 2 * np.pi / self.period * np.arange(1, self.k + 1)[:, None] * [1, -1]
        return (rates[..., None] * self._waves(x)[:, ::-1]).reshape(2 * self.k, len(x)).T

    def slope(self, state: dict) -> np.ndarray:
        return np.array([2 * np.pi / self.period])
