"""A formula and a frame, as columns. A plain numeric column is passed on without a copy."""

import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._engine.runner import Runner
from ..._extras import require
from ..containers import frames
from ..containers.cubes import CubeCoding
from ..containers.labels import Label
from ..containers.source import (
    DATES,
    INTERCEPT,
    PlainCoding,
    Second,
    Source,
    Varying,
    column_resolver,
)
from ..keys.groups import find_groups, take
from . import expressions
from .columns import Column, Equation, as_codes, column_blocks, column_noise, lay_out, offset_of
from .derivatives.products import OFFSETS, column_slopes
from .evaluation.evaluator import Evaluator
from .evaluation.frame_columns import FrameColumns
from .evaluation.lags import Lags
from .factors import Evaluated
from .instruments import refuse_hidden_endogenous
from .layout import Layout
from .partition import Partition
from .structure import Formula
from .text.limits import quoted
from .text.parsing import parse_second, parse_text


def as_frame(table: Any) -> Any:
    if frames.library_of(table) in ("dask", "pyspark"):
        raise TypeError(
            "This needs a frame in memory; collect the lazy one, or use a lazy fit of it."
        )
    if isinstance(table, dict):
        is_one_row = not any(map(np.ndim, table.values()))
        table = require("pandas", "frames").DataFrame(table, index=[0] if is_one_row else None)
    if frames.is_tabular(table) and frames.is_frame(frame := frames.wrap(table, "The frame")):
        return frame
    raise TypeError(
        f"A formula needs a pandas, Polars or PyArrow frame, and got {type(table).__name__}."
    )


def _date_kinds(table: FrameColumns, given: Any) -> dict[str, str | None]:
    """NumPy's dates, in a dict, do not say whether they had a zone."""
    kinds = table.date_kinds()
    if isinstance(given, dict):
        kinds |= {k: DATES for k in kinds if kinds[k] and isinstance(given[k], np.ndarray)}
    return kinds


def alone(frame: Any) -> Layout:
    """For rows that only show what the table holds."""
    source: Any = None
    return Layout(Runner(), source, len(frame), lambda *_: None, "outline", settles=False)


