"""The smaller models against which a smooth is tested."""

from typing import Literal, NamedTuple

import numpy as np

from .layout import Curve, Layout, Smooth


class Null(NamedTuple):
    """What is left of a smooth: nothing, one line, or one curve for all its levels."""

    smooth: Smooth
    left: Literal["nothing", "line", "curve"]
    level: int | None = None  # if it concerns that level's curve alone

    @classmethod
    def without(cls, curve: Curve) -> "Null":
        return cls(curve.smooth, "nothing", curve.level if curve.smooth.levels else None)

    def ties(self, layout: Layout) -> np.ndarray:
        """For each term the first that it equals, which may be itself; or −1 if it is zero."""
        ties = np.arange(layout.terms)
        curves = layout.curves_of(self.smooth)
        shared = {"nothing": 0, "line": 1, "curve": self.smooth.size - 1}[self.left]
        for curve in curves if self.level is None else [curves[self.level]]:
            ties[curve.terms] = -1
            ties[curve.terms[:shared]] = curves[0].terms[:shared]
        return ties


def all_nulls(layout: Layout) -> list[Null]:
    """In the order in which a fit keeps what it has found of them."""
    nulls = []
    for smooth in layout.smooths:
        nulls.append(Null(smooth, "nothing"))
        if smooth.has_line:
            nulls.append(Null(smooth, "line"))
        if smooth.levels:
            nulls.append(Null(smooth, "curve"))
            nulls += map(Null.without, layout.curves_of(smooth))
    return nulls
