"""A GLM with absorbed effects: each of Newton's steps is a weighted fit that partials them out."""

from typing import Any

import numpy as np

from ..._engine.data import FREQUENCY, NO_FLOATS
from ..._engine.models import unit_contrasts
from ..._engine.panels.chunk import Chunk, per_fit_of
from ..._engine.runner import call
from ..._engine.solving.covariance import Covariance
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables
from ..._kernels.batch.results import (
    ALIASED,
    FAILED,
    INVALID_DATA,
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    PERFECT_FIT,
    SEPARATED,
    TOO_FEW_ROWS,
)
from ..._kernels.math.families import GAUSSIAN, IDENTITY, LOG, NEGATIVE_BINOMIAL, is_canonical
from ..._kernels.refit.newton import Method
from . import absorbed_kernel as kernel

# On Newton's decrement, over the null deviance of a row. One more step always follows.
_QUADRATIC_TOLERANCE, _TOLERANCE = 1e-8, 1e-13
_SEPARATES = 1e-7  # the step moves no other row by more than this share of the separated ones'
_MOST_HALVINGS = 40


class _Iteration:
    """A chunk's fits on their way to the optimum."""

    def __init__(self, method: Method, chunk: Chunk) -> None:
        self.method, self.chunk, self.family = method, chunk, method.family
        count, width, scales = len(chunk), chunk.values.shape[1], chunk.panels.scales
        y, prior = (
            chunk.values[:, -1] / chunk.per_row(scales[:, -1]),
            chunk.records[:, chunk.panels.weight],
        )
        offset, copies = (
            NO_FLOATS if (column := chunk.column(name)) is None else column.copy()
            for name in ("offset", FREQUENCY)
        )
        self.rows = kernel.Observations(
            chunk.starts, y, prior.copy(), offset, copies, *np.empty((2, len(y)))
        )
        scales[:, -1], chunk.values = 1, np.empty((len(y), width))
        self.dispersion, self.fraction = np.full(count, method.dispersion[0]), np.zeros(count)
        self.how = kernel.Weighing(
            self.family, self.dispersion, self.fraction, 0, False, width - 1, chunk.panels.weight
        )
        self.sums, self.changes = np.zeros((count, kernel.SUMS)), np.zeros((count, kernel.CHANGES))
        self.flags, self.iterations = np.zeros(count, np.int32), np.zeros(count, np.int64)
        self.weight = self.total(self.rows.prior)
        self.mean, self.level = self.total(self.rows.prior * y) / self.weight, np.empty(count)
        kernel.start_fits(self.family, self.rows, self.mean, self.level)
        self.every, self.separated = np.arange(count), np.zeros(count)
        self.rank = np.zeros(count, np.int64)  # before any row was set aside

    def total(self, values: np.ndarray) -> np.ndarray:
        starts = self.chunk.starts
        filled, sums = starts[:-1] < starts[1:], np.zeros(len(starts) - 1)
        sums[filled] = np.add.reduceat(values, starts[:-1][filled])
        return sums

    def weigh(self, fits: np.ndarray, information: int, rows: Any = None, **how: Any) -> np.ndarray:
        own = self.how._replace(information=information, **how)
        rows, records, pieces = rows or self.rows, self.chunk.records, self.chunk.row_pieces(fits)
        sums = np.empty((len(pieces), kernel.SUMS))
        self.chunk.share(
            lambda k: call(kernel.weigh_fits, rows, pieces[k], own, records, sums[k]), pieces
        )
        self.sums[fits] = per_fit_of(np.add, sums, pieces)
        self.fraction[fits] = 0
        return self.sums[fits]

    def null_deviance(self, prior: np.ndarray) -> np.ndarray:
        """Of a constant beside the offset."""
        offset, rows = self.rows.offset, self.rows
        level = self.level - (self.total(prior * offset) / self.weight if len(offset) else 0)
        eta = np.zeros(len(prior)) + self.chunk.per_row(level) + (offset if len(offset) else 0)
        rows.step[:], fits, deviance = 1, self.every, np.full(len(level), np.nan)
        for _ in range(200):
            sums = self.weigh(fits, kernel.ONLY_SUMS, rows._replace(eta=eta, prior=prior))
            step = sums[:, kernel.SCORE_SUM] / sums[:, kernel.WEIGHT_SUM]
            deviance[fits] = sums[:, kernel.DEVIANCE]
            going = step * sums[:, kernel.SCORE_SUM] > _TOLERANCE * deviance[fits]
            if not (fits := fits[going]).size:
                break
            self.fraction[fits] = (
                step[going].clip(-2, 2) if 0 < self.family.link <= LOG else step[going]
            )
        self.fraction[:] = 0
        return deviance

    def solve(self, fits: np.ndarray | None, covariance: Covariance | None = None) -> Tables:
        """For these fits, with their steps; or finally for all."""
        chunk = self.chunk
        if not chunk.absorbed.levels:
            chunk.values[:] = chunk.records[:, : chunk.values.shape[1]]
        chunk.partial_out(covariance, fits)
        if fits is None:
            return least_squares(chunk.runner, chunk.data())
        tables = least_squares(chunk.runner, chunk.data(fits).using().replace(min_obs=1))
        self.rank[fits] = np.maximum(self.rank[fits], tables.rank)
        weights, pieces = np.empty(chunk.scales.shape), chunk.row_pieces(fits)
        weights[fits] = np.column_stack([-np.nan_to_num(tables.coef), 1 + 0 * tables.level])
        given = (
            self.how,
            chunk.absorbed.bounds,
            chunk.records,
            chunk.values,
            weights / chunk.scales[:, -1:],
        )
        changes = np.empty((len(pieces), kernel.CHANGES))
        chunk.share(lambda k: kernel.find_steps(self.rows, pieces[k], *given, changes[k]), pieces)
        self.changes[fits] = per_fit_of(np.maximum, changes, pieces)
        self.changes[fits, kernel.DECREMENT] = per_fit_of(np.add, changes, pieces)[
            :, kernel.DECREMENT
        ]
        return tables

    def _set_aside(self, fits: np.ndarray) -> None:
        """The rows that these fits' steps would go on improving for ever."""
        limit = np.full(len(self.chunk), np.inf)
        limit[fits] = 1e-2 * self.changes[fits, kernel.GAIN]
        gone = np.abs(self.rows.step) > self.chunk.per_row(limit)
        self.rows.prior[gone] = 0
        self.chunk.records[gone, : self.how.response] = 0  # or their rounding would pass for data
        self.separated += self.total(gone.astype(float))

    def _move_dispersion(self, fits: np.ndarray) -> np.ndarray:
        """Returns where it has not settled."""
        numbers = np.tile(self.dispersion[fits, None], 4)
        kernel.settle_fits(self.family, self.sums[fits], numbers)
        before, self.dispersion[fits] = self.dispersion[fits], numbers[:, 0]
        return np.abs(numbers[:, 0] - before) > 1e-8 * before + 1e-12

    def run(self, unit: np.ndarray) -> None:
        """η starts outside the model, and enters it with the first whole step."""
        method, fits, count = self.method, self.every, len(self.chunk)
        loss, taken, inside = np.full(count, np.inf), np.ones(count), np.zeros(count, bool)
        quadratic = is_canonical(self.family) and not method.estimates_dispersion
        tolerance = unit * (_QUADRATIC_TOLERANCE if quadratic else _TOLERANCE)
        while len(fits) and not self.chunk.runner.stop[0]:
            sums = self.weigh(fits, kernel.OBSERVED, describes=method.estimates_dispersion)
            deviance, size = sums[:, kernel.DEVIANCE], sums[:, kernel.ROUNDING]
            self.flags[fits[sums[:, kernel.OUTSIDE] > 0]] = INVALID_DATA
            worse = ~(deviance < np.inf) | (deviance > loss[fits] + 1e-13 * (loss[fits] + size))
            back, ahead = fits[worse], fits[~worse]
            taken[back] /= 2
            self.fraction[back], hopeless = -taken[back], self.iterations[back] == 0
            self.flags[back[hopeless | (taken[back] < 0.5**_MOST_HALVINGS)]] |= NOT_CONVERGED
            inside[ahead] |= (taken[ahead] == 1) & (self.iterations[ahead] > 0)
            loss[ahead] = np.where(inside[ahead], deviance[~worse], np.inf)
            self.solve(ahead)
            decrement, gain, harm = self.changes[ahead].T
            self.fraction[ahead] = taken[ahead] = 1
            self.iterations[ahead] += 1
            done = (decrement <= tolerance[ahead] + 1e-27 * size[~worse]) & (gain < 1e-2)
            if (parting := (gain > 0.1) & (harm < _SEPARATES * gain) & inside[ahead]).any():
                self._set_aside(ahead[parting])
            if method.estimates_dispersion:
                near = inside[ahead] & (
                    decrement < 1e-2 * unit[ahead] * np.diff(self.chunk.starts)[ahead]
                )
                moving = np.zeros(len(ahead), bool)
                moving[near] = self._move_dispersion(ahead[near])
                loss[ahead[moving]], done = np.inf, done & near & ~moving
            spent = ~done & (~(decrement < np.inf) | (self.iterations[ahead] >= method.max_iter))
            self.flags[ahead[spent]] |= NOT_CONVERGED
            fits = np.setdiff1d(fits[self.flags[fits] == 0], ahead[done], assume_unique=True)


