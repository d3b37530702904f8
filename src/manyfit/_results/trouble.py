"""The one warning of a call, and the causes that it gives for the first few fits."""

from collections.abc import Callable, Iterator

import numpy as np

from .._engine.data import Data
from .._engine.tables import Tables
from .._inputs.formula.coding import FormulaCoding
from .._inputs.formula.levels import levels_in_columns, levels_in_rows, surplus_columns
from .._inputs.formula.partition import Partition
from .._inputs.sample import Sample
from .._kernels.batch.results import ALIASED, INVALID_DATA, NOT_CONVERGED, STATUS_BITS, TOO_FEW_ROWS
from .._status import Status
from .._warnings import warn
from .collinearity import constant_terms, in_chunks, rebased_terms
from .description import SOURCES, Description, name_fit

NAMED = 3  # the fits that a warning names, for each status
_ROUNDING = 1e-12  # a column that moves by less is taken for constant
_STRETCH = 1 << 16  # rows copied at a time
_MEANINGS = {
    Status.TOO_FEW_ROWS: "too few usable rows",
    Status.INVALID_DATA: "an infinity, a negative weight or a value out of range",
    Status.ALIASED: "a term depends on earlier ones",
    Status.NO_RESIDUAL_DF: "no spare rows for inference",
    Status.COV_UNDEFINED: "some errors are undefined",
    Status.PERFECT_FIT: "the residuals are rounding noise",
    Status.NOT_CONVERGED: "the iteration did not converge",
    Status.SEPARATED: "some terms have no finite estimate, and are NaN",
    Status.BOUNDARY: "the optimum is on the edge of what the model allows",
}
_CAUSES = {
    "": "",
    "infinite": "{} has an infinite value",
    "domain": "{} is infinite or undefined: a row is outside the transform's domain, or infinite",
    "weight": "{} has a negative or infinite value",
    "range": "",  # the estimator says what
    "dependent": "{} depends on the terms before it",
    "zero": "{} is 0 in every row",
    "constant": "{} is constant, as the intercept is",
    "ones": "{} is a column of ones, beside the intercept that is added; pass intercept=False",
    "absorbed": "the effects absorb {}: nothing of it is left beside them",
    "partly absorbed": "{} depends on the absorbed effects and the terms before it",
    "unmoved": "the instruments do not move {}, beyond what the other terms explain",
    "unidentified": "{} does not vary among the rows that the model compares",
    "tied": "some rows share a time, and a series needs one row for each",
    "irregular": "the times are not whole periods apart",
    "sparse": "some periods have no row, and a row needs all its lags; round the times to a "
    "longer period, or pass the rows' numbers as on=",
    "exact visit": "{} has no variance at one visit, where it is constant or the terms fit it "
    "exactly, as at baseline; leave that visit's rows out",
    "alike cases": "too few of the cases differ to identify the errors' covariance; add a "
    "regressor that varies by case and alternative, or use a logit",
}
_OF_ITERATION = _CAUSES["exact visit"]  # the one cause of NOT_CONVERGED, and of nothing else
_OF_TIMES = _CAUSES["tied"], _CAUSES["irregular"]
_BLAMED = "blamed"  # an output that lasts only from `blame` to `find_trouble`
# A fit's trouble is one integer, so that it can travel with a part of a call: the status, then
# the cause, then the place of the column among `_columns`.
_CAUSE_SHIFT = 16
_COLUMN_SHIFT = 24
_RESPONSE, _WEIGHTS = range(2)


def _given_rows(description: Description) -> list[str]:
    return [name for name in description.spec.with_role("row") if name in description.used]


def _columns(description: Description) -> list[str]:
    """What a cause may be about: the response, the weights, further columns, and X's."""
    response = "the response" if description.response_axes else description.response_name
    given = [description.used.get(name) or name for name in ("weights", *_given_rows(description))]
    coding = description.coding
    if _terms_are_columns(description):
        regressors = list(description.terms[description.intercept :])
    elif isinstance(coding, FormulaCoding) and coding.columns:
        regressors = [column.name for column in coding.columns]
    else:
        regressors = ["x"] * (description.inputs or 0)
    return [response, *given, *regressors]


def _range(description: Description) -> tuple[Callable, str]:
    find = description.spec.response_range
    return (find and find(description.settings)) or (np.isnan, "")


