"""The result of an estimator on Dask collections."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._extras import require
from ..._inputs.containers.frames import library_of
from ..._inputs.keys.groups import as_key_column, find_groups
from ..._results.combine import concat
from ..._results.description import Description
from ..._results.finish import TROUBLE
from ..._results.fit import Fit, is_of_some_fit
from ..._results.selection import along_keyed_axis
from ..._results.trouble import warn_of_trouble
from . import tasks
from .blocks import Blocks, split_arrays
from .tasks import GROUPS, Call, Part


def _join(fits: np.ndarray, axes: list[int]) -> Fit:
    if not axes:
        return fits.item()
    return concat([_join(fits[k, ...], axes[1:]) for k in range(len(fits))], axes[0])


def _check_shuffle(rows: np.ndarray, distinct: int, groups: int) -> None:
    if (np.bincount(rows) != 1).any():
        raise RuntimeError(
            f"Dask's shuffle lost or repeated rows: it delivered {len(rows):,}, numbered up to "
            f"{rows.max() + 1:,}. Does the frame change each time that it is computed?"
        )
    if distinct != groups:
        raise ValueError(
            f"{groups - distinct:,} groups were split, because their keys have different types in "
            "different partitions. Convert by= to one dtype."
        )


def _in_input_order(fit: Fit, parts: list[Part]) -> Fit:
    """Undo a shuffle."""
    statistics, rows = fit._statistics, np.concatenate([part.positions["row"] for part in parts])
    description = statistics.description
    if description.row_order is None:
        keys = [along_keyed_axis(description, label) for label in description.varying("group")]
        order = find_groups(Runner(), keys).rows
        _check_shuffle(rows, len(order), len(keys[0]))
        if GROUPS in parts[0].positions:
            order = np.argsort(np.concatenate([part.positions[GROUPS] for part in parts]))
        return fit[order]
    _check_shuffle(rows, 0, 0)
    within = description.row_order.order
    row_order = description.row_order._replace(order=rows if within is None else rows[within])
    description = tasks.placed(Part(fit, {"row": rows}))._statistics.description
    fitted = along_keyed_axis(description, description.varying("row")[0])
    return Fit(statistics.tables, description.replace(row_order=row_order))[np.argsort(fitted)]


def _assemble(parts: list[Part], shape: tuple, axes: list[int], shuffled: bool) -> Fit:
    """The whole call's Fit, and its one warning."""
    fit = _join(np.fromiter((part.fit for part in parts), object).reshape(shape[: len(axes)]), axes)
    if shuffled:
        fit = _in_input_order(fit, parts)
    tables, description = fit._statistics.tables, fit._statistics.description
    outputs = dict(tables.outputs)
    warn_of_trouble(description, outputs.pop(TROUBLE))
    return Fit(Tables(tables.results, outputs, tables.seen), description)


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
class LazyFit:
    """Fits that Dask has yet to compute. Estimators return it for Dask input."""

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
        """Bring all the fits to this process. The options are those of `dask.compute`."""
        return _assemble(list(dask.compute(*self._blocks.parts.flat, **options)), *self._layout())

    @functools.cached_property
    def _whole(self) -> Any:
        return dask.delayed(_assemble)(list(self._blocks.parts.flat), *self._layout())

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

    def persist(self, **options: Any) -> "LazyFit":
        """Compute the fits and keep them on the workers, so that several tables can share them."""
        parts = self._blocks.parts
        kept = np.fromiter(dask.persist(*parts.flat, **options), object).reshape(parts.shape)
        return LazyFit(self._blocks._replace(parts=kept), self._trial)

    def _each(self, task: Callable, *arguments: Any) -> list:
        return [dask.delayed(task)(part, *arguments) for part in self._blocks.parts.flat]

    def _table(self, method: str, *arguments: Any) -> Any:
        meta = getattr(self._trial, method)(*arguments)[:0]
        parts = self._each(tasks.table, method, list(meta.select_dtypes("category")), *arguments)
        return require("dask.dataframe", "dask").from_delayed(parts, meta, verify_meta=False)

    def tidy(self, level: float = 0.95) -> Any:
        """`Fit.tidy` as a Dask frame. Its rows come part by part."""
        return self._table("tidy", level)

    def glance(self) -> Any:
        """`Fit.glance` as a Dask frame."""
        return self._table("glance")

    def to_xarray(self, level: float = 0.95) -> Any:
        """`Fit.to_xarray` with Dask arrays.

        The keys of groups and windows, and a formula's terms, are coordinates that only the fits
        know, so those are computed now and kept on the workers.
        """
        xr, da = require("xarray", "xarray"), require("dask.array", "dask")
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

    def __getattr__(self, name: str) -> Any:
        advice = "; call compute() for a Fit" * (is_of_some_fit(name) and not name.startswith("_"))
        raise AttributeError(f"A lazy fit has no {name}{advice}.")

    def __repr__(self) -> str:
        estimator = self._trial._statistics.description.estimator
        return f"<LazyFit: {estimator}, {self._blocks.parts.size:,} parts>"


def fit_lazily(estimator: Callable, arguments: dict[str, Any]) -> LazyFit:
    """A trial on a few made-up rows raises any mistake in the call now."""
    call = Call(estimator, arguments)
    if any(
        library_of(value) == "dask" and hasattr(value, "divisions") for _, value in call.leaves()
    ):
        from .partitions import split_frames

        blocks = split_frames(call)
    else:
        blocks = split_arrays(call)
    trial = blocks.trial.replace(
        {("missing", None): "drop"} if arguments.get("missing") == "raise" else {}
    )
    return LazyFit(blocks, tasks.fit_part(trial, {}).fit)
