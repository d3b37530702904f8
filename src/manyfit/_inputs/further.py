"""The columns that some calls have besides X, y and weights."""

import dataclasses
from typing import Any

import numpy as np

from .._engine.data import FREQUENCY, Block, Data
from .containers.arrays import WHOLE_FLOATS
from .containers.cubes import CubeCoding
from .containers.frames import library_of
from .containers.shapes import Shapes, broadcast, fit_rows, read_rows, resolve
from .containers.source import PlainCoding, Second, Source, as_columns, read_block
from .formula.coding import FormulaCoding
from .keys.by import key_name
from .options import Options

INSTRUMENTS = "instruments"  # the start of the names of their columns
SECOND_RESPONSE = "second response"


def single_columns(blocks: list[Block]) -> list[Block]:
    return [b.at((..., slice(k, k + 1))) for b in blocks for k in range(b.values.shape[-1])]


def read_frequencies(source: Source, value: Any, shapes: Shapes) -> Block:
    """A negative one becomes infinite, which is invalid in any estimator."""
    copies = read_rows(source, value, FREQUENCY, shapes).floats()
    if (np.rint(copies) != copies)[~np.isnan(copies)].any():
        raise ValueError(
            "freq_weights must be whole numbers, since a row counts that many times. For "
            "precisions or shares, use weights=."
        )
    if np.sum(copies, axis=-2, where=np.isfinite(copies)).max(initial=0) > WHOLE_FLOATS:
        raise ValueError("freq_weights add up to more than 2⁵³ rows, which cannot be counted.")
    return Block(np.where(copies < 0, np.inf, copies))


def _lists_columns(value: Any) -> bool:
    """Whether it is a list of names or arrays, and not of one array's numbers or rows."""
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], list | tuple):
        return False
    return all(isinstance(item, str) or np.ndim(item) for item in value)


def read_further(source: Source, value: Any, name: str, shapes: Shapes) -> tuple[list[Block], list]:
    """Each as (*batch, rows, columns), and their names if they have any."""
    if _lists_columns(value):
        parts = [read_further(source, item, name, shapes) for item in value]
        return [b for blocks, _ in parts for b in blocks], [n for _, names in parts for n in names]
    given = resolve(source, value, name)
    batch = len(shapes.batch)
    blocks, names = PlainCoding(source.coding.time_unit).read_columns(given)
    shape = np.shape(given)
    if shape == (*shapes.batch, shapes.rows) or library_of(value) == "xarray" or len(shape) < 2:
        column = read_block(given, name, source.coding.time_unit)
        response_axes = max(len(shape) - batch - 1, 0)  # which a cube's column is given
        blocks = [as_columns(column.at((..., *[0] * response_axes)))]
    blocks = [block.at((None,) * (batch + 2 - block.values.ndim)) for block in blocks]
    for block in blocks:
        own = block.values.shape
        fits = len(own) == batch + 2 and broadcast(own[:-2], shapes.batch) == shapes.batch
        if not fits or own[-2] != shapes.rows:
            raise ValueError(
                f"{name} has shape {shape}; it must be {(*shapes.batch, shapes.rows)}, or have a "
                "last axis of columns as well."
            )
    count = sum(block.values.shape[-1] for block in blocks)
    if not names and count == 1:
        return blocks, [key_name(value, value)]
    return blocks, list(names or [None] * count)


def _named_or_numbered(names: list, stem: str) -> list[str]:
    return [f"{stem}{k + 1}" if name is None else str(name) for k, name in enumerate(names)]


def add_endogenous(source: Source, options: Options, shapes: Shapes) -> dict[str, Block]:
    """Append them to the regressors, unless a formula has. Returns the instruments' columns."""
    endogenous = options.given("regressors")
    instruments = options.given("columns")
    if source.endogenous and not options.spec.with_role("regressors"):
        raise ValueError(
            f"The formula has instruments, which mf.{options.spec.name} does not take. Use mf.iv."
        )
    if (endogenous or instruments) and isinstance(source.coding, FormulaCoding):
        raise ValueError("With a formula, write 'y ~ x | endogenous ~ instruments'.")
    for name, value in endogenous.items():
        blocks, names = read_further(source, value, name, shapes)
        if isinstance(source.coding, PlainCoding) and source.coding.columns is not None:
            columns = None if None in names else (*source.coding.columns, *names)
            source.coding = dataclasses.replace(source.coding, columns=columns)
        elif isinstance(source.coding, CubeCoding):
            added = [given or f"{name}{k + 1}" for k, given in enumerate(names)]
            source.coding = dataclasses.replace(source.coding, names=(*source.coding.names, *added))
        source.names += tuple(_named_or_numbered(names, name))
        source.regressors = source.regressors + blocks
        source.endogenous = len(names)
    for name, value in instruments.items():
        source.instruments = read_further(source, value, name, shapes)[0]
    return {
        f"{INSTRUMENTS} {k + 1}": shapes.beside_responses(block)
        for k, block in enumerate(source.instruments or ())
    }


def read_second(
    source: Source, given: Any, name: str, shapes: Shapes, intercept: bool
) -> dict[str, Block]:
    """The named columns of a second equation, which is left in the source."""
    if source.second is None:
        if isinstance(given, str) and "~" in given:
            raise ValueError(f"{name} is a formula, so the first argument must be one too.")
        blocks, names = read_further(source, given, name, shapes)
        source.second = Second(blocks, _named_or_numbered(names, "z"), intercept)
    columns = single_columns(source.second.regressors)
    named = {f"{name} {k}": shapes.beside_responses(block) for k, block in enumerate(columns)}
    if source.second.response is not None:
        named[SECOND_RESPONSE] = fit_rows(source.second.response, name, shapes)
    return named


@np.errstate(all="ignore")
def with_formula_offset(source: Source, options: Options, shapes: Shapes, data: Data) -> Data:
    """A linear model is fitted to what the offset leaves of the response."""
    if source.offset is None:
        return data
    offset = fit_rows(source.offset, "offset", shapes)
    spec = options.spec
    if "offset" in spec.arguments:
        if (given := data.named.get("offset")) is not None:
            offset = Block(given.floats() + offset.floats())
        return data.adding({"offset": offset})
    if not getattr(spec.predictor, "is_linear", True) or "predict" not in spec.statistics:
        advice = "" if spec.labelled else "; subtract it from y, as in I(y - z) ~ x"
        raise ValueError(f"mf.{spec.name} takes no offset{advice}.")
    return data.replace(response=Block(data.response.floats() - offset.floats()))
