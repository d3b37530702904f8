"""From the regressors of additive models, as dense arrays, to their tables."""

from typing import NamedTuple

import numpy as np

from ..._engine.panels.dense import Dense, gather
from ..._engine.runner import Runner
from ..._engine.solving.covariance import errors_from_meat
from ..._engine.solving.iteration import OutputTable, for_each_resident, new_meats
from ..._engine.tables import Tables, allocate
from ..._kernels.batch.results import FAILED, INVALID_DATA, NOT_CONVERGED
from ..._kernels.math.families import IDENTITY, LOGIT
from ..._spec import Spec
from .centring import find_means
from .criterion import Smooths
from .crowding import find_knots, knots_width
from .design import basis_columns, for_each_curve, keep_own_levels, move_knots
from .kernel import STATISTICS, Kept, fit_smooths
from .layout import Layout
from .linear_terms import add_roots
from .nulls import fit_all_nulls


class Additive(NamedTuple):
    spec: Spec
    layout: Layout
    family: str
    link: int
    max_iter: int
    calibrated: bool


def fit_additive(model: Additive, runner: Runner, dense: Dense) -> Tables:
    """With even knots; and where a smooth's rows are crowded, with the better of two bases."""
    layout = model.layout
    usable = dense.usable()[..., None]
    X = np.where(usable & np.isfinite(dense.X), dense.X, np.nan)
    ranges = np.stack(
        [np.fmin.reduce(X, 1, initial=np.inf), np.fmax.reduce(X, 1, initial=-np.inf)], axis=-1
    )
    _check_indicators(layout, X)
    found = [
        find_knots(X[..., own.column], ranges[:, own.column], own.size)
        if own.has_line
        else np.full((len(X), knots_width(own.size)), np.nan)
        for own in layout.smooths
    ]
    knots = np.hstack([np.empty((len(X), 0)), *found])
    crowded = np.flatnonzero(~np.isnan(knots).all(axis=1))
    basis = basis_columns(layout, list(np.moveaxis(X, 2, 0)), ranges[:, None])
    other = basis[crowded]
    tables = _fit_basis(model, runner, dense, usable, basis)
    tables.outputs["knots"] = np.full(knots.shape, np.nan)
    if len(crowded):
        move_knots(other, layout, crowded[:, None], knots)
        some = gather(dense.data(), crowded)
        rival = _fit_basis(model, runner, some, usable[crowded], other)
        rival.outputs["knots"] = knots[crowded]
        better = _expected_error(rival, model.link) < _expected_error(tables, model.link)[crowded]
        tables.put(crowded[better], rival.take(better))
    tables.outputs["ranges"] = ranges
    _add_marks(model, dense, X, tables)
    _add_likelihood(model, dense, ~np.isnan(X[..., 0]), tables)
    tables.fail(dense.overflows() & ~tables.has(FAILED), NOT_CONVERGED)
    tables.fail((usable & np.isinf(dense.X)).any(axis=(1, 2)), INVALID_DATA)
    return tables


def _expected_error(tables: Tables, link: int) -> np.ndarray:
    """Generalised cross-validation, RSS / (n − df)²; with a known scale, deviance + 2·df."""
    loss = tables.outputs["loss"]
    df = tables.outputs["df_effective"]
    score = loss / (tables.nobs - df) ** 2 if link == IDENTITY else loss + 2 * df
    return np.where(tables.outputs["error_scale"] >= 0, score, np.inf)


def _check_indicators(layout: Layout, X: np.ndarray) -> None:
    for smooth in layout.smooths:
        for own in smooth.indicators(list(np.moveaxis(X, 2, 0))):
            if (np.abs(own * (1 - own)) > 0).any():
                raise ValueError(
                    f"The smooth of {smooth.variable} is by {smooth.factor}, which has values "
                    "other than 0 and 1. In a formula, write such codes as C(f); in arrays, give "
                    "each level but the first a column of 0 and 1."
                )


def _add_marks(model: Additive, dense: Dense, X: np.ndarray, tables: Tables) -> None:
    """By which `compare` knows the rows and the columns again. A GLM has the same checksum."""
    offset = dense.named["offset"][..., 0] if "offset" in dense.named else np.zeros(1)
    arrays = [np.moveaxis(X, 2, 0), dense.y, dense.weights, offset]
    if (is_unused := np.isnan(X[..., 0]) | np.isnan(offset)).any():
        arrays = [np.where(is_unused, 0, own) for own in arrays]
    columns, y, weights, offset = arrays
    tables.outputs["marks"] = np.vecdot(columns, weights * y).T.copy()
    if model.link == IDENTITY:
        return
    tables.outputs["response_checksum"] = np.vecdot(weights, np.abs(y) + y * y + np.abs(offset))


