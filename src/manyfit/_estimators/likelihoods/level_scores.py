"""Scoring a response of levels by the chance that a fit gave to each row's own."""

from typing import Any

import numpy as np

from ..._results.rows.prediction import ScoredRows
from .outcomes import as_numbers, recoded, spell_level
from .results import IndexPredictor


class LabelledPredictor(IndexPredictor):
    """Its response may be text or categories."""

    @staticmethod
    def read_labels(y: Any) -> tuple[Any, np.ndarray | None]:
        numbers, labels = as_numbers(y, "y")
        return numbers, labels and labels.levels


class LevelsPredictor(LabelledPredictor):
    """It predicts a chance for each level. A level that its fit has not seen had none."""

    @property
    def loss(self) -> str:
        levels = self.statistics.description.settings["levels"]
        return "binomial deviance" if len(levels) == 2 else "multinomial deviance"

    def _places(self, y: np.ndarray) -> np.ndarray:
        """Each row's level among the fit's: NaN for a gap, and one past the last for any other."""
        assert self.rows.source is not None
        levels = self.statistics.description.settings["levels"]
        known = {level: float(k) for k, level in enumerate(levels)}
        if (labels := self.rows.source.levels) is not None:
            places = [known.get(spell_level(label), len(levels)) for label in labels.tolist()]
            return np.where(y < 0, len(levels), recoded(y, [*places, np.nan]))
        values, codes = np.unique(y, return_inverse=True)
        places = [known.get(spell_level(value), len(levels)) for value in values.tolist()]
        return np.where(np.isnan(y), np.nan, np.array(places, float)[codes])

    def against(self, y: np.ndarray) -> ScoredRows:
        chances = self.predict()
        levels = tuple(self.statistics.description.settings["levels"])
        places = self._places(y)
        is_own = places[..., None] == np.arange(len(levels))
        deviance = -2 * np.log(np.sum(chances * is_own, axis=-1))
        is_last = np.where(np.isnan(places), np.nan, is_own[..., -1])
        found = ScoredRows(is_last, chances[..., -1], deviance, has_errors=len(levels) == 2)
        return found._replace(chances=chances, levels=levels)
