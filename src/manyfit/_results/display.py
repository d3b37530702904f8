"""A fit as text and as HTML."""

import html
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._status import status_name
from . import tables
from .description import Description, key_text, labels_of, name_fit
from .statistics import Statistics
from .tables import least_of_each

_Cells = list[list[str]]  # the first is the header
_QUANTILES = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1}
_VALUES = "coef", "lower", "upper"  # the columns that hold values of a term
_FEW = 10  # this many fits are shown one by one
_MOST_ROWS = 24  # of an estimate that is shown whole; a longer one shows half as many
_NAMED_TERMS = 8  # in a fit's repr


class _Text(str):
    """Text that a prompt or a notebook shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, np.datetime64):
        return key_text(value)
    return f"{value:,}" if isinstance(value, int | np.integer) else f"{value:.6g}"


def _status_counts(status: np.ndarray) -> str:
    counts = np.bincount(status)
    return ", ".join(
        f"{counts[code]:,} {status_name(code)}" for code in np.flatnonzero(counts).tolist()
    )


def _title(statistics: Statistics) -> str:
    description = statistics.description
    texts = {name: value for name, value in description.settings.items() if isinstance(value, str)}
    if getattr(description.coding, "effects", None):
        del texts["absorbing"]  # the formula says so
    settings = [f"{name} {value}" for name, value in texts.items()]
    if description.cov != "classical":
        settings.append(f"{description.cov} errors")
    if description.tests != "calibrated":
        settings.append(f"{description.tests} tests")
    formula = getattr(description.coding, "formula", None)
    title = description.spec.title + (f": {formula}" if formula else "")
    return title + (f" ({', '.join(settings)})" if settings else "")


def _has_own_df(statistics: Statistics) -> bool:
    """Whether the t tests share degrees of freedom that are not the residuals'."""
    if statistics.tables.outputs.keys() & {"df_test", "df_terms"} != {"df_test"}:
        return False
    return (np.isfinite(statistics.df_test) & (statistics.df_test != statistics.df_resid)).any()


def _has_normal_tests(statistics: Statistics) -> bool:
    return (statistics.df_test == np.inf).all() and not np.isfinite(statistics.df_terms).any()


def _term_rows(statistics: Statistics, shown: np.ndarray) -> _Cells:
    """For each fit in turn."""
    columns = tables.estimate_columns(statistics, 0.95)
    terms = statistics.description.terms
    estimable = columns.pop("estimable") | statistics.failed[:, None]
    if "df_terms" in statistics.tables.outputs and np.isfinite(statistics.df_terms).any():
        columns["df"] = statistics.df_terms
    letter = "z" if _has_normal_tests(statistics) else "t"
    heads = {
        "stderr": "std err",
        "tstat": letter,
        "pvalue": f"P>|{letter}|",
        "lower": "[0.025",
        "upper": "0.975]",
    }
    rows = [["term", *(heads.get(name, name) for name in columns), ""]]
    for fit, k in itertools.product(range(len(estimable)), shown):
        mark = "" if estimable[fit, k] else "not estimable"
        cells = [
            _number(statistics.as_shown(k, own[fit, k]) if name in _VALUES else own[fit, k])
            for name, own in columns.items()
        ]
        rows.append([terms[k], *cells, mark])
    return [row[:-1] for row in rows] if estimable.all() else rows


def _own_tables(statistics: Statistics) -> list[_Cells]:
    return [
        [[cell if isinstance(cell, str) else _number(cell) for cell in row] for row in rows]
        for rows in statistics.own_tables()
    ]


def _one_fit(statistics: Statistics, shown: np.ndarray) -> list[_Cells]:
    """The terms, the estimator's own tables, and the per-fit statistics in three columns."""
    columns = tables.fit_columns(statistics)
    if _has_own_df(statistics):
        columns["df_test"] = statistics.df_test
    pairs = [[name, _number(values[0])] for name, values in columns.items()]
    while len(pairs) % 3:
        pairs.append(["", ""])
    height = len(pairs) // 3
    no_header = [""] * 6
    per_fit = [[cell for pair in pairs[k::height] for cell in pair] for k in range(height)]
    return [_term_rows(statistics, shown), *_own_tables(statistics), [no_header, *per_fit]]


def _headline(statistics: Statistics) -> dict[str, np.ndarray]:
    """What is shown of each of several fits."""
    description = statistics.description
    names = [name for name in ("nobs", "r2", "sigma") if not description.lacks(name)]
    names += [output.name for output in statistics.public_outputs() if output.headline]
    names += ["df_test"] if _has_own_df(statistics) else []
    return {name: least_of_each(getattr(statistics, name)) for name in names}


def _few_fits(statistics: Statistics, shown: np.ndarray) -> list[_Cells]:
    description = statistics.description
    columns = _headline(statistics)
    names = ["fit"]  # each beside its fit's first term
    fits = [["fit", "status", *columns]]
    for fit in range(len(statistics.tables)):
        name = name_fit(description, fit)
        names += [name] + [""] * (len(shown) - 1)
        status = status_name(int(statistics.status[fit]))
        fits.append([name, status, *(_number(values[fit]) for values in columns.values())])
    terms = [[name, *row] for name, row in zip(names, _term_rows(statistics, shown), strict=False)]
    return [terms, fits]


