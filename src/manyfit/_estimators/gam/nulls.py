"""The smaller models against which a smooth is tested."""

from typing import Literal, NamedTuple

import numpy as np

from ..._engine.data import Data
from ..._engine.describe import describe
from ..._engine.runner import Runner, call
from ..._engine.schedule import fit_cycles
from ..._engine.solving.iteration import capacity
from ..._engine.tables import Tables
from ..._jit.lanes import WIDTH
from ..._kernels.batch.problems import Work
from ..families.names import canonical_family
from .layout import Curve, Layout, Smooth
from .null_fits import FINDINGS, Fitted, NullModels, fit_nulls
from .working_model import centred_coef, is_testable

_EFFORT = 5  # of a null model, in fits of least squares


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


def fit_all_nulls(
    runner: Runner, layout: Layout, family: str, data: Data, origins: np.ndarray, tables: Tables
) -> np.ndarray:
    """The findings of `null_fits.py`, with a row for each fit. It changes their information."""
    ties = np.array([null.ties(layout) for null in all_nulls(layout)], float)
    twins = np.minimum.reduce([Null(smooth, "curve").ties(layout) for smooth in layout.smooths])
    # Tall fits come a few at a time, so their null models fill the lanes that are left.
    copies = int(np.clip(WIDTH // max(len(tables), 1), 1, len(ties)))
    models = NullModels(ties, twins, copies)
    fits = np.arange(len(tables)).repeat(copies)

    coef = np.where(is_testable(tables)[:, None], centred_coef(tables), np.nan)
    kept = (tables.outputs[name] for name in ("information", "scores", "ridges"))
    fitted = Fitted(canonical_family({"family": family}), origins, coef, *kept)
    findings = np.empty((len(tables) * len(ties), FINDINGS))
    problems = describe(data, runner.stop)

    def run(first: int, stop: int) -> None:
        work = Work(fits, first, stop, False)
        call(fit_nulls, problems, work, capacity(data, work), fitted, models, findings)

    runner.split(run, len(fits), _EFFORT * len(ties) * fit_cycles(data.rows, layout.terms))
    return findings.reshape(len(tables), len(ties) * FINDINGS)
