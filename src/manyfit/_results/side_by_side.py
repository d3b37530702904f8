"""Single fits as the columns of one table."""

import dataclasses
import html
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from .._checks import check_flag, is_count
from .._inputs.recall import CLUSTER_NAMES
from .._status import status_name
from .description import Description
from .display import html_row
from .estimates.estimate import Estimate, as_estimate
from .fit import Fit
from .selection import matching_terms

_STARS = 0.05, 0.01, 0.001
_TEST = {"stat": "Statistic", "pvalue": "p-value", "lags": "Lags", "half_life": "Half-life"}
_FOOT = {
    "nobs": "Rows",
    "clusters": "Clusters",
    "r2": "R²",
    "r2_within": "Within R²",
    "pseudo_r2": "Pseudo R²",
    "loglik": "Log-likelihood",
    "first_stage_f": "First-stage F",
}
_SPELT = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_IN_LATEX = {sign: "\\" + sign for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
_IN_LATEX |= {sign: rf"\text{name}{{}}" for sign, name in (_SPELT | {"|": "bar"}).items()}
_IN_LATEX["²"] = r"\textsuperscript{2}"


@dataclasses.dataclass(frozen=True, repr=False)
class SideBySide:
    """What `mf.table` returns. It prints as text, and a notebook shows it as HTML."""

    head: list[str]
    body: list[list[str]]
    foot: list[list[str]]
    note: str

    def __repr__(self) -> str:
        widths = [
            max(map(len, cells)) for cells in zip(self.head, *self.body, *self.foot, strict=True)
        ]

        def line(cells: list[str]) -> str:
            return "  ".join(
                [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
            ).rstrip()

        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        return "\n".join(
            [line(self.head), rule, *map(line, self.body), rule, *map(line, self.foot), self.note]
        ).rstrip()

    def to_html(self) -> str:
        """The table as the text of one HTML element.

        Examples
        --------
        >>> mf.table(mf.ols([0, 1, 2], [1, 3, 2])).to_html()[:15]
        '<table><caption'
        """
        body, foot = ("".join(map(html_row, rows)) for rows in (self.body, self.foot))
        head = html_row(self.head, "th")
        caption = f'<caption style="caption-side: bottom">{html.escape(self.note)}</caption>'
        parts = f"<thead>{head}</thead><tbody>{body}</tbody><tfoot>{foot}</tfoot>"
        return f"<table>{caption}{parts}</table>"

    _repr_html_ = to_html

    def to_markdown(self) -> str:
        """The table as Markdown text.

        Examples
        --------
        >>> mf.table(mf.ols([0, 1, 2], [1, 3, 2])).to_markdown().splitlines()[:3]
        ['|  | (1) |', '| --- | ---: |', '| intercept | 1.500 |']
        """

        def plain(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#!:@]", r"\\\g<0>", text)

        head, *rows = (
            f"| {' | '.join(map(plain, cells))} |" for cells in (self.head, *self.body, *self.foot)
        )
        return "\n".join(
            [head, "| --- |" + " ---: |" * (len(self.head) - 1), *rows, "", plain(self.note)]
        ).rstrip()

    def to_latex(self) -> str:
        """The table as the text of a LaTeX tabular, which needs no package.

        Examples
        --------
        >>> "x1 & 0.500" in mf.table(mf.ols([0, 1, 2], [1, 3, 2])).to_latex()
        True
        """

        def escaped(text: str) -> str:
            return text.translate(str.maketrans(_IN_LATEX))

        def line(cells: list[str]) -> str:
            return " & ".join(map(escaped, cells)) + r" \\"

        count = len(self.head)
        rule = r"\hline"
        rows = [rule]
        for section in [self.head], self.body, self.foot:
            rows += [*map(line, section), rule]
        if self.note:
            rows.append(rf"\multicolumn{{{count}}}{{l}}{{{escaped(self.note)}}} \\")
        return "\n".join([rf"\begin{{tabular}}{{l{'r' * (count - 1)}}}", *rows, r"\end{tabular}"])


def _one_line(name: object) -> str:
    parts = name.tolist() if isinstance(name, np.void) else name  # a key of several parts
    return " ".join((", ".join(map(str, parts)) if isinstance(parts, tuple) else str(name)).split())


def _rounded(value: float, digits: int) -> str:
    """With `digits` decimals, unless that would hide a small number."""
    if value == 0 or 10 ** (1 - digits) <= abs(value) < 1e9:
        return f"{value:.{digits}f}"
    return f"{value:.{max(digits, 1)}g}"


class _Column(NamedTuple):
    """Each array has a value for each term. What a result lacks is NaN."""

    terms: list[str]
    estimate: np.ndarray
    stderr: np.ndarray
    pvalue: np.ndarray


def _is_one_test(result: Fit | Estimate) -> bool:
    """Then its p-value belongs to no term."""
    return isinstance(result, Fit) and hasattr(result, "stat") and hasattr(result, "pvalue")


def _column(result: Fit | Estimate) -> _Column:
    is_fit = isinstance(result, Fit)
    estimate = np.atleast_1d(result.coef if isinstance(result, Fit) else result.estimate)
    terms = result.terms if is_fit or result.terms else ["estimate"]
    if len(estimate) != len(terms or ()):
        raise ValueError("table takes no joint test; test one contrast at a time.")
    inference = (getattr(result, name, np.nan) for name in ("stderr", "pvalue"))
    stderr, pvalue = (np.broadcast_to(own, estimate.shape) for own in inference)
    pvalue = np.full(estimate.shape, np.nan) if _is_one_test(result) else pvalue
    return _Column(list(terms or ()), estimate, stderr, pvalue)


def _cells(column: _Column, term: str, digits: int, stars: bool) -> tuple[str, str]:
    """A term's estimate and its error."""
    if term not in column.terms:
        return "", ""
    k = column.terms.index(term)
    marks = "*" * sum(column.pvalue[k] < level for level in _STARS) * stars
    error = "" if np.isnan(column.stderr[k]) else f"({_rounded(column.stderr[k], digits)})"
    return _rounded(column.estimate[k], digits) + marks, error


def _body(
    results: Sequence[Fit | Estimate], keep: Any, rename: Any, digits: int, stars: bool
) -> list[list[str]]:
    columns = list(map(_column, results))
    terms = list(dict.fromkeys(term for column in columns for term in column.terms))
    if not isinstance(rename, Mapping):
        raise TypeError("rename takes a dict from terms to their labels.")
    if strangers := [name for name in rename if name not in terms]:
        raise ValueError(f"rename has {strangers[0]!r}, and the terms are {', '.join(terms[:20])}.")
    rows = []
    for term in terms if keep is None else matching_terms(terms, keep, "keep"):
        estimates, errors = zip(*(_cells(own, term, digits, stars) for own in columns), strict=True)
        rows.append([_one_line(rename.get(term, term)), *estimates])
        if any(errors):
            rows.append(["", *errors])
    return rows


def _errors(description: Description) -> str:
    if names := description.memory.get(CLUSTER_NAMES):
        return _one_line(f"{description.cov} by {' and '.join(names)}")
    return "" if description.cov == "classical" else description.cov


def _facts(fit: Fit | Estimate, digits: int) -> dict[str, str]:
    """One fit's column of the foot. What is usual, or what it lacks, is blank."""
    description = fit._statistics.description if isinstance(fit, Fit) else fit._description
    status = int(getattr(fit, "status", 0))
    facts = {
        "Estimator": description.estimator,
        "Response": _one_line((fit.responses or [description.response_name])[0]),
        "Absorbed": _one_line(description.settings.get("absorbing", "")),
        "Errors": _errors(description),
        "Status": status_name(status) if status else "",
    }
    facts["Test"] = description.settings.get("test", "") if _is_one_test(fit) else ""
    for name, label in (_TEST | _FOOT).items():
        value = getattr(fit, name, None) if name in _FOOT or _is_one_test(fit) else None
        if value is None:
            facts[label] = ""
        elif name in ("nobs", "clusters", "lags"):
            facts[label] = f"{value:,.0f}"
        else:
            facts[label] = ", ".join(_rounded(own, digits) for own in np.ravel(value))
    return facts


def _foot(fits: Sequence[Fit | Estimate], digits: int) -> list[list[str]]:
    columns = [_facts(fit, digits) for fit in fits]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [row for row in rows if any(row[1:])]


def table(
    *fits: Fit | Estimate,
    names: Sequence[str] | None = None,
    keep: Sequence[str] | str | None = None,
    rename: Mapping[str, str] | None = None,
    digits: int = 3,
    stars: bool = True,
) -> SideBySide:
    """Single fits side by side: each term's estimate, with its standard error below.

    Parameters
    ----------
    *fits : Fit or Estimate
        Each of shape (), for a column.
    names : list of str, optional
        By default (1), (2) and so on.
    keep : names, optional
        Show only these terms, in this order. A factor's name stands for all its levels.
    rename : dict, optional
        From terms to their labels.
    digits : int
        The decimals, or the significant digits of a number that they would hide.
    stars : bool
        For p-values under 0.05, 0.01 and 0.001.

    Returns
    -------
    SideBySide
        It prints as text, and has `to_html()`, `to_markdown()` and `to_latex()`.

    Examples
    --------
    >>> x, y = np.arange(6.0), [1, 3, 2, 5, 4, 7]
    >>> mf.table(mf.ols(x, y), mf.ols(x, y, intercept=False)).body[2]
    ['x1', '1.029*', '1.327***']
    """
    fits = tuple(map(as_estimate, fits))
    if not fits or not all(isinstance(fit, Fit | Estimate) and not fit.shape for fit in fits):
        raise ValueError(
            "table takes single fits; select them, as in mf.table(*fits) or fit.group(key)."
        )
    names = [f"({k + 1})" for k in range(len(fits))] if names is None else names
    if (
        isinstance(names, str | Mapping | Set)
        or len(names) != len(fits)
        or not is_count(digits, 0)
        or digits > 17
    ):
        raise ValueError(f"Pass {len(fits)} names, one for each fit, and from 0 to 17 digits.")
    check_flag(stars, "stars")
    head = ["", *map(_one_line, names)]
    note = ", ".join(f"{'*' * (k + 1)} p < {level}" for k, level in enumerate(_STARS))
    body = _body(fits, keep, {} if rename is None else rename, digits, stars)
    return SideBySide(
        head, body, _foot(fits, digits), note if stars and not all(map(_is_one_test, fits)) else ""
    )
