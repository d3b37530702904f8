"""Fits on Dask collections."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from ..._engine.runner import Runner
from ..._extras import require
from ..._inputs.containers.frames import is_tabular, library_of
from ..._inputs.keys.groups import as_key_column, find_groups
from ..._results.description import Description
from ..._results.fit import Fit
from ..assembly import assemble_parts
from ..lazy import LazyFit
from ..parts import Call, fit_part, refuse_progress, with_shared_keys
from ..validation.on_workers import check_lazy_folds, no_scores, validate_part
from . import tasks
from .blocks import Blocks, split_arrays


def _block_axes(blocks: Blocks, description: Description) -> list[int]:
    """The axis of the fits that each axis of the parts runs along."""
    if blocks.coords is None:
        return [0] if len(blocks.parts) > 1 else []
    labels = sorted(description.labels, key=lambda label: label.role in ("batch", "response"))
    axes = {label.name: label.codes for label in labels}
    return [int(axes[dim]) for dim in blocks.dims]


def _outline(dataset: Any) -> tuple[Any, dict]:
    return dataset.drop_vars(list(dataset.data_vars)), dict(dataset.sizes)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DaskFit(LazyFit):
    _blocks: Blocks
    _trial: Fit

    def _axes(self) -> list[int]:
        return _block_axes(self._blocks, self._trial._statistics.description)

    def _layout(self) -> tuple:
        return (
            self._blocks.parts.shape,
            self._axes(),
            self._blocks.coords is None and self._blocks.parts.size > 1,
        )

    def compute(self, **options: Any) -> Fit:
        return assemble_parts(
            list(dask.compute(*self._blocks.parts.flat, **options)), *self._layout()
        )

    @functools.cached_property
    def _whole(self) -> Any:
        return dask.delayed(assemble_parts)(list(self._blocks.parts.flat), *self._layout())

    # Dask's protocol for collections, so that `dask.compute` and `Client.compute` take it.
    def __dask_graph__(self) -> Any:
        return self._whole.__dask_graph__()

    def __dask_keys__(self) -> Any:
        return self._whole.__dask_keys__()

    def __dask_layers__(self) -> Any:
        return self._whole.__dask_layers__()

    def __dask_tokenize__(self) -> Any:
        return self._whole.__dask_tokenize__()

    def __dask_postcompute__(self) -> Any:
        return self._whole.__dask_postcompute__()

    def __dask_postpersist__(self) -> Any:
        return self._whole.__dask_postpersist__()

    __dask_scheduler__ = staticmethod(Delayed.__dask_scheduler__)
    __dask_optimize__ = staticmethod(Delayed.__dask_optimize__)

    def persist(self, **options: Any) -> "DaskFit":
        parts = self._blocks.parts
        kept = np.fromiter(dask.persist(*parts.flat, **options), object).reshape(parts.shape)
        return DaskFit(self._blocks._replace(parts=kept), self._trial)

    def _each(self, task: Callable, *arguments: Any) -> list:
        return [dask.delayed(task)(part, *arguments) for part in self._blocks.parts.flat]

    @functools.cached_property
    def _with_terms(self) -> Fit:
        """Where only the rows know a factor's levels, the first part is computed for them."""
        if not self._blocks.unknown_terms:
            return self._trial
        return self._blocks.parts.flat[0].compute().fit

    def _table(self, make: Callable[[Fit], Any], needs_terms: bool = False) -> Any:
        meta = make(self._with_terms if needs_terms else self._trial)[:0]
        return tasks.as_result(self._each(tasks.table, make), meta)

    def predict(self, X: Any = None, **options: Any) -> Any:
        from .prediction import predict_array, predict_frame

        if self._blocks.rows is not None:
            return predict_frame(
                self._blocks, self._with_terms, self._blocks.rows if X is None else X, options
            )
        if X is None:
            raise TypeError("Fits of arrays need the rows to predict at.")
        return predict_array(self._blocks, self._trial, X, options)

    def _frame(self) -> Any:
        if self._blocks.rows is None:
            raise TypeError(
                "Lazy scores need a Dask frame; for arrays and cubes, compute them first."
            )
        return self._blocks.rows

    def score(self, X: Any = None, **options: Any) -> Any:
        from .prediction import score_frame

        fitted = self._frame()
        return score_frame(self._blocks, self._with_terms, fitted if X is None else X, options)

    def _cross_validate(self, folds: Any) -> Any:
        check_lazy_folds(self._trial, folds, getattr(self._frame(), "columns", ()))
        assert self._blocks.map_groups is not None
        pieces = self._blocks.map_groups(functools.partial(validate_part, folds))
        return tasks.as_result(pieces, no_scores(self._trial))

    def to_parquet(
        self, path: Any, level: float = 0.95, *, wide: bool = False, **options: Any
    ) -> None:
        self.tidy(level, wide=wide).to_parquet(path, **{"write_index": False} | options)

    def to_xarray(self, level: float = 0.95) -> Any:
        """`Fit.to_xarray` with Dask arrays.

        The keys of groups and windows, and a formula's terms, are coordinates that only the fits
        know, so those are computed now and kept on the workers.

        Parameters
        ----------
        level : float
            The confidence level of the variables "lower" and "upper".

        Returns
        -------
        xarray.Dataset

        Examples
        --------
        >>> import dask.array as da
        >>> y = da.from_array(np.random.default_rng(0).normal(size=(10, 4)), chunks=(10, 2))
        >>> mf.ols(np.arange(10), y).to_xarray()["coef"].chunks
        ((2, 2), (2,))
        """
        xr = require("xarray", "xarray")
        da = require("dask.array", "dask")
        blocks = self._blocks
        template = self._trial.to_xarray(level)
        description = self._trial._statistics.description
        dims = [template["status"].dims[axis] for axis in self._axes()]
        shape = blocks.parts.shape[: len(dims)]
        if blocks.coords is None or description.varying("group") or description.varying("row"):
            datasets = self.persist()._each(tasks.dataset, level)
            outlines, sizes = zip(
                *dask.compute(*map(dask.delayed(_outline), datasets)), strict=True
            )
            nested = np.fromiter(outlines, object).reshape(shape).tolist()
            coords = (
                xr.combine_nested(nested, dims, coords="minimal", compat="override", join="outer")
                if dims
                else nested
            ).coords
        else:
            datasets = self._each(tasks.dataset, level)
            coords = {**template.drop_dims(dims).coords, **blocks.coords}
            sizes = tuple(
                dict(template.sizes)
                | {
                    dim: blocks.chunks[own][k]
                    for dim, own, k in zip(dims, blocks.dims, index, strict=True)
                }
                for index in np.ndindex(shape)
            )

        def variable(name: Any) -> tuple:
            own = template[name]
            arrays = [
                da.from_delayed(dataset[name].values, [size[dim] for dim in own.dims], own.dtype)
                for dataset, size in zip(datasets, sizes, strict=True)
            ]
            grid = np.fromiter(arrays, object).reshape(
                [shape[dims.index(d)] if d in dims else 1 for d in own.dims]
            )
            return own.dims, da.block(grid.tolist())

        whole = xr.Dataset({name: variable(name) for name in template.data_vars}, coords)
        if blocks.coords is not None or not description.shape or not description.varying("group"):
            return whole
        names = [label.name for label in description.varying("row") or description.varying("group")]
        order = find_groups(
            Runner(), [as_key_column(whole[name].values, name) for name in names]
        ).rows
        return whole.isel({whole[names[0]].dims[0]: order})

    def __repr__(self) -> str:
        estimator = self._trial._statistics.description.estimator
        return f"<LazyFit: {estimator}, {self._blocks.parts.size:,} parts>"


def _keys_in(call: Call, value: Any) -> Any:
    """A column that has all of this argument's."""
    if isinstance(value, str):
        design = call.arguments[call.design]
        table = call.arguments["y"] if isinstance(design, str) else design
        if value not in getattr(table, "columns", getattr(table, "variables", ())):
            raise ValueError(f"{value!r} names none of the frame's columns.")
        value = table[value]
    if library_of(value) == "dask" and hasattr(value, "divisions"):
        return value.drop_duplicates().compute()
    return value if is_tabular(value) else np.asanyarray(dask.compute(value)[0]).ravel()


def fit_on_dask(call: Call) -> DaskFit:
    """A trial on a few made-up rows raises any mistake in the call now."""
    refuse_progress(call)
    call = with_shared_keys(call, functools.partial(_keys_in, call))
    if any(
        library_of(value) == "dask" and hasattr(value, "divisions") for _, value in call.leaves()
    ):
        from .partitions import split_frames

        blocks = split_frames(call)
    else:
        blocks = split_arrays(call)
    trial = blocks.trial.replace(
        {("missing", None): "drop"} if call.arguments.get("missing") == "raise" else {}
    )
    return DaskFit(blocks, fit_part(trial, {}).fit)
