"""A design that is read once, for a call that fits its responses a block at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .containers.arrays import as_block
from .containers.source import Source
from .formula.text.parts import OneSided


@dataclasses.dataclass(frozen=True, eq=False)
class RepeatedDesign(OneSided):
    """Evaluating a formula can take far longer than the fits of one block."""

    known: list[Source] = dataclasses.field(default_factory=list)


def read_once(design: Any, y: Any, read: Callable[[], Source]) -> Source:
    """`read()`, or for a repeated design a copy of the first that it gave, with this response."""
    if not isinstance(design, RepeatedDesign):
        return read()
    if not design.known:
        first = read()
        first.response = None  # so that the block is not kept alive
        first.indexed[:] = [(name, value) for name, value in first.indexed if name != "y"]
        design.known.append(first)
    source = design.known[0]
    return dataclasses.replace(source, response=as_block(y, "y"), indexed=[*source.indexed])
