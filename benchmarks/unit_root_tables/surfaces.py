"""From the simulated quantiles to the tables that the library reads."""

from collections import defaultdict

import numpy as np

from manyfit._estimators.unit_roots.nulls import (
    SCORES,
    SHORT,
    SHORT_CELLS,
    Null,
    on_scale,
    surface_terms,
)

from .cases import population
from .statistics import Case

_TRENDS = "n", "c", "ct"
_RULES = "fixed", "aic", "bic", "automatic"
_LEAST_GAP = 1e-6  # between neighbouring quantiles, which crowd where a statistic is bounded

Cells = dict[tuple[int, int], tuple[np.ndarray, int]]  # by free rows and lags: quantiles, series


def _by_family(simulated: dict[Case, np.ndarray]) -> dict[Null, Cells]:
    families = defaultdict(dict)
    for case, signed in simulated.items():
        test = "kpss" if case.kpss else "adf"
        null = Null(test, _TRENDS[case.trend], case.regressors, _RULES[case.rule])
        free = case.rows - case.trend - case.regressors
        values = on_scale(test, -signed if case.kpss else signed, free, case.lags)
        values = np.maximum.accumulate(values) + _LEAST_GAP * np.arange(len(values))
        families[null][free, case.lags] = values, population(case)
    for null, cells in families.items():
        if null.rule in ("aic", "bic"):  # with no lags there is nothing to choose
            fixed = families[null._replace(rule="fixed")]
            cells |= {cell: own for cell, own in fixed.items() if cell[1] == 0}
    return families


def _fit_surface(null: Null, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Its coefficients as (terms, scores), and its misses in normal scores."""
    longer = [cell for cell in cells if cell[0] >= SHORT.stop]
    design = np.column_stack(surface_terms(null, *np.array(longer, float).T))
    values = np.array([cells[cell][0] for cell in longer])
    slopes = np.gradient(values, SCORES, axis=1)
    weights = np.sqrt([[cells[cell][1]] for cell in longer]) / slopes
    columns = zip(weights.T, values.T, strict=True)
    coef = np.column_stack([np.linalg.lstsq(design * w[:, None], y * w)[0] for w, y in columns])
    return coef, (design @ coef - values) / slopes


def make_tables(simulated: dict[Case, np.ndarray]) -> dict[str, np.ndarray]:
    """Also prints how far each surface is from the simulations, at p = 3e-7, 0.001 and 0.07."""
    tables = {}
    families = _by_family(simulated)
    for null, cells in families.items():
        if null.rule == "automatic":
            limit = tables[null._replace(rule="fixed").key("surface")][0]
            tables[null.key("free")] = [*(free for free, _ in cells), np.inf]
            tables[null.key("quantiles")] = [*(values for values, _ in cells.values()), limit]
            continue
        tables[null.key("short")] = [cells[cell][0] for cell in SHORT_CELLS]
        tables[null.key("surface")], misses = _fit_surface(null, cells)
        shown = misses[:, [0, 4, 7]]
        print(*null, "rms", shown.std(axis=0).round(3), "worst", abs(shown).max(axis=0).round(3))
    return {key: np.array(table, np.float32) for key, table in tables.items()}
