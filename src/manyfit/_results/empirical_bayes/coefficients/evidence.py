"""Reads from each fit's triangle what it says of its coefficients.

If XᵀWX = LLᵀ and the noise has size s, then Lᵀb / s is Lᵀβ / s plus standard normal noise. That
holds whatever the rank, so a fit with aliased terms or no spare row has its say.
"""

from typing import NamedTuple

import numpy as np

from ...._engine.runner import Runner
from ...._engine.tables import Tables, unpack
from ...._kernels.batch.results import ALIASED, FAILED, NOT_CONVERGED
from ...._kernels.inference.model import DEPENDENT
from ...collinearity import design_factors, fitted_coordinates
from ...statistics import Statistics
from .matrices import Evidence, triangles
from .noise import Noise, error_factors, own_df, root_mean_square
from .sandwiches import read_sandwiches


def _whitened(runner: Runner, tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """L and Lᵀb. A direction in which a fit is infinite counts as aliased."""
    terms = tables.coef.shape[1]
    flags = np.where(tables.has(DEPENDENT), tables.flags | ALIASED, tables.flags)
    aliased = Tables(tables.results._replace(flags=flags), tables.outputs)
    roots = design_factors(runner, aliased)[:, -terms:, -terms:]
    if tables.power_basis is not None:
        return roots, fitted_coordinates(runner, tables)[:, -terms:]
    return roots, np.einsum("fjk,fj->fk", roots, np.nan_to_num(tables.coef))


class Weighting(NamedTuple):
    """Turns what a model's own information says into evidence, with noise of size 1."""

    errors: np.ndarray  # the root mean square of each fit's noise
    inverses: np.ndarray | None  # of the roots of a sandwich's shapes
    df: np.ndarray
    own_df: np.ndarray

    def evidence(self, roots: np.ndarray, values: np.ndarray) -> Evidence:
        """From each L, as a square, and Lᵀb. A fit with any that is not finite says nothing."""
        if self.inverses is not None:
            roots = roots @ self.inverses.mT
            values = np.einsum("fjk,fk->fj", self.inverses, values)
        roots = triangles(roots) / self.errors[:, None]
        values = values / self.errors[:, None]
        usable = np.isfinite(roots).all(axis=1) & np.isfinite(values).all(axis=1)
        roots[~usable] = values[~usable] = 0
        return Evidence(roots, values, self.df, self.own_df)


def _weighting(statistics: Statistics, noise: Noise, roots: np.ndarray) -> Weighting:
    inverses = None
    if "meat" in statistics.tables.outputs:
        sizes, shapes = read_sandwiches(statistics, noise, roots)
        noise = Noise(noise.scales * sizes.scales, 1 / (1 / noise.df + 1 / sizes.df))
        is_regular = (np.diagonal(shapes, 0, 1, 2) > 0).all(axis=1)
        shapes[~is_regular] = np.eye(roots.shape[1])
        inverses = np.linalg.inv(shapes)
        inverses[~is_regular] = np.nan
    else:
        noise = noise._replace(scales=noise.scales * error_factors(statistics))
    df = noise.df
    return Weighting(root_mean_square(*noise), inverses, df, np.fmin(own_df(statistics), df))


def read_evidence(statistics: Statistics, of_rows: Noise) -> tuple[Evidence, Weighting]:
    """A fit that failed says nothing."""
    roots, values = _whitened(statistics.runner(), statistics.tables)
    weighting = _weighting(statistics, of_rows, roots)
    values[statistics.has(FAILED | NOT_CONVERGED)] = np.nan
    return weighting.evidence(roots, values), weighting


def in_basis(evidence: Evidence, upper: np.ndarray) -> Evidence:
    """The same about γ, where β = upper·γ."""
    return evidence._replace(roots=triangles(upper.mT @ unpack(evidence.roots, evidence.terms)))
