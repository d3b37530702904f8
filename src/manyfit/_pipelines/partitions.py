"""Dask frames: accumulate each partition, or shuffle so that each group's rows come together."""

import copy
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask import delayed

from .._engine.runner import Runner
from .._inputs.formulas import FormulaCoding
from .._inputs.frames import check_indexes
from .._inputs.options import Options
from .._inputs.reading import parse_formula
from .._inputs.transforms import require_same_in_chunks
from . import tasks
from .blocks import Blocks
from .tasks import PER_FIT, WITH_ROWS, Call, Path

_ROW = "\0row"  # names that no caller's column has


def is_dask_frame(value: Any) -> bool:
    return isinstance(value, dd.DataFrame | dd.Series)


def _check_arguments(call: Call) -> None:
    for (name, _), value in call.leaves():
        if (
            name in (call.design, *WITH_ROWS)
            and hasattr(value, "shape")
            and not is_dask_frame(value)
        ):
            raise TypeError(
                f"{name} is in memory or an array, beside a Dask frame. Pass one of its columns, "
                "or a name."
            )
        if (
            name in PER_FIT
            and not isinstance(value, list | tuple)
            and np.ndim(value) > PER_FIT[name]
        ):
            raise TypeError(
                f"With a Dask frame, {name} cannot have a value for each group. Pass one for all, "
                "or a list as a grid."
            )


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

    def keys(self, call: Call) -> list[str]:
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


def _fit(unpack: _Unpacker, frame: Any, coding: Any) -> tasks.Part:
    frame = frame.sort_values(_ROW)
    return tasks.fit_part(unpack(frame, coding), {"row": frame[_ROW].to_numpy()})


def _accumulate(unpack: _Unpacker, frame: Any, coding: Any) -> Any:
    return tasks.accumulate(unpack(frame, coding))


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
    options = Options(
        **{name: arguments[name] for name in arguments.keys() & set(Options.__slots__)}
    )
    coding = parse_formula(arguments["X"], frame._meta, options)
    require_same_in_chunks(coding, lags=True)
    named = [value if isinstance(value, list | tuple) else [value] for _, value in call.leaves()]
    used = {name for names in named for name in names if isinstance(name, str)} | set(
        coding.columns_used()
    )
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
    example = unpack(frame._meta, copy.deepcopy(trial))
    if trial is not None and unknown_terms:  # the trial then has an intercept alone
        example.arguments["X"].terms = [()]
        example.arguments.pop("prior", None)
    if call.accumulates and not (trial and trial.calls("lag")):
        pieces = [delayed(_accumulate)(shared, part, coding) for part in frame.to_delayed()]
        listed = [tasks.merge_and_fit(pieces, {})]
    else:
        frame = frame.assign(**{_ROW: 1})
        frame = frame.assign(**{_ROW: frame[_ROW].cumsum() - 1})
        grouped = call.arguments.get("by") is not None
        frame = frame.shuffle(on=unpack.keys(call)) if grouped else frame.repartition(npartitions=1)
        listed = [delayed(_fit)(shared, part, coding) for part in frame.to_delayed()]
    return Blocks(np.fromiter(listed, object, len(listed)), [], {}, example, None)
