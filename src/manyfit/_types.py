"""The types of the public interface. No optional package is imported for them."""

import datetime
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike


class Frame(Protocol):
    """A pandas, Polars or PyArrow table or column, or an xarray object."""

    def __len__(self) -> int: ...


class DaskCollection(Protocol):
    @property
    def npartitions(self) -> int: ...

    def __dask_graph__(self) -> Any: ...


Values: TypeAlias = ArrayLike | Frame
Design: TypeAlias = Values | str  # regressors, a formula, or the name of a cube's coordinate
PerRow: TypeAlias = Values | str  # a value for each row, or the name of a column
Span: TypeAlias = str | datetime.timedelta | np.timedelta64
TimeUnit: TypeAlias = Literal["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns"]
