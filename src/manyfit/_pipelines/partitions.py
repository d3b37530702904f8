"""Dask frames: accumulate each partition, or shuffle so that each group's rows come together."""

import copy
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask import delayed

from .._engine.runner import Runner
from .._inputs.formulas import FormulaCoding
from .._inputs.options import Options
from .._inputs.sample import parse_formula
from .._inputs.transforms import require_same_in_chunks
from . import tasks
from .blocks import Blocks
from .tasks import Call, Path

_ROW = "\0row"  # names that no caller's column has


def is_dask_frame(value: Any) -> bool:
    return isinstance(value, dd.DataFrame | dd.Series)


class _Unpacker:
    """All lazy arguments travel as the columns of one frame. This takes them apart again."""

    def __init__(self, call: Call) -> None:
        lazy = {path: value for path, value in call.leaves() if is_dask_frame(value)}
        for (name, _), value in call.leaves():
            if (
                name in (call.design, "y", "weights", "offset", "by", "on", "cov", "window")
                and hasattr(value, "shape")
                and not is_dask_frame(value)
            ):
                raise TypeError(
                    f"{name} is in memory, beside a Dask frame. Pass one of its columns, or a name."
                )
        self.call = call.replace(dict.fromkeys(lazy))
        self.columns: dict[Path, dict[str, Any]] = {}
        self.series = {path for path, value in lazy.items() if value.ndim == 1}
        for k, (path, value) in enumerate(lazy.items()):
            names = [value.name] if value.ndim == 1 else value.columns
            self.columns[path] = {f"\0{k} {j}": name for j, name in enumerate(names)}

    def pack(self, call: Call) -> Any:
        leaves, whole = dict(call.leaves()), None
        for path, names in self.columns.items():
            frame = leaves[path].to_frame() if path in self.series else leaves[path]
            frame = frame.rename(columns=dict(zip(frame.columns, names, strict=True)))
            whole = (
                frame if whole is None else whole.assign(**{name: frame[name] for name in names})
            )
        return whole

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
    coding.read(
        pd.concat(frames), None, True, lambda _, rows: (np.arange(rows), np.zeros(rows, int))
    )
    return coding


def _shared_coding(call: Call) -> tuple[Any, FormulaCoding]:
    """One coding for all partitions, delayed if it needs their levels, and one for the trial."""
    frame, arguments = call.arguments["y"], call.arguments
    options = Options(
        **{name: arguments[name] for name in arguments.keys() & set(Options.__slots__)}
    )
    blank = parse_formula(arguments["X"], frame._meta, options)
    require_same_in_chunks(blank, lags=True)
    trial = _learn(blank, frame._meta_nonempty)
    if all(factor.levels is None or "levels=" in factor.text for factor in trial.factors):
        return delayed(trial, traverse=False), trial
    unlearned = delayed(blank, traverse=False)
    examples = [delayed(_examples)(unlearned, part) for part in frame.to_delayed()]
    return delayed(_learn)(unlearned, *examples), trial


def split_frames(call: Call) -> Blocks:
    unpack, coding, trial = _Unpacker(call), None, None
    frame = unpack.pack(call)
    if isinstance(call.arguments.get("X"), str):
        coding, trial = _shared_coding(call)
    example, shared = unpack(frame._meta_nonempty, trial), delayed(unpack, traverse=False)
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
