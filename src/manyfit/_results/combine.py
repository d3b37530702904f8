"""Functions of several fits."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import check_flag, is_count
from .._engine.assembly import concatenate
from .._engine.tables import Tables
from .._extras import require
from .._inputs.containers.labels import Label
from .._inputs.containers.source import PlainCoding
from .._inputs.formula.coding import FormulaCoding
from .._inputs.keys.columns import concatenate_columns
from .._inputs.keys.groups import plain_keys
from .._inputs.recall import join_recipes
from .description import TESTS, Description, RowOrder
from .fit import Fit
from .inference import comparison
from .inference.hypotheses import Test
from .rows.effects import join_effects
from .selection import keyed_axis, learned_by

# In a memory: for each label that holds places among an input's columns, as keys, the checksum and
# the number of columns of each input that it counts through.
NUMBERED = "numbered"
# The parts of a memory that have their own rules for joining.
_JOINED = {NUMBERED, "keys", "marks", "dates", "periods", TESTS}
_DEGREES = "df_test", "df_terms"
_REFUSAL = "These fits cannot be joined"


def _check_fits(*fits: Any) -> None:
    for fit in fits:
        if not isinstance(fit, Fit):
            raise TypeError(f"Expected a Fit, and got a {type(fit).__name__}.")


def compare(small: Fit, big: Fit, *, nested: bool = False) -> Test:
    """Test whether the terms that `big` adds to `small` matter, for each pair of fits.

    It is the F test for least squares, and the likelihood-ratio test for GLMs. The fits must have
    classical errors, and the same rows, responses and weights.

    Parameters
    ----------
    small, big : Fit
        The first model must be a special case of the second. A pair that is not gives NaN, and if
        no pair is, the call is refused. The terms may be reordered, rescaled, recoded or simply
        combined. A curve must be the bigger one with some parameters set to 0 or 1.
    nested : bool
        Skips that check, for models that are nested in a way that their fits do not show.

    Returns
    -------
    Test
        `estimate` is the fall in the residual sum of squares or the deviance.

    Examples
    --------
    >>> frame = {"x": [0, 1, 2, 3, 4, 5], "y": [0, 2, 3, 10, 15, 26]}
    >>> test = mf.compare(mf.ols("y ~ x", frame), mf.ols("y ~ x + I(x**2)", frame))
    >>> print(f"F = {test.stat:.1f}, p = {test.pvalue:.3f}")
    F = 29.4, p = 0.012
    """
    _check_fits(small, big)
    return comparison.compare_fits(small._statistics, big._statistics, check_flag(nested, "nested"))


def _meaning(coding: Any) -> Any:
    """What a term's name leaves unsaid."""
    if isinstance(coding, FormulaCoding):
        levels = [None if f.levels is None else f.levels.tolist() for f in coding.factors]
        shared = [
            state["grouped"] or {name: np.asarray(state[name]).tolist() for name in sorted(state)}
            for factor in coding.factors
            for state in factor.states
        ]
        orders = [order for factor in coding.factors for order in factor.orders.values() if order]
        return levels, orders, repr(shared), repr(coding.variables), coding.grouped
    return getattr(getattr(coding, "model", None), "__code__", None)


def check_alike(first: Description, other: Description, refusal: str) -> None:
    def traits(d: Description) -> dict[str, Any]:
        return {
            "estimators": (d.estimator, d.settings),
            "terms": d.terms,
            "responses": [d.coding.factors[k].text for k in d.coding.responses]
            if isinstance(d.coding, FormulaCoding)
            else None,
            "covariances": d.cov,
            "tests": d.tests,
            "effects": [(effect.label(), effect.blocks) for effect in d.effects],
            "keys": [label.name for label in d.labels if label.role in ("group", "date", "row")],
            "time units": d.coding.time_unit,
            "factor levels, learned transforms or models": _meaning(d.coding),
        }

    for (name, ours), theirs in zip(traits(first).items(), traits(other).values(), strict=True):
        if ours != theirs:
            raise ValueError(
                f"{refusal}: their {name} differ, being {ours!r:.200} and {theirs!r:.200}."
            )


def _same_values(a: Any, b: Any) -> bool:
    if a is b or a is None or b is None:
        return a is b
    return len(a) == len(b) and np.array_equal(plain_keys(a).astype(str), plain_keys(b).astype(str))


