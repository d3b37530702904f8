"""The test that a curve is not flat.

A flat line has no EC50 and no slope, so F does not hold: the fit has searched the noise for them.
Instead, some of the model's shapes are chosen from x alone. Centred and scaled, each is a point on
a sphere, and so is y. The shapes are joined by a tree of arcs, of total length L, and R is y's
greatest correlation with any point of that tree. With ν = n − 2, Hotelling's tube bounds its tail:

    p = P(|t_ν| ≥ √(ν·R² / (1 − R²))) + L/π · (1 − R²)^((ν − 1)/2).

Under normal errors that is never too small, for any n, and it becomes exact far in the tail. With
known variances, z takes the place of t and the last factor is exp(−z²/2).

Hotelling (1939), American Journal of Mathematics 61, 440–460. Naiman (1986), Annals of Statistics
14, 896–906, for the inequality. Worsley (1982), Biometrika 69, 297–302, for the tree.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.machine import check_memory
from ..._engine.pvalues import critical_values, tails
from ..._engine.runner import Runner
from ..._kernels.batch.results import FAILED
from ..._kernels.math.elementary import EPSILON
from ..._results.inference.hypotheses import Test
from .coding import CurveCoding
from .designs import DRAWS, Designs, drawn_parameters, for_each_design
from .driver import apply_curves
from .sharing.coding import layout_of

# Every drawn shape lies within some angle of a chosen one. A finer net is longer, and a coarser
# one misses some of the curve; the level holds for any. The angle is this share of that at which
# one shape is significant at the level below, and at most the last.
_FINENESS = 0.3
_SCREENING_LEVEL = 1e-4
_WIDEST_ANGLE = 0.25
_MOST_SHAPES = 128
_VARIES = 1e-7  # of a shape's size. One that varies by less is mostly rounding
_FLAT = 16 * EPSILON  # the same, of y


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Activity(Test):
    """What `test_activity` returns: a `Test`, with a term for each group if the fit has groups.

    Attributes
    ----------
    estimate
        R², the share of y's variation that the nearest shape explains.
    stat
        That shape's F, or χ² with known variances. `pvalue` allows for its having been chosen.
    """

    def _values(self, level: float) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("estimate", "stat", "pvalue", "df_resid")}


class _Tree(NamedTuple):
    """For each design. Arc k joins shape k to its parent, and has no length if k is not in use."""

    shapes: np.ndarray  # (designs, shapes, rows)
    parents: np.ndarray
    cosines: np.ndarray

    @property
    def length(self) -> np.ndarray:
        return np.cumsum(np.arccos(np.minimum(np.abs(self.cosines), 1)), axis=1)[:, -1]


def _centred(values: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Weighted, about the weighted mean along the last axis."""
    values = values - values[..., :1]
    weights = roots**2 / np.vecdot(roots, roots)[..., None]
    return (values - np.vecdot(values, weights)[..., None]) * roots


def _drawn_shapes(runner: Runner, coding: CurveCoding, designs: Designs) -> np.ndarray:
    """As (designs, draws, rows), of length 1; or zero, if flat or undefined."""
    count, rows, _ = designs.X.shape
    check_memory(32 * DRAWS * rows, f"The shapes of a curve of {rows:,} rows")
    coef = drawn_parameters(runner, coding, designs.X)
    data = Data([Block(designs.X[:, None])], Block(np.zeros((1, 1, rows, 1))), coef.shape[:2], rows)
    coef = coef.reshape(data.count, -1)
    values = apply_curves(runner, data, coding.curve(), coef, np.arange(data.count), False)
    values = values.reshape(count, -1, rows)
    roots = designs.roots[:, None]
    shapes = _centred(values, roots)
    lengths = np.sqrt(np.vecdot(shapes, shapes))
    usable = (lengths > _VARIES * np.sqrt(np.vecdot(values**2, roots**2))) & (lengths < np.inf)
    return np.where(usable[..., None], shapes / lengths[..., None], 0)


def _net(drawn: np.ndarray, angle: float) -> np.ndarray:
    """Chooses the draw that is farthest from those before it, until none is beyond the angle.

    A design that has ended repeats its first shape.
    """
    each = np.arange(len(drawn))
    nearness = np.where(drawn.any(axis=2), 0.0, 1.0)
    first = nearness.argmin(axis=1)
    chosen = []
    pick = first
    for _ in range(_MOST_SHAPES):
        chosen.append(drawn[each, pick])
        np.maximum(nearness, np.abs(drawn @ chosen[-1][..., None])[..., 0], out=nearness)
        pick = nearness.argmin(axis=1)
        going = nearness[each, pick] < np.cos(angle)
        if not going.any():
            break
        pick = np.where(going, pick, first)
    return np.stack(chosen, axis=1)


def _shortest_tree(shapes: np.ndarray) -> _Tree:
    """By Prim's method. A shape and its negative are one."""
    count, size, _ = shapes.shape
    each = np.arange(count)
    products = shapes @ shapes.mT
    parents = np.zeros((count, size), np.int64)
    nearness = np.abs(products[:, 0])
    outside = (shapes != shapes[:, :1]).any(axis=2)
    in_use = outside.copy()
    for _ in range(size - 1):
        pick = np.where(outside, nearness, -1).argmax(axis=1)
        outside[each, pick] = False
        to_pick = np.abs(products[each, pick])
        nearer = outside & (to_pick > nearness)
        parents = np.where(nearer, pick[:, None], parents)
        nearness = np.where(nearer, to_pick, nearness)
    cosines = np.take_along_axis(products, parents[..., None], axis=2)[..., 0]
    return _Tree(shapes, parents, np.where(in_use, cosines, 1))


