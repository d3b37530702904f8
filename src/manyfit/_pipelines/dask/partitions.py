"""Dask frames: accumulate each partition, or shuffle so that each group's rows come together."""

import copy
import itertools
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask import delayed

from ..._engine.runner import Runner
from ..._inputs.containers.frames import check_indexes
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.transforms import require_same_in_chunks
from ..._inputs.options import Keywords, Options
from ..._inputs.reading import named_columns, parse_formula
from . import shuffle, tasks
from .blocks import Blocks
from .shuffle import ROW
from .tasks import GROUPS, Call, Path


def is_dask_frame(value: Any) -> bool:
    return isinstance(value, dd.DataFrame | dd.Series)


def _check_arguments(call: Call) -> None:
    for (name, _), value in call.leaves():
        if (
            name in (call.design, *call.with_rows)
            and hasattr(value, "shape")
            and not is_dask_frame(value)
        ):
            raise TypeError(
                f"{name} is in memory or an array, beside a Dask frame. Pass one of its columns, "
                "or a name."
            )


def _is_labelled(value: Any, keys: int) -> bool:
    """Whether an estimator matches it to the groups by its index."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return not isinstance(value.index, pd.RangeIndex) and value.index.nlevels == keys
    return bool(getattr(value, "indexes", None))


def _by_position(call: Call, keys: int, responses: bool) -> list[str]:
    """The arguments that list a value for each of the whole frame's groups."""
    names = []
    for name, trailing in call.per_fit.items():
        value = call.arguments.get(name)
        if is_dask_frame(value) or (
            name in call.spec.with_role("grid") and isinstance(value, list | tuple)
        ):
            continue
        if np.ndim(value) != 1 + responses + trailing or len(value) == 1:  # type: ignore[arg-type]
            continue
        if call.arguments.get("window") is not None:
            raise TypeError(
                f"With a Dask frame and a window, pass {name} as one value or a column of the "
                "frame."
            )
        if keys and not _is_labelled(value, keys):
            names.append(name)
    return names


def _for_groups(call: Call, names: list[str], places: np.ndarray, groups: int | None) -> Call:
    """With only the values at these places among the groups, if their number is known."""
    leaves: dict[Path, Any] = {}
    for name in names:
        value = call.arguments[name]
        if groups in (None, len(value)):
            is_pandas = hasattr(value, "iloc")
            own = value.iloc[places] if is_pandas else np.asarray(value)[places]
            leaves[name, None] = own.reset_index(drop=True) if is_pandas else own
        elif (
            name in call.spec.with_role("grid")
            and np.ndim(value) == 1
            and not hasattr(value, "loc")
        ):
            leaves[name, None] = np.asarray(value).tolist()
        else:
            raise ValueError(
                f"{name} has {len(value):,} values, and there are {groups:,} groups; pass one for "
                "all, or one for each."
            )
    return call.replace(leaves)


def _side_by_side(*frames: Any, names: list[str]) -> Any:
    if len({len(frame) for frame in frames}) > 1:
        raise ValueError(
            f"The partitions of {', '.join(names)} differ in length; take them from one frame."
        )
    check_indexes(zip(names, frames, strict=True))
    return pd.concat(frames, axis=1)


class _Unpacker:
    """All lazy arguments travel as the columns of one frame. This takes them apart again."""

    def __init__(self, call: Call) -> None:
        lazy = {path: value for path, value in call.leaves() if is_dask_frame(value)}
        self.call = call.replace(dict.fromkeys(lazy))
        self.columns: dict[Path, dict[str, Any]] = {}
        self.series = {path for path, value in lazy.items() if value.ndim == 1}
        for k, (path, value) in enumerate(lazy.items()):
            names = [value.name] if value.ndim == 1 else value.columns
            self.columns[path] = {f"\0{k} {j}": name for j, name in enumerate(names)}
        self.keys = [] if call.arguments.get("by") is None else self._keys(call)

    def pack(self, call: Call) -> Any:
        leaves, frames = dict(call.leaves()), []
        for path, names in self.columns.items():
            frame = leaves[path].to_frame() if path in self.series else leaves[path]
            frames.append(frame.rename(columns=dict(zip(frame.columns, names, strict=True))))
        if len(frames) == 1:
            return frames[0]
        meta = pd.concat([frame._meta for frame in frames], axis=1)
        arguments = [name for name, _ in self.columns]
        if len({frame.npartitions for frame in frames}) > 1:
            raise ValueError(
                f"The partitions of {', '.join(arguments)} differ in number; take them from one "
                "frame."
            )
        return dd.map_partitions(_side_by_side, *frames, names=arguments, meta=meta)

    def _keys(self, call: Call) -> list[str]:
        """The packed columns, or levels of the index, that `by` stands for."""
        packed = [name for path, names in self.columns.items() if path[0] == "by" for name in names]
        by, known = call.arguments["by"], next(iter(self.columns.values()))
        named = [
            key for key in (by if isinstance(by, list | tuple) else [by]) if isinstance(key, str)
        ]
        return packed + [
            next((own for own, name in known.items() if name == key), key) for key in named
        ]

    def __call__(self, frame: Any, coding: FormulaCoding | None) -> Call:
        leaves: dict[Path, Any] = {} if coding is None else {("X", None): coding}
        for path, names in self.columns.items():
            own = frame[list(names)].set_axis(list(names.values()), axis=1)
            leaves[path] = own.iloc[:, 0].rename(*names.values()) if path in self.series else own
        return self.call.replace(leaves)


