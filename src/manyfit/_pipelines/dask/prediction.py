"""Predictions and scores from fits that stay on the workers."""

import functools
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask import delayed

from ..._inputs.containers.frames import library_of, wrap
from ..._results.fit import Fit
from ..._results.tables import build
from ..lazy import check_prediction, with_predictions
from ..parts import (
    ROW,
    Apply,
    Call,
    Part,
    as_task,
    fit_part,
    has_windows,
    knowing_times,
    needs_neighbours,
    steps_through_times,
    times_in,
    united_times,
)
from ..validation.on_workers import no_scores, with_scores
from . import shuffle, tasks
from .blocks import Blocks

_PLACE = "\0place"  # a name that no caller's column has


@as_task()
def _on_rows(apply: Apply, part: Part, frame: Any, times: dict) -> Any:
    if ROW in frame.columns:
        frame = frame.sort_values(ROW).drop(columns=[ROW, shuffle.HOME], errors="ignore")
    return apply(knowing_times(part.fit, times), frame)


@as_task()
def _fit_and_apply(apply: Apply, call: Call, rows: Any) -> Any:
    rows = rows.to_frame() if rows.ndim == 1 else rows
    return apply(fit_part(call, {}).fit, rows)


def _as_dask_frame(frame: Any) -> Any:
    if library_of(frame) != "dask":
        with tasks.keeping_objects():
            frame = dd.from_pandas(wrap(frame, "X").to_pandas(), 1, sort=False)
    return frame.to_frame() if frame.ndim == 1 else frame


def _keys_in(frame: Any, template: Fit) -> list[str]:
    used = template._statistics.description.used
    keys = used.get("by")
    if "by" in used and not {*(keys or [None])} <= {*frame.columns}:
        raise ValueError("A lazy prediction needs the fit's keys, as columns with the same names.")
    return list(keys or ())


def _beside_fits(
    blocks: Blocks, parts: list, template: Fit, given: Any, apply: Apply, together: bool
) -> list:
    """The rows are shuffled as the fitted ones were, so each partition meets its own fits.

    The rows of a single part stay where they are, unless they must come `together`.
    """
    is_fitted = given is blocks.rows
    frame = _as_dask_frame(given)
    if has_windows(template) and is_fitted and blocks.map_groups is not None:
        return blocks.map_groups(functools.partial(_fit_and_apply, apply))
    times: Any = {}
    if len(parts) > 1:
        if steps_through_times(template) and not is_fitted:
            find = delayed(functools.partial(times_in, template))
            times = delayed(united_times)(*map(find, frame.to_delayed()))
        frame = shuffle.by_keys(shuffle.numbered(frame), _keys_in(frame, template), len(parts))
    elif together:
        frame = frame.repartition(npartitions=1)
    task = delayed(functools.partial(_on_rows, apply))
    return [task(parts[k % len(parts)], rows, times) for k, rows in enumerate(frame.to_delayed())]


def predict_frame(blocks: Blocks, template: Fit, frame: Any, options: dict) -> Any:
    check_prediction(options)
    example = _as_dask_frame(frame)._meta
    _keys_in(example, template)
    apply = functools.partial(with_predictions, options)
    meta = apply(template[:0] if has_windows(template) else template, example)
    parts = list(blocks.parts.flat)
    pieces = _beside_fits(blocks, parts, template, frame, apply, needs_neighbours(template))
    return tasks.as_result(pieces, meta)


def _places_of_groups(keys: list[str], fit: Fit) -> Any:
    description = fit._statistics.description
    table = build(description, {_PLACE: np.indices(description.shape)[0].ravel()})
    return table[[*keys, _PLACE]]


def _with_groups(part: Part, places: Any) -> Part:
    return Part(part.fit[np.unique(places[_PLACE].to_numpy())], {})


