"""`Fit.pool`: from fits to the model of `hierarchy.py`, and back to fits."""

import math
from typing import Any

import numpy as np

from ...._engine.assembly import concatenate
from ...._engine.machine import FEWER_TERMS, check_memory
from ...._engine.tables import Tables, from_arrays, packed, unpack
from ...._kernels.batch.results import INVALID_DATA, NOT_CONVERGED, SEPARATED, STATUS_BITS
from ...._spec import ERROR_FACTOR, ERRORS, NEW_COUNT, NEW_ROW, POWER_BASIS, PREDICTS
from ...description import Description
from ...statistics import Statistics
from ..likelihoods.choice import RowSource, check_near_normal, likelihood_source
from ..likelihoods.iteration import settle
from .evidence import in_basis, read_evidence
from .families import read_families
from .hierarchy import Shrunk, draw_together
from .matrices import Evidence, Families, upper_roots
from .noise import Noise, noise_of_rows, with_own_moderation, with_typical
from .units import term_units

_SETTING = "coefficients"
_UNPOOLED = "unpooled"
_STILL_HOLD = PREDICTS | ERRORS | {"dispersion", _UNPOOLED, NEW_ROW, NEW_COUNT}
# The outputs of fits that predict from more than normal coefficients.
_OWN_PARAMETERS = {"knots", "thresholds", "one_break"}
_DEPENDENT = 1e-13  # of a term's length over all fits: the rounding that a dependence leaves
_MOST_UNEQUAL = 1e7  # a regressor larger than the others' by more leaves no digits when squared
_NORMAL_DF = 1000  # beyond which t is taken as normal


def check_not_pooled(description: Description) -> None:
    if _SETTING in description.settings:
        raise ValueError("These fits are pooled already.")


def _check_poolable(description: Description) -> None:
    check_not_pooled(description)
    name = f"mf.{description.estimator}"
    if description.lacks("cov") or description.lacks("predict"):
        lacking = "covariance" if description.lacks("cov") else "predictions"
        raise ValueError(
            f"pool needs fits that predict and have a covariance, and these of {name} have no "
            f"{lacking}."
        )
    if description.effects or any(own.name in _OWN_PARAMETERS for own in description.spec.outputs):
        raise ValueError(
            f"These fits of {name} predict from effects, knots, breaks or thresholds of their "
            "own, so they cannot be pooled. shrink(term) pools one term."
        )
    if description.varying("row"):
        raise ValueError(
            "Windows share their rows, so they cannot be pooled. Pool the fit's latest() instead."
        )
    if (count := math.prod(description.shape)) < 2:
        raise ValueError(f"pool needs two fits or more, and there are {count}.")
    terms = len(description.terms)
    size = 8 * terms**2 * (8 * count + 6 * terms**2)
    check_memory(size, f"Pooling {count:,} fits of {terms:,} terms", FEWER_TERMS)


def _pools(description: Description) -> np.ndarray:
    """The fits' numbers, with a row for each set that is pooled on its own."""
    shape = description.shape
    apart = description.varying("setting")
    if description.varying("group"):
        apart += description.varying("response")
    axes = sorted({axis for label in apart for axis in label.axes()})
    numbers = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes, range(len(axes)))
    return numbers.reshape(math.prod(shape[axis] for axis in axes), -1)


