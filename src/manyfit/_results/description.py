"""Everything about a fit that is not a number per fit: names, layout and method."""

import dataclasses
import datetime
from typing import Any, NamedTuple

import numpy as np

from .._engine.data import FREQUENCY
from .._inputs.containers.cubes import CubeCoding
from .._inputs.containers.labels import Label, free_name
from .._inputs.containers.source import Coding
from .._inputs.keys.effects import Effect
from .._inputs.keys.groups import plain_keys, take
from .._spec import ALWAYS, LIKELIHOOD, RESAMPLING, SPECS, Spec
from .._status import UnavailableError

KERNEL_COV = "equal-variance sandwich"
NEED_EFFECTS = frozenset({"predict_interval", "diagnostics", "standardized_coef"})  # and errors
SOURCES = "sources"  # in the memory: the column of X, if any, that each term belongs to
TESTS = "tests"  # in the memory of fits that were kept for their p-values: of how many


class RowOrder(NamedTuple):
    """How the rows of a windowed fit follow each other. The fields are those of `Windows`."""

    rows: int
    order: np.ndarray | None
    edges: np.ndarray | None  # None for neighbourhoods, which have no past
    tied: np.ndarray | None


@dataclasses.dataclass(slots=True)
class Description:
    """What the fits of one call share. Its fields are part of the saved format."""

    estimator: str
    shape: tuple[int, ...]
    response_axes: int
    labels: list[Label]
    terms: tuple[str, ...]
    intercept: bool
    coding: Coding
    response_name: str = "y"
    library: str | None = None
    cov: str = "classical"
    # The arguments that went with the rows, each with its column's name if it can be found by one.
    used: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as a GLM's family
    row_order: RowOrder | None = None
    # Of the input, to know its columns and rows again.
    memory: dict[str, Any] = dataclasses.field(default_factory=dict)
    inputs: int | None = None  # X's columns, if the terms are not those
    undefined: tuple[str, ...] = ()  # statistics of its spec that this call's options rule out
    effects: tuple[Effect, ...] = ()  # the absorbed ones
    tests: str = "calibrated"

    def replace(self, **changes: Any) -> "Description":
        return dataclasses.replace(self, **changes)

    @property
    def spec(self) -> Spec:
        return SPECS[self.estimator]

    @property
    def cube(self) -> CubeCoding | None:
        reader = getattr(self.coding, "reader", self.coding)
        return reader if isinstance(reader, CubeCoding) else None

    def with_cube(self, **changes: Any) -> "Description":
        old: Any = self.coding
        cube = dataclasses.replace(getattr(old, "reader", old), **changes)
        return self.replace(
            coding=cube if old is self.cube else dataclasses.replace(old, reader=cube)
        )

    def cube_dims(self) -> list[Any]:
        """The name of each axis. That of groups or windows has none."""
        cube = self.cube
        assert cube is not None and cube.batch is not None
        keyed = len(self.shape) - len(cube.batch) - len(cube.responses)
        return [*cube.batch, *[None] * keyed, *cube.responses]

    def lacks(self, name: str) -> bool:
        if name == "means":  # they rest on the same derivatives
            return self.lacks("marginal_effects")
        if "kernel" in self.settings and name in LIKELIHOOD | {"diagnostics", "moderate"}:
            return True
        return name in self.undefined or (name not in self.spec.statistics and name not in ALWAYS)

    def require(self, name: str) -> None:
        if self.lacks(name):
            raise self.unavailable(name)

    def unavailable(self, name: str) -> UnavailableError:
        how = ""
        if name in self.undefined:
            how = f" with {self._ruled_out_by(name)}"
        elif "kernel" in self.settings:
            how = " with decay or distance weights"
        return UnavailableError(f"mf.{self.estimator}{how} does not define {name}.")

    def _ruled_out_by(self, name: str) -> str:
        """The options that leave a statistic of the spec undefined."""
        causes = []
        if "absorb" in self.used and name in NEED_EFFECTS | RESAMPLING:
            causes.append("absorbed effects")
        elif self.effects and name in RESAMPLING:
            causes.append("random effects")
        if FREQUENCY in self.memory and name in RESAMPLING | {"diagnostics"}:
            causes.append("freq_weights=")
        if causes:
            return " and ".join(causes)
        chosen = [f"{k}={v!r}" for k, v in self.settings.items() if isinstance(v, str)]
        return ", ".join(chosen) or "the arguments that it was given"

    def varying(self, role: str) -> list[Label]:
        """The labels of this role that differ between the fits."""
        labels = [label for label in self.labels if label.role == role]
        return [label for label in labels if isinstance(label.codes, int) or label.codes.ndim]


def key_text(key: Any) -> str:
    """A key or a level. A date has only as much of its time as is not zero."""
    if isinstance(key, datetime.datetime) and key.tzinfo is None:
        key = np.datetime64(key)
    return np.datetime_as_string(key, "auto") if isinstance(key, np.datetime64) else str(key)


def labels_of(description: Description, fit: int) -> dict[Any, Any]:
    """One fit's. A window that has a date needs no row."""
    place = np.unravel_index(fit, description.shape)
    has_date = any(label.role == "date" for label in description.labels)
    found: dict[Any, Any] = {}
    for label in description.labels:
        if isinstance(label.codes, int):
            value = place[label.codes]
        else:
            value = np.broadcast_to(label.codes, description.shape)[place]
        if label.values is not None:
            value = plain_keys(take(label.values, np.array([value])))[0]
        if not (has_date and label.role == "row"):
            found[free_name(label.name, found)] = value
    return found


def name_fit(description: Description, fit: int) -> str:
    """By its labels, as in "firm='a' response=2"."""
    return " ".join(
        f"{name}={repr(str(value)) if isinstance(value, str) else key_text(value)}"
        for name, value in labels_of(description, fit).items()
    )


def description_of(result: Any) -> Description | None:
    """Of a fit, or of anything derived from one. An array has none."""
    if (statistics := getattr(result, "_statistics", None)) is not None:
        return statistics.description
    return getattr(result, "_description", None)


def hits_among(result: Any) -> int | None:
    """The number of tests, if the result has only those with small p-values."""
    description = description_of(result)
    return None if description is None else description.memory.get(TESTS)
