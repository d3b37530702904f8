"""Sends each new row to the candidate that was chosen for its key."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._warnings import quietly, warn
from ..description import Description
from ..lookup import GroupIndex
from ..rows.cells import Cells, NotPlain
from ..rows.matching import read_few_rows, read_new_rows
from ..rows.new_rows import NewRows
from ..statistics import Statistics


class Answered(NamedTuple):
    fields: list[np.ndarray]
    fits: np.ndarray  # each row's number among the keys, or -1 if nothing was chosen for it
    rows: NewRows  # as some candidate read them


class Router:
    def __init__(
        self,
        description: Description,
        candidates: list[Statistics],
        numbers: np.ndarray,
        choices: np.ndarray,
    ) -> None:
        """`numbers` has each candidate's fit for each key, and `choices` each key's candidate."""
        self._description = description
        self._candidates = candidates
        self._choices = choices
        self.used = np.unique(choices[choices >= 0]).tolist() or [0]
        # For each of a candidate's fits, the key that it serves or -1; and a last -1 for no fit.
        self._served = [np.full(len(own.tables) + 1, -1) for own in candidates]
        for k, served in enumerate(self._served):
            keys = np.flatnonzero(choices == k)
            served[numbers[k, keys]] = keys

    @functools.cached_property
    def _index(self) -> GroupIndex | None:
        """If a row's key is simply in its cells."""
        description = self._description
        labels = description.varying("group")
        is_plain = description.memory.get("keys") == [True] * len(labels)
        is_plain &= description.used.get("by") == [label.name for label in labels]
        return (
            GroupIndex(description, labels, 0) if is_plain and len(description.shape) == 1 else None
        )

    def _needed(self, X: Any) -> list[int]:
        """The candidates of a few plain rows, in a time that does not grow with the keys."""
        try:
            cells = Cells(X)
            if self._index is None:
                return self.used
            keys = zip(*map(cells.labels, self._description.used["by"]), strict=True)
            chosen = {int(self._choices[self._index.find(key)]) for key in keys}
        except (NotPlain, KeyError):
            return self.used
        return sorted(chosen - {-1}) or self.used[:1]

    def keywords_for(self, k: int, given: dict[str, Any]) -> dict[str, Any]:
        """An offset or effects go only to the candidates that have them, if any does."""
        used = [own.description.used for own in self._candidates]
        of_others = {n for n in ("offset", "absorb") if any(n in own for own in used)} - {*used[k]}
        return {n: value for n, value in given.items() if value is not None and n not in of_others}

    def _read(self, k: int, X: Any, given: dict[str, Any], needs_weights: bool) -> NewRows:
        statistics = self._candidates[k]
        given = self.keywords_for(k, given) if given else given
        is_plain = not given and not (needs_weights and "weights" in statistics.description.used)
        if is_plain and (rows := read_few_rows(statistics, X)) is not None:
            return rows
        with quietly():  # a key that this candidate lacks may be another's
            return read_new_rows(statistics, X, needs_weights=needs_weights, **given)

    def answer(
        self, X: Any, ask: Callable[[NewRows], tuple], needs_weights: bool = False, **given: Any
    ) -> Answered:
        """`ask` gives arrays of the shape of a prediction."""
        given = {name: value for name, value in given.items() if value is not None}
        fields: Any = None
        fits: Any = -1
        unseen = False
        for k in self.used if "by" in given else self._needed(X):
            rows = self._read(k, X, given, needs_weights)
            served = self._served[k][rows.fits()]
            answers = ask(rows)
            is_own = (served >= 0).reshape(served.shape + (1,) * (answers[0].ndim - served.ndim))
            pairs = zip(answers, fields or [np.nan] * len(answers), strict=True)
            fields = [np.where(is_own, own, other) for own, other in pairs]
            fits = np.maximum(fits, served)
            if rows.source is not None and rows.source.unseen is not None:
                unseen |= rows.source.unseen & _in_any_fit(served >= 0, rows)
        if unseen is not False or fits.min(initial=0) < 0:
            _warn_unserved(np.count_nonzero(_in_any_fit(fits < 0, rows)), np.count_nonzero(unseen))
        return Answered(fields, fits, rows)


def _in_any_fit(mask: np.ndarray, rows: NewRows) -> np.ndarray:
    """For each row."""
    axis = len(rows.shapes.batch)
    found = mask.any(axis=tuple(k for k in range(mask.ndim) if k != axis))
    return np.broadcast_to(found, rows.shapes.rows)


def _warn_unserved(keys: Any, levels: Any) -> None:
    counts = {
        "a key that has no best fit": keys,
        "a factor level that its fit has not seen": levels,
    }
    if found := [f"{count:,} rows have {what}" for what, count in counts.items() if count]:
        warn(f"{' and '.join(found)}. Their results are NaN.")
