"""How well a fit ranks rows that it need not have seen.

A model with no terms, whose offset is their xᵀβ, has their concordance and their partial
likelihood. In a cross-validation each fold is a stratum, since two fits' xᵀβ share no origin.
"""

import numpy as np

from ..._engine.data import FREQUENCY, Block, Data
from ..._engine.frequencies import as_copies
from ..._engine.runner import Runner
from ..._engine.validation.scores import FOLD, ROW_COPIES, tally
from ..._kernels.batch.results import INVALID_DATA
from ..._kernels.validation.scores import MAE, MEAN_DEVIANCE, SCORED
from ..._results.rows.prediction import Predictor, ScoredRows
from .arguments import read_own_columns
from .solving import OWN_COLUMNS, Wanted, fit_hazards


def _with_no_terms(data: Data) -> Data:
    named = dict(data.named, offset=data.regressors[0])
    if FOLD in named:
        folds = named[FOLD].floats()
        strata = named["strata"].floats() if "strata" in named else 0
        named["strata"] = Block(strata * (np.nanmax(folds, initial=0) + 1) + folds)
    if ROW_COPIES in named:
        named[FREQUENCY] = named[ROW_COPIES]
    none = data.regressors[0].at((..., slice(0)))
    data = data.replace(regressors=[none], named=named, min_obs=1)
    return as_copies(data.using(*OWN_COLUMNS, FREQUENCY))


def _mean(runner: Runner, data: Data, values: Block, weights: Block | None) -> np.ndarray:
    """Of values that are not negative, over each fit's rows that are scored."""
    is_absent = data.response.missing()
    if data.weights is not None:
        is_absent = is_absent | ~(data.weights.floats() > 0)
    values = values.with_gaps(is_absent)
    data = data.replace(regressors=[data.constant(0.0)], response=values, weights=weights)
    return tally(runner, data.using())[:, MAE]


@np.errstate(all="ignore")
def _score_risk_sets(runner: Runner, data: Data, table: np.ndarray) -> np.ndarray:
    """As `ScoredRows.jointly`. The deviance is that under weights whose mean is 1."""
    data = _with_no_terms(data)
    found = fit_hazards(runner, data, Wanted(concordance=True))
    concordance = found.outputs["concordance"]
    deviance = -2 * found.outputs["null_loglik"] / table[:, SCORED]
    if data.weights is not None:
        unit = _mean(runner, data, data.weights, None)
        events = _mean(runner, data, data.named["event"], data.weights)
        deviance = deviance / unit - 2 * events * np.log(unit)
    table[:, MEAN_DEVIANCE] = deviance
    table[np.isnan(concordance) & (table[:, SCORED] > 0), SCORED] = 0  # no pair can be compared
    table[found.has(INVALID_DATA), SCORED] = np.nan
    return np.array(concordance)


class HazardPredictor(Predictor, serves=True):
    """It predicts xᵀβ, the logarithm of a row's hazard over that of a row of zeros."""

    score_keywords = "event", "strata", "entry"

    @property
    def loss(self) -> str:
        """Partial likelihoods compare only over the same risk sets."""
        used = self.statistics.description.used
        return f"partial likelihood {[(k, used[k]) for k in ('strata', 'entry') if k in used]}"

    def against(self, y: np.ndarray) -> ScoredRows:
        rows = self.rows
        predicted = self.predict()
        further = {k: rows.as_given(own) for k, own in read_own_columns(rows, rows.own).items()}
        is_absent = np.isnan(predicted)
        for values in further.values():
            is_absent = is_absent | np.isnan(values)
        if "entry" in further:
            is_absent = is_absent | (further["entry"] == y)
        y = np.where(is_absent, np.nan, y)
        return ScoredRows(y, predicted, has_errors=False, further=further, jointly=_score_risk_sets)