def usable_rows(data: Data, fit: int, names: list[str]) -> Iterator[np.ndarray]:
    """A fit's rows in stretches, as tables in the order of `_columns`."""
    place, first, stop = data.place_of(fit)
    named = data.using(*names).named.values()
    blocks = data.response, data.weights or data.constant(1.0), *named, *data.regressors
    for start in range(first, stop, _STRETCH):
        end = min(start + _STRETCH, stop)
        table = np.hstack([b.of_fit(place, start, end).floats() for b in blocks])
        yield table[~np.isnan(table).any(axis=1) & (table[:, _WEIGHTS] != 0)]


def blame(tables: Tables, fits: np.ndarray, cause: str) -> None:
    """For a cause that the rows no longer show. `fits` is a mask of some that have failed."""
    if fits.any():
        causes = tables.outputs.setdefault(_BLAMED, np.zeros(len(tables), np.int8))
        causes[fits] = list(_CAUSES).index(cause)


def _has_tied_times(sample: Sample, description: Description, fit: int) -> bool:
    """Under AR(1) errors. The time is x, if the estimator takes no other."""
    data = sample.data
    if not description.spec.with_role("order"):
        tables = usable_rows(data, fit, [])
        times = np.sort(np.concatenate([np.empty(0), *(table[:, -1] for table in tables)]))
    elif sample.series is not None and sample.series.times is not None:
        times = sample.series.times[slice(*data.place_of(fit)[1:])]
    else:
        return False
    return bool((times[1:] == times[:-1]).any())


def _invalid(sample: Sample, description: Description, fit: int) -> tuple[str, int]:
    data = sample.data
    outside = _range(description)[0]
    for table in usable_rows(data, fit, _given_rows(description)):
        infinite = np.isinf(table).any(axis=0)
        if infinite[_WEIGHTS] or (table[:, _WEIGHTS] < 0).any():
            return "weight", _WEIGHTS
        if infinite.any():
            column = int(infinite.argmax())
            coded = isinstance(description.coding, FormulaCoding)
            computed = coded and "(" in _columns(description)[column]
            return "domain" if computed else "infinite", column
        if outside(table[:, _RESPONSE]).any():
            return "range", _RESPONSE
    is_serial = "ar1" in description.settings or description.spec.output("ar1") is not None
    return "tied" if is_serial and _has_tied_times(sample, description, fit) else "", 0


def _varies(data: Data, description: Description, fit: int, column: int) -> bool:
    tables = usable_rows(data, fit, _given_rows(description))
    ends = [end(table[:, column]) for table in tables if len(table) for end in (np.min, np.max)]
    return not np.allclose(ends, ends[:1], _ROUNDING, _ROUNDING)


def _terms_are_columns(description: Description) -> bool:
    """Whether each term is one of X's columns, in their order."""
    if description.inputs is None:
        return True
    terms = list(description.terms)
    return len(terms) == description.inputs and description.memory.get(SOURCES) == terms


def _aliased(
    tables: Tables, description: Description, fit: int, sample: Sample | None
) -> tuple[str, int]:
    lost = np.isnan(tables.coef[fit, description.intercept :])
    if not lost.any() or not _terms_are_columns(description):
        return "", 0
    term = int(lost.argmax())
    first = 2 + len(_given_rows(description))
    value = constant_terms(tables.take(np.array([fit])))[0, term]
    column = first + term
    if sample is not None and term >= len(lost) - sample.source.endogenous:
        return "unmoved", column
    if "absorbing" in description.settings:
        return "partly absorbed" if np.isnan(value) else "absorbed", column
    if np.isnan(value):
        return "dependent", column
    if not value and sample is not None and _varies(sample.data, description, fit, column):
        return "unidentified", column  # the estimator has taken something out of the column
    given = np.isclose(value, 1) and not isinstance(description.coding, FormulaCoding)
    if given:
        return "ones", column
    return "constant" if value else "zero", column


