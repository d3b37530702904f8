from typing import Unpack

import numpy as np

from ..._engine.data import Data
from ..._engine.describe import describe
from ..._engine.iteration import capacity
from ..._engine.machine import check_memory
from ..._engine.runner import Runner, call
from ..._engine.schedule import for_each, members
from ..._engine.tables import Tables, from_arrays
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import read_sample
from ..._kernels.batch.problems import Work
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit
from ..._results.rows.prediction import Predictor
from ..._spec import PREDICTS, Output, Spec
from ..._types import Design, Values
from ..common import require_one_regressor, run
from . import kernel


class _Interpolator(Predictor):
    @np.errstate(all="ignore")
    def predict(self) -> np.ndarray:
        x, fits = np.broadcast_arrays(
            self.rows.as_given(self.rows.data.regressors[0]), self.rows.fits()
        )
        knots, levels = self.statistics.knots, self.statistics.levels
        if not knots.size:
            return np.full(x.shape, np.nan)
        low, last = np.zeros(x.shape, np.int64), np.count_nonzero(knots == knots, axis=1)[fits] - 1
        for power in reversed(range(knots.shape[1].bit_length())):
            further = np.minimum(low + (1 << power), last)
            low = np.where(knots[fits, further] <= x, further, low)
        high = np.minimum(low + 1, last)
        share = np.where(
            high > low, (x - knots[fits, low]) / (knots[fits, high] - knots[fits, low]), 0
        )
        found = levels[fits, low] + share.clip(0) * (levels[fits, high] - levels[fits, low])
        return np.where((fits < 0) | np.isnan(x), np.nan, found)


SPEC = Spec(
    "isotonic",
    "Isotonic regression",
    PREDICTS | {"rss", "r2"},
    (
        Output("knots", "The x at both ends of each level, padded with NaN.", "any"),
        Output("levels", "The fitted value at each knot.", "any"),
    ),
    without=("intercept", "cov"),
    vector=True,
    predictor=_Interpolator,
)


def _solve(runner: Runner, data: Data, sign: float) -> Tables:
    """Each task keeps its own knots until the widest is known."""
    problems, sums, parts = (
        describe(data, runner.stop),
        np.empty((data.count, len(kernel.SUMS))),
        [],
    )

    def pool(work: Work) -> int:
        work = work._replace(spread=False)
        room = capacity(data, work)
        found = np.empty((2, work.stop - work.first, room))
        width = call(kernel.fit_isotonic, problems, work, room, sign, sums, *found)
        parts.append((members(work), found[..., :width].copy()))
        return 0

    for_each(runner, data, pool, effort=3)
    width = max((found.shape[2] for _, found in parts), default=0)
    check_memory(16 * data.count * width, f"The knots of {data.count:,} fits")
    knots, levels = tables = np.empty((2, data.count, width))
    runner.map(
        lambda part: [kernel.spread_out(part[1][k], part[0], sums, tables[k]) for k in (0, 1)],
        parts,
    )
    numbers, none = dict(zip(kernel.SUMS, sums.T, strict=True)), np.empty((data.count, 0))
    numbers |= {"coef": none, "stderr": none, "origin": none, "level": np.zeros(data.count)}
    numbers |= {"status": numbers["status"].astype(np.uint16), "centred": numbers["rank"] > 0}
    numbers["inverse_factor"] = np.zeros((data.count, 1))
    return from_arrays(numbers, {"knots": knots, "levels": levels})


@estimator(SPEC)
def isotonic(
    x: Design, y: Values | None = None, increasing: bool = True, **options: Unpack[Keywords]
) -> Fit:
    """The monotone function of x with the least weighted sum of squared residuals.

    Parameters
    ----------
    x : (*batch, n) array or column, in any order; or a formula of one regressor
    y : (*batch, n, *responses) array
    increasing : bool
    **options
        Those of `ols`, without `intercept` and `cov`.

    Returns
    -------
    Fit
        With `knots` and `levels` in place of terms; `rank` counts the distinct levels. `predict`
        interpolates between the knots, and is flat beyond them.

    Examples
    --------
    >>> mf.isotonic([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).predict([0.5, 1, 2, 9])
    array([1.75, 2.5 , 2.5 , 7.  ])
    """
    if increasing not in (True, False):
        raise TypeError(f"increasing is {increasing!r}; pass True or False.")
    sample = read_sample(x, y, Options.of(SPEC, options))
    require_one_regressor(sample)
    tables = run(sample, lambda data, _: _solve(sample.runner, data, 1.0 if increasing else -1.0))
    return finish(sample, tables, (), increasing=bool(increasing))
