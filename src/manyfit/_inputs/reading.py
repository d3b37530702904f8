"""Chooses how the caller's X and y are read, and reads them."""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .._engine.data import FREQUENCY
from .._engine.runner import Runner
from .._options import Nearest
from .containers.cubes import CubeCoding
from .containers.frames import check_indexes, get_column, is_frame, is_tabular, library_of, wrap
from .containers.lazy_tables import as_lazy_table, collected
from .containers.source import SLOPE, Coding, PlainCoding, Source, is_expression
from .formula.coding import FormulaCoding, alone
from .formula.cubes import outline_of_cube, read_cube
from .formula.layout import Layout
from .formula.text.limits import quoted
from .formula.text.parts import OneSided, split_outside
from .formula.text.random import at_place
from .formula.transforms import learning_terms, terms_across_rows
from .keys.by import MOST_NAMES
from .options import Options
from .units import refuse_lags_across_units

FIELDS_WITH_ROWS = "ids", "ids2", "on", "within", "coords"  # of a covariance or a window
_COMPUTED = "weights", FREQUENCY, "offset", "lower", "upper", SLOPE  # these may be expressions


def named_columns(value: Any, columns: Collection = ()) -> list[str]:
    """Those that an argument may name, alone or inside an expression or an effect.

    The name of one of these `columns` is no expression.
    """
    listed = value[:MOST_NAMES] if isinstance(value, list | tuple) else [value]
    texts = [text for text in listed if isinstance(text, str)]
    texts += [name for own in listed if is_expression(own) for name in own.meta.root_names()]
    inner = (re.findall(r"`([^`]*)`|(\w+)", text) for text in texts if text not in columns)
    return [*texts, *(a or b for found in inner for a, b in found)]


def _column_names(table: Any) -> list:
    return own.columns if is_tabular(table) and is_frame(own := wrap(table, "X")) else []


def row_arguments(options: Options) -> list:
    """All that may hold a value for each row, or name a column, besides X and y."""
    given = [options.by, options.weights, options.freq_weights, options.absorb]
    given += [*options.own.values(), options.holdout and options.holdout.named]
    for holder in options.cov, options.window:
        given += [getattr(holder, field, None) for field in FIELDS_WITH_ROWS]
    return given


def is_in_time(options: Options) -> bool:
    """Whether there is a window that moves through time."""
    return options.window is not None and not isinstance(options.window, Nearest)


def _named_by(options: Options, first: Any, columns: Collection = ()) -> set:
    given = [first, *row_arguments(options)]
    return {name for value in given for name in named_columns(value, columns)}


def columns_wanted(coding: FormulaCoding, options: Options) -> set:
    """The names of all that a call may use."""
    return {*_named_by(options, coding.key_columns()), *coding.columns_used()}


def _plain_coding(X: Any, y: Any, options: Options) -> PlainCoding:
    """A frame that holds the response is the whole table, whose other columns are X."""
    coding = PlainCoding(options.time_unit, vector=options.spec.vector)
    if not isinstance(y, str) or y not in (columns := _column_names(X)):
        return coding
    named = _named_by(options, y, set(columns))
    return dataclasses.replace(coding, columns=tuple(c for c in columns if c not in named))


def require_columns(coding: FormulaCoding, empty: Any) -> None:
    """While the frame still has all its others, which the message may suggest."""
    for name in coding.columns_used():
        get_column(wrap(empty, "The frame"), name, "The formula")


def _with_expressions(resolve: Callable, frame: Any, time_unit: str) -> Callable:
    """`resolve`, for which text such as "1 / x" is computed from the frame.

    It may use only what a saved formula may, since a saved fit recalls it.
    """

    def compute(value: Any, name: str) -> Any:
        plain = not isinstance(value, str) or name not in _COMPUTED or value in frame.columns
        if plain or not re.search(r"[-+*/^(<>=`]", value):
            return resolve(value, name)
        if "^" in value:
            raise ValueError(f"{name} is {value!r}; write a power with **.")
        coding = FormulaCoding.parse(f"I({value}) ~ 1", frame, time_unit, (), {})
        if terms_across_rows(coding):
            raise ValueError(
                f"{name} is {value!r}, which may depend on other rows. Use arithmetic and NumPy's "
                "elementwise functions, or compute it as a column first."
            )
        return coding.read(frame, None, True, lambda *_: alone(frame)).response.values  # type: ignore[union-attr]

    return compute


def _reserved(frame: Any, options: Options) -> list[str]:
    """The columns that are keys or weights, which a formula's dot does not stand for."""
    used = [options.by, options.weights, options.freq_weights, options.absorb, options.on]
    used += [getattr(options.cov, field, None) for field in FIELDS_WITH_ROWS]
    used += options.given("row", "key", "level", "combination", "factors").values()
    used.append(options.holdout and options.holdout.named)
    columns = _column_names(frame)
    return [name for value in used for name in named_columns(value, columns)]


