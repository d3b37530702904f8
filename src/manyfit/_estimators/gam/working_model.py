"""The weighted least squares of a fit's last Newton step, from which its curves are tested."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._engine.tables import Tables, unpack
from ..._kernels.batch.results import FAILED, NOT_CONVERGED
from ..._results.statistics import Statistics

_CHUNK_CELLS = 1 << 18


class Working(NamedTuple):
    """With a row for each fit, of zeros for one that has no answer."""

    coef: np.ndarray  # about the origin
    information: np.ndarray  # H, as a square
    scores: np.ndarray
    ridges: np.ndarray

    @classmethod
    def of(cls, tables: Tables) -> "Working":
        outputs = tables.outputs
        lower = unpack(outputs["information"], tables.coef.shape[1])
        fields = (
            centred_coef(tables),
            lower + np.tril(lower, -1).mT,
            outputs["scores"],
            outputs["ridges"],
        )
        failed = ~is_testable(tables)
        return cls(*(np.where(failed.reshape(-1, *[1] * (own.ndim - 1)), 0, own) for own in fields))


def centred_coef(tables: Tables) -> np.ndarray:
    """With the level at the origin in the intercept's place, and 0 for an aliased term."""
    return np.column_stack([tables.level, np.nan_to_num(tables.coef[:, 1:])])


def is_testable(tables: Tables) -> np.ndarray:
    return ~tables.has(FAILED | NOT_CONVERGED) & np.isfinite(tables.outputs["information"]).all(1)


def in_chunks(statistics: Statistics, test: Callable[[Tables], np.ndarray]) -> np.ndarray:
    """`test` gives (findings, fits) for some of the fits. A failed fit's become NaN."""
    tables = statistics.tables
    if "information" not in tables.outputs:
        raise ValueError("This fit was saved before smooths had tests; fit it again.")
    step = max(_CHUNK_CELLS // tables.coef.shape[1] ** 2, 1)

    @np.errstate(all="ignore")
    def work_on(first: int) -> np.ndarray:
        some = tables.take(slice(first, first + step))
        return np.where(is_testable(some), test(some), np.nan)

    return np.hstack(statistics.runner().map(work_on, range(0, max(len(tables), 1), step)))