def _lack_only_levels(
    tables: Tables, description: Description, fits: np.ndarray, sample: Sample | None
) -> np.ndarray:
    """Which of these aliased fits have all the rank that their group would have alone."""
    coding = description.coding
    groups = description.varying("group")
    none = np.zeros(len(fits), bool)
    if not groups or not isinstance(coding, FormulaCoding) or not coding.columns:
        return none
    if sample is not None:
        if not sample.source.codes or sample.keys is None:
            return none
        found = sample.keys.groups(sample.runner)
        counts = levels_in_rows(coding, sample.source.codes, Partition(found.codes(), len(found)))
        owners = np.broadcast_to(groups[0].code_array(description.shape), description.shape)
        surplus = np.broadcast_to(surplus_columns(coding, counts), len(found))[owners.flat[fits]]
    else:
        aliased = tables.take(fits)
        empty = in_chunks(aliased, constant_terms) == 0
        if (rebased := rebased_terms(aliased, description)) is not None:
            empty |= (rebased & np.isnan(aliased.coef))[:, description.intercept :]
        surplus = surplus_columns(coding, levels_in_columns(coding, empty))
    # A column has several terms in a model with several equations.
    repeats = description.memory.get(SOURCES, []).count(coding.columns[0].name) or 1
    return (surplus > 0) & (np.isnan(tables.coef[fits]).sum(axis=1) == repeats * surplus)


def find_trouble(
    tables: Tables,
    description: Description,
    status: np.ndarray,
    sample: Sample | None,
    excuses_levels: bool = True,
) -> np.ndarray:
    """The statuses, with the causes for the fits that a warning will name.

    A group that only lacks a level of other groups has its own fit, so that is no trouble.
    """
    if excuses_levels and tables.seen & ALIASED:
        aliased = np.flatnonzero(status & ALIASED)
        status = status.copy()
        if len(aliased):
            status[aliased[_lack_only_levels(tables, description, aliased, sample)]] ^= ALIASED

    def named(flag: int) -> list[int]:
        return np.flatnonzero(status & flag)[:NAMED].tolist() if tables.seen & flag else []

    causes = {fit: _aliased(tables, description, fit, sample) for fit in named(ALIASED)}
    if sample is not None:
        causes |= {fit: _invalid(sample, description, fit) for fit in named(INVALID_DATA)}
    if (blamed := tables.outputs.pop(_BLAMED, None)) is not None:
        failed = named(INVALID_DATA) + named(TOO_FEW_ROWS) + named(NOT_CONVERGED)
        causes |= {fit: (list(_CAUSES)[blamed[fit]], 0) for fit in failed if blamed[fit]}
    trouble = status.astype(np.int64) if causes else status
    for fit, (cause, column) in causes.items():
        trouble[fit] |= list(_CAUSES).index(cause) << _CAUSE_SHIFT | column << _COLUMN_SHIFT
    return trouble


def _cause(description: Description, trouble: int, flag: Status) -> str:
    """Empty unless it explains this one of the fit's flags."""
    column, cause = divmod(trouble >> _CAUSE_SHIFT, 1 << (_COLUMN_SHIFT - _CAUSE_SHIFT))
    texts = _CAUSES | {"range": _range(description)[1]}
    text = list(texts.values())[cause]
    explained = NOT_CONVERGED if text == _OF_ITERATION else ALIASED | INVALID_DATA | TOO_FEW_ROWS
    return text.format(_columns(description)[column]) if flag & explained else ""


def _report(description: Description, trouble: np.ndarray, fits: np.ndarray, flag: Status) -> str:
    """Fits with the same cause are named together."""
    by_cause: dict[str, list[str]] = {}
    for fit in fits[:NAMED]:
        cause = _cause(description, int(trouble[fit]), flag)
        by_cause.setdefault(cause, []).append(name_fit(description, fit))
    if not description.shape:
        return f"{flag.name} ({next(iter(by_cause)) or _MEANINGS[flag]})"
    named = [
        "; ".join(names) + (f" ({cause})" if cause else "") for cause, names in by_cause.items()
    ]
    if len(fits) > NAMED:
        named.append("...")
    meaning = "" if by_cause.keys() & _OF_TIMES else f" ({_MEANINGS[flag]})"
    return f"{len(fits):,} {flag.name}{meaning}: {'; '.join(named)}"


def warn_of_trouble(
    description: Description, trouble: np.ndarray, advice: str = "See fit.status."
) -> None:
    """One warning, with the count and the first few names for each kind."""
    if not trouble.any():
        return
    troubled = np.flatnonzero(trouble)
    status = trouble[troubled] & STATUS_BITS
    lines = [
        _report(description, trouble, fits, flag)
        for flag in _MEANINGS
        if len(fits := troubled[status & flag.value != 0])
    ]
    lead = (
        f"{len(troubled):,} of {len(trouble):,} fits have" if description.shape else "The fit has"
    )
    warn(f"{lead} a status other than OK. {advice}\n  " + "\n  ".join(lines))
