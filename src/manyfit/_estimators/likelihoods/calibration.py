"""The default tests of these estimators: r* where a term needs it (`_engine/tracing/refits.py`).

A model with a scale is like a normal regression of the m rows that measure it. There, Wald's z
divided by √(m / df) is exactly t on df = m − p, for p coefficients. So such a model's tests are
referred to that t, and its refitted roots are put on the same scale.
"""

from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.refits import (
    OtherTerms,
    Profiled,
    Refitting,
    find_needs,
    no_profiles,
    refit_terms,
)
from ..._inputs.sample import Sample
from ..._kernels.likelihood.profiling import EXTREME, NO_REFIT, WHOLE_PROFILE
from ..._spec import ERROR_FACTOR, PROFILE_KNOTS, ROOT_AT_ZERO, Output

# For `compare`: each term's r at zero, or 0 if it was not refitted. Earlier releases lack it.
PLAIN_ROOT = Output("plain_root", per="term", absent=np.nan)
_LEAST_DF = 1.0
_CROWDED = 2.0  # m / df, when half of the rows go to the coefficients


@np.errstate(all="ignore")
def refer_to_t(tables: Tables, rows: np.ndarray, coefficients: np.ndarray, robust: bool) -> None:
    """For a scale that so many rows measure, beside so many coefficients. A `robust` error keeps
    its size, and any fewer degrees of freedom.
    """
    df = np.maximum(rows - coefficients, _LEAST_DF)
    tables.outputs["df_test"] = np.minimum(df, tables.outputs["df_test"])
    if not robust:
        factor = np.sqrt(np.maximum(rows / df, 1))
        tables.outputs[ERROR_FACTOR.name] = np.repeat(factor[:, None], tables.coef.shape[1], 1)


def use_t_tests(sample: Sample, tables: Tables, rows: np.ndarray, cost: Any = 1) -> None:
    """For a model in which one parameter is a scale, which so many rows measure.

    Each other parameter takes `cost` of their degrees of freedom.
    """
    if sample.options.calibrated:
        coefficients = cost * (tables.outputs["parameters"] - 1)
        refer_to_t(tables, rows, coefficients, "meat" in tables.outputs)


def df_of_terms(tables: Tables) -> np.ndarray:
    df = tables.outputs.get("df_terms", tables.outputs["df_test"][:, None])
    return np.broadcast_to(df, tables.coef.shape)


def _chi_squared_root(squares: np.ndarray, df: np.ndarray) -> np.ndarray:
    from scipy.special import chdtr, chdtrc, ndtri

    return np.where(squares < df, ndtri(chdtr(df, squares)), -ndtri(chdtrc(df, squares)))


@np.errstate(all="ignore")
def _temper_crowded(tables: Tables, profiled: Profiled) -> None:
    """Where the coefficients take most of the rows, keep the weaker of each root and that of a
    normal regression: Wald's t, or χ² for a log scale, which is the term with infinite df.

    Both are then exact for normal errors. For others r* fails, since it integrates over the
    coefficients by Laplace's method.
    """
    if (factors := tables.outputs.get(ERROR_FACTOR.name)) is None:
        return
    fits, terms = np.nonzero((factors**2 > _CROWDED) & (tables.stderr > 0))
    if not len(fits):
        return
    coef, stderr, factor = (a[fits, terms, None] for a in (tables.coef, tables.stderr, factors))
    df = tables.outputs["df_test"][fits, None]
    is_log_scale = df_of_terms(tables)[fits, terms] == np.inf

    def weaker(roots: np.ndarray, values: Any) -> np.ndarray:
        normal = (coef - values) / (stderr * factor)
        squares = df * factor**2 * np.exp(2 * (coef - values))
        normal[is_log_scale] = _chi_squared_root(squares[is_log_scale], df[is_log_scale])
        return np.clip(roots, np.minimum(normal, 0), np.maximum(normal, 0))

    profiled.at_zero[fits, terms] = weaker(profiled.at_zero[fits, terms, None], 0)[:, 0]
    knots = profiled.knots[fits, :, terms]
    profiled.knots[fits, :, terms, 1] = weaker(knots[..., 1], knots[..., 0])


@np.errstate(all="ignore")
def _temper_stalled(tables: Tables, profiled: Profiled) -> None:
    """Where no refit reached zero, though it lies among the knots, their refits may have stalled in
    the same valley and overstate the evidence. Keep the weaker of each root and Wald's.
    """
    values = profiled.knots[..., 0]
    is_among = (values < 0).any(axis=1) & (values > 0).any(axis=1)
    fits, terms = np.nonzero(is_among & np.isnan(profiled.at_zero) & (tables.stderr > 0))
    knots = profiled.knots[fits, :, terms]
    wald = (tables.coef[fits, terms, None] - knots[..., 0]) / tables.stderr[fits, terms, None]
    profiled.knots[fits, :, terms, 1] = knots[..., 1].clip(np.minimum(wald, 0), np.maximum(wald, 0))


def _keep_profiles(tables: Tables, profiled: Profiled) -> None:
    count, knots, terms, _ = profiled.knots.shape
    tables.outputs |= {
        ROOT_AT_ZERO.name: profiled.at_zero,
        PROFILE_KNOTS.name: profiled.knots.reshape(count, 2 * knots * terms),
        PLAIN_ROOT.name: profiled.plain_roots,
    }


def profile_terms(
    runner: Runner,
    found: Maximised,
    method: Refitting,
    needs: np.ndarray,
    contrasts: np.ndarray | None = None,
) -> Profiled:
    """Give the tables their profiles, which stay views of the result.

    With `contrasts`, the tables' terms are those, of the kernel's.
    """
    tables = found.tables
    profiled = no_profiles(*tables.coef.shape)
    terms = OtherTerms(tables.coef, contrasts=contrasts)
    if (df := tables.outputs.get("df_terms")) is None:
        refit_terms(runner, found, method, needs, df_of_terms(tables), profiled, terms)
    else:
        has_room = tables.outputs[ERROR_FACTOR.name][:, 0] ** 2 <= _CROWDED
        refit_terms(runner, found, method, needs, df, profiled, terms, has_room)
    _temper_crowded(tables, profiled)
    _temper_stalled(tables, profiled)
    _keep_profiles(tables, profiled)
    return profiled


def calibrate(
    runner: Runner,
    found: Maximised,
    method: Refitting,
    extreme: Any = False,
    left_out: Any = False,
    skewed: Any = False,
) -> Profiled | None:
    """Profile the terms that need it, if the call wants any profiles.

    The masks broadcast to (fits, terms). `extreme` terms are at the edge of their range, which the
    kernel does not know, and those `left_out` keep Wald's tests or have none. The `skewed` get
    whole profiles, whatever their rows' scores say.
    """
    if found.optimum is None:
        return None
    needs = find_needs(found, method)
    needs = np.where(skewed, np.maximum(needs, WHOLE_PROFILE), needs)
    needs = np.where(left_out, NO_REFIT, np.where(extreme, EXTREME, needs))
    return profile_terms(runner, found, method, needs)
