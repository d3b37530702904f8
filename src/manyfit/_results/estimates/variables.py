"""The variables behind a fit's columns, and what becomes of the rows when some of them change."""

import ast
import collections
import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self, cast

import numpy as np

from ..._engine.data import FREQUENCY, Block
from ..._inputs.containers import frames
from ..._inputs.containers.lazy_tables import collected
from ..._inputs.containers.shapes import fit_rows, read_rows
from ..._inputs.containers.source import read_block
from ..._inputs.formula.coding import FormulaCoding, as_frame, slope_of_text
from ..._inputs.formula.cubes import with_variables
from ..._inputs.formula.derivatives.products import OFFSETS
from ..._inputs.formula.expressions import called, column_name, is_text
from ..._inputs.formula.factors import Factor, find_levels
from ..._inputs.further import single_columns
from ..._inputs.reading import named_columns
from ..._warnings import quietly
from ..rows.effects import effect_slopes
from ..rows.indices import OFFSET, Direction
from ..rows.matching import read_new_rows
from ..rows.new_rows import NewRows
from ..rows.prediction import predictor_of
from ..statistics import Statistics

_JUMPS = "C floor ceil trunc rint round sign digitize isin heaviside astype".split()
_SAMPLE = 64  # so many values usually show that a variable is not only 0 and 1


def _values_read(node: ast.AST) -> Iterator[str]:
    """The columns in an expression, but for those that only say whose rows a lag takes."""
    if (name := column_name(node)) is not None:
        yield name
    is_lag = isinstance(node, ast.Call) and called(node) == "lag"
    for child in node.args[:1] if is_lag else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
        yield from _values_read(child)


def _variables_of(factor: Factor) -> list[str]:
    return [factor.text] if factor.is_column else list(_values_read(factor.tree()))


def _is_bare(factor: Factor) -> bool:
    """A column, or C of one."""
    tree = factor.tree()
    return tree is None or bool(column_name(tree.args[0] if isinstance(tree, ast.Call) else tree))


def _may_jump(factor: Factor, name: str) -> bool:
    return not factor.is_column and any(
        isinstance(getattr(node, "op", node), ast.Compare | ast.FloorDiv | ast.Mod)
        or called(node) in _JUMPS
        for node in ast.walk(factor.tree())
        if name in _values_read(node)
    )


def _is_zero_or_one(values: np.ndarray) -> np.ndarray:
    return (values == 0) | (values == 1) | np.isnan(values)


def as_series(frame: Any, name: str, values: list) -> Any:
    """For a column of this frame, in which text may stand for dates."""
    cells: Any = values
    is_dates = name in frame.columns and frame[name].dtype.is_temporal()
    if isinstance(values[0], np.datetime64) or (is_dates and isinstance(values[0], str)):
        cells = np.array(values, "datetime64[us]")
    return frames.narwhals().new_series(name, cells, backend=frame.implementation)