def _check_bars(coding: FormulaCoding, options: Options) -> None:
    """The estimator must take the random or absorbed effects that the formula has."""
    formula = coding.formula
    if coding.random and not options.spec.has_random_effects:
        clusters = "; for errors that allow for groups, pass cov=mf.Cluster('g')"
        raise ValueError(
            f"The formula {quoted(formula)} has random effects, which mf.{options.spec.name} does "
            "not take; mf.mixed has them for a linear, binomial or count model. For a fit in each "
            "group pass by='g'; for an intercept in each, add C(g)"
            f"{clusters if options.spec.takes('cov') else ''}."
        )
    if coding.effects and options.spec.has_random_effects:
        after_bar = "|".join(split_outside(formula, "|")[1:])
        bar = formula.rindex("|", 0, len(formula) - len(after_bar))
        raise at_place(formula, bar, "put a random term in brackets, as in (1 | g)")
    if coding.effects and not options.spec.absorbs:
        raise ValueError(
            f"The formula {quoted(formula)} has absorbed effects, which mf.{options.spec.name} "
            "does not take. For an intercept in each group add C(g); for a fit in each, by=."
        )
    if coding.effects and options.absorb is not None:
        raise ValueError("The formula has absorbed effects; do not pass absorb= as well.")


def parse_formula(formula: Any, frame: Any, options: Options) -> FormulaCoding:
    """`formula` is text, or a coding that several frames share."""
    if isinstance(formula, FormulaCoding):
        return formula
    if not options.intercept:
        raise ValueError("A formula decides on its own intercept; add '- 1' to it instead.")
    if (table := as_lazy_table(frame)) is not None:
        frame = table.empty()
    reserved = _reserved(frame, options) if "." in formula else []
    second = next((v for v in options.given("equation").values() if isinstance(v, str)), None)
    coding = FormulaCoding.parse(formula, frame, options.time_unit, reserved, second=second)
    coding.labelled = options.spec.labelled
    if table is not None:
        require_columns(coding, frame)
    _check_bars(coding, options)
    if coding.effects or options.absorb is not None:
        coding.absorb_constant()
    return coding


def by_periods(formula: Any, frame: Any, options: Options) -> Any:
    """What to read in place of X, if the groups in `by` are periods that a lag reaches across."""
    if not isinstance(formula, str):
        return formula
    return dataclasses.replace(parse_formula(formula, frame, options), periods=True)


def read_fitted(
    runner: Runner, coding: Coding, X: Any, y: Any, options: Options, chunk: bool
) -> Source:
    """The rows to fit. A `chunk` holds only some of each group's."""
    lags: list[np.ndarray] = []

    def layout(source: Source, rows: int) -> Layout:
        given = {"by": options.by, "on": options.on, "times": getattr(options.cov, "on", None)}
        given[FREQUENCY] = options.freq_weights
        if isinstance(options.freq_weights, str) and source.frame is not None:
            look_up = _with_expressions(source.resolve, source.frame, coding.time_unit)
            given[FREQUENCY] = look_up(options.freq_weights, FREQUENCY)
        kind: Any = "chunk" if chunk else "windows" if is_in_time(options) else "groups"
        found = Layout(
            runner, source, rows, lambda _, name: given[name], kind, lags_without_keys=lags
        )
        if options.holdout is not None:
            found.hidden = options.holdout.hidden_from_any()
        return found

    source = read_source(coding, X, y, True, layout)
    if lags:
        refuse_lags_across_units(runner, source, options, lags)
    if isinstance(coding, FormulaCoding) and options.window is not None:
        refuse_looking_ahead(coding, options)
    return source


def refuse_looking_ahead(coding: FormulaCoding, options: Options) -> None:
    whole = learning_terms(coding) + [f.text for f in coding.factors if f.digest is not None]
    if whole and not isinstance(options.window, Nearest):
        raise ValueError(
            f"{whole[0]} learns from the whole table, so in a window it would look ahead. Use a "
            "fixed transform, such as I(x - 10)."
        )


def is_formula(X: Any) -> bool:
    """Rather than the name of a cube's coordinate."""
    return isinstance(X, FormulaCoding) or (isinstance(X, str) and "~" in X)


def choose_coding(X: Any, y: Any, options: Options) -> tuple[Coding, Any, Any]:
    """The coding, and the X and y to give it."""
    if options.dim is not None and is_formula(X) and library_of(y) == "xarray":
        coding = parse_formula(X, outline_of_cube(y), options)
        reader = CubeCoding(options.time_unit, options.dim)
        return dataclasses.replace(copy.deepcopy(coding), reader=reader), y, None
    if options.dim is not None:
        return CubeCoding(options.time_unit, options.dim), X, y
    if type(X) is np.ndarray and type(y) is np.ndarray:
        return PlainCoding(options.time_unit, vector=options.spec.vector), X, y
    if not isinstance(X, OneSided) and "xarray" in (library_of(X), library_of(y)):
        raise ValueError("With xarray input, pass dim=, the dimension that holds the observations.")
    if not isinstance(X, OneSided | str | FormulaCoding):
        X = collected(X)
        return _plain_coding(X, y, options), X, collected(y)
    formula, frame, y = (X.formula, X.frame, y) if isinstance(X, OneSided) else (X, y, None)
    coding = parse_formula(formula, frame, options)
    frame = collected(frame, lambda _: {*columns_wanted(coding, options), *named_columns(y)})
    return coding, frame, collected(y)


def read_source(coding: Coding, X: Any, y: Any, with_response: bool, layout: Callable) -> Source:
    if isinstance(coding, FormulaCoding) and coding.reader and library_of(X) == "xarray":
        return read_cube(coding, X, with_response)
    source = coding.read(collected(X), y, with_response, layout)
    if source.frame is not None:
        source.resolve = _with_expressions(source.resolve, source.frame, coding.time_unit)
    if source.indexed:
        check_indexes(source.indexed)
    return source