def _fit(unpack: _Unpacker, frame: Any, coding: Any, listed: list[str], keys: Any) -> tasks.Part:
    frame = frame.sort_values(ROW)
    call, positions = unpack(frame, coding), {"row": frame[ROW].to_numpy()}
    if listed:
        positions[GROUPS] = shuffle.places_among(keys, frame, unpack.keys)
        call = _for_groups(call, listed, positions[GROUPS], len(keys[0]))
    return tasks.fit_part(call, positions)


def _accumulate(unpack: _Unpacker, frame: Any, coding: Any) -> Any:
    return tasks.to_accumulator(unpack(frame, coding))


@tasks.as_task()
def _examples(coding: FormulaCoding, frame: Any) -> Any:
    """Rows that show every level of every factor."""
    return (
        frame.iloc[copy.deepcopy(coding).rows_of_levels(Runner(), frame)] if len(frame) else frame
    )


def _learn(coding: FormulaCoding, *frames: Any) -> FormulaCoding:
    coding = copy.deepcopy(coding)
    coding.outline(pd.concat(frames))
    return coding


def _parse(call: Call) -> tuple[Call, FormulaCoding]:
    """The call with only the columns that it uses, which spares reading and shuffling the
    others.
    """
    frame, arguments = call.arguments["y"], call.arguments
    shared = {name: arguments[name] for name in arguments.keys() & Keywords.__annotations__}
    own = {name: arguments.get(name) for name in call.spec.row_arguments()}
    options = Options.of(call.spec, shared, **own)
    coding = parse_formula(arguments["X"], frame._meta, options)
    require_same_in_chunks(coding, lags=True)
    named = [coding.key_columns(), *(value for (name, _), value in call.leaves() if name != "X")]
    used = {*itertools.chain(*map(named_columns, named)), *coding.columns_used()}
    return call.replace(
        {("y", None): frame[[name for name in frame.columns if name in used]]}
    ), coding


def _shared_coding(blank: FormulaCoding, frame: Any) -> tuple[Any, bool]:
    """One delayed coding for all partitions, and whether its terms must wait for their levels."""
    learned = _learn(blank, frame._meta)
    if not learned.needs_examples:
        return delayed(learned, traverse=False), False
    unlearned = delayed(blank, traverse=False)
    examples = [delayed(_examples)(unlearned, part) for part in frame.to_delayed()]
    return delayed(_learn)(unlearned, *examples), True


def split_frames(call: Call) -> Blocks:
    _check_arguments(call)
    coding = trial = None
    if isinstance(call.arguments.get("X"), str):
        call, trial = _parse(call)
        coding, unknown_terms = _shared_coding(trial, call.arguments["y"])
    unpack = _Unpacker(call)
    frame, shared = unpack.pack(call), delayed(unpack, traverse=False)
    many = np.ndim(call.arguments.get("y", 0)) > 1 if trial is None else len(trial.responses) > 1
    listed = _by_position(call, len(unpack.keys), many)
    example = _for_groups(unpack(frame._meta, copy.deepcopy(trial)), listed, np.arange(0), None)
    if trial is not None and unknown_terms:  # the trial then has an intercept alone
        example.arguments["X"].terms = [()]
        for name in call.spec.with_role("terms"):
            example.arguments.pop(name, None)
    if call.accumulates and not (trial and trial.calls("lag")):
        pieces = [delayed(_accumulate)(shared, part, coding) for part in frame.to_delayed()]
        parts = [tasks.merge_and_fit(call, pieces, {})]
    else:
        keys = shuffle.all_keys(frame, unpack.keys) if listed else None
        frame = shuffle.numbered(frame)
        frame = (
            shuffle.by_keys(frame, unpack.keys) if unpack.keys else frame.repartition(npartitions=1)
        )
        parts = [delayed(_fit)(shared, part, coding, listed, keys) for part in frame.to_delayed()]
    return Blocks(np.fromiter(parts, object, len(parts)), [], {}, example, None)