@dataclasses.dataclass
class FormulaCoding(Formula):
    """A formula, with what it has learned from its first frame."""

    periods: bool = False  # the groups are periods, and a lag reaches across them
    period_keys: Label | None = None  # theirs, if anything was learned in each
    grouped: bool = False  # something was learned in each group
    # For each fit, its row in what was so learned. None if that is the number of its group.
    owners: np.ndarray | None = None
    times: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # of each lag's `on`
    refuses_ties: bool = False  # format 1 let a lag take any of the rows that share a time
    settled: bool = False  # noise was removed from the fitted rows
    instrument_columns: list[Column] = dataclasses.field(default_factory=list)
    labelled: bool = False  # the response may be text or categories
    reader: CubeCoding | None = None  # if it was fitted to a Dataset

    @classmethod
    def parse(
        cls,
        formula: str,
        table: Any,
        time_unit: str,
        reserved: Collection,
        scope: dict | None = None,
        second: str | None = None,
    ) -> "FormulaCoding":
        """`reserved` columns are keys and weights, which a dot does not stand for."""
        frame: Any = None
        available: tuple = ()
        if "." in formula or not frames.is_tabular(table):
            frame = as_frame(table)
            available = tuple(c for c in frame.columns if isinstance(c, str) and c not in reserved)
        parsed = parse_text(formula, available)
        coding = cls.of_parsed(
            formula, time_unit, parsed, None if second is None else parse_second(second)
        )
        coding.refuses_ties = True
        for factor in coding.computed_factors():
            frame = as_frame(table) if frame is None else frame  # not before it is needed
            scope = coding.bind_names(factor, frame, scope)
        if coding.endogenous:
            refuse_hidden_endogenous(coding)
        return coding

    def _read_response(
        self, evaluated: dict[int, Evaluated], source: Source, table: FrameColumns
    ) -> None:
        blocks = []
        names = []
        for k in self.responses:
            if evaluated[k].codes is not None and self.labelled and len(self.responses) == 1:
                self.factors[k].refuse_contrasts()
                source.response = as_codes(evaluated[k])
                source.response_name = self.factors[k].text
                source.levels = self.factors[k].levels
                return
            if evaluated[k].codes is not None:
                text = self.factors[k].text
                self.factors[k].check_numerals(Runner(), table)
                if self.labelled:
                    raise TypeError(
                        f"The response {text!r} holds text or categories, and a formula takes only "
                        "one of those. Fit each in its own call, or pass their ranks as numbers."
                    )
                raise TypeError(
                    f"The response {text!r} holds text or categories. For a yes-or-no response, "
                    f"compare it with a value, as in I({text} == 'yes')."
                )
            blocks += evaluated[k].blocks
            names += self.factors[k].column_names(False)
        source.response = blocks[0] if len(blocks) == 1 else frames.stack_columns(blocks)
        source.response_name = names[0]
        source.responses = None if len(names) == 1 else np.array(names, object)

    def _read_second(
        self, equation: Equation, evaluated: dict, rows: int, with_response: bool
    ) -> Second:
        blocks = column_blocks(self.factors, equation.columns, evaluated, rows)
        second = Second(blocks, [column.name for column in equation.columns], () in equation.terms)
        if not with_response:
            return second
        own = evaluated[equation.response]
        levels = self.factors[equation.response].levels
        response = own.blocks[0] if levels is None else as_codes(own)
        return second._replace(response=response, levels=levels)

    @property
    def learned_groups(self) -> int:
        """How many groups something was learned in. All such tables have a row for each."""
        tables = [s["noise"] for f in self.factors for s in f.states if s["grouped"]]
        tables += [f.digest for f in self.factors if f.digest is not None]
        return len(tables[0])

    def _learning_groups(self, layout: Layout) -> Partition:
        """Those of the fitted rows; or for new rows, the same and one more for all the unseen."""
        if layout.find_owners is None:
            self.grouped = layout.keys is not None
            if self.periods and layout.keys is not None and layout.groups is not None:
                keys = take(layout.keys.columns[0], layout.groups.rows)
                self.period_keys = Label(layout.keys.names[0], "group", 0, keys)
            return layout.partition()
        if not self.grouped:
            return Partition.whole(layout.rows)
        count = self.learned_groups
        return Partition(np.where(layout.owners < 0, count, layout.owners), count + 1)

    def evaluators(self, table: FrameColumns, layout: Layout) -> list[Evaluator]:
        """One for each factor."""
        modules = {name: importlib.import_module(module) for name, module in self.modules.items()}
        scope = expressions.functions() | self.variables | modules
        lags = Lags(layout, self.periods, self.times, self.refuses_ties)
        groups = functools.cache(lambda: self._learning_groups(layout))
        return [
            Evaluator(
                table,
                layout,
                scope,
                lags,
                groups,
                f.states,
                f.orders,
                is_new=f.names is None,
                reads_order=f.reads_order,
            )
            for f in self.factors
        ]

    @property
    def needs_examples(self) -> bool:
        """Whether `outline` has yet to see the rows that `rows_of_levels` picks."""
        return bool(self.calls("lag")) or any(
            factor.levels is not None and not len(factor.levels) for factor in self.factors
        )

    def outline(self, table: Any) -> None:
        """Learn what all the parts of a table share, from examples of its rows."""
        self.read(table, None, True, lambda *_: alone(as_frame(table)))

    @np.errstate(all="ignore")
    def rows_of_levels(self, runner: Runner, table: Any) -> np.ndarray:
        """Rows with each level of each factor, and each time that a lag steps through."""
        frame = as_frame(table)
        layout = alone(frame)
        evaluators = self.evaluators(FrameColumns(frame, self.time_unit), layout)
        values = [factor.value(own) for factor, own in zip(self.factors, evaluators, strict=True)]
        columns = [value.column for value in values if isinstance(value, expressions.Categories)]
        rows = [find_groups(runner, [column], sort=False).rows for column in columns]
        # Twice, since a word in just one row, among numbers, would be taken for a stray cell.
        return np.concatenate([np.arange(0), *rows, *rows, *layout.examples])

    @np.errstate(all="ignore")
    def read(self, X: Any, y: Any, with_response: bool, groups: Callable) -> Source:
        if y is not None and self.responses:
            raise TypeError("This fit came from a formula; pass one frame, with no separate y.")
        if y is None and with_response and not self.responses:
            raise ValueError(
                f"The formula {quoted(self.formula)} has no response; write it as 'y ~ x', or pass "
                "the responses after the frame, as y=."
            )
        frame = as_frame(X)
        table = FrameColumns(frame, self.time_unit)
        source = Source([], None, (), self, resolve=column_resolver(frame), frame=frame)
        source.indexed = [("the frame", X)]
        layout = groups(copy.copy(source), len(frame))
        evaluated = self._evaluate(table, layout, with_response)
        if self.columns is None:
            self._lay_out_columns()
        self._read_design(evaluated, source)
        self._note_levels(evaluated, source)
        source.library = frames.library_of(frame.to_native())
        source.keys = vars(layout).get("keys")  # only if they have been read
        source.dates = _date_kinds(table, X)
        source.raw_columns = lambda: table.numbers(self.columns_used(with_response=False))
        source.slopes = functools.partial(self._slopes, frame, layout)
        if self.second:
            source.second = self._read_second(self.second, evaluated, len(frame), with_response)
        if with_response:
            self._read_for_fitting(evaluated, source, table, y)
        return source

    def _evaluate(
        self, table: FrameColumns, layout: Layout, with_response: bool
    ) -> dict[int, Evaluated]:
        """The factors that are needed, by their places."""
        evaluators = self.evaluators(table, layout)
        terms = self.terms + self.instruments + self._further_terms()
        in_products = {k for term in terms if len(term) > 1 for k in term}
        evaluated = {
            k: self.factors[k].evaluate(evaluators[k], k in in_products)
            for k in sorted(self._needed(with_response))
        }
        self.settled |= layout.has_settled
        return evaluated

    def _lay_out_columns(self) -> None:
        """Once the first frame has shown each factor's levels."""
        self.columns = lay_out(self.factors, self.terms)
        self.random = [t._replace(columns=lay_out(self.factors, t.terms)) for t in self.random]
        if self.second:
            self.second = self.second._replace(columns=lay_out(self.factors, self.second.terms))
        if self.instruments:
            exogenous = self.exogenous
            first_stage = lay_out(self.factors, self.terms[:exogenous] + self.instruments)
            self.instrument_columns = [c for c in first_stage if c.term >= exogenous]

    def _read_design(self, evaluated: dict[int, Evaluated], source: Source) -> None:
        """X, the offset and the random terms' columns."""
        assert self.columns is not None
        rows = len(source.frame)
        blocks = column_blocks(self.factors, self.columns, evaluated, rows)
        source.regressors = blocks or [Block(np.empty((rows, 0)))]
        source.names = tuple(column.name for column in self.columns)
        source.intercept = () in self.terms
        source.offset = offset_of([evaluated[k] for k in self.offsets])
        source.random = []
        for term in self.random:
            columns: dict[str, Block | None] = {INTERCEPT: None} if () in term.terms else {}
            slopes = column_blocks(self.factors, term.columns, evaluated, rows)
            columns.update(zip((column.name for column in term.columns), slopes, strict=True))
            keys = [(key, key) for key in term.keys]
            source.random.append(Varying(keys, columns, term.correlated))

    def _note_levels(self, evaluated: dict[int, Evaluated], source: Source) -> None:
        """Each row's levels, the rows with one that the fit lacks, and which levels have come."""
        source.codes = {k: value.codes for k, value in evaluated.items() if value.codes is not None}
        unseen = [codes < 0 for codes in source.codes.values()]
        source.unseen = functools.reduce(np.logical_or, unseen) if unseen else None
        source.seen = {
            k: np.isin(np.arange(len(levels)), np.asarray(value.codes))
            for k, value in evaluated.items()
            if self.factors[k].awaits_levels and (levels := self.factors[k].levels) is not None
        }

    def _read_for_fitting(
        self, evaluated: dict[int, Evaluated], source: Source, table: FrameColumns, y: Any
    ) -> None:
        """What a prediction does without: the response, the columns' rounding and instruments."""
        assert self.columns is not None
        if self.responses:
            self._read_response(evaluated, source, table)
        else:
            PlainCoding(self.time_unit).read_response(source.resolve(y, "y"), source)
        source.noise = column_noise(self.columns, self.responses, evaluated)
        if self.endogenous:
            rows = len(source.frame)
            source.instruments = column_blocks(
                self.factors, self.instrument_columns, evaluated, rows
            )
            source.endogenous = sum(column.term >= self.exogenous for column in self.columns)

    def all_columns(self) -> list[Column]:
        """Those that a prediction may read: X's, the random terms' and a second equation's."""
        further = [column for part in self._further_parts() for column in part.columns]
        return [*(self.columns or []), *further]

    @np.errstate(all="ignore")
    def _slopes(self, frame: Any, layout: Layout, variable: str) -> dict[Any, np.ndarray]:
        """As `Source.slopes`."""
        evaluators = self.evaluators(FrameColumns(frame, self.time_unit, variable), layout)
        moved = {k for k in self._needed(False) if variable in self.factors[k].columns_read()}
        products = [{k for k, _, _ in column.parts} for column in self.all_columns()]
        needed = moved.union(*(own for own in products if own & moved))
        evaluated = {k: self.factors[k].evaluate(evaluators[k], False) for k in needed}
        found = column_slopes(self.factors, self.all_columns(), evaluated, len(frame))
        offsets = [evaluated[k].slopes for k in self.offsets if k in moved]
        if changes := [own for own in offsets if own is not None]:
            found[OFFSETS] = functools.reduce(np.add, changes)
        return found

    def map_groups(self, change: Callable, others: list, owners: np.ndarray) -> "FormulaCoding":
        """With what was learned per group selected, or joined to what `others` have learned."""
        factors = [
            factor.map_groups(change, [other.factors[k] for other in others], self.grouped)
            for k, factor in enumerate(self.factors)
        ]
        return dataclasses.replace(self, factors=factors, owners=owners)

    def narrowed(self, seen: dict[int, np.ndarray]) -> "FormulaCoding":
        """Without the awaited levels that never came. Its columns are some of these."""
        factors = [f.narrowed(seen[k]) if k in seen else f for k, f in enumerate(self.factors)]
        coding = dataclasses.replace(self, factors=factors)
        coding.columns = lay_out(factors, self.terms)
        return coding


def slope_of_text(text: Any, frame: Any, time_unit: str, variable: str) -> np.ndarray | None:
    """The derivative of an argument that names a column, or is an expression of some."""
    if not isinstance(text, str) or text in frame.columns:
        is_variable = isinstance(text, str) and text == variable
        return FrameColumns(frame, time_unit, variable).slopes(variable) if is_variable else None
    coding = FormulaCoding.parse(f"~ 0 + I({text})", frame, time_unit, (), {})
    source = coding.read(frame, None, False, lambda *_: alone(frame))
    assert source.slopes is not None
    return source.slopes(variable).get(source.names[0])
