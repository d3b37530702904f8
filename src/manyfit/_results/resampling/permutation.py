"""Freedman and Lane's (1983) permutation test, with family-wise control by the greatest statistic.

The residuals of the model that the hypothesis leaves are permuted, and the whole model is fitted to
them. If H is the sum of squares along the q tested directions and E that of the new residuals, the
statistic is W = df·H / E, which is q times F. The p-value is (1 + #{W* ≥ W}) / (1 + draws).
"""

import dataclasses
import functools
import threading
from typing import Any

import numpy as np

from ..._engine.runner import Runner, call
from ..._kernels.batch.results import PERFECT_FIT
from ..._kernels.inference.permutations import Exchanges, Shuffles, count_extremes
from ..description import Description
from ..inference import hypotheses
from ..inference.hypotheses import shaped
from ..records import Keyed
from ..rows.new_rows import NewRows
from .bundles import IDS, Bundle, add_ids, bundles, for_each_bundle, refit_checked
from .draws import DRAWN_TOGETHER, check_draws, uniforms
from .permuting import TIE, lacks_constant, single_step
from .reduction import Reduction, read_hypothesis, reduce_model

_TASK_WORK = 1 << 26  # cells of y times draws, if each has its own design
_SHARING_CELLS = 1 << 22  # of y in a task at most, for responses that share each draw's order
_RESPONSES = 8192  # the most that share it
_SHUFFLED_CELLS = 1 << 20  # rows times draws, whose orders are held at a time
_SHUFFLE_COST = 50  # a shuffle takes as long as this many responses
_CALL_WORK = 1 << 28  # multiplications between looks at the stop signal


@dataclasses.dataclass(frozen=True, repr=False)
class PermutationTest(Keyed):
    """What `Fit.permutation_test` returns. Each field has a value per fit.

    Attributes
    ----------
    stat
        t for one contrast, and F for several.
    pvalue
        The share of the draws, with the data as one of them, that are as extreme.
    pvalue_fwer
        The same for the greatest statistic of all the fits in each draw.
    """

    stat: Any
    pvalue: Any
    pvalue_fwer: Any
    _description: Description


def _exchanges(
    bundle: Bundle, reduction: Reduction, residual_norm: np.ndarray, df: np.ndarray
) -> tuple[Exchanges, np.ndarray]:
    """What the kernel permutes, and each fit's own W. `df` has a value for each design."""
    basis, departures, residuals = reduction
    tested = departures.shape[-1]
    residual_norm = residual_norm.reshape(bundle.fits.shape)
    tested_norm = np.hypot.reduce(np.abs(departures), axis=2)
    null_norm = np.hypot(tested_norm, residual_norm)
    wald = df[:, None] * (tested_norm / residual_norm) ** 2

    # The residuals under the hypothesis, of norm 1. The kernel wants an unused row before them.
    padded = np.empty((1 + bundle.fits.size, bundle.rows))
    null_residuals = padded[1:].reshape(residuals.shape)
    np.einsum("dkj,djn->dkn", departures, basis[:, :tested], out=null_residuals)
    null_residuals += residuals
    null_residuals *= 1 / null_norm[..., None]
    null_residuals[~((wald >= 0) & (df[:, None] > 0))] = 0

    flips = lacks_constant(basis[:, tested:], np.sqrt(bundle.weights))
    if basis.shape[1] > tested and (basis[:, -1] == basis[:, -1, :1]).all() and not flips.any():
        basis = basis[:, :-1]  # no permutation has anything along a constant
    blocks = np.ascontiguousarray(bundle.ids())
    if IDS not in bundle.named:  # signs go a row at a time, and orders over all the rows
        blocks[~flips] = np.minimum(blocks[~flips], 0)

    exchanges = Exchanges(
        np.ascontiguousarray(basis).reshape(-1, bundle.rows),
        tested,
        blocks,
        flips.astype(np.int64),
        padded,
        ((1 - TIE) * (tested_norm / null_norm) ** 2 - TIE**2).ravel(),
        np.nan_to_num(df),
    )
    return exchanges, wald


