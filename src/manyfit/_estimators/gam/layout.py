"""Which terms an additive model has.

Each regressor is linear or has one smooth. A smooth is one *curve*, or with `by` a curve for each
level. A curve of k splines has k − 1 terms. The first is the regressor itself, its *line*, and the
rest are penalised; but a cycle has no line, and all of its terms are penalised.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._checks import is_count, is_number

FEWEST_SPLINES = 4
MOST_SPLINES = 100
_LEVEL_DIGITS = 10  # so that contrasts which are not whole numbers still give exactly 0 and 1


class Smooth(NamedTuple):
    """Its fields are part of the saved format."""

    column: int
    size: int  # its number of splines
    variable: str
    period: float | None = None
    factor: str | None = None  # as it was given to `by`
    levels: Sequence[str] = ()
    by: Sequence[int] = ()  # the factor's columns
    decoding: Sequence[Sequence[float]] = ()  # each level's indicator, in a constant and those

    @property
    def has_line(self) -> bool:
        return self.period is None

    def in_words(self) -> str:
        period = "" if self.period is None else f" with period {self.period:.10g}"
        return self.variable + period + (f" by {self.factor}" if self.levels else "")

    def indicators(self, columns: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Of each level, from all the regressors."""
        found = []
        for constant, *weights in self.decoding:
            parts = (weight * columns[k] for weight, k in zip(weights, self.by, strict=True))
            found.append(np.round(sum(parts, constant), _LEVEL_DIGITS))
        return found


class Curve(NamedTuple):
    name: str
    smooth: Smooth
    level: int
    terms: range

    @property
    def wiggles(self) -> range:
        """Its penalised terms."""
        return self.terms[self.smooth.has_line :]


def is_size(size: Any) -> bool:
    return is_count(size, FEWEST_SPLINES) and size <= MOST_SPLINES


def is_period(period: Any) -> bool:
    return is_number(period) and 0 < period < math.inf


def _is_sound(smooth: Smooth, sizes: Sequence[int]) -> bool:
    has_columns = all(is_count(k, 0) and k < len(sizes) for k in (smooth.column, *smooth.by))
    shape = (len(smooth.levels), len(smooth.by) + 1) if smooth.levels else (0,)
    return (
        has_columns
        and smooth.size == sizes[smooth.column] != 0
        and (smooth.period is None or is_period(smooth.period))
        and np.shape(smooth.decoding) == shape
    )


class Layout:
    """The *basis* has a smooth's columns once, and the design has them for each of its curves."""

    def __init__(self, regressors: int, smooths: Sequence[Smooth]) -> None:
        self.smooths = sorted(smooths, key=lambda smooth: smooth.column)
        self.of_column = {smooth.column: smooth for smooth in smooths}
        self.sizes = [
            self.of_column[k].size if k in self.of_column else 0 for k in range(regressors)
        ]
        self.curves: list[Curve] = []
        columns: list[int] = []
        sources: list[int] = []
        first = 0
        for k, size in enumerate(self.sizes):
            width = max(size - 1, 1)
            for level, name in enumerate(self._curve_names(self.of_column[k]) if size else [""]):
                if size:
                    terms = range(len(columns) + 1, len(columns) + 1 + width)
                    self.curves.append(Curve(name, self.of_column[k], level, terms))
                columns += [k] * width
                sources += range(first, first + width)
            first += width
        self.columns = columns  # for each term after the intercept, its regressor
        self.sources = sources  # and its column of the basis
        self.terms = len(columns) + 1

    @classmethod
    def of_settings(cls, settings: Mapping[str, Any], terms: Sequence[str]) -> "Layout":
        """Kernels trust it, and it may come from a file."""
        try:
            sizes = settings["sizes"]
            is_sound = all(is_size(size) or (is_count(size, 0) and not size) for size in sizes)
            if "smooths" in settings:
                smooths = [Smooth(**fields) for fields in settings["smooths"]]
            else:  # all are plain, so the terms say the rest
                firsts = np.cumsum([1, *(max(size - 1, 1) for size in sizes)])
                smooths = [
                    Smooth(k, size, terms[firsts[k]].rpartition("[")[0][2:-1])
                    for k, size in enumerate(sizes)
                    if size
                ]
            if is_sound and all(_is_sound(smooth, sizes) for smooth in smooths):
                layout = cls(len(sizes), smooths)
                if layout.terms == len(terms) and layout.sizes == list(sizes):
                    return layout
        except (KeyError, IndexError, TypeError, ValueError):
            pass
        raise ValueError("This fit is damaged: its smooths do not match its terms.")

    def settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {"sizes": self.sizes}
        if self.smooths:
            found["smooth in"] = ", ".join(smooth.in_words() for smooth in self.smooths)
        if any(smooth.period or smooth.levels for smooth in self.smooths):
            found["smooths"] = [smooth._asdict() for smooth in self.smooths]
        return found

    def name(self, smooth: Smooth) -> str:
        """A cycle's period is named only if its variable has another smooth."""
        is_alone = sum(other.variable == smooth.variable for other in self.smooths) == 1
        period = "" if is_alone or smooth.has_line else f", period={smooth.period:.10g}"
        return f"s({smooth.variable}{period})"

    def _curve_names(self, smooth: Smooth) -> list[str]:
        return [f"{self.name(smooth)}:{level}" for level in smooth.levels] or [self.name(smooth)]

    def term_names(self, regressors: Sequence[str]) -> list[str]:
        """After the intercept."""
        names = [regressors[k] for k in self.columns]
        for curve in self.curves:
            for place, term in enumerate(curve.terms, 1):
                names[term - 1] = f"{curve.name}[{place}]"
        return names

    def curves_of(self, smooth: Smooth) -> list[Curve]:
        return [curve for curve in self.curves if curve.smooth.column == smooth.column]

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """Each term's curve, or −1 if it is linear."""
        owners = np.full(self.terms, -1)
        for k, curve in enumerate(self.curves):
            owners[curve.terms] = k
        return owners

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        """The same, with −1 for the lines too."""
        blocks = np.full(self.terms, -1)
        for k, curve in enumerate(self.curves):
            blocks[curve.wiggles] = k
        return blocks

    @property
    def has_levels(self) -> bool:
        return any(smooth.levels for smooth in self.smooths)
