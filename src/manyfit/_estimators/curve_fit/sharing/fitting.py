"""Fits sets of curves, a chunk at a time, and lays out their terms.

1. Sort each set's rows into its curves.
2. Find the optimum (`starts.py`, `search.py`, `doubts.py`, `descent.py`).
3. Judge each curve, and find the covariance (`optima.py`).
4. Follow the profiles (`profiles.py`).
"""

from typing import NamedTuple

import numpy as np

from ...._engine.data import Data
from ...._engine.machine import check_memory
from ...._engine.panels.dense import Dense, fit_densely
from ...._engine.runner import Runner
from ...._engine.solving.iteration import extents
from ...._engine.tables import Tables, allocate, fit_bytes
from ...._kernels.batch.results import (
    ALIASED,
    BOUNDARY,
    CENTRED,
    INVALID_DATA,
    NEVER,
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    PERFECT_FIT,
    SEPARATED,
    TOO_FEW_ROWS,
)
from ...._spec import PROFILE_KNOTS
from ..knots import LOGARITHMIC
from ..marquardt import NOISE, NOISE_ALLOWANCE
from ..reading import CurveCall
from ..refits import set_known_scale
from ..traces import MOST_KNOTS
from .coding import SharedCoding
from .descent import Solver
from .models import Forms
from .optima import Optima, conclude
from .profiles import own_profiles, shared_profiles
from .search import find_optima
from .sets import Rows, Sets, as_batch
from .starts import Start

# Outputs, with a column for each group.
CURVE_STATUS = "status_of_curves"
CURVE_INFINITE = "infinite_of_curves"  # the place among the model's parameters, or NaN
CURVE_EXTENTS = "extents_of_curves"  # two columns for each
_PERFECT = NOISE * NOISE_ALLOWANCE**0.5  # residuals within this share of y's length are rounding
_GROWTH = 2  # for `fit_densely`
_FEWER_GROUPS = (
    "Every fit has terms for all the groups of the call. If the fits have different groups, number "
    "those within each fit."
)


class _Places(NamedTuple):
    """Where the curves of a chunk's sets belong."""

    fits: np.ndarray  # of each set
    owners: np.ndarray  # the fit of each curve
    groups: np.ndarray
    terms: np.ndarray  # each curve's, with its own first