@dataclasses.dataclass
class Variables:
    """Of a fit without a formula, they are X's columns."""

    statistics: Statistics
    data: Any
    keywords: dict[str, Any]  # of `predict`
    positions: np.ndarray | None = None  # the rows' fits, once they are known
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # one value for all rows
    origin: Any = None  # the `Variables` that these are a change of, if it has read its rows

    def _changed_data(self) -> Any:
        return self.data

    def _read(self) -> NewRows:
        with quietly() if self.origin else contextlib.nullcontext():
            return read_new_rows(
                self.statistics, self._changed_data(), positions=self.positions, **self.keywords
            )

    @functools.cached_property
    def rows(self) -> NewRows:
        rows = self._given_rows
        if not self.settings:
            return rows
        assert rows.source is not None
        columns = single_columns(rows.data.regressors)
        for name, value in self.settings.items():
            number = read_block(value, f"at[{name!r}]", rows.source.coding.time_unit).floats()
            columns[rows.source.names.index(name)] = rows.data.constant(float(number))
        return dataclasses.replace(rows, data=rows.data.replace(regressors=columns))

    def with_values(self, settings: Mapping[str, Any]) -> Self:
        """The same rows, with each of these variables set to one value."""
        if not settings:
            return self
        changed = dataclasses.replace(self, settings={**self.settings, **settings})
        if "rows" in vars(self):
            changed.positions, changed.origin = self.rows.positions, self
        return changed

    @functools.cached_property
    def _given_rows(self) -> NewRows:
        return self._read()

    def settable(self) -> list[str]:
        source = self._given_rows.source
        assert source is not None
        shared = source.second.names if source.second else ()
        return [name for name in source.names if name not in shared]

    def has(self, name: str) -> bool:
        """Whether the data hold this variable."""
        return True

    def names(self, columns: set) -> list[str]:
        """Those on which one of these columns depends."""
        assert self.rows.source is not None
        second = self.rows.source.second
        names = [*self.rows.source.names, *(second.names if second else ())]
        return [name for name in dict.fromkeys(names) if name in columns]

    def key_column(self, name: str, argument: str) -> Any:
        """A variable of the data as given, with a value for each row."""
        if frames.is_tabular(self.data) and frames.is_frame(frame := frames.wrap(self.data, "X")):
            return frames.get_column(frame, name, argument)
        if frames.library_of(self.data) != "xarray":
            raise TypeError(f"{argument} takes the name of a frame's column, or a list of them.")
        dataset = with_variables(self.data)
        dim = getattr(self.statistics.description.cube, "dim", None)
        if name not in {*dataset.variables, *dataset.sizes} or dataset[name].dims != (dim,):
            raise ValueError(
                f"{argument} names {name!r}, which is no variable along {dim!r} alone."
            )
        return dataset[name].values

    def numbers(self, name: str) -> np.ndarray:
        """A variable as given, as an array that broadcasts to (*batch, rows, *responses)."""
        return self._given_rows.as_given(self._given_columns[name])

    @functools.cached_property
    def _given_columns(self) -> dict[str, Block]:
        rows = self._given_rows
        assert rows.source is not None
        return dict(zip(rows.source.names, single_columns(rows.data.regressors), strict=True))

    def holds_dates(self, name: str) -> bool:
        return False

    def is_missing(self, name: str) -> np.ndarray:
        return np.isnan(self.numbers(name))

    def levels(self, name: str) -> list | None:
        """Those that the fit saw. None for a number."""
        return None

    def _is_transformed(self, name: str) -> bool:
        return self.statistics.description.spec.vector

    def is_switch(self, name: str) -> bool:
        """Whether a number has only the values 0 and 1.

        One of those alone may be a point on a curve, as it is in a single row or in a transform.
        """
        if name not in self.settable() or not self.has(name):
            return False
        values = self.numbers(name)
        if not _is_zero_or_one(values.flat[:_SAMPLE]).all() or not _is_zero_or_one(values).all():
            return False
        has_both = (values == 0).any() and (values == 1).any()
        return bool(has_both or (values.size > 1 and not self._is_transformed(name)))

    @functools.cached_property
    def _variables_by_term(self) -> dict[int | None, set[str]]:
        """Those that each term's summands read. Under None are those of summands with no term."""
        if self.origin is not None:
            return self.origin._variables_by_term
        columns = collections.defaultdict(set)
        for index in predictor_of(self.rows).indices():
            for part in index:
                columns[part.term].add(part.column)
        return {term: {*self.names(own)} for term, own in columns.items()}

    def terms_of(self, name: str) -> list[int] | None:
        """Those through which it acts. None if it also does otherwise, as by a random slope."""
        terms = [term for term, read in self._variables_by_term.items() if name in read]
        if None in terms or self.moves_offset(name) or self.picks_effects(name):
            return None
        return cast(list[int], terms)

    def picks_effects(self, name: str) -> bool:
        """Whether a row's absorbed or random effect depends on its level of this variable."""
        effects = self.statistics.description.effects if self.keywords.get("effects", True) else ()
        return any(key.name == name for effect in effects for key in effect.keys)

    def is_additive(self, name: str, fixed: Collection[str]) -> bool:
        """Whether changing it shifts an index by one contrast of the terms, in all rows that share
        the `fixed` variables. The indices say so, since a model may have more than X's columns.
        """
        if (terms := self.terms_of(name)) is None:
            return False
        return all(self._variables_by_term[term] <= {name, *fixed} for term in terms)

    def moves_offset(self, name: str) -> bool:
        return False

    def direction(self, name: str) -> Direction:
        return {name: 1.0}


