"""The columns of an additive model, on a last axis. `layout.py` says which there are."""

from collections.abc import Sequence

import numpy as np

from .basis import cyclic_columns, smooth_columns
from .crowding import crowded_columns, knots_width
from .layout import Layout


def basis_columns(
    layout: Layout, columns: Sequence[np.ndarray], ranges: np.ndarray, slopes: bool = False
) -> np.ndarray:
    """`ranges` has both ends of each column, on its last two axes. With `slopes`, each column's
    derivative by its variable.
    """
    parts = []
    for k, z in enumerate(columns):
        smooth = layout.of_column.get(k)
        low = ranges[..., k, 0]
        has_rows = np.isfinite(low)  # a fit with none has no design
        if smooth is None:
            parts.append(np.where(has_rows, np.ones_like(z) if slopes else z, np.nan)[None])
        elif smooth.period is None:
            parts.append(smooth_columns(z, low, ranges[..., k, 1], smooth.size, slopes))
        else:
            known = np.where(has_rows, z, np.nan)
            parts.append(cyclic_columns(known, smooth.period, smooth.size, slopes))
    return np.moveaxis(np.concatenate(parts), 0, -1)


def knots_of_smooths(layout: Layout, knots: np.ndarray) -> list[np.ndarray]:
    """From their tables side by side."""
    edges = np.cumsum([knots_width(smooth.size) for smooth in layout.smooths], dtype=int)
    return np.split(knots, edges, axis=1)[:-1]


def move_knots(
    basis: np.ndarray,
    layout: Layout,
    fits: np.ndarray,
    knots: np.ndarray,
    slopes: np.ndarray | None = None,
) -> None:
    """Give crowded smooths their other columns. `fits` numbers each row's. Any `slopes` of the
    basis follow.
    """
    fits = np.broadcast_to(fits, basis.shape[:-1])
    for smooth, table in zip(layout.smooths, knots_of_smooths(layout, knots), strict=True):
        if (has_knots := ~np.isnan(table[:, 0])).any():
            line = layout.sources[layout.columns.index(smooth.column)]
            moved = has_knots[fits]
            z = basis[..., line][moved]
            for target in [basis] if slopes is None else [basis, slopes]:
                columns = crowded_columns(z, fits[moved], table, target is slopes)
                for place, column in enumerate(columns, line + 1):
                    target[..., place][moved] = column


def for_each_curve(layout: Layout, basis: np.ndarray) -> np.ndarray:
    """With a smooth's columns repeated for each of its levels."""
    if not layout.has_levels:
        return basis
    return np.moveaxis(np.moveaxis(basis, -1, 0)[layout.sources], 0, -1)


def keep_own_levels(layout: Layout, design: np.ndarray, columns: Sequence[np.ndarray]) -> None:
    """Make each level's curve zero in the other levels' rows. `columns` are the regressors."""
    for smooth in layout.smooths:
        for curve, own in zip(layout.curves_of(smooth), smooth.indicators(columns), strict=False):
            design[..., curve.terms.start - 1 : curve.terms.stop - 1] *= own[..., None]
