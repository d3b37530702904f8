"""`test` and `anova` of an additive model: smooths are tested here, and the rest as in any fit."""

import dataclasses
import re
from typing import Any

import numpy as np

from ..._inputs.formula.text.parts import split_outside
from ..._inputs.spelling import find_name
from ..._results.inference import anova as plain_anova
from ..._results.inference.anova import Anova
from ..._results.inference.hypotheses import Test, as_test, shaped
from ..._results.inference.restrictions import term_columns
from .curve_tests import Hypothesis
from .layout import Layout, Smooth
from .nulls import Null
from .reading import Request, bare, read_call
from .results import AdditiveStatistics

_CALL = re.compile(r"s\s*\((.*)\)", re.DOTALL)
_IS_ZERO = re.compile(r"\s*==?\s*0$")


def _suits(request: Request, smooth: Smooth) -> bool:
    """Options may be left out, and so may a factor's C()."""
    factor = rf"(C\()?{re.escape(bare(request.by))}([,)].*)?"
    return (
        bare(smooth.variable) == bare(request.variable)
        and request.k in (None, smooth.size)
        and request.period in (None, smooth.period)
        and (request.by is None or re.fullmatch(factor, bare(smooth.factor)) is not None)
    )


def _named_null(layout: Layout, text: str) -> Null | None:
    """Of one level's curve, or of a whole smooth, which may be written with its options."""
    if (place := find_name(text, [curve.name for curve in layout.curves])) is not None:
        return Null.without(layout.curves[place])
    for smooth in layout.smooths:
        if bare(text) == bare(f"{layout.name(smooth)}:{smooth.factor}"):
            return Null(smooth, "nothing")
    if not (call := _CALL.fullmatch(text)):
        return None
    request = read_call(call[1])
    found = [smooth for smooth in layout.smooths if _suits(request, smooth)]
    if len(found) > 1:
        found = [smooth for smooth in found if smooth.period == request.period]
    if len(found) != 1:
        names = ", ".join(map(layout.name, layout.smooths)) or "none"
        raise ValueError(f"{text!r} is not one of the fit's smooths, which are {names}.")
    return Null(found[0], "nothing")


def read_hypothesis(statistics: AdditiveStatistics, R: Any) -> Hypothesis | None:
    """If it names smooths. A list may name whole linear terms too."""
    layout = statistics.layout
    texts = R if isinstance(R, list | tuple) else [R]
    if not all(isinstance(text, str) for text in texts):
        return None
    columns = term_columns(statistics.description)
    nulls: list[Null] = []
    linear: list[int] = []
    unknown = []
    for text in (_IS_ZERO.sub("", part) for own in texts for part in split_outside(own, ",")):
        if (place := find_name(text, list(columns))) is not None:
            linear += list(columns.values())[place]
        elif (null := _named_null(layout, text)) is None:
            unknown.append(text)
        elif null not in nulls:
            nulls.append(null)
    if not nulls:
        for smooth in layout.smooths:
            if bare(smooth.variable) in map(bare, unknown):
                raise ValueError(
                    f"{smooth.variable} is smooth; test it as {layout.name(smooth)!r}."
                )
        return None
    if unknown or (layout.owners[linear] >= 0).any():
        raise ValueError("A smooth is tested with other smooths and whole linear terms only.")
    wholes = [null for null in nulls if null.level is None]
    levels = [null for null in nulls if null._replace(level=None) not in wholes]
    return Hypothesis(wholes + levels, sorted(set(linear)))


def test_smooths(statistics: AdditiveStatistics, hypothesis: Hypothesis) -> Test:
    gain, stat, tested, df, pvalue = statistics.test_curves(hypothesis)
    return as_test(statistics, gain, np.full_like(gain, np.nan), stat, pvalue, tested, df)


def anova(statistics: AdditiveStatistics, kind: int) -> Anova:
    """The linear terms, and then each curve."""
    layout = statistics.layout
    has_others = len(set(layout.owners[1:])) > 1
    if kind == 1 and layout.curves and has_others:
        raise ValueError(
            "A smooth's shape depends on the other terms, so there is no sequential anova. Use "
            "type=2, or pass mf.compare the smaller fits."
        )
    table = plain_anova.anova(statistics, kind)
    if not layout.curves:
        return table
    columns = term_columns(statistics.description).values()
    linear = [k for k, own in enumerate(columns) if layout.owners[own[0]] < 0]
    gain, stat, tested, df, pvalue = statistics.tests_of_curves
    if statistics.description.lacks("rss"):
        gain = np.full_like(gain, np.nan)
    added = {"sum_sq": gain, "stat": stat, "df": tested, "df_terms": df, "pvalue": pvalue}
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(table, name)[..., linear], shaped(statistics, own)], axis=-1)
        for name, own in added.items()
    }
    terms = *(table.terms[k] for k in linear), *(curve.name for curve in layout.curves)
    return dataclasses.replace(table, terms=terms, _df_differ=True, **joined)