def _join_labels(labels: Sequence[Label], shapes: Sequence[tuple], axis: int) -> Label:
    first = labels[0]
    counted = {label.codes if isinstance(label.codes, int) else None for label in labels}
    named = [label.values is not None for label in labels]
    if counted == {axis} and len(set(named)) == 1:
        values = concatenate_columns([k.values for k in labels], first.name) if named[0] else None
        return dataclasses.replace(first, values=values)
    same = all(_same_values(first.values, label.values) for label in labels)
    if same and len(counted) == 1 and None not in counted:
        return first
    codes = [k.code_array(shape) for k, shape in zip(labels, shapes, strict=True)]
    values = first.values
    if not same:
        columns = [
            np.arange(c.max(initial=0) + 1) if k.values is None else k.values
            for k, c in zip(labels, codes, strict=True)
        ]
        offsets = np.cumsum([0, *map(len, columns)])
        codes = [c + at for c, at in zip(codes, offsets, strict=False)]
        values = concatenate_columns(columns, first.name)
    elif not codes[0].ndim and all(np.array_equal(c, codes[0]) for c in codes):
        return first
    varying = [
        any(c.ndim and c.shape[k] != 1 for c in codes) or k == axis for k in range(len(shapes[0]))
    ]
    broadcast = [
        np.broadcast_to(c, np.where(varying, shape, 1))
        for c, shape in zip(codes, shapes, strict=True)
    ]
    return dataclasses.replace(first, codes=np.concatenate(broadcast, axis), values=values)


def _join_row_orders(orders: Sequence[RowOrder]) -> RowOrder:
    """As if the inputs had been one table, with each part's series kept apart."""
    firsts = np.cumsum([0] + [part.rows for part in orders])
    if orders[0].edges is None:
        return RowOrder(int(firsts[-1]), None, None, None)
    dated = []
    undated = []  # they come after all the series
    edges = [np.zeros(1, np.int64)]
    tied = []
    done = 0
    for part, first in zip(orders, firsts, strict=False):
        assert part.edges is not None
        in_series = part.edges[-1]
        order = first + (np.arange(part.rows) if part.order is None else part.order)
        dated.append(order[:in_series])
        undated.append(order[in_series:])
        edges.append(done + part.edges[1:])
        tied.append(done + (np.arange(in_series) if part.tied is None else part.tied))
        done += in_series
    return RowOrder(int(firsts[-1]), *map(np.concatenate, (dated + undated, edges, tied)))


def _follow_on(parts: Sequence[Description]) -> list[Description]:
    """Windows fitted on separate tables count their rows on from each other."""
    whole = _join_row_orders([part.row_order for part in parts if part.row_order])
    shifted = []
    offset = 0
    for part in parts:
        assert part.row_order is not None
        *labels, row = [k for k in part.labels if k.role in ("batch", "group", "date", "row")]
        if row.values is not None:
            row = dataclasses.replace(row, values=row.values + offset)
        shifted.append(
            part.replace(labels=[*labels, row, *part.labels[len(labels) + 1 :]], row_order=whole)
        )
        offset += part.row_order.rows
    return shifted


def _number_on(parts: Sequence[Description], name: str) -> list[Description]:
    """Renumber a label's places as if the parts' distinct inputs had been side by side."""
    firsts: dict[tuple, int] = {}
    total = 0
    renumbered = []
    for part in parts:
        inputs = list(map(tuple, part.memory[NUMBERED][name]))
        for checksum, columns in inputs:
            if (checksum, columns) not in firsts:
                firsts[checksum, columns] = total
                total += columns
        starts = np.cumsum([0, *(count for _, count in inputs[:-1])])
        shifts = np.array([firsts[key] for key in inputs]) - starts
        labels = list(part.labels)
        for at, label in enumerate(labels):
            if label.name == name:
                owners = np.searchsorted(starts, label.values, "right") - 1
                labels[at] = dataclasses.replace(label, values=label.values + shifts[owners])
        renumbered.append(part.replace(labels=labels))
    for part in renumbered:
        numbered = part.memory[NUMBERED] | {name: list(map(list, firsts))}
        part.memory = part.memory | {NUMBERED: numbered}
    return renumbered


