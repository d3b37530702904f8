"""Judges the candidates by how well they predicted."""

from collections.abc import Mapping

import numpy as np

from ..._warnings import warn
from ..validation.scores import Scores
from .alignment import check_alike, gather, numbers_in
from .candidates import Candidates
from .choice import choose_defaults
from .criteria import Judged, Mark, find_unlike, of_usable, statuses
from .score_tables import read_table
from .shared_rows import LEAST_SHARE, on_shared_rows, side_by_side

_NEAR_ONE = 1e-6  # an R² closer to 1 has too few digits left to give the response's spread


def _read_scores(matched: Candidates, given: Mapping) -> list[Scores]:
    if given.keys() != matched.fits.keys():
        raise ValueError(
            f"criterion has scores for {list(given)}, and the candidates are {list(matched.fits)}."
        )
    found = []
    for name, statistics in matched.statistics.items():
        scores = given[name]
        if not isinstance(scores, Scores):
            scores = read_table(statistics, scores, f"criterion[{name!r}]")
        check_alike({repr(name): statistics.description, "its scores": scores._description})
        found.append(scores)
    return found


def _marks(scores: Scores) -> dict[str, Mark]:
    """The number of rows, and the response's standard deviation."""
    unexplained = 1 - np.ravel(scores.r2)
    spread = np.ravel(scores.rmse) / np.sqrt(np.where(unexplained > _NEAR_ONE, unexplained, np.nan))
    spread[spread == 0] = np.nan
    rows = np.ravel(scores.nobs)
    return {"spread": Mark(spread, spread), "rows": Mark(rows, np.zeros(len(rows)))}


def _of_each(scores: list[Scores], places: np.ndarray, field: str) -> np.ndarray:
    pairs = zip(scores, places, strict=True)
    return np.array([gather(getattr(own, field), at) for own, at in pairs])


def _comparable(judged: Judged, scores: list[Scores], places: np.ndarray) -> np.ndarray:
    """The criteria, where the candidates of some keys may have predicted different rows."""
    contested, unlike = find_unlike(judged, list(map(_marks, scores)), places)
    if not unlike.any():
        return judged.values
    is_usable = ~np.isnan(judged.values)
    if (rows := side_by_side(scores, places, judged.name)) is not None:
        means = on_shared_rows(rows, is_usable)
        return np.sqrt(means) if judged.name == "rmse" else means

    counts = np.where(is_usable, _of_each(scores, places, "nobs"), np.nan)
    most = np.fmax.reduce(counts)
    # Without the rows, scores of another table cannot be told from those of a model with gaps.
    may_be_gaps = any(own._rows is None for own in scores) and (counts < most).any()
    if np.array_equal(unlike, contested) and not may_be_gaps:
        raise ValueError(
            f"No fit can be chosen: the candidates' {judged.name} is of different rows, responses "
            "or weights. Score them all on the same rows."
        )
    warn(
        f"For {np.count_nonzero(unlike):,} keys the candidates were scored on different rows, and "
        "each is judged on its own. To compare them on the same, drop the rows with gaps first, or "
        "pass their Scores of one table."
    )
    return np.where(counts >= LEAST_SHARE * most, judged.values, np.nan)


@np.errstate(all="ignore")
def by_scores(matched: Candidates, given: Mapping) -> Judged:
    """By the deviance if all are of one kind, and otherwise by the root mean squared error."""
    scores = _read_scores(matched, given)
    whole = matched.description
    places = np.array([numbers_in(matched.runner, own._description, whole) for own in scores])
    losses = {own._loss for own in scores}
    name = "deviance" if len(losses) == 1 and None not in losses else "rmse"
    if name == "rmse" and len(losses) > 1 and all(np.isnan(own.rmse).all() for own in scores):
        raise ValueError(
            "No fit can be chosen: the candidates have no rmse, and their deviances are of "
            f"different kinds: {sorted(map(str, losses))}."
        )
    of_fits = statuses(matched.statistics.values(), matched.numbers)
    judged = of_usable(name, _of_each(scores, places, name), of_fits | statuses(scores, places))

    values = _comparable(judged, scores, places)
    left_out = np.count_nonzero(np.isnan(values) & ~np.isnan(judged.values), axis=1)
    for candidate, count in zip(matched.fits, left_out, strict=True):
        if count:
            warn(
                f"{candidate!r} was scored on too few of the other candidates' rows for {count:,} "
                "keys, and is not chosen for those."
            )
    return judged._replace(values=values, defaults=choose_defaults(values, of_fits, matched.sizes))
