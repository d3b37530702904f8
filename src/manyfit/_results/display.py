"""A fit as text, as HTML, and as a warning."""

import html
import warnings
from collections.abc import Sequence

import numpy as np

from .._inputs.keys import plain_keys, take
from .._status import FitWarning, Status, status_name, user_stacklevel
from . import tables
from .description import ESTIMATORS, Description
from .statistics import Statistics

Rows = list[list[str]]  # the first is the header
_QUANTILES = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1}
_NAMED_IN_WARNING = 3
_ADVICE = {
    Status.TOO_FEW_ROWS: "too few usable rows",
    Status.INVALID_DATA: "an infinity, a negative weight or a response out of range",
    Status.ALIASED: "a term depends on earlier ones",
    Status.NO_RESIDUAL_DF: "no spare rows for inference",
    Status.COV_UNDEFINED: "some robust errors are undefined",
    Status.PERFECT_FIT: "the residuals are rounding noise",
    Status.NOT_CONVERGED: "the iteration did not converge",
    Status.SEPARATED: "some coefficients have no finite estimate",
    Status.BOUNDARY: "the optimum is on the edge of what the model allows",
}


class Summary(str):
    """Text that a prompt or a notebook shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int | np.integer) else f"{value:.6g}"


def _status_counts(status: np.ndarray) -> str:
    counts = np.bincount(status)
    return ", ".join(
        f"{counts[code]:,} {status_name(code)}" for code in np.flatnonzero(counts).tolist()
    )


def _title(statistics: Statistics) -> str:
    description = statistics.description
    settings = [
        f"{name} {value}"
        for name, value in description.settings.items()
        if name in ("family", "link", "loss")
    ]
    settings += [f"{description.cov} errors"] * (description.cov != "classical")
    formula = getattr(description.coding, "formula", None)
    title = ESTIMATORS[description.estimator].title + (f": {formula}" if formula else "")
    return title + (f" ({', '.join(settings)})" if settings else "")


def _one_fit(statistics: Statistics) -> list[Rows]:
    columns = tables.per_term(statistics, 0.95)
    del columns["estimable"]
    letter = "z" if statistics.df_test[0] == np.inf else "t"
    heads = {
        "stderr": "std err",
        "tstat": letter,
        "pvalue": f"P>|{letter}|",
        "lower": "[0.025",
        "upper": "0.975]",
    }
    terms = [["term", *(heads.get(name, name) for name in columns)]]
    terms += [
        [term, *(_number(c[0, k]) for c in columns.values())]
        for k, term in enumerate(statistics.description.terms)
    ]
    cells = [[name, _number(values[0])] for name, values in tables.per_fit(statistics).items()]
    cells += [["", ""]] * (-len(cells) % 3)
    third = len(cells) // 3
    return [
        terms,
        [[""] * 6] + [[cell for pair in cells[k::third] for cell in pair] for k in range(third)],
    ]


def _spread(values: np.ndarray) -> list[str]:
    values = values[~np.isnan(values)]
    if not len(values):
        return ["nan"] * len(_QUANTILES)
    return [_number(q) for q in np.quantile(values, list(_QUANTILES.values()), method="nearest")]


def _many_fits(statistics: Statistics) -> list[Rows]:
    description = statistics.description
    terms = [[term, *_spread(statistics.coef[:, k])] for k, term in enumerate(description.terms)]
    names = [name for name in ("nobs", "r2", "sigma") if not description.lacks(name)]
    others = [[name, *_spread(getattr(statistics, name))] for name in names]
    return [[["coef", *_QUANTILES], *terms], [["per fit", *_QUANTILES], *others]]


def _sections(statistics: Statistics) -> tuple[list[str], list[Rows]]:
    description, count = statistics.description, len(statistics.tables)
    lines = [_title(statistics)]
    if count == 1:
        named = name_fit(description, 0) if description.labels else ""
        return [
            *lines,
            f"{named}{': ' * bool(named)}status {status_name(int(statistics.status[0]))}",
        ], _one_fit(statistics)
    by = ", ".join(str(label.name) for label in description.varying("group"))
    counts = _status_counts(statistics.status) or "none"
    lines.append(f"{count:,} fits of shape {description.shape}{f' by {by}' * bool(by)}: {counts}")
    return lines, _many_fits(statistics)


def _align(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lefts = [k == 0 or (not any(rows[0]) and k % 2 == 0) for k in range(len(widths))]
    lines = [
        "  ".join(
            c.ljust(w) if left else c.rjust(w)
            for c, w, left in zip(row, widths, lefts, strict=True)
        )
        for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines if line.strip())


def summary(statistics: Statistics) -> Summary:
    lines, sections = _sections(statistics)
    return Summary("\n\n".join(["\n".join(lines), *map(_align, sections)]))


def as_html(statistics: Statistics) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines, sections = _sections(statistics)
    bodies = [
        row(head, "th") * any(head) + "".join(row(cells, "td") for cells in rest)
        for head, *rest in sections
    ]
    heading = "<br>".join(map(html.escape, lines))
    return f"<div><p>{heading}</p>{''.join(f'<table>{body}</table>' for body in bodies)}</div>"


def one_line(statistics: Statistics) -> str:
    description = statistics.description
    terms = ", ".join(description.terms[:8]) + ", ..." * (len(description.terms) > 8)
    counts = _status_counts(statistics.status) or "no fits"
    return f"<Fit: {description.estimator}, shape {description.shape}, terms [{terms}], {counts}>"


def name_fit(description: Description, fit: int) -> str:
    place, parts = np.unravel_index(fit, description.shape), []
    for label in description.labels:
        code = (
            place[label.codes]
            if isinstance(label.codes, int)
            else np.broadcast_to(label.codes, description.shape)[place]
        )
        value = (
            code if label.values is None else plain_keys(take(label.values, np.array([code])))[0]
        )
        parts.append(
            f"{label.name}={str(value)!r}" if isinstance(value, str) else f"{label.name}={value}"
        )
    return " ".join(parts)


def warn_of_trouble(
    description: Description, status: np.ndarray, advice: str = "See fit.status."
) -> None:
    """One warning, with the count and the first few names for each kind."""
    if not status.any():
        return
    troubled = np.flatnonzero(status)
    lines, status = [], status[troubled]
    for flag, meaning in _ADVICE.items():
        fits = troubled[status & flag.value != 0]
        names = "; ".join(
            name_fit(description, fit) for fit in fits[:_NAMED_IN_WARNING]
        ) + "; ..." * (len(fits) > _NAMED_IN_WARNING)
        if len(fits):
            lines.append(
                f"{len(fits):,} {flag.name} ({meaning}): {names}"
                if description.shape
                else f"{flag.name} ({meaning})"
            )
    total = int(np.prod(description.shape))
    lead = f"{len(troubled):,} of {total:,} fits have" if description.shape else "The fit has"
    warnings.warn(
        f"{lead} a status other than OK. {advice}\n  " + "\n  ".join(lines),
        FitWarning,
        stacklevel=user_stacklevel(),
    )
