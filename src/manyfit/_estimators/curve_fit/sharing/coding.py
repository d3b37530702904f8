"""Which parameters a set's curves share, and how the fit's terms follow from that."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...._engine.data import Block, Data, as_ids
from ...._inputs.containers.labels import Label
from ...._inputs.keys.columns import match_keys
from ...._inputs.keys.groups import as_key_column, find_groups, plain_keys, take
from ...._inputs.sample import Sample
from ...._results.description import Description, key_text
from ...._results.estimates.estimate import Cell
from ...._results.saving.schema import expect_array
from ...._results.saving.storage import storable
from ...likelihoods.outcomes import distinct_values
from ..coding import CurveCoding
from ..marks import check_marks

GROUPS = "groups"  # the argument, and its column


@storable
@dataclasses.dataclass(kw_only=True)
class SharedCoding(CurveCoding):
    """The terms are each own parameter for every group, and then the others.

    In that order a set's triangle is made of its curves'. The bounds are still the model's.
    """

    names: tuple[str, ...]  # of the model's parameters
    is_own: np.ndarray  # whether each curve has its own value of each
    levels: Label

    @property
    def own(self) -> np.ndarray:
        return np.flatnonzero(self.is_own)

    @property
    def shared(self) -> np.ndarray:
        """With the fixed ones."""
        return np.flatnonzero(~self.is_own)

    @property
    def order(self) -> np.ndarray:
        """The model's parameters, with the own ones first."""
        return np.append(self.own, self.shared)

    @property
    def groups(self) -> int:
        return len(self.levels.values)

    def group_names(self) -> list[str]:
        return list(map(key_text, plain_keys(self.levels.values)))

    def terms(self) -> tuple[str, ...]:
        groups = self.group_names()
        own = [f"{self.names[k]}[{group}]" for k in self.own for group in groups]
        return (*own, *(self.names[k] for k in self.shared))

    def parameter_of_terms(self) -> np.ndarray:
        return np.append(np.repeat(self.own, self.groups), self.shared)

    def places(self) -> np.ndarray:
        """Each group's terms, as (groups, the model's parameters)."""
        firsts = np.unique(self.parameter_of_terms(), return_index=True)[1]
        return firsts + np.outer(np.arange(self.groups), self.is_own)

    def of_one_curve(self) -> CurveCoding:
        fields = dataclasses.fields(CurveCoding)
        return CurveCoding(**{field.name: getattr(self, field.name) for field in fields})

    def check(self, description: Description) -> None:
        expect_array(self.bounds, (2, len(self.names)))
        expect_array(self.is_own, (len(self.names),), bool)
        if self.inputs != description.inputs or self.terms() != description.terms:
            raise ValueError("its description does not match its tables")
        check_marks(self.marks)

    def attach(self, model: Callable, jac: Any, mean: Any, terms: tuple[str, ...]) -> None:
        super().attach(model, jac, mean, self.names)


class Layout(NamedTuple):
    """Of a result that has a value for each curve."""

    description: Description
    sharing: SharedCoding | None

    @property
    def groups(self) -> int:
        return self.sharing.groups if self.sharing else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.description.shape, self.groups) if self.sharing else self.description.shape

    def by_curve(self, per_term: np.ndarray) -> np.ndarray:
        """From (fits, terms) to (curves, the model's parameters)."""
        if not self.sharing:
            return per_term
        return per_term[:, self.sharing.places()].reshape(-1, len(self.sharing.names))

    def shaped(self, per_curve: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: values.reshape(self.shape)[()] for name, values in per_curve.items()}

    def fields(self, *names: str) -> dict[str, Any]:
        """Those of an `Estimate`. With groups, each has a term for each of these names."""
        if not self.sharing:
            return {"_description": self.description}
        groups = self.sharing.group_names()
        levels = self.sharing.levels
        return {
            "terms": tuple(f"{name}[{group}]" for group in groups for name in names),
            "_description": self.description,
            "_cells": {levels.name: Cell(levels.values, np.repeat(range(self.groups), len(names)))},
        }


def layout_of(description: Description) -> Layout:
    coding = description.coding
    return Layout(description, coding if isinstance(coding, SharedCoding) else None)


def _read_own(shared: Any, names: tuple[str, ...], bounds: np.ndarray) -> np.ndarray:
    listed = [] if shared is None else [shared] if isinstance(shared, str) else shared
    is_list = isinstance(listed, list | tuple | set | frozenset | np.ndarray)
    if not is_list or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"shared is {shared!r:.60}; pass a list of some of {', '.join(names)}.")
    if unknown := [name for name in listed if name not in names]:
        raise ValueError(
            f"shared names {unknown[0]!r}, and the model's parameters are {', '.join(names)}."
        )
    is_own = np.array([name not in listed for name in names]) & (bounds[0] < bounds[1])
    if not is_own.any():
        raise ValueError(
            "Every parameter is shared or fixed, which is one curve for all the groups. Leave out "
            "shared= and groups=."
        )
    return is_own


def _read_levels(sample: Sample, codes: Block, listed: Any) -> tuple[Label, np.ndarray]:
    """The groups, and each row's place among them."""
    runner = sample.runner
    label = sample.levels[GROUPS]
    occurring = distinct_values(runner, codes).astype(np.int64)
    keys = take(label.values, occurring)
    places = np.arange(len(occurring))
    if listed is not None:
        if not isinstance(listed, list | tuple | np.ndarray):
            raise TypeError(f"levels is {listed!r:.60}; pass a list of the groups.")
        known = as_key_column(listed, "levels")
        if len(find_groups(runner, [known])) < len(known):
            raise ValueError("levels lists one of the groups twice.")
        places = match_keys(runner, [known], [keys], [GROUPS])
        if (places < 0).any():
            stranger = plain_keys(keys)[places.argmin()]
            raise ValueError(f"groups has the value {stranger}, which levels lacks.")
        keys = known
    if not len(keys):
        raise ValueError("groups has no value that is not null, so there is no curve to fit.")
    found = np.searchsorted(occurring, codes.floats())  # a null sorts past the end
    return dataclasses.replace(label, values=keys), np.append(places, np.nan)[found]


def read_sharing(
    sample: Sample, data: Data, coding: CurveCoding, names: tuple, shared: Any, levels: Any
) -> tuple[SharedCoding, Data]:
    """The coding, and the data with each row's group numbered as it is there."""
    coding.prepared().require_traced("groups=")
    is_own = _read_own(shared, names, coding.bounds)
    label, places = _read_levels(sample, as_ids(data.named[GROUPS]), levels)
    sharing = SharedCoding(**vars(coding), names=names, is_own=is_own, levels=label)
    return sharing, data.using().adding({GROUPS: Block(places)})