def _whole_runs(draws: int) -> int:
    """At most so many, in whole runs of those that are drawn together; but at least one run."""
    return max(draws // DRAWN_TOGETHER, 1) * DRAWN_TOGETHER


class _Permutations:
    """The draws, which all the bundles share, and the greatest W of any fit in each."""

    def __init__(self, draws: int, seed: int) -> None:
        self.greatest = np.zeros(draws)
        self._lock = threading.Lock()

        @functools.lru_cache(4)
        def shuffles(first: int, stop: int, rows: int) -> Shuffles:
            keys = uniforms(seed, first, stop, rows)
            return Shuffles(np.argsort(keys), np.where(keys < 0.5, -1.0, 1.0))

        self._shuffles = shuffles

    def count_extremes(self, runner: Runner, bundle: Bundle, exchanges: Exchanges) -> np.ndarray:
        """For each fit, the draws whose W is as large as its own."""
        draws = len(self.greatest)
        in_task = _whole_runs(_SHUFFLED_CELLS // bundle.rows)
        work_each = exchanges.basis.size * (bundle.fits.shape[1] + _SHUFFLE_COST)
        in_call = _whole_runs(_CALL_WORK // work_each)

        def count_from(first: int) -> np.ndarray:
            stop = min(first + in_task, draws)
            counts = np.zeros(bundle.fits.size)
            greatest = np.zeros(stop - first + DRAWN_TOGETHER)  # the kernel writes whole runs
            orders, signs = self._shuffles(first, stop, bundle.rows)
            for k in range(0, stop - first, in_call):
                if not runner.stop[0]:
                    some = Shuffles(orders[k : k + in_call], signs[k : k + in_call])
                    call(count_extremes, exchanges, some, counts, greatest[k:])
            with self._lock:
                so_far = self.greatest[first:stop]
                np.maximum(so_far, greatest[: stop - first], out=so_far)
            return counts

        return np.sum(runner.map(count_from, range(0, draws, in_task)), axis=0)


def _add_blocks(rows: NewRows, blocks: Any) -> None:
    add_ids(rows, blocks, "blocks")
    if rows.data.named[IDS].has_gaps():
        raise ValueError("blocks has a missing value; give each row a block, or fit without it.")


@np.errstate(all="ignore")
def permutation_test(
    rows: NewRows, hypothesis: Any, draws: int, blocks: Any, seed: int
) -> PermutationTest:
    check_draws(draws, seed)
    statistics = rows.statistics
    R, q = read_hypothesis(statistics, "permutation_test", hypothesis)
    if blocks is not None:
        _add_blocks(rows, blocks)
    as_extreme, wald = np.full((2, len(statistics.tables)), np.nan)
    permutations = _Permutations(draws, seed)

    def work(runner: Runner, bundle: Bundle) -> None:
        fits = bundle.fits.ravel()
        refitted = refit_checked(runner, statistics, bundle)
        reduction = reduce_model(runner, bundle, refitted, R, q)
        testable = np.isfinite(refitted.tables.stderr).any(axis=1) & ~statistics.failed[fits]
        if refitted.tables.seen & PERFECT_FIT:  # it has no test of what is only noise
            testable &= ~np.isnan(hypotheses.test(refitted, R, q).stat)
        reduction.departures[~testable.reshape(bundle.fits.shape)] = np.nan
        df = np.fmax.reduce(refitted.df_resid.reshape(bundle.fits.shape), axis=1)
        exchanges, wald[bundle.fits] = _exchanges(bundle, reduction, refitted.residual_norm, df)
        as_extreme[fits] = permutations.count_extremes(runner, bundle, exchanges)

    together = min(_RESPONSES, _SHARING_CELLS // max(rows.data.rows, 1))
    for_each_bundle(rows, bundles(rows, _TASK_WORK / draws, least=together), work)
    stat = wald / len(R)
    if len(R) == 1:
        stat = np.copysign(np.sqrt(stat), hypotheses.estimates(statistics, R)[:, 0] - q)
    pvalue = np.where(np.isnan(wald), np.nan, (1 + as_extreme) / (1 + draws))
    fwer = np.maximum(pvalue, single_step(wald, permutations.greatest))
    arrays = (shaped(statistics, values) for values in (stat, pvalue, fwer))
    return PermutationTest(*arrays, statistics.description)  # type: ignore[call-arg]
