"""Reads the rows given to a fit's methods, and finds the model of each."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from ..._checks import check_count
from ..._engine.data import Block, Data
from ..._inputs.containers.lazy_tables import LazyTable, collected, require_order
from ..._inputs.containers.shapes import Shapes, broadcast, design_shape, fit_rows, read_rows
from ..._inputs.containers.source import Source, no_frame
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.keys.groups import plain_keys
from ..._inputs.reading import named_columns, read_source
from ..._inputs.recall import check_dates
from ..._warnings import warn
from ..description import Description
from ..statistics import Statistics
from .cells import NotPlain
from .effects import sum_effects
from .new_rows import NewRows
from .positions import Matcher, find_positions, missing_argument, recall_argument
from .prediction import Predictor
from .serving import Server

_MOST_STEPS = 10**15


def _chosen_responses(description: Description, source: Source) -> None:
    """Of a frame's responses, keep those that the fits have, in their order."""
    labels = [k for k in description.labels if k.role == "response" and k.values is not None]
    if source.response is None or source.responses is None or len(labels) != 1:
        return
    codes = labels[0].code_array(description.shape)
    known = {name: k for k, name in enumerate(source.responses)}
    places = np.array([known.get(name, -1) for name in plain_keys(labels[0].values)])[
        codes.ravel() if codes.ndim else codes
    ]
    if places.min(initial=0) >= 0 and not np.array_equal(places, np.arange(len(source.responses))):
        source.response = source.response.at((..., places))
        source.responses = np.atleast_1d(source.responses[places])


def _without_infinities(block: Block) -> Block:
    """A formula marks a value outside a transform's domain as infinite."""
    infinite = np.isinf(block.values)
    return (
        block._replace(values=np.where(infinite, np.nan, block.values)) if infinite.any() else block
    )


def _warn_unseen(source: Source, unknown_group: np.ndarray | None) -> None:
    masks = {"a group key": unknown_group, "a factor level": source.unseen}
    counts = {what: np.count_nonzero(mask) for what, mask in masks.items() if mask is not None}
    if found := [f"{count:,} rows have {what}" for what, count in counts.items() if count]:
        message = f"{' and '.join(found)} that the fit has not seen. Their results are NaN."
        warn(message)


def _match_shapes(description: Description, source: Source, keyed: bool, regressors: int) -> Shapes:
    given, rows = design_shape(source)
    shape = description.shape
    split = len(shape) - description.response_axes
    batch = shape[: split - keyed]
    width = len(source.names)
    if width != regressors:
        hint = "; for one row, pass X[None, :]" if width == 1 and rows == regressors else ""
        raise ValueError(f"X has {width} columns, but the fit has {regressors} regressors{hint}.")
    if source.response is not None and not batch and not keyed:
        batch = (1,) * len(given)
    joint = None
    if not given or not batch or len(given) == len(batch):
        joint = broadcast(given or (1,) * len(batch), batch or (1,) * len(given))
    if joint is None:
        raise ValueError(
            f"X has batch axes {given}, but the fits have {batch}. Pass (rows, {regressors}) for "
            "all fits, or rows for each."
        )
    extra = (None,) * (len(joint) - len(given))
    source.regressors = [block.at(extra) if extra else block for block in source.regressors]
    return Shapes(joint, rows, shape[split:])


def _columns_wanted(description: Description, named: tuple, table: LazyTable) -> Collection:
    coding = description.coding
    if not isinstance(coding, FormulaCoding):
        return table.names
    return {
        *coding.columns_used(),
        *(name for own in (coding.key_columns(), *named) for name in named_columns(own)),
    }


def _check_keywords(description: Description, by: Any, offset: Any, absorb: Any) -> None:
    """Refuse those that mean nothing to this fit."""
    has_periods = getattr(description.coding, "periods", False)
    if by is not None and "by" not in description.used and not has_periods:
        raise ValueError("by= was passed, but the fit has no groups.")
    if offset is not None and "offset" not in description.spec.arguments:
        raise ValueError(f"offset= was passed, but mf.{description.estimator} takes none.")
    if absorb is not None and "absorb" not in description.used:
        raise ValueError("absorb= was passed, but the fit has no absorbed effects.")


def _read_ahead(description: Description, ahead: Any) -> int:
    ahead = int(ahead) if isinstance(ahead, bool | np.bool_) else ahead
    if check_count(ahead, "ahead", 0, _MOST_STEPS) and not description.varying("row"):
        raise ValueError("ahead= needs a fit made with window=.")
    return ahead


