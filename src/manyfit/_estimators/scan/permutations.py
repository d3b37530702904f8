"""Family-wise p-values among each response's predictors, from permutations.

The residuals of a response on the covariates are permuted, and scanned as a response in their turn
(Freedman and Lane, 1983). With T* the greatest t² of any of its predictors in a draw, a pair's
p-value is (1 + #{T* ≥ t²}) / (1 + draws), which is Westfall and Young's single-step one.

Among *plain* predictors, which have no gaps and which a product settles, `champions.py` finds the
one that has T*. Any other is scanned against every draw.
"""

import functools

import numpy as np

from ..._engine.data import Block
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._results.resampling.draws import DRAWN_TOGETHER, uniforms
from ..._results.resampling.permuting import lacks_constant, single_step
from .champions import Champions, as_rivals
from .collect import Scan, product_step
from .products import Partialled

_RUN_CELLS = 1 << 17  # of the draws that are made, and held in double precision, at a time
_MOST_IN_RUN = 16 * DRAWN_TOGETHER
_SEARCHED_CELLS = 1 << 21  # of the draws that are held in single precision
_MOST_SEARCHED = 1024
_TILE_CELLS = 1 << 19  # of the predictors that are searched at a time
_KEPT_CELLS = 1 << 23  # of the orders that are kept from one response to the next


