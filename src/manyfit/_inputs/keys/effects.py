"""`absorb=`: the factors and slopes whose effects are taken out."""

import re
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block
from ..._engine.panels.records import Absorbed
from ..._engine.runner import Runner
from ..containers.labels import Label
from ..containers.shapes import Shapes, fit_rows, resolve
from ..containers.source import SLOPE, Source, read_block
from ..formula.text.parts import split_outside
from .by import as_key_list, key_name
from .clusters import flat_ids, null_rows, small_integers
from .groups import find_groups, take

_MOST_UNUSED_LEVELS = 4096  # integer keys under this and half the rows are their own levels
_NAME = r"`[^`]*`|[^`^\[\]]+"
_EFFECT = re.compile(rf"((?:{_NAME})(?:\s*\^\s*(?:{_NAME}))*)\s*(?:\[([^\[\]]+)\])?")


class Effect(NamedTuple):
    """A factor, which is the interaction of its keys, and the slopes that each level has."""

    keys: list[Label]  # each holds a value for each level
    slopes: tuple[str, ...]
    # If the effects are random, the slopes are all their columns, and these the first of each one's
    # correlated block.
    blocks: tuple[int, ...] = ()

    def joint(self) -> str:
        return ":" if self.blocks else "^"

    def name(self) -> str:
        return self.joint().join(str(key.name) for key in self.keys)

    def label(self) -> str:
        return f"{self.name()}[{', '.join(self.slopes)}]" if self.slopes else self.name()

    def levels(self) -> int:
        return len(self.keys[0].values)


def absorbed_of(effects: tuple[Effect, ...]) -> Absorbed:
    owners = (k for k, effect in enumerate(effects) for _ in effect.slopes)
    return Absorbed(tuple(effect.levels() for effect in effects), tuple(owners))


def _plain(name: str) -> str:
    name = name.strip()
    if call := re.fullmatch(r"C\((.*)\)", name):
        name = call[1]
    return name.strip("`")


def parse_effect(text: str) -> tuple[list[str], list[str]]:
    """The names of the keys and of the slopes in such as "firm^year" or "firm[t]"."""
    match = _EFFECT.fullmatch(text.strip())
    if not match or any(len(split_outside(text.strip(" ()"), sign)) > 1 for sign in ":*~"):
        raise ValueError(
            f"The absorbed effect {text!r} cannot be read. Write a column's name, a^b for an "
            "interaction, or a[t] for an intercept and a slope in each level. Instruments go after "
            "a bar of their own, with no brackets."
        )
    slopes = split_outside(match[2], ",") if match[2] else []
    keys = split_outside(match[1], "^")
    return list(map(_plain, keys)), [_plain(s) if "`" == s[:1] == s[-1:] else s for s in slopes]


class Given(NamedTuple):
    """One effect's columns, as arguments that go with the rows."""

    keys: list[tuple[Any, Any]]  # the name, if any, and the value
    slopes: list[str]


def list_effects(source: Source, absorb: Any) -> list[Given]:
    if isinstance(absorb, bool | dict):
        raise TypeError(
            f"absorb is a {type(absorb).__name__}; pass keys, a list of them, or names."
        )
    found = []
    for item in as_key_list(absorb, source, "absorb"):
        if not isinstance(item, str):
            found.append(Given([(key_name(item, item), item)], []))
            continue
        try:
            found.append(Given([(item, resolve(source, item, "absorb"))], []))
        except ValueError:
            for keys, slopes in map(parse_effect, split_outside(item, "+")):
                found.append(Given([(k, resolve(source, k, "absorb")) for k in keys], slopes))
    return found


def flat_keys(source: Source, given: Given, shapes: Shapes, name: str) -> tuple[list[Any], tuple]:
    """Its keys as key columns of one length, and the shape that they had."""
    read = [flat_ids(resolve(source, value, name), name) for _, value in given.keys]
    columns, sizes = zip(*read, strict=True)
    for shape in sizes:
        fit_rows(Block(np.broadcast_to(0, shape or (0,))), name, shapes)
    if len(set(sizes)) > 1:
        raise ValueError(f"The keys of an interaction in {name} must have the same shape.")
    return list(columns), sizes[0]


def _number(runner: Runner, columns: list[Any]) -> tuple[Block, list[Any]]:
    """Each row's level, as the bits of a float, and each level's keys."""
    bound = len(columns[0]) // 2 + _MOST_UNUSED_LEVELS
    if len(columns) == 1 and (small := small_integers(columns[0], bound)):
        ids, span = small
        levels = [np.arange(span).astype(ids.dtype)]
        return Block(ids.astype(np.int64, copy=False).view(float)), levels
    groups = find_groups(runner, columns)
    levels = [take(column, groups.rows) for column in columns]
    codes = groups.codes()
    return Block(codes.view(float), null_rows(columns, groups, codes)), levels


def read_factor(
    runner: Runner, source: Source, given: Given, shapes: Shapes, name: str, unnamed: str
) -> tuple[list[Label], Block]:
    """Its levels' keys, and each row's level."""
    columns, shape = flat_keys(source, given, shapes, name)
    codes, levels = _number(runner, columns)
    names = [own or unnamed for own, _ in given.keys]
    keys = [Label(own, "group", 0, values) for own, values in zip(names, levels, strict=True)]
    return keys, fit_rows(codes.map(lambda array: array.reshape(shape)), name, shapes)


def read_effects(
    runner: Runner, source: Source, absorb: Any, shapes: Shapes
) -> tuple[tuple[Effect, ...], dict[str, Block]]:
    """With their named columns. A null key is a gap."""
    effects = []
    factors = []
    slopes = []
    for k, given in enumerate(list_effects(source, absorb)):
        keys, codes = read_factor(runner, source, given, shapes, "absorb", f"factor_{k}")
        effects.append(Effect(keys, tuple(given.slopes)))
        factors.append(codes)
        slopes += [read_slope(source, slope, shapes) for slope in given.slopes]
    names = absorbed_of(tuple(effects)).columns()
    return tuple(effects), dict(zip(names, factors + slopes, strict=True))


def read_slope(source: Source, slope: str, shapes: Shapes) -> Block:
    block = read_block(resolve(source, slope, SLOPE), slope, source.coding.time_unit)
    return fit_rows(block, slope, shapes)