def _as_data(description: Description, source: Source, shapes: Shapes, weights: Any) -> Data:
    if isinstance(description.coding, FormulaCoding):
        source.regressors = list(map(_without_infinities, source.regressors))
    blocks = [shapes.beside_responses(block) for block in source.regressors]
    axes = shapes.batch + shapes.responses
    data = Data(blocks, blocks[0], axes, shapes.rows, description.intercept)
    if source.response is None or description.spec.joint:  # whose predictor reads the source's
        response = data.constant(0.0)
    else:
        if description.varying("setting") and source.labels is None:
            source.response = source.response.at((..., None))  # one y serves each quantile
        response = fit_rows(source.response, "y", shapes)
    weights = None if weights is None else read_rows(source, weights, "weights", shapes)
    return data.replace(response=response, weights=weights)


def _total_offset(rows: NewRows, source: Source, offset: Any, absorb: Any) -> Block | None:
    """The sum of the argument, a formula's offsets, and the absorbed effects."""
    used = rows.statistics.description.used
    parts = []
    if offset is not None:
        parts.append(read_rows(source, offset, "offset", rows.shapes))
    if source.offset is not None:
        parts.append(fit_rows(source.offset, "offset", rows.shapes))
    if "absorb" in used:
        if absorb is None and (used["absorb"] is None or source.resolve is no_frame):
            raise missing_argument("absorb", None)
        parts.append(sum_effects(rows, source, used["absorb"] if absorb is None else absorb))
    return Block(functools.reduce(np.add, [part.floats() for part in parts])) if parts else None


def read_few_rows(statistics: Statistics, X: Any) -> NewRows | None:
    """What `read_new_rows` would give with no other argument, if these are plain enough."""
    description = statistics.description
    predictor: Any = description.spec.predictor or Predictor
    if not predictor.serves:
        return None
    try:
        if "server" not in vars(statistics):
            vars(statistics)["server"] = Server(description)
        data, shapes, offset, positions = statistics.server.read(statistics.runner(), X)
    except NotPlain:
        return None
    return NewRows(statistics, data, shapes, offset, positions, None)


def read_new_rows(
    statistics: Statistics,
    X: Any,
    y: Any = None,
    *,
    with_response: bool = False,
    weights: Any = None,
    needs_weights: bool = False,
    offset: Any = None,
    by: Any = None,
    ahead: int = 0,
    absorb: Any = None,
    in_any_order: bool = False,
    positions: np.ndarray | None = None,
    source: Source | None = None,
    **own: Any,
) -> NewRows:
    """The arguments are those of `Fit.residuals`, and `own` are for the estimator's predictor.

    If `in_any_order`, a row finds its window by its keys and date, and not by its place.
    `positions` are the rows' fits, and `source` takes X's place, if an earlier reading has them.
    """
    description = statistics.description
    if unknown := own.keys() - {*getattr(description.spec.predictor, "keywords", ())}:
        raise TypeError(f"The predictions of mf.{description.estimator} take no {min(unknown)}=.")
    ahead = _read_ahead(description, ahead)
    _check_keywords(description, by, offset, absorb)
    if weights is not None and not needs_weights:
        raise TypeError("weights= was passed, but a prediction does not depend on weights.")

    matcher = Matcher(description, statistics.runner(), by, found=positions)
    if source is None:
        require_order(X, "X")
        named = *description.used.values(), by, weights, offset, absorb, *own.values()
        X = collected(X, functools.partial(_columns_wanted, description, named))
        coding = description.coding
        if own.get("effects") is False and isinstance(coding, FormulaCoding):
            coding = dataclasses.replace(coding, random=[])  # whose columns the rows may then lack
        predictor: Any = description.spec.predictor or Predictor
        with predictor.reading(statistics, matcher, X, own):
            source = read_source(coding, X, y, with_response, matcher.layout)
    _chosen_responses(description, source)

    regressors = statistics.tables.regressors if description.inputs is None else description.inputs
    keyed = bool(description.varying("row") or description.varying("group"))
    shapes = _match_shapes(description, source, keyed, regressors)
    check_dates(description.memory, source)
    if positions is None:
        positions = find_positions(matcher, source, shapes.rows, ahead, in_any_order)
    _warn_unseen(source, matcher.unseen)

    weights = recall_argument(description, source, "weights", weights, needs_weights)
    offset = recall_argument(description, source, "offset", offset, True)
    data = _as_data(description, source, shapes, weights)
    rows = NewRows(statistics, data, shapes, None, positions, source.wrap_rows, source, own)
    rows.offset = _total_offset(rows, source, offset, absorb)
    return rows