class Draws:
    """Those of `Fit.permutation_test`, which are the same for every response. They come in runs."""

    def __init__(self, count: int, seed: int, rows: int) -> None:
        self.count = count
        self._seed = seed
        rows = max(rows, 1)
        self.run = min(max(_RUN_CELLS // rows // DRAWN_TOGETHER, 1) * DRAWN_TOGETHER, _MOST_IN_RUN)
        self.searched = max(min(_SEARCHED_CELLS // rows, _MOST_SEARCHED) // self.run, 1) * self.run
        self._moves = functools.lru_cache(_KEPT_CELLS // (rows * self.run))(self._new_moves)

    def _new_moves(self, first: int, rows: int, flips: bool) -> np.ndarray:
        """For each draw and row: its sign, or else the row whose residual goes there."""
        keys = uniforms(self._seed, first, min(first + self.run, self.count), rows)
        if flips:
            return np.where(keys < 0.5, np.int8(-1), np.int8(1))
        sources = np.empty(keys.shape, np.min_scalar_type(rows))
        np.put_along_axis(sources, np.argsort(keys), np.arange(rows), axis=1)
        return sources

    def move(self, residuals: np.ndarray, first: int, flips: bool) -> np.ndarray:
        """As (draws, rows), for the run that starts with this draw."""
        moves = self._moves(first, len(residuals), flips)
        return residuals * moves if flips else residuals.take(moves, mode="clip")


class _Family:
    """One response and its predictors."""

    def __init__(self, scan: Scan, draws: Draws, response: int) -> None:
        self._scan = scan
        self._draws = draws
        self._response = np.array([response])
        self._data = scan.whole.responses.take(self._response).data
        self._null = null = Partialled(Runner(1), self._data)
        self._residuals = null.units[0, null.usable]
        self._flips = bool(lacks_constant(null.basis, null.design[0]))

    def _rivals(self, first: int) -> np.ndarray:
        draws = self._draws
        residuals = self._residuals.astype(np.float32)
        runs = range(first, min(first + draws.searched, draws.count), draws.run)
        return as_rivals(
            self._null, np.vstack([draws.move(residuals, k, self._flips) for k in runs])
        )

    def _have_tests(self, predictors: Block) -> np.ndarray:
        pairs = self._scan.whole.fit_data(Runner(1), predictors, self._data)
        return ~np.isnan(pairs.stderr[:, 0, 0])

    def _search(self, runner: Runner) -> tuple[np.ndarray, np.ndarray]:
        """The number of each draw's champion, and those of the predictors that are not plain."""
        scan = self._scan
        null = self._null
        champions = Champions(self._draws.count)
        rivals = functools.lru_cache(runner.threads)(self._rivals)
        step = max(_TILE_CELLS // self._data.rows, product_step(self._data.rows, 1) // 4)

        @np.errstate(all="ignore")
        def work(task: tuple[int, int]) -> np.ndarray:
            first_draw, first = task
            numbers = scan.tiling.tile(self._response, first, first + step).predictors
            predictors = scan.predictors(numbers)
            _, lengths, _, nobs = null.multiply(Runner(1), predictors)
            is_sound = ~np.isnan(lengths[:, 0])
            is_plain = is_sound & np.ravel(nobs == null.nobs)
            if is_plain.any():
                plain = predictors if is_plain.all() else predictors.at((slice(None), is_plain))
                found = plain, lengths[is_plain, 0], numbers[is_plain]
                champions.challenge(null, first_draw, rivals(first_draw), *found)
            if first_draw:
                return numbers[:0]
            is_other = ~is_plain
            if not is_sound.all():
                is_other[~is_sound] = self._have_tests(predictors.at((slice(None), ~is_sound)))
            return numbers[is_other]

        firsts = range(0, scan.tiling.height(self._response), step)
        searches = range(0, self._draws.count, self._draws.searched)
        others = runner.map(work, [(draw, first) for draw in searches for first in firsts])
        if runner.stop[0]:
            raise InterruptedError
        return champions.numbers, np.concatenate(others)

    def _drawn(self, first: int) -> Partialled:
        """A run of draws, as responses."""
        moved = self._draws.move(self._residuals, first, self._flips)
        if moved.shape[1] == self._data.rows:
            return self._null.with_responses(moved)
        weighted = np.zeros((len(moved), self._data.rows))
        weighted[:, self._null.usable] = moved
        return self._null.with_responses(weighted)

    def _of_champions(self, drawn: Partialled, numbers: np.ndarray) -> np.ndarray:
        """Each draw's t² for its own predictor."""
        null = self._null
        distinct, places = np.unique(numbers, return_inverse=True)
        predictors = self._scan.predictors(distinct)
        lengths = null.multiply(Runner(1), predictors).lengths[places, 0]
        columns = predictors.map(lambda values: values.T[places]).floats()
        columns -= columns[:, null.usable[:1]] * null.intercept
        if len(null.usable) < self._data.rows:
            columns[:, null.design[0] == 0] = 0
        columns *= null.design[0]
        shares = (np.einsum("kn,kn->k", columns, drawn.units) / lengths) ** 2
        return null.df * shares / np.maximum(1 - shares, 0)

    def _by_whole_fits(self, drawn: Partialled, predictors: Block) -> np.ndarray:
        """Each draw's greatest t²."""
        responses = Block((drawn.units / drawn.design[0])[..., None])
        data = self._data.replace(response=responses, axes=drawn.norms.shape, noise=None)
        greatest = np.zeros(data.count)
        step = self._scan.whole_step(data.count)
        for first in range(0, predictors.values.shape[1], step):
            some = predictors.at((slice(None), slice(first, first + step)))
            pairs = self._scan.whole.fit_data(Runner(1), some, data)
            squares = (pairs.coef / pairs.stderr)[..., 0] ** 2
            greatest = np.fmax(greatest, np.fmax.reduce(squares, axis=0))
        return greatest

    def _of_others(self, runner: Runner, drawn: Partialled, numbers: np.ndarray) -> np.ndarray:
        """Each draw's greatest t² among these predictors."""
        greatest = np.zeros(len(drawn.norms))
        step = product_step(self._data.rows, len(greatest))
        for first in range(0, len(numbers), step):
            if runner.stop[0]:
                break
            predictors = self._scan.predictors(numbers[first : first + step])
            found, doubtful = drawn.greatest_squares(Runner(1), predictors)
            greatest = np.fmax(greatest, found)
            if len(doubtful):
                some = predictors.at((slice(None), doubtful))
                greatest = np.fmax(greatest, self._by_whole_fits(drawn, some))
        return greatest

    def greatest(self, runner: Runner) -> np.ndarray:
        """Each draw's T*."""
        champions, others = self._search(runner)
        greatest = np.zeros(self._draws.count)

        @np.errstate(all="ignore")
        def work(first: int) -> None:
            run = slice(first, first + self._draws.run)
            drawn = self._drawn(first)
            greatest[run] = self._of_others(runner, drawn, others)
            if champions.min() >= 0:
                greatest[run] = np.fmax(greatest[run], self._of_champions(drawn, champions[run]))

        runner.map(work, range(0, len(greatest), self._draws.run))
        return greatest


def family_wise(
    scan: Scan, tables: Tables, responses: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """The p-values of these pairs, which have these responses, from so many draws."""
    draws = Draws(count, seed, scan.sample.data.rows)
    squares = scan.statistics(tables).tstat[:, 0] ** 2
    tested = np.flatnonzero(~np.isnan(squares))
    tested = tested[np.argsort(responses[tested], kind="stable")]
    families = np.split(tested, np.flatnonzero(np.diff(responses[tested])) + 1)
    runner = scan.sample.runner
    are_few = len(families) < 2 * runner.threads  # then each has all the threads in turn
    found = np.full(len(tables), np.nan)

    @np.errstate(all="ignore")
    def work(pairs: np.ndarray) -> None:
        family = _Family(scan, draws, int(responses[pairs[0]]))
        greatest = family.greatest(runner if are_few else runner.within_task(False))
        found[pairs] = single_step(squares[pairs], greatest)

    outer = runner.with_threads(1, quiet=True) if are_few else runner
    outer.map(work, families if len(tested) else [])
    return found
