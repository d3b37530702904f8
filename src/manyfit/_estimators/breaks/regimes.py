"""Each regime's own least squares, once the breaks are known, with one scale for all."""

import itertools

import numpy as np

from ..._engine import models
from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.iteration import first_pass
from ..._engine.tables import Tables, fit_bytes
from ..._kernels.batch.results import (
    ALIASED,
    FAILED,
    INVALID_DATA,
    NO_RESIDUAL_DF,
    PERFECT_FIT,
    STATUS_BITS,
)
from ..serial import fit_whitened
from ..series.kept_fits import as_rows, as_tables


def first_rows(data: Data) -> np.ndarray:
    """Where each fit's rows start among all."""
    return np.zeros(data.count, np.int64) if data.starts is None else data.per_fit(data.starts)


def fit_regimes(
    runner: Runner, data: Data, positions: np.ndarray, correlation: tuple | None
) -> list[Tables]:
    """`positions` are padded with NaN. `correlation` is the errors' rate and sign, if any."""
    count, breaks = positions.shape
    size = 3 * (breaks + 1) * count * fit_bytes(data.width)
    check_memory(size, f"The regimes of {count:,} fits", "Pass a smaller max_breaks=.")
    lengths = data.lengths()[:, None]
    edges = np.hstack([0 * lengths, np.fmin(positions, lengths), lengths])
    edges = np.ascontiguousarray((first_rows(data)[:, None] + edges).T, np.int64)
    regimes = []
    for starts, stops in itertools.pairwise(edges):
        rows = data.replace(starts=starts, stops=stops, repeats=1, min_obs=1)
        if correlation is None:
            regimes.append(first_pass(runner, rows, weighted=True))
        else:
            regimes.append(fit_whitened(runner, rows, *correlation))
    return regimes


@np.errstate(all="ignore")
def join_regimes(
    runner: Runner, unbroken: Tables, regimes: list[Tables], breaks: np.ndarray
) -> Tables:
    """The last regime's terms, with the sums and the status of the whole series.

    All the regimes are in the output "regimes", as (fits, regimes, the cells of a fit).
    """
    exists = np.arange(len(regimes))[:, None] <= breaks

    def of_each(name: str) -> np.ndarray:
        return np.where(exists, [getattr(regime, name) for regime in regimes], 0)

    norms = of_each("residual_norm")
    rank = of_each("rank").sum(axis=0)
    residual_norm = np.hypot.reduce(np.maximum(norms, 0), axis=0)
    scale = residual_norm / np.sqrt(unbroken.nobs - rank)
    for regime in regimes:
        errors = models.unit_contrasts(runner, regime, scale, ["stderr"]).stderr
        regime.stderr[:] = np.where(np.isnan(regime.coef), np.nan, errors)
    cells = np.stack([as_rows(regime) for regime in regimes], axis=1)
    cells[~exists.T] = np.nan

    tables = as_tables(cells[np.arange(len(breaks)), breaks], unbroken.regressors)
    flags = np.bitwise_or.reduce(of_each("flags"), axis=0)
    perfect = (residual_norm == 0) & (unbroken.nobs > rank)
    tables.flags[:] &= ~(PERFECT_FIT | NO_RESIDUAL_DF)
    tables.flags[:] |= flags & ALIASED | PERFECT_FIT * perfect
    tables.set_rank(rank)
    tables.nobs[:] = unbroken.nobs
    tables.set_log_weights(of_each("log_weights").sum(axis=0))
    total_norm = np.hypot(np.maximum(unbroken.residual_norm, 0), unbroken.explained_norm)
    unexplained = np.fmin(residual_norm / total_norm, 1)
    tables.explained_norm[:] = total_norm * np.sqrt(1 - unexplained**2)
    tables.residual_norm[:] = np.where(perfect, norms.min(axis=0), residual_norm)
    tables.outputs = {"regimes": cells, "error_scale": scale}
    tables.seen = int(np.bitwise_or.reduce(tables.flags)) & STATUS_BITS
    tables.fail(flags & FAILED != 0, INVALID_DATA)
    return tables
