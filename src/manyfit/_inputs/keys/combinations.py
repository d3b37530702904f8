"""An argument that, like `by=`, may be several keys. Each combination of them is then one level."""

import hashlib
from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._engine.runner import Runner
from ..containers.labels import Label
from ..containers.shapes import Shapes
from ..containers.source import Source
from .by import as_key_list
from .effects import Given, read_factor
from .groups import plain_keys

_MARK_BYTES = 6  # which a float holds exactly


def _mark(key: Any) -> int:
    if isinstance(key, float) and key.is_integer():  # a column with gaps holds 1 as 1.0
        key = int(key)
    text = str(key).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=_MARK_BYTES).digest(), "little")


def level_marks(levels: Label) -> np.ndarray:
    """A hash of each one's key. Unlike its number, that is the same in any part of the data."""
    keys = plain_keys(levels.values)
    if keys.dtype.kind in "mM":
        keys = keys.astype(f"{keys.dtype.kind}8[us]")
    return np.array([_mark(key) for key in keys.tolist()], float)


def _are_names(keys: list) -> bool:
    return all(isinstance(key, str) for key in keys)


def list_keys(source: Source, shapes: Shapes, value: Any, name: str) -> list:
    """Beside a stack or several responses, a table of keys gives each fit its own."""
    keys = as_key_list(value, source, name)
    return keys if _are_names(keys) or not (shapes.batch or shapes.responses) else [value]


def key_names(source: Source, shapes: Shapes, value: Any, name: str) -> str | list[str] | None:
    """What finds the same keys in another frame, if they were given by their names."""
    if not isinstance(value, list | tuple):
        return value if isinstance(value, str) else None
    keys = list_keys(source, shapes, value, name)
    return keys if _are_names(keys) else None


def read_combinations(
    runner: Runner, source: Source, shapes: Shapes, keys: list, name: str
) -> tuple[Label, Block]:
    """One key for each level, which for several keys is a hash of them; and each row's number."""
    given = Given([(name, key) for key in keys], [])
    labels, numbers = read_factor(runner, source, given, shapes, name, name)
    if len(labels) == 1:
        return labels[0], numbers
    marks = np.column_stack([level_marks(label) for label in labels])
    return Label(name, "group", 0, np.array([_mark(own) for own in marks.tolist()])), numbers
