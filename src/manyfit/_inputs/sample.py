"""An estimator's arguments, validated and arranged for the engine."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._engine.data import Block, Data
from .._engine.runner import Runner
from .._engine.windows.bounds import Windows
from .containers.cubes import CubeCoding
from .containers.labels import Label
from .containers.shapes import Shapes
from .containers.source import Source
from .keys.by import Keys
from .keys.effects import Effect
from .keys.groups import plain_keys
from .keys.series import Series
from .options import Options


class Sample(NamedTuple):
    runner: Runner
    options: Options
    source: Source
    shapes: Shapes
    data: Data
    labels: list[Label]
    response_axes: int
    keys: Keys | None = None
    windows: Windows | None = None
    spans: Mapping[str, int] = MappingProxyType({})  # bounds on columns of ids
    series: Series | None = None  # how the rows were sorted, if by time or for windows in time
    effects: tuple[Effect, ...] = ()
    clusters: Block | None = None  # their numbers, with the rows as they were given
    levels: Mapping[str, Label] = MappingProxyType(
        {}
    )  # of the arguments that are numbered in order

    def replace(self, **changes: Any) -> "Sample":
        return self._replace(**changes)

    def with_column(self, name: str, values: np.ndarray) -> "Sample":
        """From a number for each of the arranged rows that has a time."""
        column = np.pad(np.asarray(values, np.float64), (0, self.data.rows - len(values)))
        block = Block(column.reshape(*(1,) * len(self.data.axes), -1, 1))
        return self.replace(data=self.data.adding({name: block}))

    def with_setting(self, name: str, values: np.ndarray) -> "Sample":
        """With a last axis of fits, one for each value of an option."""
        data = self.data.map(lambda block: block.at((..., None, slice(None), slice(None))))
        labels = [
            k if isinstance(k.codes, int) else dataclasses.replace(k, codes=k.codes[..., None])
            for k in self.labels
        ]
        cube = self.source.coding
        coding = cube.with_last_dim(name, values) if isinstance(cube, CubeCoding) else cube
        return self.replace(
            data=data.replace(axes=(*data.axes, len(values)), repeats=data.repeats * len(values)),
            labels=[*labels, Label(name, "setting", len(data.axes), values)],
            response_axes=self.response_axes + 1,
            source=dataclasses.replace(self.source, coding=coding),
        )

    def with_joint_responses(self) -> tuple["Sample", list[str]]:
        """The last axis of responses becomes the named columns "response 0" and so on, and the
        response is the first. Also gives their names.
        """
        data = self.data
        name = self.options.spec.name
        if not self.response_axes or not data.axes[-1]:
            raise ValueError(
                f"mf.{name} needs several responses: a last axis of y, or y1 + y2 ~ x."
            )
        *axes, count = data.axes
        last = len(axes)
        if any(
            b.values.shape[-3] > 1 for b in (data.weights, *data.named.values()) if b is not None
        ):
            raise ValueError(f"mf.{name} fits its responses together, so they share their weights.")
        named = {
            f"response {k}": data.response.at((..., k, slice(None), slice(None)))
            for k in range(count)
        }
        data = data.map(lambda block: block.at((..., 0, slice(None), slice(None)))).adding(named)
        own = [k for k in self.labels if isinstance(k.codes, int) and k.codes == last]
        labels = [
            k if isinstance(k.codes, int) else dataclasses.replace(k, codes=k.codes[..., 0])
            for k in self.labels
            if k is not own[0]
        ]
        names = (
            [f"y{k + 1}" for k in range(count)]
            if own[0].values is None
            else plain_keys(own[0].values)
        )
        coding = self.source.coding
        if isinstance(coding, CubeCoding):
            coding = coding.without_last_dim()
        return self.replace(
            data=data.replace(axes=tuple(axes), repeats=max(data.repeats // max(count, 1), 1)),
            labels=labels,
            response_axes=self.response_axes - 1,
            source=dataclasses.replace(self.source, coding=coding),
        ), list(map(str, names))

    @property
    def has_kernel(self) -> bool:
        """Whether rows are weighed by age or distance."""
        found = self.windows
        return found is not None and (found.clock is not None or found.neighbours is not None)
