"""A formula and a frame, as columns. A plain numeric column is passed on without a copy."""

import ast
import builtins
import copy
import dataclasses
import functools
import importlib
import itertools
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from .._engine.data import Block
from .._engine.machine import check_memory
from .._engine.runner import Runner
from .._extras import require
from . import expressions, frames
from .expressions import Evaluator
from .factors import Evaluated, Factor
from .keys import find_groups
from .parsing import full_rank_structure, parse_formula
from .source import Source, as_columns, column_resolver


class Column(NamedTuple):
    """A regressor: the product of one column from each of some factors."""

    name: str
    term: int
    parts: list[tuple[int, bool, int]]  # the factor, whether it loses a level, and its column


def caller_variables() -> dict[str, Any]:
    """The names visible where manyfit was called."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "manyfit":
        frame = frame.f_back
    return {**vars(builtins), **frame.f_globals, **frame.f_locals}


def _as_frame(table: Any) -> Any:
    if frames.library_of(table) == "dask":
        raise TypeError(
            "This needs a frame in memory; compute() the Dask frame, or use its map_partitions."
        )
    if isinstance(table, dict):
        table = require("pandas", "frames").DataFrame(
            table, index=None if any(map(np.ndim, table.values())) else [0]
        )
    if not frames.is_tabular(table) or not frames.is_frame(
        frame := frames.wrap(table, "The frame")
    ):
        raise TypeError(
            f"A formula needs a pandas, Polars or PyArrow frame, and got {type(table).__name__}."
        )
    return frame


def _product(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    columns = [block.floats() for block in blocks]
    with np.errstate(all="ignore"):
        product = functools.reduce(np.multiply, columns)
    undefined = np.flatnonzero(np.isnan(product))
    gaps = functools.reduce(np.logical_or, [np.isnan(column[undefined]) for column in columns])
    product[undefined[~gaps]] = np.inf  # 0·∞ is invalid data, not a gap
    return Block(product)


@dataclasses.dataclass
class FormulaCoding:
    formula: str
    time_unit: str
    factors: list[Factor]
    responses: list[int]  # positions in `factors`
    terms: list[tuple[int, ...]]  # the intercept has no factors
    variables: dict[str, Any]  # the caller's functions and constants
    modules: dict[str, str]  # and modules, by name, so that a fit can be pickled
    columns: list[Column] | None = None  # None until the first frame is read
    periods: bool = False  # the groups are periods, and a lag reaches across them

    @classmethod
    def parse(
        cls,
        formula: str,
        table: Any,
        time_unit: str,
        reserved: Collection,
        scope: dict | None = None,
    ) -> "FormulaCoding":
        """`reserved` columns are keys and weights, which a dot does not stand for."""
        frame = _as_frame(table)
        index = frames.narwhals().maybe_get_index(frame)
        known = {*frame.columns, *(() if index is None else index.names)}
        available = tuple(c for c in frame.columns if isinstance(c, str) and c not in reserved)
        parsed = parse_formula(formula, available if "." in formula else ())
        distinct = list(dict.fromkeys([*parsed.responses, *itertools.chain(*parsed.terms)]))
        coding = cls(
            formula,
            time_unit,
            [Factor(text, is_column) for text, is_column in distinct],
            [distinct.index(factor) for factor in parsed.responses],
            [tuple(map(distinct.index, term)) for term in parsed.terms],
            {},
            {},
        )
        for factor in coding.factors:
            if not factor.is_column:
                tree = expressions.parse(factor.text, known.__contains__)
                factor.columns = [
                    name for n in ast.walk(tree) if (name := expressions.column_name(n))
                ]
                for name in sorted(expressions.free_names(tree)):
                    scope = caller_variables() if scope is None else scope
                    coding._capture(name, scope, frame)
        return coding

    def _capture(self, name: str, scope: dict, frame: Any) -> None:
        value: Any = scope.get(name)
        per_row = hasattr(value, "shape") and np.shape(value)[:1] == (len(frame),)
        if name not in scope or per_row:  # new data could not supply it
            frames.get_column(frame, name, "The formula")
        if isinstance(value, types.ModuleType):
            self.modules[name] = value.__name__
        else:
            self.variables[name] = value if callable(value) else copy.deepcopy(value)

    def columns_used(self, with_response: bool = True) -> list[str]:
        factors = [
            self.factors[k] for k in itertools.chain(*self.terms, self.responses * with_response)
        ]
        return list(
            dict.fromkeys(
                name for f in factors for name in ([f.text] if f.is_column else f.columns)
            )
        )

    def calls(self, *names: str) -> list[str]:
        """The factors that use one of these functions."""
        coded = [factor for factor in self.factors if not factor.is_column]
        return [
            f.text for f in coded if any(expressions.called(n) in names for n in ast.walk(f.tree()))
        ]

    def _lay_out(self) -> list[Column]:
        spanning = frozenset(
            k for term in self.terms for k in term if self.factors[k].spans_intercept
        )
        columns = []
        for term, products in enumerate(full_rank_structure(tuple(self.terms), spanning)):
            for product in filter(None, products):
                names = [self.factors[k].column_names(reduced) for k, reduced in product]
                check_memory(
                    8 * int(np.prod([float(len(n)) for n in names])) ** 2,
                    "A fit with this many terms",
                )
                # The first factor varies fastest.
                for choice in itertools.product(*[range(len(n)) for n in reversed(names)]):
                    chosen = list(zip(product, names, reversed(choice), strict=True))
                    name = ":".join(options[k] for _, options, k in chosen)
                    columns.append(
                        Column(name, term, [(f, loses, k) for (f, loses), _, k in chosen])
                    )
        return columns

    def _read_response(self, evaluated: dict[int, Evaluated], source: Source) -> None:
        blocks, names = [], []
        for k in self.responses:
            if evaluated[k].codes is not None:
                text = self.factors[k].text
                raise TypeError(
                    f"The response {text!r} holds text or categories. For a yes-or-no response, "
                    f"compare it with a value, as in I({text} == 'yes')."
                )
            blocks += evaluated[k].blocks
            names += self.factors[k].column_names(False)
        source.response = blocks[0] if len(blocks) == 1 else frames.stack_columns(blocks)
        source.response_name = names[0]
        source.responses = None if len(names) == 1 else np.array(names, object)

    def _evaluator(self, frame: Any, ordering: Callable) -> Evaluator:
        modules = {name: importlib.import_module(module) for name, module in self.modules.items()}
        return Evaluator(frame, self.time_unit, self.variables | modules, ordering)

    @property
    def needs_examples(self) -> bool:
        """Whether `outline` has yet to see the rows that `rows_of_levels` picks."""
        return bool(self.calls("lag")) or any(
            factor.levels is not None and not len(factor.levels) for factor in self.factors
        )

    def outline(self, table: Any) -> None:
        """Learn what all the parts of a table share, from examples of its rows."""
        self.read(table, None, True, lambda _, rows: (np.arange(rows), np.zeros(rows, int)))

    def rows_of_levels(self, runner: Runner, table: Any) -> np.ndarray:
        """A row for each level of each factor."""
        frame = _as_frame(table)
        evaluator = self._evaluator(
            frame, lambda: (np.arange(len(frame)), np.zeros(len(frame), int))
        )
        values = [factor.value(evaluator) for factor in self.factors]
        columns = [value.column for value in values if isinstance(value, expressions.Categories)]
        return np.concatenate(
            [np.arange(0), *(find_groups(runner, [column], sort=False).rows for column in columns)]
        )

    def read(self, X: Any, y: Any, with_response: bool, groups: Callable) -> Source:
        if y is not None:
            raise TypeError("This fit came from a formula; pass one frame, with no separate y.")
        frame, runner = _as_frame(X), Runner()
        resolve = column_resolver(frame)
        evaluator = self._evaluator(frame, functools.cache(lambda: groups(resolve, len(frame))))
        used = sorted({*itertools.chain(*self.terms), *(self.responses if with_response else ())})
        evaluated = {k: self.factors[k].evaluate(runner, evaluator) for k in used}
        if self.columns is None:
            self.columns = self._lay_out()
        made = sum(
            len(c.parts) > 1 or evaluated[c.parts[0][0]].codes is not None for c in self.columns
        )
        check_memory(8 * made * len(frame), f"The formula's {made:,} coded columns")
        blocks = [
            _product([self.factors[f].column(evaluated[f], r, k) for f, r, k in column.parts])
            for column in self.columns
        ]
        source = Source(
            [as_columns(block) for block in blocks] or [Block(np.empty((len(frame), 0)))],
            None,
            tuple(column.name for column in self.columns),
            self,
            library=frames.library_of(frame.to_native()),
            intercept=() in self.terms,
            resolve=resolve,
            indexed=[("the frame", X)],
        )
        unseen = [value.codes < 0 for value in evaluated.values() if value.codes is not None]
        source.unseen = functools.reduce(np.logical_or, unseen) if unseen else None
        if with_response:
            self._read_response(evaluated, source)
        return source

    def term_name(self, term: int) -> str:
        return ":".join(self.factors[k].text for k in self.terms[term])
