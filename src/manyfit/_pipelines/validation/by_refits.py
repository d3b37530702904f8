"""The cross-validation of any estimator: a call for each fold, from which its rows are hidden."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.validation.least_squares import SEGMENT
from ..._engine.validation.merging import MergedFolds
from ..._inputs.arranging import arrange
from ..._inputs.folds import Folds, fit_groups, read_folds
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.transforms import learning_terms
from ..._inputs.sample import Sample
from ..._kernels.batch.results import TOO_FEW_ROWS
from ..._results.fit import Fit
from ..._results.rows.new_rows import NewRows
from ..._results.rows.prediction import Predictor
from ..._results.selection import keyed_axis
from ..._results.series import last_fits, window_series
from ..._results.statistics import Statistics
from ..._results.validation.held_out import HeldOut
from ..._results.validation.kept_rows import RowLayout
from ..._results.validation.scores import Scores
from ..._results.validation.scoring import read_copies, read_scored_rows, scores_of

_ARRAYS = 6  # for each row of each fit: what is kept of its prediction, and what a fold makes
_Fitted = tuple[Statistics, np.ndarray]  # a fold's fits, and the rows that they are tested on


def fitted_terms(sample: Sample) -> list[str]:
    """Those of a formula that depend on which rows are fitted."""
    coding = sample.source.coding
    if not isinstance(coding, FormulaCoding):
        return []
    return learning_terms(coding) + coding.calls("lag")


def _arranged(sample: Sample, folds: Folds) -> Data:
    return arrange(sample.replace(data=sample.data.adding({SEGMENT: folds.column()}))).data


@dataclasses.dataclass
class Refits:
    """A call that has been read, and can be made again."""

    fit: Callable[..., Fit]  # from the fields of a `Holdout`
    sample: Sample
    y: Any  # as it was passed, unless it is a formula's own

    def _row_arguments(self) -> dict[str, Any]:
        options = self.sample.options
        predictor: Any = options.spec.predictor or Predictor
        wanted = {"offset", *predictor.keywords, *predictor.score_keywords}
        given = {name: value for name, value in options.own.items() if name in wanted}
        given |= {"weights": options.weights, "absorb": options.absorb}
        return given | ({"by": options.by} if options.spec.takes("by") else {})

    def rows_for(self, statistics: Statistics) -> NewRows:
        """All the rows, as these fits read them."""
        source = self.sample.source
        given = self._row_arguments()
        groups = fit_groups(self.sample)
        description = statistics.description
        # They are all there, unless one has windows and none of those has a time.
        if groups is not None and len(groups) == description.shape[keyed_axis(description)]:
            given["positions"] = groups.codes()
        if fitted_terms(self.sample) and self.sample.options.window is None:
            return read_scored_rows(statistics, source.frame.to_native(), self.y, **given)
        source = dataclasses.replace(source, indexed=[])
        return read_scored_rows(statistics, None, self.y, source=source, **given)

    def of_folds(self, folds: Folds) -> Iterator[_Fitted]:
        if self.sample.options.window is not None:
            return self._of_windows(folds)
        return self._read_anew(folds) if fitted_terms(self.sample) else self._read_once(folds)

    def _read_once(self, folds: Folds) -> Iterator[_Fitted]:
        """Every fold has the same columns."""
        sample = self.sample
        merged = MergedFolds(sample.runner, folds.plan, functools.partial(_arranged, sample, folds))
        for fold in range(folds.plan.folds):
            squares = None if sample.data.named else functools.partial(merged.least_squares, fold)
            fit = self.fit(hidden=~folds.training_rows(fold), sample=sample, squares=squares)
            yield fit._statistics, folds.tested_rows(fold)

    def _read_anew(self, folds: Folds) -> Iterator[_Fitted]:
        """A call's columns serve all its responses, so it suits only those with the same fold."""
        is_any_tested = False
        for training, tested in folds.apart():
            if tested.any():
                is_any_tested = True
                yield self.fit(hidden=~training)._statistics, tested
        if not is_any_tested:  # the scores still need the fits' shape and keys
            nothing = np.zeros_like(folds.usable)
            yield self.fit(hidden=nothing)._statistics, nothing

    def _of_windows(self, folds: Folds) -> Iterator[_Fitted]:
        """No window looks ahead, so one call serves: a fold takes its training rows' last."""
        nothing = np.zeros(self.sample.shapes.rows, bool)
        whole = self.fit(hidden=nothing, sample=self.sample)._statistics
        series = window_series(whole.description)
        for fold in range(folds.plan.folds):
            fits = last_fits(whole.description, series, folds.training_rows(fold).ravel())
            tables = whole.tables.take(np.maximum(fits, 0))
            tables.fail(fits < 0, TOO_FEW_ROWS)
            yield type(whole)(tables, series.description, whole.threads), folds.tested_rows(fold)


def validate_by_refits(call: Refits, given: Any) -> Scores:
    """`given` is the caller's `folds`."""
    sample = call.sample
    data = sample.data
    check_memory(8 * _ARRAYS * data.count * data.rows, "The predictions of the held-out rows")
    folds = read_folds(sample, given)
    held_out = HeldOut()
    for statistics, tested in call.of_folds(folds):
        new = call.rows_for(statistics)
        held_out.add(copy.copy(new), tested)

    copies = read_copies(new, sample.options.freq_weights)
    rows = RowLayout(new.shapes, new.data.weights, copies, new.positions)
    found = held_out.together()
    return scores_of(statistics.description, new, rows, found, held_out.status, held_out.loss)
