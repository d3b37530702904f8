"""Family-wise p-values among each response's predictors, from permutations.

The residuals of a response on the covariates are permuted, and scanned as a response in their turn
(Freedman and Lane, 1983). With T* the greatest t² of any of its predictors in a draw, a pair's
p-value is (1 + #{T* ≥ t²}) / (1 + draws), which is Westfall and Young's single-step one.
"""

import functools
import threading

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._results.resampling.draws import DRAWN_TOGETHER, uniforms
from .collect import Scan, product_step
from .products import Partialled

_MOST_TOGETHER = 15 * DRAWN_TOGETHER  # draws that are multiplied at once; also a multiple of six
_DRAWN_CELLS = 1 << 18  # the most that those may have
_KEPT_CELLS = 1 << 22  # of the orders that are kept from one response to the next
_TIE = 1e-9  # a draw that repeats the data must count, whatever its rounding
_SPANNED = 1e-9  # the covariates have a constant if they leave less than this share of it


class Permutations:
    """The draws are those of `Fit.permutation_test`, and the same for every response."""

    def __init__(self, scan: Scan, draws: int, seed: int) -> None:
        self._scan = scan
        self._draws = draws
        self._seed = seed
        rows = max(scan.sample.data.rows, 1)
        runs = max(_DRAWN_CELLS // rows // DRAWN_TOGETHER, 1)
        self._step = min(runs * DRAWN_TOGETHER, _MOST_TOGETHER)
        self._moves = functools.lru_cache(_KEPT_CELLS // (rows * self._step))(self._new_moves)

    def _new_moves(self, first: int, rows: int, flips: bool) -> np.ndarray:
        """For each draw and row: its sign, or else the row whose residual goes there."""
        keys = uniforms(self._seed, first, min(first + self._step, self._draws), rows)
        if flips:
            return np.where(keys < 0.5, np.int8(-1), np.int8(1))
        return np.argsort(np.argsort(keys)).astype(np.int32)

    def _drawn(self, null: Partialled, first: int) -> np.ndarray:
        """No permutation moves a mean, so signs are flipped if the covariates leave a constant."""
        roots = null.design[0]
        usable = np.flatnonzero(roots)
        flips = np.sum(np.einsum("jn,n->j", null.basis, roots) ** 2) < (1 - _SPANNED) * null.weight
        residuals = null.residuals[0, usable]
        residuals = residuals / np.abs(residuals).max()
        moves = self._moves(first, len(usable), bool(flips))
        moved = residuals * moves if flips else residuals.take(moves)
        if len(usable) == len(roots):
            return moved
        drawn = np.zeros((len(moved), len(roots)))
        drawn[:, usable] = moved
        return drawn

    @np.errstate(all="ignore")
    def _by_whole_fits(self, predictors: Block, data: Data, drawn: Partialled) -> np.ndarray:
        """Each draw's greatest t², for predictors that a product leaves in doubt."""
        data = data.replace(response=Block((drawn.residuals / drawn.design[0])[..., None]))
        data = data.replace(axes=(len(drawn.residuals),), noise=None)
        greatest = np.zeros(data.count)
        step = self._scan.whole_step(data.count)
        for first in range(0, predictors.values.shape[1], step):
            some = predictors.at((slice(None), slice(first, first + step)))
            pairs = self._scan.whole.fit_data(Runner(1), some, data)
            squares = (pairs.coef / pairs.stderr)[..., 0] ** 2
            greatest = np.fmax(greatest, np.fmax.reduce(squares, axis=0))
        return greatest

    @np.errstate(all="ignore")
    def _greatest(self, runner: Runner, response: int) -> np.ndarray:
        """Each draw's T*."""
        scan = self._scan
        alone = np.array([response])
        data = scan.whole.responses.take(alone).data
        null = Partialled(Runner(1), data)
        greatest = np.zeros(self._draws)
        lock = threading.Lock()
        step = product_step(data.rows, self._step)
        scanned = functools.lru_cache(runner.threads)(
            lambda first: null.with_responses(self._drawn(null, first))
        )

        @functools.cache
        def has_test(first: int, places: tuple) -> np.ndarray:
            numbers = scan.tiling.tile(alone, first, first + step).predictors[list(places)]
            pairs = scan.whole.fit_data(Runner(1), scan.predictors(numbers), data)
            return ~np.isnan(pairs.stderr[:, 0, 0])

        @np.errstate(all="ignore")
        def work(task: tuple[int, int]) -> None:
            first_draw, first = task
            drawn = scanned(first_draw)
            predictors = scan.predictors(scan.tiling.tile(alone, first, first + step).predictors)
            found, doubtful = drawn.greatest_squares(Runner(1), predictors)
            if len(doubtful) and len(tested := doubtful[has_test(first, tuple(doubtful))]):
                some = predictors.at((slice(None), tested))
                found = np.fmax(found, self._by_whole_fits(some, data, drawn))
            with lock:
                so_far = greatest[first_draw : first_draw + self._step]
                np.fmax(so_far, found, out=so_far)

        firsts = range(0, scan.tiling.height(alone), step)
        runner.map(
            work, [(k, first) for k in range(0, self._draws, self._step) for first in firsts]
        )
        return greatest

    def pvalues(self, tables: Tables, responses: np.ndarray) -> np.ndarray:
        """For pairs with these responses. One that has no test among them is not permuted."""
        squares = self._scan.statistics(tables).tstat[:, 0] ** 2
        tested = np.flatnonzero(~np.isnan(squares))
        tested = tested[np.argsort(responses[tested], kind="stable")]
        families = np.split(tested, np.flatnonzero(np.diff(responses[tested])) + 1)
        runner = self._scan.sample.runner
        found = np.full(len(tables), np.nan)
        is_one_at_a_time = len(families) < 2 * runner.threads

        def work(family: np.ndarray) -> None:
            inner = runner if is_one_at_a_time else runner.within_task(False)
            greatest = self._greatest(inner, int(responses[family[0]]))
            if not runner.stop[0]:
                below = np.searchsorted(np.sort(greatest), (1 - _TIE) * squares[family])
                found[family] = (1 + self._draws - below) / (1 + self._draws)

        outer = runner.with_threads(1, quiet=True) if is_one_at_a_time else runner
        outer.map(work, families if len(tested) else [])
        return found