def _greatest_squares(tree: _Tree, design: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The most of each centred y's squares that a point of its tree explains."""
    shapes = tree.shapes if len(tree.shapes) == 1 else tree.shapes[design]
    own = (shapes @ y[..., None])[..., 0]
    cosines = tree.cosines[design]
    parent = np.take_along_axis(own, tree.parents[design], axis=1) * np.where(cosines < 0, -1, 1)
    cosines = np.abs(cosines)
    # y's projection on the plane of an arc is within it if both ends' coefficients have one sign.
    across = own - cosines * parent
    within = (across * (parent - cosines * own) > 0) & (cosines < 1)
    return np.where(within, parent**2 + across**2 / (1 - cosines**2), own**2).max(axis=1)


def _net_angle(runner: Runner, rows: int, known: bool) -> float:
    if known:
        return _WIDEST_ANGLE
    df = rows - 2.0
    critical = critical_values(runner, np.array([df]), 1 - _SCREENING_LEVEL)[0]
    return float(min(_FINENESS * np.arctan(np.sqrt(df) / critical), _WIDEST_ANGLE))


@np.errstate(all="ignore")
def activity_of(statistics: Any, given: dict[str, Any]) -> dict[str, np.ndarray]:
    """The arrays of `Activity`, with a value for each curve."""
    description = statistics.description
    if description.settings.keys() & {"loss", "family"} or description.cov != "classical":
        raise ValueError(
            "The test of activity takes the noise to be normal and independent, so it needs a fit "
            "with no loss=, family= or cov=. For unequal variances pass weights=."
        )
    curves = statistics.curves
    coding = curves.description.coding
    known = "weights" in description.settings
    explained, total, length, df = np.full((4, len(curves.tables)), np.nan)

    def measure(runner: Runner, designs: Designs) -> None:
        rows = designs.y.shape[1]
        if rows < 3 - known:
            return
        drawn = _drawn_shapes(runner, coding, designs)
        tree = _shortest_tree(_net(drawn, _net_angle(runner, rows, known)))
        lengths = np.where(tree.shapes.any(axis=(1, 2)), tree.length, np.nan)
        length[designs.curves] = lengths[designs.design]
        df[designs.curves] = np.inf if known else rows - 2
        for some in designs.slices(tree.shapes[0].size):
            roots = designs.roots[designs.design[some]]
            y = _centred(designs.y[some], roots)
            is_flat = np.vecdot(y, y) <= _FLAT**2 * np.vecdot(designs.y[some] ** 2, roots**2)
            y[is_flat] = 0
            total[designs.curves[some]] = np.vecdot(y, y)
            explained[designs.curves[some]] = _greatest_squares(tree, designs.design[some], y)

    wanted = ~curves.has(FAILED).reshape(len(statistics.tables), layout_of(description).groups)
    for_each_design(statistics, given, wanted, measure)
    explained[np.isnan(length)] = np.nan
    r2 = np.minimum(explained / total, 1)
    stat = explained if known else df * r2 / (1 - r2)
    crossings = np.exp(-stat / 2) if known else (1 - r2) ** ((df - 1) / 2)
    pvalue = np.minimum(
        tails(statistics.runner(), np.sqrt(stat), df) + length / np.pi * crossings, 1
    )
    nothing = np.full(len(df), np.nan)
    return {
        "estimate": r2,
        "stderr": nothing,
        "stat": stat,
        "pvalue": pvalue,
        "df": np.ones(len(df)),
        "df_resid": df,
    }


def test_activity(fit: Any, X: Any = None, y: Any = None, **rows: Any) -> Activity:
    """The test that each curve differs from a flat line, at any height.

    It allows for the search that finds an EC50 or a peak in noise, and needs no optimum, so a fit
    that is `NOT_CONVERGED` has it too. With `groups`, each curve is tested on its own rows.

    Parameters
    ----------
    X, y : optional
        The fitted rows again, unless the call was small and in this process.
    **rows
        Any `weights`, `by` and `groups` that go with those.

    Returns
    -------
    Activity
        A `Test`, whose `top()` lists the hits.

    References
    ----------
    Naiman, D. Q. (1986). Conservative confidence bands in curvilinear regression. Annals of
    Statistics 14, 896–906.

    Examples
    --------
    >>> dose = np.array([0, 1, 2, 4, 8, 16, 32, 64])
    >>> y = [[99, 101, 90, 72, 41, 18, 9, 8], [103, 97, 101, 96, 98, 91, 95, 92]]
    >>> mf.curve_fit(mf.curves.hill, dose[None], y).test_activity().pvalue < 0.001
    array([ True, False])
    """
    statistics = fit._statistics
    found = activity_of(statistics, {"X": X, "y": y, **rows})
    layout = layout_of(statistics.description)
    return Activity(**layout.shaped(found), **layout.fields("activity"), _limits=None)
