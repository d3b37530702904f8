"""The predictions of a cross-validation, put together from those of its folds."""

from typing import Any

import numpy as np

from ..._engine.validation.scores import FOLD
from ..._engine.validation.segments import as_index
from ..._inputs.holdout import in_any_fit
from ..rows.new_rows import NewRows
from ..rows.prediction import ScoredRows, predictor_of

_PER_ROW = "observed", "predicted", "deviance", "covered"


def _put(whole: np.ndarray, index: tuple, values: np.ndarray, wanted: np.ndarray) -> None:
    if not wanted.all():
        wanted = np.expand_dims(wanted, tuple(range(wanted.ndim, whole.ndim)))
        values = np.where(wanted, values, whole[index])
    whole[index] = values


def _have_rows(rows: NewRows, tested: np.ndarray) -> np.ndarray:
    """Whether each fit has any of these rows, which are as (*batch, rows, *responses)."""
    fits = rows.fits()
    tested = tested.reshape((*tested.shape, *[1] * fits.ndim)[: fits.ndim])
    if rows.positions is None:
        tested = np.logical_or.reduce(tested, len(rows.shapes.batch), keepdims=True)
    fits, tested = np.broadcast_arrays(fits, tested)
    found = np.zeros(len(rows.statistics.tables) + 1, bool)  # the last stands for no fit
    found[fits[tested]] = True
    return found[:-1]


class HeldOut:
    """A row that no fold has tested is NaN."""

    def __init__(self) -> None:
        self.status: Any = 0  # of the folds that tested some of each fit's rows
        self.loss: str | None = None
        self._arrays: dict[str, np.ndarray] = {}
        self._chances: dict[str, np.ndarray] = {}  # by level, since a fold may lack some
        self._further: dict[str, np.ndarray] = {}
        self._folds = 0
        self._example: ScoredRows | None = None

    def add(self, rows: NewRows, tested: np.ndarray) -> None:
        """Predict the rows that are `tested`, as (*axes, rows)."""
        axis = len(rows.shapes.batch)
        count = rows.shapes.rows
        index: tuple = (slice(None),) * axis
        predictor = predictor_of(rows)
        if predictor.serves and not predictor.score_keywords:
            chosen = as_index(in_any_fit(tested))
            index = (*index, chosen)
            rows = rows.take(chosen)
            tested = tested[..., chosen]
            predictor = predictor_of(rows)
        found = predictor.score_rows()
        tested = np.moveaxis(tested, -1, axis)
        shape = (*found.predicted.shape[:axis], count, *found.predicted.shape[axis + 1 :])

        def keep(store: dict[str, np.ndarray], name: str, values: np.ndarray) -> None:
            if name not in store:
                store[name] = np.full(shape, np.nan)
            _put(store[name], index, values, tested)

        for name in _PER_ROW:
            if (values := getattr(found, name)) is not None:
                keep(self._arrays, name, values)
        if found.further is not None:
            for name, values in (found.further | {FOLD: np.array(self._folds)}).items():
                keep(self._further, name, values)
        self._folds += 1
        for k, level in enumerate(found.levels):
            assert found.chances is not None
            keep(self._chances, level, found.chances[..., k])
        if self._example is None or len(found.levels) > len(self._example.levels):
            self._example = found
            self.loss = predictor.loss
        self.status |= rows.statistics.status * _have_rows(rows, tested)

    def together(self) -> ScoredRows:
        assert self._example is not None
        found = self._example._replace(**self._arrays)  # type: ignore[arg-type]
        found = found._replace(further=self._further or None)
        if not self._chances:
            return found
        levels = tuple(dict.fromkeys([*found.levels, *self._chances]))
        chances = np.stack([self._chances[level] for level in levels], axis=-1)
        is_predicted = ~np.isnan(found.predicted)[..., None]
        chances = np.where(is_predicted, np.nan_to_num(chances), np.nan)
        return found._replace(chances=chances, levels=levels)