def _scale(state: _Iteration, tables: Tables, pearson: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared scale, and the tests' degrees of freedom."""
    method, spare, count = state.method, tables.outputs.get("df_resid"), tables.nobs
    spare = count - tables.rank if spare is None else spare
    if not (method.family.free or method.estimates_dispersion):
        tables.flags[:] &= ~(PERFECT_FIT | NO_RESIDUAL_DF)
        return np.ones(len(tables)), np.full(len(tables), np.inf)
    if not method.family.free:
        tables.flags[:] &= ~PERFECT_FIT
        return np.where(
            state.dispersion > 0, count, pearson.clip(spare, count)
        ) / spare, spare.copy()
    scale = np.where(tables.has(PERFECT_FIT), 0, pearson / np.where(spare > 0, spare, np.nan))
    numbers = np.column_stack([scale, spare, scale * count / state.weight, state.mean])
    kernel.settle_fits(method.family, state.sums, numbers)
    return scale, numbers[:, 1].copy()


def _loglik(
    state: _Iteration, tables: Tables, scale: np.ndarray, deviance: np.ndarray
) -> np.ndarray:
    family, best = state.family, state.sums[:, kernel.SATURATED]
    if not family.free:
        return best - deviance / 2
    if (family.family, family.link) == (GAUSSIAN, IDENTITY):
        scale = deviance / tables.nobs
    sums = state.weigh(state.every, kernel.ONLY_SUMS, describes=True, dispersion=scale)
    return np.where(scale == 0, np.inf, sums[:, kernel.SATURATED] - deviance / scale / 2)


@np.errstate(all="ignore")
def fit_absorbed(method: Method, chunk: Chunk, covariance: Covariance | None, _: int) -> Tables:
    state = _Iteration(method, chunk)
    rows, prior = state.rows, state.rows.prior.copy()
    null = state.null_deviance(prior)
    unit = np.nan_to_num(null, posinf=0) / np.diff(chunk.starts)
    state.run(unit if method.family.free else np.fmin(unit, state.weight / np.diff(chunk.starts)))
    if method.estimates_dispersion:
        fraction, step = state.fraction.copy(), rows.step.copy()
        state.fraction[:] = 0
        null = state.null_deviance(prior)
        state.fraction[:], rows.step[:] = fraction, step
    information = kernel.EXPECTED if covariance is None else kernel.OBSERVED
    sums = state.weigh(state.every, information, describes=True)
    tables, deviance = (
        chunk.allow_for_effects(state.solve(None, covariance)),
        sums[:, kernel.DEVIANCE],
    )
    stalled = (state.flags == NOT_CONVERGED) & ~tables.has(FAILED)
    scale, df = _scale(state, tables, sums[:, kernel.PEARSON])
    counts = method.family.family == NEGATIVE_BINOMIAL
    copies = rows.copies if len(rows.copies) else 1
    tables.set_log_weights(state.total(copies * np.log(prior / copies)))
    tables.outputs |= {
        "error_scale": np.where(stalled, np.nan, np.sqrt(scale)) * chunk.scales[:, -1],
        "deviance": deviance.copy(),
        "null_deviance": null,
        "loglik": np.where(stalled, np.nan, _loglik(state, tables, scale, deviance)),
        "dispersion": state.dispersion if counts else scale,
        "iterations": state.iterations,
        "response_checksum": state.total(prior * (np.abs(rows.y) + rows.y**2)),
        "df_test": df,
        "pearson": sums[:, kernel.PEARSON].copy(),
        "mean_response": state.mean,
        "dropped": state.separated,
    }
    errors = unit_contrasts(chunk.runner, tables, tables.outputs["error_scale"], ["stderr"]).stderr
    tables.stderr[:] = errors + 0 * tables.coef
    lost = (state.separated > 0) & tables.has(ALIASED) & (state.rank > tables.rank)
    tables.flags[:] |= NOT_CONVERGED * stalled + SEPARATED * lost
    tables.flags[lost & (state.rank == tables.regressors)] &= ~ALIASED
    tables.seen = int(np.bitwise_or.reduce(tables.flags))
    tables.fail(tables.has(TOO_FEW_ROWS), TOO_FEW_ROWS)
    tables.fail(state.flags & INVALID_DATA != 0, INVALID_DATA)
    return chunk.close(chunk.add_covariance(chunk.data().without("offset"), tables, covariance))
