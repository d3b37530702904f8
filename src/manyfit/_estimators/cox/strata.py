"""`strata=`, which like `by=` may be several keys. Each combination of them is then a stratum."""

import dataclasses
from typing import Any

from ..._engine.data import Block
from ..._engine.runner import Runner
from ..._inputs.arranging import arrange
from ..._inputs.containers.frames import is_frame, is_tabular, wrap
from ..._inputs.containers.labels import Label
from ..._inputs.containers.shapes import Shapes
from ..._inputs.containers.source import Source
from ..._inputs.keys.by import as_key_list
from ..._inputs.keys.effects import Given, read_factor
from ..._inputs.options import Options
from ..._inputs.parsing import checked_coding, read_sample, read_unarranged, refuse_gaps
from ..._inputs.sample import Sample
from .tables import joint_keys


def _may_be_several(strata: Any) -> bool:
    return isinstance(strata, list | tuple) or (
        is_tabular(strata) and is_frame(wrap(strata, "strata"))
    )


def list_keys(source: Source, shapes: Shapes, strata: Any) -> list:
    """Beside a stack or several responses, a table of keys gives each fit its own."""
    if not _may_be_several(strata):
        return [strata]
    keys = as_key_list(strata, source, "strata")
    are_names = all(isinstance(key, str) for key in keys)
    return keys if are_names or not (shapes.batch or shapes.responses) else [strata]


def names_of(sample: Sample) -> list[str] | None:
    """If the strata were given as a list of columns' names."""
    strata = sample.options.own.get("strata")
    if not isinstance(strata, list | tuple):
        return None
    keys = list_keys(sample.source, sample.shapes, strata)
    return keys if all(isinstance(key, str) for key in keys) else None


def cross_keys(runner: Runner, source: Source, shapes: Shapes, keys: list) -> tuple[Label, Block]:
    """One key for each stratum, and each row's number."""
    given = Given([("strata", key) for key in keys], [])
    labels, numbers = read_factor(runner, source, given, shapes, "strata", "strata")
    return joint_keys(labels), numbers


def read_stratified(X: Any, y: Any, options: Options, may_be_empty: bool = False) -> Sample:
    """As `read_sample`, which takes only one key for an argument."""
    others = dict(options.own)
    strata = others.pop("strata", None)
    if not _may_be_several(strata):
        return read_sample(X, y, options, may_be_empty=may_be_empty)
    coding, design, response = checked_coding(X, y, options, None)  # no term of a named key
    unstratified = dataclasses.replace(options, own=others)
    sample = read_unarranged(design, response, unstratified, coding, may_be_empty)
    keys = list_keys(sample.source, sample.shapes, strata)
    levels, numbers = cross_keys(sample.runner, sample.source, sample.shapes, keys)
    data = sample.data.adding({"strata": numbers})
    refuse_gaps(sample.replace(data=data))
    if numbers.has_gaps():
        data = data.without_rows(numbers.missing())
    return arrange(sample.replace(options=options, data=data, levels={"strata": levels}))