def _quantiles(values: np.ndarray, as_shown: Callable | None = None) -> list[str]:
    values = values[~np.isnan(values)]
    if not len(values):
        return ["nan"] * len(_QUANTILES)
    found = np.quantile(values, list(_QUANTILES.values()), method="nearest")
    return [_number(as_shown(value) if as_shown else value) for value in found]


def _many_fits(statistics: Statistics, shown: np.ndarray) -> list[_Cells]:
    description = statistics.description
    terms = [
        [description.terms[k], *_quantiles(statistics.coef[:, k], partial(statistics.as_shown, k))]
        for k in shown
    ]
    rows = [["coef", *_QUANTILES], *terms]
    if (lost := np.sum(~statistics.estimable & ~statistics.failed[:, None], axis=0)[shown]).any():
        marks = ["", *(f"not estimable in {count:,}" if count else "" for count in lost)]
        rows = [[*row, mark] for row, mark in zip(rows, marks, strict=True)]
    others = [[name, *_quantiles(values)] for name, values in _headline(statistics).items()]
    return [rows, [["per fit", *_QUANTILES], *others]]


def _sections(statistics: Statistics, term: int | None) -> tuple[list[str], list[_Cells]]:
    """The lines of the heading, and the tables below it. They may be of one `term` alone."""
    shown = statistics.shown_terms() if term is None else np.array([term])
    description = statistics.description
    count = len(statistics.tables)
    if count == 1:
        line = f"status {status_name(int(statistics.status[0]))}"
        if description.labels:
            line = f"{name_fit(description, 0)}: {line}"
        of_terms, *others = _one_fit(statistics, shown)
    else:
        line = f"{count:,} fits of shape {description.shape}"
        if by := ", ".join(str(label.name) for label in description.varying("group")):
            line += f" by {by}"
        line += f": {_status_counts(statistics.status) or 'none'}"
        tabulate = _few_fits if 0 < count <= _FEW else _many_fits
        of_terms, *others = tabulate(statistics, shown)
    return [_title(statistics), line], [of_terms, *others] if description.terms else others


def _align(rows: _Cells) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if any(rows[0]):
        lefts = [k == 0 or head in ("", "term", "status") for k, head in enumerate(rows[0])]
    else:  # names and values take turns
        lefts = [k % 2 == 0 for k in range(len(widths))]
    lines = [
        "  ".join(
            c.ljust(w) if left else c.rjust(w)
            for c, w, left in zip(row, widths, lefts, strict=True)
        )
        for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines if line.strip())


def summary(statistics: Statistics, term: int | None = None) -> _Text:
    lines, sections = _sections(statistics, term)
    return _Text("\n\n".join(["\n".join(lines), *map(_align, sections)]))


def html_row(cells: Sequence[str], tag: str = "td") -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def as_html(statistics: Statistics, term: int | None = None) -> str:
    lines, sections = _sections(statistics, term)
    bodies = [
        (html_row(head, "th") if any(head) else "") + "".join(map(html_row, rest))
        for head, *rest in sections
    ]
    heading = "<br>".join(map(html.escape, lines))
    return f"<div><p>{heading}</p>{''.join(f'<table>{body}</table>' for body in bodies)}</div>"


def one_line(statistics: Statistics) -> str:
    description = statistics.description
    terms = ", ".join(description.terms[:_NAMED_TERMS])
    if len(description.terms) > _NAMED_TERMS:
        terms += ", ..."
    counts = _status_counts(statistics.status) or "no fits"
    return f"<Fit: {description.estimator}, shape {description.shape}, terms [{terms}], {counts}>"


def _record_cells(
    description: Description, columns: dict[str, Any], terms: Sequence[str] | None
) -> tuple[_Cells, int]:
    """The first rows of a record's table, and the number of all."""
    each = 1 if terms is None else len(terms)
    count = math.prod(description.shape) * each
    flat = [np.ravel(values) for values in columns.values()]
    keys = labels_of(description, 0) if count and description.shape else {}
    rows = [[*map(str, keys), *["term"] * (terms is not None), *columns]]
    for row in range(count if count <= _MOST_ROWS else _MOST_ROWS // 2):
        fit, term = divmod(row, each)
        names = list(map(key_text, labels_of(description, fit).values())) if keys else []
        names += [] if terms is None else [terms[term]]
        rows.append([*names, *(_number(values[row]) for values in flat)])
    return rows, count


def _rows_left(rows: _Cells, count: int) -> str:
    left = count + 1 - len(rows)
    return f"... and {left:,} more rows, which tidy() has" if left else ""


def record_text(description: Description, columns: dict, terms: Sequence[str] | None) -> str:
    rows, count = _record_cells(description, columns, terms)
    return f"{_align(rows)}\n{_rows_left(rows, count)}".rstrip()


def record_html(description: Description, columns: dict, terms: Sequence[str] | None) -> str:
    (head, *rows), count = _record_cells(description, columns, terms)
    body = html_row(head, "th") + "".join(map(html_row, rows))
    return f"<div><table>{body}</table><p>{_rows_left([head, *rows], count)}</p></div>"
