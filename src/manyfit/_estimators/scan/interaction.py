"""The model y = Cγ + a·e + b·g + c·g·e, for an exposure e.

By the Frisch–Waugh–Lovell theorem, b and c are those of a regression on two columns once the
covariates and e are taken out of everything. A sandwich then allows for the covariates as it does
for absorbed effects: through their leverages, and the degrees of freedom that they take.
"""

from typing import Any

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.describe import address
from ..._engine.runner import Runner, call, round_up
from ..._engine.solving.covariance import DF_JOINT, LEVERAGE, add_covariance
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables
from ..._inputs.containers.frames import declared_levels
from ..._inputs.containers.shapes import resolve
from ..._inputs.containers.source import read_block
from ..._inputs.formula.factors import find_levels
from ..._inputs.further import single_columns
from ..._inputs.keys.groups import as_key_column, key_array, take
from ..._inputs.sample import Sample
from ..._jit.lanes import WIDTH
from ..._kernels.batch.results import STATUS_BITS
from ..._kernels.ols.cholesky import MIN_RESIDUAL_SHARE
from ..._results.statistics import Statistics
from ..common import covariance_of
from .interaction_kernel import Covariates, partial_out
from .pairs import Pairs, WholeFits, last_terms
from .products import Partialled, storage_noise

_NAME = "interaction"


def _as_indicator(column: Any) -> Block:
    """Of the later of two levels, as a formula codes them."""
    levels, groups = find_levels(Runner(), column)
    if len(levels) > 2:
        raise ValueError(
            f"interaction has {len(levels):,} levels, and takes numbers or two levels. Pass an "
            f"indicator, such as e == {levels.tolist()[-1]!r}, with the factor as a covariate."
        )
    codes = groups.codes()
    return Block(np.where(codes < len(levels), codes, np.nan))


def read_exposure(sample: Sample, given: Any) -> Block:
    """A number for each row."""
    given = resolve(sample.source, given, _NAME)
    if np.shape(given) != (sample.data.rows,):
        raise ValueError(
            f"interaction has shape {np.shape(given)}; it must be ({sample.data.rows},), or the "
            "name of a column of the covariates' frame."
        )
    column = as_key_column(given, _NAME)
    values = key_array(take(column, np.arange(len(column))), exact=False)[0]
    is_declared = not isinstance(column, np.ndarray) and declared_levels(column) is not None
    has_levels = is_declared or values.dtype.kind in "OUST"
    exposure = _as_indicator(column) if has_levels else read_block(given, _NAME, "D")
    if sample.options.missing == "raise" and exposure.has_gaps():
        raise ValueError(
            f"interaction has a missing value in row {exposure.missing().argmax()}, and "
            "missing='raise'. Fill it, or pass missing='drop' to leave the row out."
        )
    return exposure


def with_exposure(sample: Sample, exposure: Block) -> Sample:
    """As its last covariate, unless it is one already."""
    data = sample.data
    values = exposure.floats()
    for column in single_columns(data.regressors):
        if np.array_equal(column.floats().ravel(), values, equal_nan=True):
            return sample
    column = exposure.at((*[None] * len(data.axes), slice(None), None))
    noise = None if data.noise is None else np.insert(data.noise, -1, 0, axis=1)
    return sample.replace(data=data.replace(regressors=[*data.regressors, column], noise=noise))


class Interactions:
    """For responses that share their rows."""

    def __init__(self, partialled: Partialled, whole: WholeFits) -> None:
        assert whole.exposure is not None
        self._partialled = partialled
        self._description = whole.description.replace(terms=whole.description.terms[-2:])
        self._covariance = covariance_of(whole.responses.sample)
        roots = partialled.design[0]
        self._usable = partialled.usable
        design = np.ascontiguousarray(np.vstack([roots, partialled.basis])[:, self._usable])
        self._covariates = Covariates(
            design,
            design[1:].T.copy(),
            np.sum(design[1:] ** 2, axis=0),
            whole.exposure[self._usable],
            partialled.intercept,
        )
        lengths = np.nan_to_num(partialled.norms, nan=1)  # any will do where whole fits are needed
        self._residuals = np.ascontiguousarray(partialled.units[:, self._usable] * lengths[:, None])

    def _columns(self, predictors: Block) -> tuple[np.ndarray, np.ndarray]:
        """As (vectors, lanes, rows, 2), and each predictor's `df_joint`."""
        noise = storage_noise(predictors)
        if len(self._usable) < len(predictors.values):
            predictors = predictors.at(self._usable)
        rows, count = predictors.values.shape
        G = np.zeros((rows, round_up(count, WIDTH)))
        is_plain = predictors.mask is None and predictors.values.dtype.kind in "fiub"
        G[:, :count] = predictors.values if is_plain else predictors.floats()
        room = np.empty(2 * G.size + WIDTH)
        first = -address(room) // 8 % WIDTH  # a vector of lanes must be aligned
        columns = room[first : first + 2 * G.size].reshape(-1, 2, rows, WIDTH)
        df_joint = np.empty(G.shape[1])
        call(partial_out, G, self._covariates, noise, address(columns), df_joint)
        return columns.transpose(0, 3, 2, 1), df_joint

    @np.errstate(all="ignore")
    def _solve(self, runner: Runner, columns: np.ndarray) -> Tables:
        responses, rows = self._residuals.shape
        data = Data(
            regressors=[Block(columns[:, :, None])],
            response=Block(self._residuals[None, None, :, :, None]),
            axes=(*columns.shape[:2], responses),
            rows=rows,
            intercept=False,
            named={LEVERAGE: Block(self._covariates.leverages[None, None, None, :, None])},
        )
        tables = least_squares(runner, data)
        lost = np.full(len(tables), float(self._covariates.rows.shape[1]))
        df_resid = tables.nobs - tables.rank - lost
        tables.change_df_resid(df_resid + lost, df_resid)
        tables.outputs["df_resid"] = df_resid
        tables.outputs["error_scale"] = np.maximum(tables.residual_norm, 0) / np.sqrt(df_resid)
        if self._covariance is not None:
            add_covariance(runner, data, tables, self._covariance, lost=lost)
        tables.set_rank(tables.rank + lost)
        return tables

    def fit(self, runner: Runner, predictors: Block) -> tuple[Pairs | None, np.ndarray]:
        """As (predictors, responses), and which of them need a whole fit."""
        count = predictors.values.shape[1]
        norms = self._partialled.norms
        doubtful = np.ones((count, len(norms)), bool)
        if np.isnan(norms).all() or len(self._usable) <= self._partialled.fewest_rows:
            return None, doubtful
        columns, df_joint = self._columns(predictors)
        is_sound = ~np.isnan(df_joint)
        if not is_sound.any():
            return None, doubtful
        # A sound one stands in for the others, which would take the solver's slow path.
        by_lane = is_sound.reshape(-1, WIDTH)
        columns[~by_lane] = columns[divmod(is_sound.argmax(), WIDTH)]
        tables = self._solve(runner, columns)
        if DF_JOINT in tables.outputs:
            tables.outputs[DF_JOINT] = np.repeat(df_joint, len(norms))
        description = self._description.replace(shape=(len(tables),), intercept=False)
        pairs = last_terms(Statistics(tables, description, 1), 2, (len(df_joint), len(norms)))
        pairs = pairs if count == len(df_joint) else pairs.pick(slice(count))
        settled = (pairs.flags & STATUS_BITS == 0) & is_sound[:count, None]
        settled &= pairs.residual_norm > MIN_RESIDUAL_SHARE**0.5 * norms
        return pairs, ~settled
