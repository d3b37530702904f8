"""Transforms that learn from the data, in all groups at once.

`learn` takes the finite values, their groups and their noise's `bounds`, and returns a state:
arrays with a row for each group. `apply` takes each row's place in those. `slope` is about the
least that an output moves with x, by which noise is carried through. `derivative` is exact.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .evaluation.harmonics import Harmonics
from .partition import Partition
from .splines import BSpline, CubicSpline, blur

_CANCELLED = 1e-13  # of a polynomial's first step: the most that the recurrence's rounding leaves


@dataclasses.dataclass
class Scale:
    center: Any = True
    scale: Any = True
    ddof: float = 1

    def __post_init__(self) -> None:
        """NumPy's True is a switch too, and not the number 1."""
        self.center, self.scale = (
            bool(own) if isinstance(own, np.bool_) else own for own in (self.center, self.scale)
        )

    def learn(self, x: np.ndarray, groups: Partition, noise: np.ndarray) -> dict:
        center = groups.mean(x) if self.center is True else self.center
        state = {"center": np.full(groups.groups, center, float)}
        if self.scale is True:
            squares = groups.total(np.square(x - state["center"][groups.owners]))
            sd = np.sqrt(squares / (groups.sizes() - self.ddof))
            state["scale"] = np.where(sd > 0, sd, 1)  # a constant stays zero
        elif self.scale is not False:
            state["scale"] = np.full(groups.groups, self.scale, float)
        return state

    def apply(self, x: np.ndarray, state: dict, owners: Any) -> np.ndarray:
        x = x - (state["center"][owners] if "center" in state else 0)
        return np.divide(x, state["scale"][owners], out=x) if "scale" in state else x

    def derivative(self, x: np.ndarray, state: dict, owners: Any) -> np.ndarray:
        return np.ones(len(x)) / (state["scale"][owners] if "scale" in state else 1)

    def slope(self, state: dict) -> np.ndarray:
        return 1 / np.abs(state.get("scale", np.ones(len(state["noise"]))))


@dataclasses.dataclass
class Polynomials:
    """Orthonormal on the rows, by the three-term recurrence pₖ₊₁ = (x − αₖ)·pₖ − βₖ·pₖ₋₁.

    Here αₖ = Σ x·pₖ² / Σ pₖ² and βₖ = Σ pₖ² / Σ pₖ₋₁². The state's "norms2" are those Σ pₖ².
    """

    degree: int = 1
    raw: bool = False

    @property
    def first_field(self) -> int:
        return 0 if self.raw else 1

    def learn(self, x: np.ndarray, groups: Partition, noise: np.ndarray) -> dict:
        """A degree that has too few distinct values is zero up to `slack`, and is not scaled."""
        if self.raw:
            return {}
        alpha, slack = np.zeros((2, groups.groups, self.degree))
        norms = np.ones((groups.groups, self.degree + 1))
        norms[:, 0] = groups.sizes()
        alpha[:, 0] = groups.mean(x)
        state = {"alpha": alpha, "norms2": norms, "slack": slack}
        vanished = False
        for k, column in enumerate(self._monic(x, state, groups.owners), 1):
            squares = column * column
            norm = groups.total(squares)
            least = 2 * blur(noise, alpha[:, 0]) + _CANCELLED * np.sqrt(norms[:, 1] / norms[:, 0])
            growth = np.sqrt(norm / norms[:, k - 1])
            vanished = vanished | ~(growth > (least if k > 1 else 0))
            norms[:, k] = np.where(vanished, 1, norm)
            if vanished.any():
                slack[:, k - 1] = np.where(vanished, 4 * groups.most(np.abs(column)), 0)
            if k < self.degree:
                centre = groups.total(squares * (x - alpha[:, 0][groups.owners])) / norms[:, k]
                alpha[:, k] = alpha[:, 0] + centre
        return state

    def _monic(self, x: np.ndarray, state: dict, owners: Any) -> Any:
        """Each degree in turn. It reads the state late, so that `learn` can fill it meanwhile."""
        norms = state["norms2"]
        before = 1.0
        column = x - state["alpha"][:, 0][owners]
        for k in range(1, self.degree):
            yield column
            step = (x - state["alpha"][:, k][owners]) * column
            before, column = column, step - (norms[:, k] / norms[:, k - 1])[owners] * before
        yield column

    def apply(self, x: np.ndarray, state: dict, owners: Any) -> np.ndarray:
        if self.raw:
            return np.stack([x**k for k in range(1, self.degree + 1)]).T
        columns = np.empty((self.degree, len(x)))
        for k, column in enumerate(self._monic(x, state, owners)):
            np.divide(column, np.sqrt(state["norms2"][:, k + 1])[owners], out=columns[k])
            if "slack" in state and state["slack"][:, k].any():
                columns[k, np.abs(column) <= state["slack"][:, k][owners]] = 0
        return columns.T

    def derivative(self, x: np.ndarray, state: dict, owners: Any) -> np.ndarray:
        """The recurrence, differentiated: p′ₖ₊₁ = pₖ + (x − αₖ)·p′ₖ − βₖ·p′ₖ₋₁."""
        if self.raw:
            return np.stack([k * x ** (k - 1) for k in range(1, self.degree + 1)]).T
        norms = state["norms2"]
        slopes = [np.zeros(len(x)), np.ones(len(x))]
        for k, monic in zip(range(1, self.degree), self._monic(x, state, owners), strict=False):
            step = monic + (x - state["alpha"][:, k][owners]) * slopes[k]
            slopes.append(step - (norms[:, k] / norms[:, k - 1])[owners] * slopes[k - 1])
        return np.stack(slopes[1:]).T / np.sqrt(norms[:, 1:])[owners]

    def slope(self, state: dict) -> np.ndarray | None:
        return None if self.raw else 1 / np.sqrt(state["norms2"][:, 1])


TRANSFORMS: dict[str, Callable] = {
    "center": lambda: Scale(scale=False),
    "scale": Scale,
    "standardize": lambda center=True, rescale=True, ddof=0: Scale(center, rescale, ddof),
    "poly": Polynomials,
    "bs": BSpline,
    "cr": CubicSpline,
    "cs": CubicSpline,
    "cc": functools.partial(CubicSpline, cyclic=True),
    "fourier": Harmonics,
}


def _median(groups: Partition, values: np.ndarray) -> np.ndarray:
    values, groups = groups.sort(values)
    return groups.quantiles(values, [0.5])[:, 0]


# Of a whole column, as in x.mean() or np.mean(x).
REDUCTIONS: dict[str, Callable] = {
    "mean": Partition.mean,
    "sum": Partition.total,
    "min": Partition.least,
    "max": Partition.most,
    "var": Partition.variance,
    "std": lambda groups, values, ddof=0: np.sqrt(groups.variance(values, ddof)),
    "median": _median,
}
