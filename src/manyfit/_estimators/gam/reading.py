"""Smooth terms as a formula or `smooth=` names them."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._checks import is_count
from ..._inputs.containers.source import Coding
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.text.limits import quoted
from ..._inputs.formula.text.parts import split_outside
from .layout import FEWEST_SPLINES, MOST_SPLINES, Smooth, is_period, is_size

_USUAL = 10  # splines
FIXED_SPLINES = (
    "a spline of fixed size in place of s(z), such as cr(z, df=5, constraints='center'), or "
    "fourier(z, period, 3) for a cycle"
)
_OPTIONS = "k", "period", "by"
# Quoted text, which is skipped; the opening of a smooth; or any other bracket.
_SMOOTH = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"|(?<![\w.])(s\s*\()|([()])")
# A name or a call, which needs no I() around it.
_WHOLE = re.compile(r"`[^`]*`|[\w.]+(\([^()]*(\([^()]*\)[^()]*)*\))?")
_PI = re.compile(r"((np|numpy|math)\.)?pi")


class Request(NamedTuple):
    """A smooth as it was asked for."""

    k: Any = None
    period: Any = None
    by: Any = None
    variable: str | None = None  # if its column has another name


def bare(name: Any) -> str:
    return re.sub(r"[\s`]", "", str(name))


def _read_period(text: str) -> float:
    """Numbers and pi, multiplied or divided."""
    period = 1.0
    for sign, word in re.findall(r"([*/])([^*/]*)", "*" + bare(text)):
        number = math.pi if _PI.fullmatch(word) else float(word)
        period = period * number if sign == "*" else period / number
    return period


def read_call(inside: str) -> Request:
    """From what the brackets of s() hold."""
    variable, *rest = split_outside(inside, ",")
    pairs = [[side.strip() for side in option.split("=", 1)] for option in rest]
    try:
        given = dict(pairs)
        if len(given) < len(pairs) or not given.keys() <= {*_OPTIONS}:
            raise ValueError
        k = int(given["k"]) if "k" in given else None
        period = _read_period(given["period"]) if "period" in given else None
        if "by" in given and not _WHOLE.fullmatch(given["by"]):
            raise ValueError
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"s() is given {', '.join(rest)!r}. It takes one variable, and is always a cubic "
            "P-spline. Its options are a whole number k, a period written as a number, and a "
            "factor, as in s(hour, k=20, period=24, by=site)."
        ) from None
    variable = variable if _WHOLE.fullmatch(variable) else f"I({variable})"
    return Request(k, period, given.get("by"), variable)


def _as_coded(formula: str, factor: str) -> str:
    """The factor as the formula has it, which may be within C()."""
    terms = split_outside(split_outside(formula, "~")[-1], "+")
    pieces = [
        piece
        for term in terms
        for part in split_outside(term, "*")
        for piece in split_outside(part, ":")
    ]
    coded = rf"C\({re.escape(bare(factor))}(,.*)?\)"
    return next((piece for piece in pieces if re.fullmatch(coded, bare(piece))), factor)


def _own_column(formula: str, request: Request, smooth: dict[str, Request]) -> str:
    """A cycle's variable may also be linear, or have a trend or another cycle. So each cycle gets a
    copy of it, within as many I() as it takes.
    """
    name = str(request.variable)
    while request.period is not None:
        name = f"I({name})"
        is_another = name in smooth and smooth[name].period != request.period
        if bare(name) not in bare(formula) and not is_another:
            break
    return name


def _refuse_bars(formula: str) -> None:
    """Here, where the message can still quote the formula as it was written."""
    terms = split_outside(split_outside(formula, "~")[-1], "+")
    in_brackets = [term[1:-1] for term in terms if term[:1] + term[-1:] == "()"]
    if any(len(split_outside(text, "|")) > 1 for text in [formula, *in_brackets]):
        raise ValueError(
            f"The formula {quoted(formula)} has random or absorbed effects, which mf.gam does not "
            "take. For an intercept in each group add C(g), and for a fit in each pass by='g'. "
            f"mf.mixed has random effects, with {FIXED_SPLINES}."
        )


def take_smooths(formula: str) -> tuple[str, dict[str, Any]]:
    """The formula with each s() as its variable and any factor, and the `smooth` of those."""
    _refuse_bars(formula)
    smooth: dict[str, Request] = {}
    parts = []
    depth = 0
    opened = None
    done = 0
    for mark in _SMOOTH.finditer(formula):
        opens_smooth, bracket = mark.groups()
        if opens_smooth and not depth:
            opened = mark
        if opens_smooth or bracket == "(":
            depth += 1
        elif bracket == ")":
            depth -= 1
        if opened is None or depth:
            continue
        request = read_call(formula[opened.end() : mark.start()])
        request = request._replace(
            k=_USUAL if request.k is None else request.k,
            by=request.by and _as_coded(formula, request.by),
        )
        before = formula[: opened.start()].rstrip()[-1:]
        after = formula[mark.end() :].lstrip()[:1]
        if before not in "~+" or after not in "+-":
            raise ValueError(
                f"In {quoted(formula)}, a smooth must be added by itself, as s(z) or s(z, k=20). "
                "For a curve in each level of a factor, write s(z, by=f)."
            )
        name = _own_column(formula, request, smooth)
        if smooth.setdefault(name, request) != request:
            raise ValueError(
                f"In {quoted(formula)}, {request.variable} has two smooths; keep one. To test "
                "whether the levels' curves differ, pass mf.compare a fit with by= and one without."
            )
        parts += [formula[done : opened.start()], f"{request.by} + {name}" if request.by else name]
        opened = None
        done = mark.end()
    return "".join([*parts, formula[done:]]), {"smooth": smooth} if smooth else {}


def _place(key: Any, names: tuple[str, ...]) -> int | None:
    spelt = list(map(bare, names))
    if bare(key) in spelt:
        return spelt.index(bare(key))
    return int(key) if is_count(key, 0) and key < len(names) else None


def _levels_of_factor(coding: FormulaCoding, text: str) -> dict[str, Any] | None:
    """The fields of `Smooth` that `by` fills, if it is one of the formula's factors."""
    for k, factor in enumerate(coding.factors):
        if factor.levels is None or bare(factor.text) != bare(text):
            continue
        if not len(factor.levels):  # there are no rows
            return {"levels": ()}
        full, reduced = factor.contrasts
        owners = [[owner for owner, _, _ in column.parts] for column in coding.columns or []]
        by = [j for j, own in enumerate(owners) if own == [k]]
        if len(by) != len(full.names) - 1:
            raise ValueError(f"A smooth by {text} needs a term for each of its levels but one.")
        coded = np.column_stack([np.ones(len(full.names)), reduced.matrix])
        return {"levels": full.names, "by": by, "decoding": np.linalg.inv(coded).T.tolist()}
    return None


