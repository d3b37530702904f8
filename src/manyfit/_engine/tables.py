"""What a solver leaves behind: arrays with a row per fit, and no labels."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from .._kernels.results import LOG_WEIGHTS, STATUS_BITS, Results
from .data import NO_INTS
from .machine import check_memory


def factor_width(regressors: int) -> int:
    return regressors + (regressors + 1) * (regressors + 2) // 2


def allocate(
    count: int, regressors: int, intercept: bool, weighted: bool, slots: int = 0
) -> Results:
    """With `slots`, the fits share that many factors."""
    terms, summary, width = regressors + intercept, LOG_WEIGHTS + weighted, factor_width(regressors)
    size = 8 * (count * (2 * terms + summary + 1) + (slots or count) * width)
    check_memory(size, f"The results of {count:,} fits of {terms:,} terms")
    return Results(
        np.empty((count, terms)),
        np.empty((count, terms)),
        np.empty((count, summary)),
        np.empty(count, np.int32),
        np.empty((slots or count, width)),
        np.empty(count, np.int64) if slots else NO_INTS,
    )


@dataclasses.dataclass(slots=True)
class Tables:
    results: Results
    extras: dict[str, np.ndarray]  # what an estimator or a covariance type adds, by name
    seen: int = -1  # at least the union of the flags

    def __len__(self) -> int:
        return len(self.results.flags)

    @property
    def regressors(self) -> int:
        """From the width of the factors, which is p + (p + 1)(p + 2)/2."""
        return (math.isqrt(8 * self.results.factors.shape[1] + 17) - 5) // 2

    def put(self, fits: np.ndarray, other: "Tables") -> None:
        """Overwrite these fits, each of which has its own factor. Further columns are dropped."""
        for table, rows in zip(self.results[:-2], other.results[:-2], strict=True):
            table[fits] = rows[:, : table.shape[1]] if table.ndim > 1 else rows
        self.results.factors[fits] = other.results.factors[other.slots()]
        for name, table in self.extras.items():
            table[fits] = other.extras[name]
        self.seen |= other.seen

    def status(self) -> np.ndarray:
        status = self.results.flags.astype(np.uint16)
        status &= STATUS_BITS
        return status

    def slots(self) -> np.ndarray:
        return self.results.slots if len(self.results.slots) else np.arange(len(self))

    def take(self, fits: np.ndarray | slice) -> "Tables":
        *per_fit, factors, slots = self.results
        used, slots = np.unique(slots[fits], return_inverse=True) if len(slots) else (fits, slots)
        results = Results(*(table[fits] for table in per_fit), factors[used], slots)  # type: ignore
        return Tables(results, {name: table[fits] for name, table in self.extras.items()})


def concatenate(parts: Sequence[Tables]) -> Tables:
    width = max(part.results.summary.shape[1] for part in parts)  # unit weights have zero logs
    summaries = [
        np.pad(s, ((0, 0), (0, width - s.shape[1]))) if s.shape[1] < width else s
        for s in (part.results.summary for part in parts)
    ]
    tables = zip(
        *(part.results._replace(summary=s)[:-1] for part, s in zip(parts, summaries, strict=True)),
        strict=True,
    )
    slots = NO_INTS
    if any(len(part.results.slots) for part in parts):
        offsets = np.cumsum([0] + [len(part.results.factors) for part in parts])
        slots = np.concatenate(
            [part.slots() + at for part, at in zip(parts, offsets, strict=False)]
        )
    extras = {
        name: np.concatenate([part.extras[name] for part in parts]) for name in parts[0].extras
    }
    return Tables(Results(*map(np.concatenate, tables), slots), extras)  # type: ignore