def _join_formulas(parts: Sequence[Description], axis: int) -> FormulaCoding:
    """Each fit keeps what its own group has learned."""
    codings: list[Any] = [part.coding for part in parts]
    first = codings[0]
    owners = [learned_by(part) for part in parts]
    if first.grouped and first.periods and any(coding is not first for coding in codings):
        raise ValueError("These fits cannot be joined: each learned transforms in its own periods.")
    if owners[0] is not None:
        offsets = np.cumsum([0, *(coding.learned_groups for coding in codings)])
        broadcast = [
            np.broadcast_to(own + at, part.shape)
            for own, at, part in zip(owners, offsets, parts, strict=False)
        ]
        first = first.map_groups(np.concatenate, codings[1:], np.concatenate(broadcast, axis))
    times = {
        name: np.unique(np.concatenate([coding.times.get(name, own) for coding in codings]))
        for name, own in first.times.items()
    }
    return dataclasses.replace(first, times=times, settled=any(c.settled for c in codings))


def _with_same_df(fits: Sequence[Fit]) -> list[Tables]:
    """Releases differ in which degrees of freedom they keep, and which they derive."""
    pieces = [fit._statistics.tables for fit in fits]
    kept = {frozenset(piece.outputs.keys() & _DEGREES) for piece in pieces if len(piece)}
    if len(kept) < 2:
        return pieces
    return [
        dataclasses.replace(
            piece,
            outputs=piece.outputs | {k: np.array(getattr(fit._statistics, k)) for k in _DEGREES},
        )
        for fit, piece in zip(fits, pieces, strict=True)
    ]


def _with_same_outputs(
    description: Description, pieces: list[Tables], refusal: str
) -> list[Tables]:
    """Fits that were saved by an earlier release may lack some."""
    known = {name: values for piece in pieces for name, values in piece.outputs.items()}
    lacking = {
        name for piece in pieces if len(piece) for name in known.keys() - piece.outputs.keys()
    }
    if "meat" in lacking:
        raise ValueError(
            f"{refusal}: their errors are of different releases. Refit the older ones."
        )
    fills = {name: getattr(description.spec.output(name), "absent", None) for name in lacking}

    def complete(piece: Tables) -> Tables:
        outputs = {k: v for k, v in piece.outputs.items() if fills.get(k, 0) is not None}
        for name, fill in fills.items():
            if fill is not None and name not in outputs:
                outputs[name] = np.full((len(piece), *known[name].shape[1:]), float(fill))
        return dataclasses.replace(piece, outputs=outputs)

    return list(map(complete, pieces)) if lacking else pieces


def _join_memories(parts: Sequence[Description]) -> dict[str, Any]:
    """What the parts disagree on is forgotten."""
    recipes = zip(*(part.memory.get("keys", ()) for part in parts), strict=False)
    memory = parts[0].memory | {"keys": list(map(join_recipes, recipes))}
    for name in memory.keys() - _JOINED:
        if not all(np.array_equal(part.memory.get(name, ()), memory[name]) for part in parts):
            memory[name] = None
    if any(TESTS in part.memory for part in parts):
        memory[TESTS] = sum(part.memory.get(TESTS, math.prod(part.shape)) for part in parts)
    return memory


def _has_all_windows_along(part: Description, axis: int) -> bool:
    """A selection lists its windows, where a whole call counts them along the axis."""
    windows = (label for label in part.labels if label.role == "row")
    return any(isinstance(label.codes, int) and label.codes == axis for label in windows)


def _with_joined_coords(whole: Description, parts: Sequence[Description], axis: int) -> Description:
    if parts[0].cube is None or (dim := parts[0].cube_dims()[axis]) is None:
        return whole
    pieces = [part.cube.coords for part in parts if part.cube]
    if dim not in pieces[0].dims and all(piece.equals(pieces[0]) for piece in pieces):
        return whole
    xr = require("xarray", "xarray")
    joined = xr.concat(pieces, dim, coords="different", compat="equals", join="exact")
    return whole.with_cube(coords=joined)