def _deal_groups(part: Any, template: Fit, keys: list[str], count: int) -> list:
    """Fits that were merged from sums lie in one part. These are the parts that a shuffle makes."""
    list_groups = functools.partial(_places_of_groups, keys)
    places = tasks.as_frame([delayed(tasks.table)(part, list_groups)], list_groups(template)[:0])
    pieces = shuffle.by_keys(places, keys, count).to_delayed()
    return [delayed(_with_groups)(part, piece) for piece in pieces]


def score_frame(blocks: Blocks, template: Fit, frame: Any, options: dict) -> Any:
    check_prediction(options)
    rows = _as_dask_frame(frame)
    keys = _keys_in(rows, template)
    apply = functools.partial(with_scores, options)
    meta = no_scores(template)
    apply(template[:0] if has_windows(template) else template, rows._meta)  # to raise a mistake now
    parts = list(blocks.parts.flat)
    if keys and len(parts) == 1 < rows.npartitions and not has_windows(template):
        parts = _deal_groups(parts[0], template, keys, rows.npartitions)
    return tasks.as_result(_beside_fits(blocks, parts, template, frame, apply, True), meta)


@as_task()
def _on_block(options: dict, part: Part, X: Any) -> np.ndarray:
    return np.asarray(part.fit.predict(X, **options))


def _rows_for_block(X: Any, batch: list, regressor_axes: int, slices: dict) -> Any:
    """The part of X that goes with these slices of the fits' dimensions."""
    if library_of(X) == "xarray":
        return X.isel(slices, missing_dims="ignore")
    shape = X.shape[: X.ndim - 1 - regressor_axes]
    if not shape:
        return X
    index = (
        slices.get(dim, slice(None)) if size > 1 else slice(None)
        for dim, size in zip(batch, shape, strict=False)
    )
    return X[tuple(index)]


def predict_array(blocks: Blocks, trial: Fit, X: Any, options: dict) -> Any:
    """Each block of fits gets its own slice of X's batch."""
    description = trial._statistics.description
    cube = description.cube
    spec = description.spec
    is_vector = spec.vector or (getattr(spec.predictor, "reads_series", False) and not spec.joint)
    regressor_axes = int(not cube and not is_vector and np.ndim(X) > 1)
    batch = [label.name for label in description.labels if label.role == "batch"]
    if description.varying("group") or description.varying("row"):
        raise ValueError(
            "Lazy predictions with by= or window= need a Dask frame; or call compute()."
        )
    X = X if hasattr(X, "shape") or cube else np.asarray(X)

    cut = functools.partial(_rows_for_block, X, batch, regressor_axes)

    # A small prediction shows the answer's axes.
    (first,) = dask.compute(cut(dict.fromkeys(blocks.dims, slice(2))))
    example = trial.predict(first, **options)
    others = [name for name in blocks.dims if name not in batch]
    dims = list(getattr(example, "dims", [*batch, None, *others]))
    dims += [None] * (example.ndim - len(dims))
    edges = {dim: np.cumsum([0, *blocks.chunks[dim]]).tolist() for dim in blocks.dims}
    grid = np.empty([len(edges[dim]) - 1 if dim in edges else 1 for dim in dims], object)
    for index in np.ndindex(blocks.parts.shape):
        places = dict(zip(blocks.dims, index, strict=True))
        values = delayed(_on_block)(
            options,
            blocks.parts[index],
            cut({d: slice(*edges[d][k : k + 2]) for d, k in places.items()}),
        )
        shape = [
            blocks.chunks[d][places[d]] if d in places else n
            for d, n in zip(dims, example.shape, strict=True)
        ]
        grid[tuple(places.get(dim, 0) for dim in dims)] = da.from_delayed(values, shape, float)
    whole = da.block(grid.tolist())
    if library_of(example) != "xarray":
        return whole
    along = {name: own for name, own in example.coords.items() if not {*own.dims} & {*blocks.dims}}
    return type(example)(whole, {**along, **blocks.coords}, example.dims)