def _column_sizes(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Each term's typical size in L, and each fit's greatest multiple of those."""
    firsts = np.cumsum(np.arange(evidence.terms))
    sizes = np.maximum.reduceat(np.abs(evidence.roots), firsts, axis=1)
    units = np.array([np.median(own[own > 0]) if own.any() else 1 for own in sizes.T])
    return units, (sizes / units).max(axis=1)


def _in_units(evidence: Evidence, units: np.ndarray) -> Evidence:
    return evidence._replace(roots=evidence.roots * units[:, np.tril_indices(evidence.terms)[0]])


def _common_basis(evidence: Evidence, names: tuple[str, ...]) -> np.ndarray:
    """An upper triangle H, such that the information about γ = H⁻¹β is near the identity."""
    units, largest = _column_sizes(evidence)
    informs = largest > 0
    roots = unpack(evidence.roots[informs] / largest[informs, None], evidence.terms)  # all alike
    rows = (roots.mT / units).reshape(-1, evidence.terms)
    upper = np.linalg.qr(rows, "r")
    is_lost = np.abs(np.diagonal(upper)) <= _DEPENDENT * np.linalg.norm(upper, axis=0)
    if is_lost.any():
        raise ValueError(
            f"The term {names[is_lost.argmax()]} is aliased in the same way in every fit, so none "
            "says anything of it. Leave it out of the model."
        )
    upper *= np.sign(np.diagonal(upper))[:, None] * units / np.sqrt(len(roots))
    return np.triu(np.linalg.inv(upper))


def _errors(found: Shrunk, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each term's, and Satterthwaite's degrees of freedom for the share that rests on Σ."""
    units = np.abs(bases[0]).max(axis=1)  # so that no square overflows
    bases = bases / units[:, None]
    variances = np.einsum("fjk,fjk->fj", bases @ found.cov, bases)
    shares = np.einsum("fjk,fjk->fj", bases @ found.borrowed, bases) / variances
    df = np.floor(max(found.prior.shared.df, 1) / np.minimum(shares, 1) ** 2)
    return units * np.sqrt(variances), np.where(df > _NORMAL_DF, np.inf, df)


def _outputs(statistics: Statistics, noise: Noise, df_terms: np.ndarray) -> dict[str, np.ndarray]:
    """With an `error_factor`, a new row's noise and its mean each get their own quantile."""
    old = statistics.tables.outputs
    outputs = {"error_scale": noise.scales.copy(), "df_test": noise.df.astype(float)}
    outputs |= {"df_terms": df_terms, ERROR_FACTOR.name: np.ones(df_terms.shape)}
    if POWER_BASIS.name in old:
        outputs[POWER_BASIS.name] = np.tile([0.0, 1.0], (len(df_terms), 1))
    if "dispersion" in old:
        outputs["dispersion"] = with_typical(old["dispersion"])
    return outputs


def _as_tables(statistics: Statistics, found: Shrunk, bases: np.ndarray, noise: Noise) -> Tables:
    """The covariance is kept as scale²·TᵀT, about an origin at zero."""
    intercept = statistics.tables.has_intercept
    coef = np.einsum("fjk,fk->fj", bases, found.coef)
    count, terms = coef.shape
    roots = bases @ upper_roots(statistics.runner(), found.cov)
    stderr, df_terms = _errors(found, bases)
    arrays = {
        "coef": coef,
        "stderr": stderr,
        "nobs": statistics.count,
        "level": coef[:, 0] if intercept else np.zeros(count),
        "residual_norm": np.full(count, np.nan),
        "explained_norm": np.full(count, np.nan),
        "status": np.zeros(count, np.uint16),
        "rank": np.full(count, terms),
        "centred": np.full(count, intercept),
        "origin": np.zeros((count, terms - intercept)),
        "inverse_factor": packed(roots.mT / noise.scales[:, None, None], intercept),
    }
    outputs = _outputs(statistics, noise, df_terms) | {_UNPOOLED: found.kept.sum(axis=1)}
    return from_arrays(arrays, outputs)


def _restore_failures(statistics: Statistics, tables: Tables, unheard: np.ndarray) -> None:
    """It would be wrong to give its family's coefficients to a fit whose rows were not heard."""
    tables.fail(statistics.has(NOT_CONVERGED) & unheard, NOT_CONVERGED)
    overflows = ~np.isfinite(tables.coef + tables.stderr).all(axis=1) & ~tables.has(STATUS_BITS)
    tables.fail(statistics.has(INVALID_DATA) | overflows, INVALID_DATA)
    is_stuck = statistics.has(SEPARATED) & unheard & (statistics.count > tables.coef.shape[1])
    tables.fail(is_stuck & ~tables.has(STATUS_BITS), SEPARATED)


@np.errstate(all="ignore")
def _pool_some(
    statistics: Statistics, codes: np.ndarray, units: np.ndarray, source: RowSource | None
) -> Tables:
    runner = statistics.runner()
    statistics = with_own_moderation(statistics)
    noise = noise_of_rows(statistics)
    evidence, weighting = read_evidence(statistics, noise)
    design = evidence if source is None else source.design(evidence, weighting)
    if np.count_nonzero(design.rank) < 2:
        raise ValueError("These fits have too few spare rows between them to be pooled.")
    out_of_range = _column_sizes(_in_units(design, units))[1] > _MOST_UNEQUAL
    design.roots[out_of_range] = design.values[out_of_range] = 0
    bases = units[:, :, None] * _common_basis(
        _in_units(design, units), statistics.description.terms
    )

    distinct, codes = np.unique(codes, return_inverse=True)
    families = Families(codes, len(distinct))
    has_level = statistics.tables.has_intercept
    precisions = evidence.roots[:, 0] ** 2
    evidence = in_basis(evidence, bases)
    if source is None:
        found = draw_together(runner, evidence, families, has_level)
        check_near_normal(statistics, precisions, evidence, found.cov)
        is_unsettled = np.zeros(len(codes), bool)
    else:
        weighting.errors[out_of_range | statistics.has(INVALID_DATA)] = np.nan
        likelihood = source.likelihood(statistics, evidence, weighting, bases)
        found, evidence, is_unsettled = settle(runner, likelihood, families, has_level)
    tables = _as_tables(statistics, found, bases, noise)
    tables.fail(is_unsettled, NOT_CONVERGED)
    tables.fail(out_of_range, INVALID_DATA)
    _restore_failures(statistics, tables, evidence.rank == 0)
    return tables


def pool(
    statistics: Statistics, within: Any, rows: dict[str, Any] | None = None
) -> tuple[Tables, Description]:
    """`rows` are the arguments that give the fitted ones again, if any were passed."""
    description = statistics.description
    _check_poolable(description)
    codes = read_families(statistics.runner(), description, within)
    source = likelihood_source(statistics, rows or {})
    units = term_units(description)
    pools = _pools(description)
    if len(pools) == 1:
        tables = _pool_some(statistics, codes, units, source)
    else:
        parts = [
            _pool_some(
                statistics.of_fits(fits), codes[fits], units[fits], source and source.take(fits)
            )
            for fits in pools
        ]
        tables = concatenate(parts).take(np.argsort(pools.ravel()))

    spec = description.spec
    defined = {*spec.statistics, *(own.name for own in spec.public_outputs()), "df_resid"}
    kept = _STILL_HOLD | ({"sigma"} if NEW_ROW in spec.statistics else set())
    undefined = sorted(defined - kept | {*description.undefined})
    settings = description.settings | {_SETTING: "pooled"}
    return tables, description.replace(undefined=tuple(undefined), settings=settings)
