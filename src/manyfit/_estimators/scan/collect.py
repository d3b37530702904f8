"""Runs a scan in tiles, and keeps every result or only the hits."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import FREQUENCY, Block
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._jit.lanes import WIDTH
from ..._kernels.batch.results import STATUS_BITS
from ..._results.description import Description
from .interaction import Interactions
from .pairs import WholeFits
from .predictors import Predictors, as_index
from .products import Partialled
from .results import ScanStatistics
from .screening import Screen, can_screen
from .store import Hits, Store, with_flags_seen
from .tiles import AllPairs, NearbyPairs

# The most that one task takes: cells of G, pairs, predictors, and cells of its whole fits.
_BLOCK_CELLS = 1 << 21
_BLOCK_PAIRS = 1 << 17
_BLOCK_PREDICTORS = 4096
_WHOLE_FIT_CELLS = 1 << 22
_PREDICTOR_STEP = 64  # a task's predictors are a multiple of it, to fill the kernel's panels
_INTERACTION_CELLS = 3 << 17  # of G, each of which becomes three floats
# Starting on some responses takes as long as so many multiplications, or rows of other fits.
_START_OF_PRODUCTS = 1 << 22
_START_OF_FITS = 1 << 17
_SHARING_A_SORT = 64  # predictors, which then repay a call for each response
_CACHED_SCREENS = 504


class _Responses(NamedTuple):
    """A block, which shares its tasks. The covariates are taken out of a whole batch at once."""

    batch: tuple[int, ...]  # the numbers of its responses
    own: slice

    @property
    def numbers(self) -> np.ndarray:
        return np.array(self.batch[self.own])


def _in_batches(blocks: list[np.ndarray], most: int) -> Iterator[_Responses]:
    """Of adjacent blocks, with at most so many responses."""
    edges = np.cumsum([0, *map(len, blocks)])
    first = 0
    while first < len(blocks):
        stop = int(np.searchsorted(edges, edges[first] + most, "right")) - 1
        batch = tuple(np.concatenate(blocks[first:stop]).tolist())
        places = (edges[first : stop + 1] - edges[first]).tolist()
        yield from (_Responses(batch, slice(*own)) for own in itertools.pairwise(places))
        first = stop


class _Task(NamedTuple):
    runner: Runner
    block: int
    responses: np.ndarray  # the numbers of that block's
    numbers: np.ndarray  # of the predictors
    predictors: Block
    wanted: np.ndarray  # as (predictors, responses)


def product_step(rows: int, responses: int) -> int:
    """The predictors to multiply at once."""
    most = min(_BLOCK_CELLS // rows, _BLOCK_PAIRS // responses, _BLOCK_PREDICTORS)
    return max(most // _PREDICTOR_STEP * _PREDICTOR_STEP, _PREDICTOR_STEP // 2)


def _listed(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


class Scan:
    """If it `partials` the covariates out of the responses, only the pairs that this leaves in
    doubt get a whole fit. With one term, the others then come from products.
    """

    def __init__(
        self,
        G: Predictors,
        whole: WholeFits,
        tiling: AllPairs,
        description: Description,
        partials: bool,
    ) -> None:
        self.whole = whole
        self.tiling = tiling
        self.sample = whole.responses.sample
        self._G = G
        self._description = description
        self._partials = partials
        self._multiplies = partials and whole.terms == 1
        widths = {} if self._multiplies else whole.test_widths()
        self._store = Store(whole.terms, not self._multiplies, widths)
        self._shortcut = functools.lru_cache(self.sample.runner.threads + 1)(self._new_shortcut)
        self._partialled = functools.lru_cache(self.sample.runner.threads + 1)(self._partial_out)
        self._screens = False
        self._screen = functools.lru_cache(_CACHED_SCREENS)(self._new_screen)

    @functools.cached_property
    def _blocks(self) -> list[_Responses]:
        whole = self.whole
        responses = whole.responses
        shares_rows = self._partials or whole.related
        groups = responses.alike() if shares_rows else [np.arange(responses.count)]
        most = 1 if whole.sorts and self._G.count >= _SHARING_A_SORT else responses.together
        start = _START_OF_PRODUCTS if self._multiplies else _START_OF_FITS
        spare = start // max(self._G.rows, 1)
        runs = (self.tiling.blocks(group, most, spare) for group in groups)
        return [block for run in runs for block in _in_batches(run, most)]

    def predictors(self, numbers: np.ndarray) -> Block:
        return self._G.take(numbers, self.sample.data.named.get(FREQUENCY))

    def _partial_out(self, responses: tuple[int, ...]) -> Partialled:
        return Partialled(Runner(1), self.whole.responses.take(np.array(responses)).data)

    def _new_shortcut(self, block: int) -> Any:
        batch, own = self._blocks[block]
        partialled = self._partialled(batch).part(own)
        return partialled if self._multiplies else Interactions(partialled, self.whole)

    def _new_screen(self, response: int) -> Screen:
        assert self.whole.settings is not None
        return Screen(self.whole.responses.take(np.array([response])), self.whole.settings)

    def _each(self, work: Callable[[_Task], Any]) -> list:
        runner = self.sample.runner
        tasks = []
        for block, own in enumerate(self._blocks):
            responses = own.numbers
            step = self._task_step(len(responses))
            firsts = range(0, self.tiling.height(responses), step)
            tasks += [(block, first, first + step) for first in firsts]

        def run(task: tuple) -> Any:
            block, first, stop = task
            responses = self._blocks[block].numbers
            numbers, wanted = self.tiling.tile(responses, first, stop)
            inner = runner.within_task(len(tasks) == 1)
            return work(_Task(inner, block, responses, numbers, self.predictors(numbers), wanted))

        # A task may find kinship's eigenvectors, in one call that nothing interrupts.
        found = runner.map(run, tasks, max(self._G.rows, 1) ** 3 if self.whole.related else 0)
        for cache in self._partialled, self._shortcut, self._screen:
            cache.cache_clear()  # it is in a cycle with this object, and would outlive the call
        return found

    def _task_step(self, responses: int) -> int:
        """The predictors of a task."""
        if self._multiplies or self._screens:
            return product_step(self._G.rows, responses)
        if self._partials:
            most = min(_INTERACTION_CELLS, _WHOLE_FIT_CELLS // responses) // self._G.rows
            return max(min(most, _BLOCK_PREDICTORS) // WIDTH, 1) * WIDTH
        return self.whole_step(responses)

    def whole_step(self, responses: int) -> int:
        """The predictors to fit at once, by a rough count of the cells that each needs."""
        data = self.sample.data
        if self.whole.related:
            cells = max(data.rows, responses * (data.width + 20))
            return max(_BLOCK_CELLS // cells, _PREDICTOR_STEP)
        cells = responses * (data.rows + data.width + 40) * (data.width + 1 + self.whole.terms)
        least = WIDTH if responses < WIDTH else 1  # to fill the lanes
        return max(_WHOLE_FIT_CELLS // cells // WIDTH * WIDTH, least)

    def _listed_fits(self, task: _Task, wanted: np.ndarray) -> list[Hits]:
        found = []
        predictors, responses = _listed(wanted)
        step = self.whole_step(1)
        for first in range(0, len(predictors), step):
            i = predictors[first : first + step]
            j = responses[first : first + step]
            columns = task.predictors.map(lambda values: values.T[i].T)  # noqa: B023
            found.append(Hits(i, j, self.whole.fit_listed(task.runner, columns, task.responses[j])))
        return found

    def _whole_fits(self, task: _Task, wanted: np.ndarray) -> list[Hits]:
        """Of the pairs in a mask, numbered within the task."""
        if not wanted.any():
            return []
        chosen = np.flatnonzero(wanted.any(axis=1))
        columns = np.flatnonzero(wanted.any(axis=0))
        if self.whole.related:  # whose null models are those of the whole block
            columns = np.arange(len(task.responses))
        elif np.count_nonzero(wanted) < len(chosen) * len(columns):
            return self._listed_fits(task, wanted)
        found = []
        step = self.whole_step(len(columns))
        for first in range(0, len(chosen), step):
            some = chosen[first : first + step]
            predictors = task.predictors.at((slice(None), as_index(some)))
            pairs = self.whole.fit(task.runner, predictors, task.responses[columns])
            i, j = _listed(wanted[some][:, columns])
            found.append(Hits(some[i], columns[j], pairs.pick((i, j))))
        return found

    def _by_shortcut(self, task: _Task, max_pvalue: float) -> tuple[list[Hits], np.ndarray]:
        """The wanted pairs that it settles and that may pass, and those that need a whole fit."""
        if self._multiplies:
            partialled = self._shortcut(task.block)
            products = partialled.multiply(task.runner, task.predictors)
            doubtful = partialled.doubtful(products.correlations)
            chosen = task.wanted & ~doubtful
            if max_pvalue < 1:
                chosen &= np.abs(products.correlations) >= partialled.least_correlation(max_pvalue)
            i, j = _listed(chosen)
            return [Hits(i, j, partialled.pairs(products.pick(i, j)))], doubtful & task.wanted
        if self._partials:
            pairs, doubtful = self._shortcut(task.block).fit(task.runner, task.predictors)
            i, j = _listed(task.wanted & ~doubtful)
            return [Hits(i, j, pairs.pick((i, j)))] if len(i) else [], doubtful & task.wanted
        if self._screens:
            screens = map(self._screen, task.responses.tolist())
            passing = [own.may_pass(task.runner, task.predictors, max_pvalue) for own in screens]
            return [], np.column_stack(passing) & task.wanted
        return [], task.wanted

    def _store_task(self, tables: Tables, task: _Task) -> None:
        if self._partials and not isinstance(self.tiling, NearbyPairs):  # it fills a rectangle
            pairs, doubtful = self._shortcut(task.block).fit(task.runner, task.predictors)
            if pairs is not None:
                index = as_index(task.numbers), as_index(task.responses)
                self._store.put(tables, self.tiling.shape, index, pairs)
            found: list[Hits] = []
        else:
            found, doubtful = self._by_shortcut(task, 1)
        for i, j, pairs in found + self._whole_fits(task, doubtful):
            places = self.tiling.places(task.numbers[i], task.responses[j])
            self._store.put(tables, (len(tables),), places, pairs)

    def everything(self) -> Tables:
        count = self.tiling.count
        advice = f"The results of {count:,} tests (pass max_pvalue= to keep only the hits)"
        check_memory((self._store.pair_bytes + self.tiling.label_bytes) * count, advice)
        tables = self._store.new_tables(count)
        self._each(functools.partial(self._store_task, tables))
        return with_flags_seen(tables)

    def statistics(self, tables: Tables) -> ScanStatistics:
        return ScanStatistics(tables, self._description.replace(shape=(len(tables),)), 1)

    def _passing(self, tables: Tables, max_pvalue: float) -> np.ndarray:
        """The places of the pairs whose last term's p-value, as a `Fit` gives it, is so small."""
        return np.flatnonzero(self.statistics(tables).pvalue[:, -1] <= max_pvalue)

    def _only_passing(self, hits: Hits, max_pvalue: float) -> Hits:
        chosen = self._passing(self._store.tables_of([hits]), max_pvalue)
        return Hits(hits.predictors[chosen], hits.responses[chosen], hits.pairs.pick(chosen))

    def _hits_of_task(self, task: _Task, max_pvalue: float) -> tuple[list[Hits], np.ndarray]:
        """With any near misses of a product. Also the union of each predictor's statuses."""
        found, doubtful = self._by_shortcut(task, max_pvalue)
        if not self._multiplies:
            found = [self._only_passing(hits, max_pvalue) for hits in found]
        status = np.zeros(len(doubtful), np.uint16)
        for fitted in self._whole_fits(task, doubtful):
            bits = (fitted.pairs.flags & STATUS_BITS).astype(np.uint16)
            np.bitwise_or.at(status, fitted.predictors, bits)
            found.append(self._only_passing(fitted, max_pvalue))
        found = [Hits(task.numbers[i], task.responses[j], own) for i, j, own in found if len(i)]
        return found, status

    def _join(self, found: list[Hits], max_pvalue: float) -> tuple[Tables, np.ndarray, np.ndarray]:
        """The tables, predictors and responses of those that pass, in the order of all pairs."""
        i = np.concatenate([np.arange(0), *(hits.predictors for hits in found)])
        j = np.concatenate([np.arange(0), *(hits.responses for hits in found)])
        candidates = self._store.tables_of(found)
        chosen = self._passing(candidates, max_pvalue)
        chosen = chosen[np.argsort(self.tiling.places(i[chosen], j[chosen]))]
        return with_flags_seen(candidates.take(chosen)), i[chosen], j[chosen]

    def hits(self, max_pvalue: float) -> tuple[Tables, np.ndarray, np.ndarray, np.ndarray]:
        """Also their predictors and responses, and the union of each predictor's statuses."""
        kept = 0
        self._screens = self.whole.terms == 1 and can_screen(self.sample, self.whole.settings)

        def work(task: _Task) -> tuple[list[Hits], np.ndarray, np.ndarray]:
            nonlocal kept
            found, status = self._hits_of_task(task, max_pvalue)
            kept += sum(len(hits.predictors) for hits in found)
            if kept > _BLOCK_PAIRS:
                size = 3 * self._store.pair_bytes * kept
                check_memory(size, f"{kept:,} hits (pass a smaller max_pvalue=)")
            troubled = np.flatnonzero(status)
            return found, task.numbers[troubled], status[troubled]

        found = []
        status = np.zeros(self._G.count, np.uint16)
        for hits, troubled, bits in self._each(work):
            found += hits
            status[troubled] |= bits
        return *self._join(found, max_pvalue), status
