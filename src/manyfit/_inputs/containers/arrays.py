"""Anything array-like, as a block of real numbers or dates. Arrays are not copied."""

import datetime
import decimal
import numbers
from typing import Any

import numpy as np

from ..._engine.data import Block
from .dates import calendar_dates, plain_time, time_block
from .dates import check_time_unit as check_time_unit

WHOLE_FLOATS = 1 << 53  # from here on, float64 merges neighbouring integers


def is_null(value: Any) -> bool:
    """None, NaN, NaT, a masked cell or pandas' NA."""
    if value is None or value is np.ma.masked or type(value).__name__ == "NAType":
        return True
    if isinstance(value, decimal.Decimal):  # comparing a signalling NaN would raise
        return value.is_nan()
    return isinstance(value, numbers.Number | np.generic | datetime.date) and bool(value != value)


def _exactly(number: Any) -> Any:
    """A float stands for the decimal that it prints as, so that 0.1 meets Decimal("0.1")."""
    if not isinstance(number, float | np.floating):
        return int(number) if isinstance(number, numbers.Integral | np.bool_) else number
    return int(number) if number.is_integer() else decimal.Decimal(repr(float(number)))


def _float_keeps(number: Any) -> bool:
    return isinstance(number, float) or (
        -WHOLE_FLOATS < number < WHOLE_FLOATS and _exactly(float(number)) == _exactly(number)
    )


def _in_one_dtype(cells: list, kinds: set[type], exact: bool) -> np.ndarray | None:
    """Cells of these types, with no nulls, as numbers or dates; or None if they are not all so."""

    def all_are(wanted: Any) -> bool:
        return all(issubclass(kind, wanted) for kind in kinds)

    if not kinds:
        return np.empty(0)
    if all_are(datetime.date | np.datetime64) or all_are(datetime.timedelta | np.timedelta64):
        return np.array([plain_time(cell) for cell in cells])
    if all_are(bool | np.bool_):
        return np.array(cells, bool)
    if all_are(numbers.Integral) and max(map(abs, cells)) < 1 << 63:
        return np.array(cells, np.int64)
    if all_are(numbers.Integral) and min(cells) >= 0 and max(cells) < 1 << 64:
        return np.array(cells, np.uint64)
    if not all_are(numbers.Real | decimal.Decimal | np.bool_):
        return None
    if exact and not all(map(_float_keeps, set(cells))):
        return np.array([*map(_exactly, cells)], object)
    return np.array(cells, float)


def narrow_objects(array: np.ndarray, exact: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """Python objects as numbers or dates if they all are, and where they are null.

    With `exact`, numbers that float64 would round stay objects.
    """
    cells = array.ravel().tolist()
    kinds = set(map(type, cells))
    if kinds <= {float}:
        return array.astype(np.float64), None
    null = np.zeros(len(cells), bool)
    if not kinds <= {str, int, bool}:
        null = np.fromiter(map(is_null, cells), bool, len(cells))
        cells = [cell for cell, gap in zip(cells, null.tolist(), strict=True) if not gap]
        kinds = set(map(type, cells))

    mask = null.reshape(array.shape) if null.any() else None
    present = _in_one_dtype(cells, kinds, exact)
    if present is None:
        return array, mask
    values = np.zeros(array.size, present.dtype)
    values[~null] = present
    return values.reshape(array.shape), mask


def masked(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return values if mask is None else np.ma.array(values, mask=mask)


def _holds_masks(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, np.ma.MaskedArray)
    kinds = set(map(type, value))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    return (
        bool(kinds & {list, tuple})
        and isinstance(value[0], list | tuple)
        and _holds_masks(value[0])
    )


def _stack_masked(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return np.ma.stack([_stack_masked(item) for item in value])


def as_array(value: Any, name: str, exact: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """The values and the mask, of any dtype. Keys are read `exact`, so that none merge."""
    mask: Any = None
    if type(value) is np.ndarray:
        array = value
    elif hasattr(value, "toarray"):
        raise TypeError(
            f"{name} is a sparse matrix, which only an estimator's responses or a scan's "
            f"predictors may be. Pass {name}.toarray(). For a method of many fits, take some at "
            "a time, as fit[:100] with y[:, :100].toarray()."
        )
    else:
        try:
            value = _stack_masked(value) if _holds_masks(value) else value
            array = np.asarray(value)
        except ValueError:
            raise ValueError(
                f"{name} has rows of different lengths. Pad them with NaN, or join them into "
                "one long array and pass each row's group as by=."
            ) from None
        if isinstance(value, np.ma.MaskedArray) and value.mask is not np.ma.nomask:
            mask = np.ma.getmaskarray(value)
        if exact and isinstance(value, list | tuple) and array.dtype.kind == "f":
            array = np.array(value, object)  # NumPy rounds a list of long and short integers
    if array.dtype == object:
        cells = array if mask is None else np.where(mask, None, array)  # type: ignore
        array, mask = narrow_objects(cells, exact)
    return array, mask


def _refuse(array: np.ndarray, name: str) -> TypeError:
    if array.dtype.kind == "c":
        return TypeError(
            f"{name} holds complex numbers; fit the real and imaginary parts separately."
        )
    if array.dtype.names:
        return TypeError(
            f"{name} is a structured array; make it a data frame, or stack its fields."
        )
    odd = next((v for v in array.flat if not is_null(v) and not isinstance(v, numbers.Real)), "")
    odd = odd.item() if isinstance(odd, np.generic) else odd
    kind = "text" if isinstance(odd, str | bytes) else f"{type(odd).__name__} objects"
    return TypeError(
        f"{name} holds {kind} such as {odd!r:.40}, where numbers or dates are needed. Convert it, "
        "or use a formula, which codes categories."
    )


def to_block(array: np.ndarray, mask: np.ndarray | None, name: str, time_unit: str) -> Block:
    kind = array.dtype.kind
    if kind in "fiub":
        return Block(array if array.itemsize <= 8 else array.astype(np.float64), mask)
    array, year = calendar_dates(array, mask) if kind == "O" else (array, None)
    if array.dtype.kind not in "mM":
        raise _refuse(array, name)
    return time_block(array, mask, name, time_unit, year)


def as_block(value: Any, name: str, time_unit: str = "D") -> Block:
    return to_block(*as_array(value, name), name, time_unit)