def _levels_of_columns(by: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The same for columns of 0 and 1. The first level is that of the rows with no 1."""
    places = [_place(key, names) for key in np.array(by, object, ndmin=1).tolist()]
    columns = [place for place in dict.fromkeys(places) if place is not None]
    if not 0 < len(columns) == len(places):
        raise ValueError(
            f"A smooth's by is {by!r}. Pass a formula's factor, or columns of 0 and 1 from "
            f"{', '.join(names[:20])}."
        )
    levels = ["others", *(names[k] for k in columns)]
    if len(columns) == 1:
        levels = [f"{levels[1]}[0]", f"{levels[1]}[1]"]
    decoding = np.eye(len(levels))
    decoding[0, 1:] = -1
    return {"levels": levels, "by": columns, "decoding": decoding.tolist()}


def _as_request(key: Any, value: Any) -> Request:
    if isinstance(value, Request):
        return value
    if not isinstance(value, Mapping):
        return Request(value)
    if not value.keys() <= {*_OPTIONS}:
        raise ValueError(f"The smooth {key!r} is given {value!r}; it takes {', '.join(_OPTIONS)}.")
    return Request(**{"k": _USUAL, **value})


def _read_smooth(key: Any, request: Request, names: tuple[str, ...], coding: Coding) -> Smooth:
    label = request.variable or key
    if (column := _place(key, names)) is None:
        raise ValueError(
            f"The smooth {label!r} is not one of the numeric columns, {', '.join(names[:20])}."
        )
    if not is_size(request.k):
        raise ValueError(
            f"The smooth {label!r} has k={request.k!r}; pass from {FEWEST_SPLINES} to "
            f"{MOST_SPLINES}."
        )
    smooth = Smooth(column, int(request.k), names[column])
    if request.period is not None:
        if not is_period(request.period):
            raise ValueError(
                f"The smooth {label!r} has period={request.period!r}; pass a positive number."
            )
        variable = (request.variable or names[column]).strip("`")
        smooth = smooth._replace(variable=variable, period=float(request.period))
    if request.by is None:
        return smooth
    fields = _levels_of_factor(coding, request.by) if isinstance(coding, FormulaCoding) else None
    fields = fields or _levels_of_columns(request.by, names)
    return smooth._replace(factor=str(request.by), **fields)


def read_smooths(smooth: Any, names: tuple[str, ...], coding: Coding) -> list[Smooth]:
    if not isinstance(smooth, Mapping):
        smooth = dict.fromkeys(np.array(smooth, object, ndmin=1).tolist(), _USUAL)
    found: dict[int, Smooth] = {}
    for key, value in smooth.items():
        own = _read_smooth(key, _as_request(key, value), names, coding)
        if found.setdefault(own.column, own) != own:
            raise ValueError(
                f"smooth gives {names[own.column]} two values of k, period or by; keep one."
            )
    for own in found.values():
        if found.keys() & {*own.by}:
            raise ValueError(f"{own.factor} is a smooth's by, so it cannot have a smooth itself.")
    return list(found.values())