@dataclasses.dataclass
class FormulaVariables(Variables):
    """The frame's columns that the formula reads."""

    @property
    def coding(self) -> FormulaCoding:
        assert isinstance(self.statistics.description.coding, FormulaCoding)
        return self.statistics.description.coding

    @property
    def _offset(self) -> Any:
        """The argument, which may name a variable."""
        return self.keywords.get("offset", self.statistics.description.used.get("offset"))

    @functools.cached_property
    def rows(self) -> NewRows:
        if self.origin is None:
            return self._read()
        before = self.origin.settings
        moved = {k for k, value in self.settings.items() if k not in before or before[k] != value}
        if not moved:
            return self.origin.rows
        return self._with_constants(moved) if self._makes_constants(moved) else self._read()

    def _makes_constants(self, moved: set[str]) -> bool:
        """Whether each of X's columns that these variables change is then the same in all rows."""
        coding = self.coding
        is_plain = not (coding.grouped or coding.random or coding.second or coding.reader)
        is_plain &= self.statistics.description.used.keys() <= {"by", "weights"}
        is_plain &= not self.keywords and self.origin.rows.data.rows > 0
        if not is_plain or coding.calls("lag") or any(map(self.moves_offset, moved)):
            return False
        read = [{*self.names({column.name})} for column in coding.all_columns()]
        return all(own <= self.settings.keys() for own in read if own & moved)

    def _with_constants(self, moved: set[str]) -> NewRows:
        """One row shows those columns' values, and the others stay as they were."""
        rows = self.origin.rows
        positions = None if rows.positions is None else rows.positions[:1]
        first = as_frame(self.data).head(1).to_native()
        one = dataclasses.replace(self, data=first, positions=positions)._read()
        columns = single_columns(rows.data.regressors)
        factors = {k for k, own in enumerate(self.coding.factors) if moved & {*_variables_of(own)}}
        reached = {c.name for c in self.coding.all_columns() if factors & {p[0] for p in c.parts}}
        for k, value in enumerate(single_columns(one.data.regressors)):
            if rows.source.names[k] in reached:
                columns[k] = rows.data.constant(value.floats().item())
        return dataclasses.replace(rows, data=rows.data.replace(regressors=columns))

    def _changed_data(self) -> Any:
        if not self.settings:
            return self.data
        frame = as_frame(self.data)
        everywhere = np.zeros(len(frame), int)
        for name, value in self.settings.items():
            frame = frame.with_columns(as_series(frame, name, [value])[everywhere])
        return frame.to_native()

    def _factors(self, columns: set | None = None) -> list[Factor]:
        chosen = [c for c in self.coding.all_columns() if columns is None or c.name in columns]
        places = dict.fromkeys(k for column in chosen for k, _, _ in column.parts)
        return [self.coding.factors[k] for k in places]

    def _in_offsets(self) -> list[str]:
        """The variables of the formula's offsets, and of an argument that is a name or text."""
        names = [own for k in self.coding.offsets for own in _variables_of(self.coding.factors[k])]
        if isinstance(self._offset, str):
            names += list(filter(self.has, sorted(named_columns(self._offset)))) or [self._offset]
        return names

    def moves_offset(self, name: str) -> bool:
        return name in self._in_offsets()

    def settable(self) -> list[str]:
        names = [name for factor in self._factors() for name in _variables_of(factor)]
        names += self._in_offsets()
        keys = self.statistics.description.used.get("by") or ()
        return [name for name in dict.fromkeys(names) if name not in keys]

    def has(self, name: str) -> bool:
        return name in as_frame(self.data).columns

    def names(self, columns: set) -> list[str]:
        return list(dict.fromkeys(n for own in self._factors(columns) for n in _variables_of(own)))

    def key_column(self, name: str, argument: str) -> Any:
        return frames.get_column(as_frame(self.data), name, argument)

    def series(self, name: str) -> Any:
        return self.key_column(name, "The formula")

    def _floats(self, series: Any) -> np.ndarray:
        return frames.series_block(series, str(series.name), self.coding.time_unit).floats()

    def numbers(self, name: str) -> np.ndarray:
        return self._floats(self.series(name))

    def is_missing(self, name: str) -> np.ndarray:
        trailing = [1] * len(self.rows.shapes.responses)
        return self.series(name).is_null().to_numpy().reshape(-1, *trailing)

    def holds_dates(self, name: str) -> bool:
        return self.series(name).dtype.is_temporal()

    def equals(self, name: str, level: Any) -> np.ndarray:
        return (self.series(name) == level).fill_null(False).to_numpy().astype(bool)

    def row_counts(self, weights: Any) -> np.ndarray:
        """For the mean of a number, as (rows,): these weights, or else any frequencies."""
        rows = self.rows
        assert rows.source is not None
        if weights is None:
            weights = self.statistics.description.memory.get(FREQUENCY) or 1
        counts = read_rows(rows.source, weights, "weights", rows.shapes).floats()
        if counts.size != rows.shapes.rows or (counts < 0).any():
            raise ValueError("With balanced=True, weights= is one number, 0 or more, for each row.")
        return counts.ravel()

    def levels(self, name: str) -> list | None:
        factors = [factor for factor in self._factors() if name in _variables_of(factor)]
        coded = [own.levels for own in factors if own.levels is not None and _is_bare(own)]
        if not self.has(name):
            return coded[0].tolist() if coded else None
        column = self.series(name)
        if column.dtype == frames.narwhals().Boolean:
            return [False, True]
        if coded and not column.dtype.is_temporal():
            return coded[0].tolist()
        if not coded and not is_text(column):
            return None
        levels, groups = find_levels(self.statistics.runner(), column)
        return column[groups.rows[: len(levels)]].to_list()

    def _is_transformed(self, name: str) -> bool:
        transforms = [own for own in self._factors() if not own.is_column]
        return super()._is_transformed(name) or any(name in _variables_of(f) for f in transforms)

    def is_additive(self, name: str, fixed: Collection[str]) -> bool:
        return not self.coding.calls("lag") and super().is_additive(name, fixed)

    def _slope_of_argument(self, text: Any, name: str) -> Any:
        assert self.rows.source is not None
        return slope_of_text(text, self.rows.source.frame, self.coding.time_unit, name)

    def direction(self, name: str) -> Direction:
        if jumpy := [own.text for own in self._factors() if _may_jump(own, name)]:
            raise ValueError(
                f"{name} has no slope, since {jumpy[0]} may jump. Compute that as a column, or "
                f"leave {name} out of variables=."
            )
        rows = self.rows

        def at_rows(slope: Any) -> Any:
            if slope is None or not np.ndim(slope):
                return slope
            if slope.strides == (0,) and len(slope):  # one number
                return slope[0]
            return rows.as_given(fit_rows(Block(slope), name, rows.shapes))

        def of_text(text: Any) -> Any:
            return at_rows(self._slope_of_argument(text, name))

        source = self._read().source if self.settings and self.origin else rows.source
        assert source is not None and source.slopes is not None
        found = {key: at_rows(own) for key, own in source.slopes(name).items()}
        if name not in found:  # an argument such as slopes= may name it
            found[name] = of_text(name)
        offsets = [found.pop(OFFSETS, None), of_text(self._offset), *effect_slopes(rows, of_text)]
        if offsets := [own for own in offsets if own is not None]:
            found[OFFSET] = functools.reduce(np.add, offsets)
        return found