def _log_factorials(counts: np.ndarray) -> np.ndarray:
    """Those of 0 and 1, which yes-or-no rows and rare events have, take no work."""
    from scipy.special import gammaln

    found = np.zeros(counts.shape)
    wanted = counts * (1 - counts) != 0
    found[wanted] = gammaln(counts[wanted] + 1)
    return found


@np.errstate(all="ignore")
def _add_likelihood(model: Additive, dense: Dense, is_used: np.ndarray, tables: Tables) -> None:
    """From the kernel's loss, which lacks the terms in y alone. They are those of `glm`."""
    loss = tables.outputs.pop("loss")
    if "offset" in dense.named:
        is_used = is_used & ~np.isnan(dense.named["offset"][..., 0])
    y = np.where(is_used, dense.y, 0)
    weights = np.where(is_used, dense.weights, 0)
    if model.link == IDENTITY:
        log_weights = np.log(weights, where=is_used, out=np.zeros(y.shape)).sum(axis=1)
        loglik = (log_weights - tables.nobs * (np.log(2 * np.pi * loss / tables.nobs) + 1)) / 2
    elif model.link == LOGIT:
        is_share = (y > 0) & (y < 1)
        trials, successes = weights * is_share, weights * y * is_share
        ways = _log_factorials(trials) - _log_factorials(successes)
        loglik = (ways - _log_factorials(trials - successes)).sum(axis=1) - loss / 2
    else:
        loglik = -np.vecdot(weights, _log_factorials(y)) - loss / 2
    tables.outputs["loglik"] = np.where(tables.outputs["error_scale"] >= 0, loglik, np.nan)
    if model.link != IDENTITY and not model.calibrated:
        from scipy.special import xlogy

        saturated = xlogy(y, y) + (xlogy(1 - y, 1 - y) if model.link == LOGIT else -y)
        tables.outputs["deviance"] = loss + 2 * np.vecdot(weights, saturated)


def _column_means(basis: np.ndarray, usable: np.ndarray) -> np.ndarray:
    fits, rows, width = basis.shape
    columns = np.ascontiguousarray(np.moveaxis(basis, 2, 0)).reshape(width * fits, rows)
    means = np.empty((width, fits))
    find_means(columns, np.ascontiguousarray(usable[..., 0], float), means.reshape(-1))
    return means.T


def _fit_basis(
    model: Additive, runner: Runner, dense: Dense, usable: np.ndarray, basis: np.ndarray
) -> Tables:
    """It overwrites the basis. Each level's curve is centred over the rows of all levels."""
    layout = model.layout
    means = _column_means(basis, usable)[:, layout.sources]
    centres = np.ascontiguousarray(np.where(layout.owners[1:] >= 0, means, 0))
    origins = np.ascontiguousarray(means - centres)
    design = for_each_curve(layout, basis)
    design -= centres[:, None]
    keep_own_levels(layout, design, list(np.moveaxis(dense.X, 2, 0)))
    data = dense.data(X=design).using("offset")

    method = Smooths(layout.blocks, len(layout.curves), model.link, model.max_iter, origins)
    results = allocate(len(design), design.shape[2], True, False)
    output_table = OutputTable(model.spec, [*STATISTICS, "shares"], Tables(results, {}))
    kept = Kept(new_meats(data), new_meats(data), *np.empty((2, *results.coef.shape)))
    output_table.tables.outputs |= kept._asdict()
    arguments = method, results, output_table.values, kept
    seen = for_each_resident(runner, data, fit_smooths, *arguments, effort=25, spreads=False)
    tables = errors_from_meat(runner, output_table.close(seen))
    if model.link != IDENTITY:
        free = layout.blocks < 0
        add_roots(runner, model.family, dense, design, tables, free, layout.owners < 0)
        if model.calibrated and layout.curves:
            tables.outputs["null_fits"] = fit_all_nulls(
                runner, layout, model.family, data, origins, tables
            )
    members = layout.owners[:, None] == np.arange(len(layout.curves))
    shares = np.where(members, tables.outputs.pop("shares")[..., None], 0).sum(axis=1)
    tables.outputs |= {"df_smooths": shares, "centres": centres}
    return tables
