"""Predictions from fits that stay on the workers."""

import functools
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask import delayed

from ..._inputs.containers.frames import library_of, wrap
from ..._results.fit import Fit
from ..lazy import with_predictions
from ..parts import ROW, Part, as_task, needs_neighbours
from . import shuffle
from .blocks import Blocks


@as_task()
def _on_rows(options: dict, part: Part, frame: Any) -> Any:
    if ROW in frame.columns:
        frame = frame.sort_values(ROW).drop(columns=[ROW, shuffle.HOME], errors="ignore")
    return with_predictions(options, part.fit, frame)


def predict_frame(blocks: Blocks, template: Fit, frame: Any, options: dict) -> Any:
    """The rows are shuffled as the fitted ones were, so each partition meets its own fits."""
    parts, description = list(blocks.parts.flat), template._statistics.description
    frame = (
        frame if library_of(frame) == "dask" else dd.from_pandas(wrap(frame, "X").to_pandas(), 1)
    )
    frame = frame.to_frame() if frame.ndim == 1 else frame
    windowed, keys = bool(description.varying("row")), description.used.get("by")
    if "by" in description.used and not {*(keys or [None])} <= {*frame.columns}:
        raise ValueError("A lazy prediction needs the fit's keys, as columns with the same names.")
    meta = with_predictions(options, template[:0] if windowed else template, frame._meta)
    if len(parts) > 1:
        frame = shuffle.by_keys(shuffle.numbered(frame), list(keys or ()), len(parts))
    elif needs_neighbours(template):
        frame = frame.repartition(npartitions=1)
    pieces, task = frame.to_delayed(), delayed(functools.partial(_on_rows, options))
    return dd.from_delayed(
        [task(parts[k % len(parts)], rows) for k, rows in enumerate(pieces)],
        meta,
        verify_meta=False,
    )


@as_task()
def _on_block(options: dict, part: Part, X: Any) -> np.ndarray:
    return np.asarray(part.fit.predict(X, **options))


def predict_array(blocks: Blocks, trial: Fit, X: Any, options: dict) -> Any:
    """Each block of fits gets its own slice of X's batch."""
    description = trial._statistics.description
    cube = description.cube
    after = int(not cube and not description.spec.vector and np.ndim(X) > 1)
    batch = [label.name for label in description.labels if label.role == "batch"]
    if description.varying("group") or description.varying("row"):
        raise ValueError(
            "Lazy predictions with by= or window= need a Dask frame; or call compute()."
        )
    X = X if hasattr(X, "shape") or cube else np.asarray(X)

    def cut(slices: dict) -> Any:
        if library_of(X) == "xarray":
            return X.isel(slices, missing_dims="ignore")
        shape = X.shape[: X.ndim - 1 - after]
        return (
            X[
                tuple(
                    slices.get(d, slice(None)) if n > 1 else slice(None)
                    for d, n in zip(batch, shape, strict=False)
                )
            ]
            if shape
            else X
        )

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