@dataclasses.dataclass
class CubeVariables(FormulaVariables):
    """The variables of a Dataset that the formula reads."""

    @property
    def dim(self) -> Any:
        assert self.coding.reader is not None
        return self.coding.reader.dim

    def _changed_data(self) -> Any:
        size = self.data.sizes[self.dim]
        return self.data.assign({k: (self.dim, np.full(size, v)) for k, v in self.settings.items()})

    def has(self, name: str) -> bool:
        return name in {*self.data.variables, *self.data.sizes}

    def key_column(self, name: str, argument: str) -> Any:
        return Variables.key_column(self, name, argument)

    def series(self, name: str) -> Any:
        """Of all its cells."""
        return as_frame({name: self.data[name].values.ravel()})[name]

    def is_missing(self, name: str) -> np.ndarray:
        rows = self.rows
        assert rows.source is not None
        gaps = rows.source.resolve(self.data[name].isnull(), name)
        return rows.as_given(fit_rows(Block(gaps), name, rows.shapes)) > 0

    def _slope_of_argument(self, text: Any, name: str) -> Any:
        return 1.0 if isinstance(text, str) and text == name else None


def variables_of(statistics: Statistics, data: Any, keywords: dict[str, Any]) -> Variables:
    data = collected(data)
    coding = statistics.description.coding
    if not isinstance(coding, FormulaCoding):
        return Variables(statistics, data, keywords)
    if frames.library_of(data) == "xarray":
        return CubeVariables(statistics, with_variables(data), keywords)
    return FormulaVariables(statistics, data, keywords)
