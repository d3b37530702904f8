"""Names for the positions along a batch's axes."""

import dataclasses
from typing import Any, Literal

import numpy as np

LabelRole = Literal["batch", "group", "date", "row", "response", "setting"]


@dataclasses.dataclass(frozen=True, slots=True)
class Label:
    """A column of `glance()`: for each fit, `values[codes]`."""

    name: Any
    role: LabelRole
    codes: int | np.ndarray  # an axis to count along, or an array that broadcasts to the fits
    values: Any = None  # a key column, or None for the codes themselves

    def code_array(self, shape: tuple[int, ...]) -> np.ndarray:
        if not isinstance(self.codes, int):
            return self.codes
        return along(np.arange(shape[self.codes]), self.codes, len(shape))

    def axes(self) -> list[int]:
        """Those along which it varies."""
        if isinstance(self.codes, int):
            return [self.codes]
        return [k for k, size in enumerate(self.codes.shape) if size != 1]

    def __getstate__(self) -> tuple:
        native = self.values.to_native() if hasattr(self.values, "to_native") else self.values
        return self.name, self.role, self.codes, native

    def __setstate__(self, state: tuple) -> None:
        from .frames import is_tabular, wrap

        *rest, values = state
        self.__init__(*rest, wrap(values, "") if is_tabular(values) else values)  # type: ignore


def along(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return values.reshape([-1 if k == axis else 1 for k in range(ndim)])


def position_labels(stem: str, role: LabelRole, first: int, count: int) -> list[Label]:
    """For axes that have no names."""
    return [Label(stem if count == 1 else f"{stem}_{k}", role, first + k) for k in range(count)]


def free_name(name: Any, taken: Any) -> Any:
    while name in taken:
        name = f"{name}_"
    return name
