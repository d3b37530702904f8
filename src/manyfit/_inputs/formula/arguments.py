"""Checks of the arguments of a formula's own functions, so that none is read as something else."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._checks import is_count, is_number
from .text.limits import MOST_COLUMNS

_FLAGS = "raw", "include_intercept", "cyclic"
_NUMBERS = "center", "scale", "rescale", "knots", "lower_bound", "upper_bound"
_SWITCHES = "center", "scale", "rescale"  # these are learned if True, and skipped if False


def bind(name: str, function: Callable, arguments: list, keywords: dict) -> dict[str, Any]:
    """What a call gives after its column, by name. `function` takes just those."""
    signature = inspect.signature(function)
    try:
        return dict(signature.bind(*arguments, **keywords).arguments)
    except TypeError:
        own = ", ".join(f"{parameter}=" for parameter in signature.parameters)
        raise ValueError(f"{name} takes one column, and {own or 'nothing else'}") from None


def _wanted(transform: str, name: str, value: Any) -> str | None:
    """What the argument must be, if it is not."""
    is_flag = isinstance(value, bool | np.bool_)
    if name in _FLAGS:
        return None if is_flag or (is_count(value, 0) and value <= 1) else "True or False"
    if name in ("degree", "df"):
        least = 1 if name == "df" or transform == "poly" else 0
        valid = is_count(value, least) or (value is None and name == "df")
        return None if valid else f"a whole number, {least} or more"
    if name == "k":
        is_valid = is_count(value, 1) and value <= MOST_COLUMNS // 2
        return None if is_valid else f"a whole number from 1 to {MOST_COLUMNS // 2}"
    if name == "period":
        is_valid = is_number(value) and 0 < value < np.inf
        return None if is_valid else "a positive number; for dates, of days or of time_unit="
    if name == "ddof":
        return None if is_number(value) and 0 <= value < np.inf else "a number, 0 or more"
    if name == "constraints":
        return "'center' or a matrix" if isinstance(value, str) and value != "center" else None
    if name not in _NUMBERS or (is_flag if name in _SWITCHES else value is None):
        return None
    values = np.asarray(value)
    # An array may come from each group's rows, and a group's NaN is that group's trouble alone.
    is_learned = isinstance(value, np.ndarray)
    if values.dtype.kind not in "fiu" or not (is_learned or np.isfinite(values).all()):
        return "finite numbers" if name == "knots" else "a finite number"
    if name != "knots" and values.ndim > (1 if is_learned else 0):
        return "one number"
    return "other than 0" if name in ("scale", "rescale") and not is_learned and not value else None


def check_transform(transform: str, given: dict[str, Any]) -> None:
    for name, value in given.items():
        if wanted := _wanted(transform, name, value):
            raise ValueError(f"its {name} is {value!r:.40}, and must be {wanted}")
    low = given.get("lower_bound")
    high = given.get("upper_bound")
    if is_number(low) and is_number(high) and low >= high:  # type: ignore[operator]
        raise ValueError("its lower_bound must be less than its upper_bound")
    if "ddof" in given and given.get("scale", given.get("rescale", True)) is not True:
        raise ValueError("ddof is for a scale that is learned, so it would be ignored")


def check_lags(k: Any) -> list[int]:
    listed = (
        list(k[: MOST_COLUMNS + 1]) if isinstance(k, list | tuple | range) or np.ndim(k) else [k]
    )
    are_whole = all(
        isinstance(own, int | np.integer) and not isinstance(own, bool) for own in listed
    )
    if not (are_whole and 0 < len(set(listed)) == len(listed) <= MOST_COLUMNS):
        raise ValueError(
            f"lag's k is {k!r:.40}, and must be a whole number, or a list of up to "
            f"{MOST_COLUMNS:,} different ones"
        )
    return list(map(int, listed))


def check_levels(levels: Any, term: str) -> list:
    if isinstance(levels, str | bytes | dict | set | frozenset) or not np.iterable(levels):
        raise ValueError(f"In the formula's term {term}, levels must be a list, in their order.")
    listed = list(levels)
    if len(set(map(repr, listed))) < len(listed):
        raise ValueError(f"In the formula's term {term}, a level is listed twice.")
    return listed