def _select(dense: Dense, coding: SharedCoding) -> tuple[Rows, np.ndarray]:
    """The rows to be fitted, and the status of each fit that has none.

    A curve with fewer rows than parameters of its own says nothing of the others, and is left out.
    """
    count = len(dense.fits)
    rows = Rows.of(dense, coding.groups)
    invalid = np.bincount(rows.curves // coding.groups, rows.are_invalid(), count) > 0
    sizes = np.bincount(rows.curves, minlength=count * coding.groups).reshape(count, coding.groups)
    sizes[sizes < len(coding.own)] = 0
    free = np.count_nonzero(np.less(*coding.bounds) & ~coding.is_own)
    needed = free + len(coding.own) * np.count_nonzero(sizes, axis=1)
    too_few = sizes.sum(axis=1) < np.maximum(needed, max(dense.like.min_obs or 0, 1))
    status = np.select([invalid, too_few], [INVALID_DATA, TOO_FEW_ROWS], 0)
    sizes[status != 0] = 0
    return rows.take(sizes.ravel()[rows.curves] > 0), status


def _as_sets(rows: Rows, coding: SharedCoding) -> tuple[Sets, _Places]:
    curves, lengths = np.unique(rows.curves, return_counts=True)
    owners, groups = np.divmod(curves, coding.groups)
    fits, sizes = np.unique(owners, return_counts=True)
    sets = Sets(as_batch(rows.X, rows.y, rows.weights, lengths), sizes)
    return sets, _Places(fits, owners, groups, coding.places()[:, coding.order][groups])


def _new_tables(dense: Dense, coding: SharedCoding, calibrated: bool) -> Tables:
    """As if no group had any rows."""
    count = len(dense.fits)
    terms = len(coding.parameter_of_terms())
    results = allocate(count, terms, False, dense.like.weights is not None)
    results.coef[:] = results.stderr[:] = np.nan
    results.summary[:] = results.factors[:] = results.flags[:] = 0
    results.factors[:, _cell(terms, np.arange(terms), np.arange(terms))] = NEVER
    outputs = {name: np.full(count, np.nan) for name in ("error_scale", "r2", "response_norm")}
    outputs["iterations"] = np.zeros(count, np.int64)
    outputs[CURVE_STATUS] = np.full((count, coding.groups), float(TOO_FEW_ROWS))
    outputs[CURVE_INFINITE] = np.full((count, coding.groups), np.nan)
    outputs[CURVE_EXTENTS] = np.full((count, 2 * coding.groups), np.nan)
    if calibrated:
        outputs[PROFILE_KNOTS.name] = np.full((count, 2 * MOST_KNOTS * terms), np.nan)
        outputs[LOGARITHMIC] = np.zeros((count, terms))
    tables = Tables(results, outputs)
    tables.nobs[:] = np.count_nonzero(dense.usable(), axis=1)
    return tables


def _cell(terms: int, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    """The place of a cell of T in a fit's factor, which has an origin and an intercept's row."""
    return terms + (row + 1) * (row + 2) // 2 + column + 1


def curve_cells(terms: int, places: np.ndarray) -> tuple[np.ndarray, tuple]:
    """Those of the triangles of curves that have these terms, and their indices there."""
    rows, columns = np.tril_indices(places.shape[1])
    return _cell(terms, places[:, rows], places[:, columns]), (rows, columns)


def _put_curves(tables: Tables, coding: SharedCoding, optima: Optima, places: _Places) -> None:
    """The terms, their triangle, and each curve's outputs."""
    own = len(coding.own)
    owners = places.owners[:, None]
    shared = optima.sets.each_curve(optima.shared)
    tables.coef[owners, places.terms] = np.hstack([optima.own.coef, shared])
    inverse = optima.inverse.copy()
    curves, unknown = np.nonzero(~optima.has_error & ~optima.on_bound)
    inverse[curves, unknown, unknown] = NEVER
    cells, indices = curve_cells(tables.regressors, places.terms)
    tables.results.factors[owners, cells] = inverse[:, *indices]

    at = places.owners, places.groups
    infinite = np.nan_to_num(optima.infinite(), nan=own).astype(np.int64)
    tables.outputs[CURVE_STATUS][at] = optima.curve_status()
    tables.outputs[CURVE_INFINITE][at] = np.append(coding.own, np.nan)[infinite]


def _put_sums(tables: Tables, rows: Rows, optima: Optima, places: _Places) -> None:
    """Each set's sums of squares, rank, scale and status."""
    sets = optima.sets
    fits = places.fits
    nobs = sets.total(sets.data.lengths())
    firsts = np.cumsum(nobs) - nobs
    weights = rows.weights_or_ones()
    mean = np.add.reduceat(weights * rows.y, firsts) / np.add.reduceat(weights, firsts)
    tss = np.add.reduceat(weights * (rows.y - np.repeat(mean, nobs)) ** 2, firsts)
    size = np.sqrt(np.add.reduceat(weights * rows.y**2, firsts))
    rank = sets.total(np.count_nonzero(~optima.on_bound, axis=1))
    rank += np.count_nonzero(~optima.held, axis=1)
    df = nobs - rank
    perfect = optima.converged & (np.sqrt(optima.rss) <= _PERFECT * size)
    rss = np.where(perfect, 0, optima.rss)

    tables.nobs[fits] = nobs
    tables.residual_norm[fits] = np.where(perfect & (df > 0), -_PERFECT * size, np.sqrt(rss))
    tables.explained_norm[fits] = np.sqrt(np.maximum(tss - rss, 0))
    if rows.weights is not None:
        tables.results.summary[fits, -1] = np.add.reduceat(np.log(weights), firsts)
    outputs = tables.outputs
    outputs["error_scale"][fits] = np.where(optima.converged & (df > 0), np.sqrt(rss / df), np.nan)
    outputs["r2"][fits] = np.where(tss > 0, 1 - rss / tss, np.nan)
    outputs["response_norm"][fits] = size
    outputs["iterations"][fits] = optima.steps
    tables.flags[fits] = np.select([df == 0, perfect], [NO_RESIDUAL_DF, PERFECT_FIT], 0)
    ranks = np.zeros(len(tables), np.int32)
    ranks[fits] = rank
    tables.set_rank(ranks)


def _put_status(tables: Tables, solver: Solver, optima: Optima, fits: np.ndarray) -> None:
    """A curve that is absent or undetermined leaves its terms without estimates, as in a linear
    model that is `ALIASED`.
    """
    curves = np.bitwise_or.reduce(tables.outputs[CURVE_STATUS][fits].astype(np.int32), axis=1)
    on_bound = (optima.held & np.less(*solver.forms.shared_bounds)).any(axis=1)
    flags = tables.flags[fits] | curves & (SEPARATED | BOUNDARY) | BOUNDARY * on_bound
    flags |= ALIASED * (curves & (TOO_FEW_ROWS | NOT_CONVERGED) != 0)
    stuck = flags & ~(SEPARATED | BOUNDARY | NO_RESIDUAL_DF) | NOT_CONVERGED
    tables.flags[fits] = np.where(optima.converged, flags, stuck) | CENTRED


def _put_profiles(
    tables: Tables, solver: Solver, optima: Optima, rows: Rows, places: _Places
) -> None:
    own = solver.forms.own
    scale = tables.outputs["error_scale"][places.fits]
    df = tables.outputs.get("df_test", tables.nobs - tables.rank)[places.fits]
    pairs = tables.outputs[PROFILE_KNOTS.name].reshape(len(tables), MOST_KNOTS, -1, 2)
    logarithmic = tables.outputs[LOGARITHMIC]

    found = own_profiles(solver, optima, rows, scale, df)
    at = places.owners[:, None], places.terms[:, :own]
    pairs.swapaxes(1, 2)[*at, : found.pairs.shape[1]] = found.pairs.swapaxes(1, 2)
    logarithmic[at] = found.logarithmic

    found = shared_profiles(solver, optima, scale, df)
    first = tables.regressors - optima.shared.shape[1]
    pairs[places.fits, :, first:] = found.pairs
    logarithmic[places.fits, first:] = found.logarithmic


def fit_sets(call: CurveCall, coding: SharedCoding, data: Data, absolute: bool) -> Tables:
    """`absolute` weights are the reciprocals of known variances."""
    options = call.sample.options
    terms = len(coding.parameter_of_terms())
    what = f"The results of {data.count:,} fits of {terms:,} terms"
    check_memory(2 * data.count * fit_bytes(terms), what, _FEWER_GROUPS)
    forms = Forms.of(coding)

    def fit_usable(runner: Runner, dense: Dense, rows: Rows, tables: Tables) -> None:
        solver = Solver(runner, options.spec, forms)
        sets, places = _as_sets(rows, coding)
        start = Start(call.starts[dense.fits[places.fits]], call.trusted, call.max_iter)
        optima = conclude(solver, sets, find_optima(solver, coding, sets, start))
        _put_curves(tables, coding, optima, places)
        _put_sums(tables, rows, optima, places)
        _put_status(tables, solver, optima, places.fits)
        ends = tables.outputs[CURVE_EXTENTS].reshape(len(tables), coding.groups, 2)
        ends[places.owners, places.groups] = extents(runner, sets.data)
        if absolute:
            set_known_scale(tables)
        errors = np.linalg.norm(optima.inverse, axis=1)
        scale = tables.outputs["error_scale"][places.owners, None]
        tables.stderr[places.owners[:, None], places.terms] = np.where(
            errors > 0, errors * scale, np.nan
        )
        if options.calibrated:
            _put_profiles(tables, solver, optima, rows, places)

    def fit_chunk(runner: Runner, dense: Dense) -> Tables:
        rows, status = _select(dense, coding)
        tables = _new_tables(dense, coding, options.calibrated)
        if len(rows.y):
            fit_usable(runner, dense, rows, tables)
        elif absolute:
            set_known_scale(tables)
        undefined = (tables.outputs[CURVE_STATUS] == INVALID_DATA).any(axis=1)
        status[undefined] = INVALID_DATA
        for flag in INVALID_DATA, TOO_FEW_ROWS:
            tables.fail(status == flag, flag)
        tables.seen = int(np.bitwise_or.reduce(tables.flags))
        return tables

    return fit_densely(call.sample.runner, data, fit_chunk, _GROWTH)
