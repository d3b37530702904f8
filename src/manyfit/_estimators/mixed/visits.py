"""`on=` and `visits=`: which visit each row of repeated measures belongs to, and their order."""

import re
from typing import Any

import numpy as np

from ..._engine.data import Block, as_ids
from ..._engine.runner import Runner
from ..._inputs.keys.columns import match_keys
from ..._inputs.keys.groups import (
    FoundKeys,
    as_key_column,
    find_groups,
    key_array,
    plain_keys,
    take,
)
from ..._inputs.keys.series import sort_rows
from ..._inputs.sample import Sample
from ..._results.description import key_text

# The work for each subject grows as the visits cubed, and if unstructured as their fourth power.
_MOST_UNSTRUCTURED = 32
_MOST_VISITS = 100
_NUMBERED = re.compile(r"(\D*?)((?:(?<!\S)-)?\d+(?:\.\d+)?)(\D*)")  # a hyphen is no minus


def _names(visits: Any) -> list[str]:
    return [str(key_text(key)) for key in plain_keys(visits)]


def _by_number(names: list[str]) -> np.ndarray | None:
    """The order of such as "week 10" and "week 2", if they differ only in a number."""
    parts = [found.groups() for name in names if (found := _NUMBERED.fullmatch(name))]
    if len(parts) < len(names) or len({(before, after) for before, _, after in parts}) > 1:
        return None
    return np.argsort([float(number) for _, number, _ in parts], kind="stable")


def _in_time(runner: Runner, visits: Any, needs_order: bool) -> Any:
    """From the order of their keys, which for text is the alphabet's."""
    names = _names(visits)
    try:
        return take(visits, sort_rows(runner, len(names), None, visits).row_numbers())
    except TypeError:  # they are text
        pass
    if (order := _by_number(names)) is not None:
        return take(visits, order)
    if needs_order and names == sorted(names):  # otherwise they are declared categories
        raise ValueError(
            f"An autoregression needs the visits' order, and on= has the text {names!r:.80}. "
            "List them in order as visits=, or pass numbers, dates or ordered categories."
        )
    return visits


def _read_listed(runner: Runner, listed: Any) -> Any:
    if not isinstance(listed, list | tuple | range | np.ndarray) or not len(listed):
        raise TypeError(f"visits is {listed!r:.60}; pass a list of on='s values, in order.")
    visits = as_key_column(list(listed) if isinstance(listed, range) else listed, "visits")
    if key_array(visits)[1] is not None or len(find_groups(runner, [visits])) < len(visits):
        raise ValueError("visits lists one of them twice, or has a gap.")
    names = _names(visits)
    order = _by_number(names) if names == sorted(names) else None  # as sorted() lists them
    return visits if order is None else take(visits, order)


def number_visits(sample: Sample, listed: Any, unstructured: bool) -> tuple[Sample, list[str]]:
    """With each row's place among the visits as its column "on". Also gives their names."""
    runner = sample.runner
    levels = sample.levels["on"].values
    ids = as_ids(sample.data.named["on"])
    occurring = np.flatnonzero(np.bincount(ids.values[~ids.missing()]))
    found = take(levels, occurring)
    visits = found if listed is None else _read_listed(runner, listed)
    most = _MOST_UNSTRUCTURED if unstructured else _MOST_VISITS
    if len(visits) > most:
        raise ValueError(
            f"There are {len(visits):,} distinct visits, and this residual= takes {most} at most. "
            "on= must say which of the planned visits a row is. For times that are each subject's "
            "own, use a random slope, as in (1 + day | subject)."
        )
    places = np.full(len(levels) + 1, np.nan)
    if len(found):
        if listed is None or isinstance(listed, FoundKeys):
            visits = _in_time(runner, visits, not unstructured)
        places[occurring] = match_keys(runner, [visits], [found], ["on"])
    if (places < 0).any():
        stranger = _names(levels)[np.argmax(places < 0)]
        raise ValueError(f"on has the value {stranger}, which visits lacks.")
    column = Block(places[np.where(ids.missing(), -1, ids.values)])
    return sample.replace(data=sample.data.adding({"on": column})), _names(visits)