def _join_descriptions(parts: Sequence[Description], axis: int) -> Description:
    for name in parts[0].memory.get(NUMBERED, ()):
        if all(name in part.memory.get(NUMBERED, ()) for part in parts):
            parts = _number_on(parts, name)
    memory = _join_memories(parts)
    if axis == keyed_axis(parts[0]) and all(_has_all_windows_along(part, axis) for part in parts):
        parts = _follow_on(parts)
        memory.pop("marks", None)  # they are of the first part's rows
    if len({part.row_order and part.row_order.rows for part in parts}) > 1:
        raise ValueError(f"{_REFUSAL}: they are selections of windows on different rows.")

    first = parts[0]
    shapes = [part.shape for part in parts]
    labels = [
        _join_labels(same, shapes, axis)
        for same in zip(*(part.labels for part in parts), strict=True)
    ]
    shape = (*first.shape[:axis], sum(shape[axis] for shape in shapes), *first.shape[axis + 1 :])
    whole = first.replace(shape=shape, labels=labels, memory=memory)
    if "by" in first.used and any(part.used.get("by") is None for part in parts):
        whole.used = first.used | {"by": None}
    if isinstance(first.coding, FormulaCoding):
        whole.coding = _join_formulas(parts, axis)
    elif isinstance(first.coding, PlainCoding):
        if len({getattr(part.coding, "responses", None) for part in parts}) > 1:
            whole.coding = dataclasses.replace(first.coding, responses=None)  # y must be passed
    return _with_joined_coords(whole, parts, axis)


def _as_batch(description: Description) -> Description:
    """A single fit, with an axis. It is an axis of groups if the fit is one group's."""
    labels = [dataclasses.replace(k, codes=k.code_array(()).reshape(1)) for k in description.labels]
    batch = description.replace(shape=(1,), labels=labels or [Label("fit", "batch", 0)])
    return (
        batch if batch.cube is None or batch.varying("group") else batch.with_cube(batch=("fit",))
    )


def concat(fits: Iterable[Fit], axis: int = 0) -> Fit:
    """Join fits of one model along an axis, in the order given. Single fits are stacked.

    Their terms, options and factor codings must agree. Keys are kept, and positions renumbered.
    So the hits of scans of several arrays are numbered as if those had been side by side.

    Parameters
    ----------
    fits : list of Fit
    axis : int
        The axis of their shapes to join along. The others must agree.

    Returns
    -------
    Fit

    Examples
    --------
    >>> mf.concat([mf.ols([0, 1, 2], [1, 3, 2]), mf.ols([3, 4, 5], [5, 4, 7])]).coef[:, 1].round(6)
    array([0.5, 1. ])
    """
    if isinstance(fits, Mapping):
        raise TypeError(f"concat takes a list of fits, and got a {type(fits).__name__}.")
    if not is_count(axis, -sys.maxsize):
        raise TypeError(f"axis is {axis!r}; pass a whole number.")
    fits = list(fits)
    _check_fits(*fits)
    if not fits:
        raise ValueError("concat needs at least one fit.")
    parts = [fit._statistics.description for fit in fits]
    parts = [part if part.shape else _as_batch(part) for part in parts]
    axis = np.lib.array_utils.normalize_axis_index(axis, len(parts[0].shape))

    def layout(part: Description) -> tuple:
        others = part.shape[:axis] + part.shape[axis + 1 :]
        return others, part.response_axes, [label.name for label in part.labels], sorted(part.used)

    for part in parts[1:]:
        check_alike(parts[0], part, _REFUSAL)
        if layout(part) != layout(parts[0]):
            raise ValueError(
                f"{_REFUSAL} along axis {axis}: their other axes, labels or arguments differ, "
                f"being {layout(parts[0])} and {layout(part)}."
            )
    pieces = _with_same_outputs(parts[0], _with_same_df(fits), _REFUSAL)
    if parts[0].effects:
        effects, pieces = join_effects(parts, pieces)
        parts[0] = parts[0].replace(effects=effects)
    tables = concatenate(pieces)
    if math.prod(parts[0].shape[:axis]) > 1:  # the parts' fits interleave
        offsets = np.cumsum([0] + [math.prod(part.shape) for part in parts])
        numbers = [
            np.arange(*offsets[k : k + 2]).reshape(part.shape) for k, part in enumerate(parts)
        ]
        tables = tables.take(np.concatenate(numbers, axis).ravel())
    return Fit(tables, _join_descriptions(parts, axis), fits[0]._statistics.threads)
