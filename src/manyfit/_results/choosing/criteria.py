"""What candidates are judged by, and where that can be compared between them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._engine.runner import Runner
from ..._kernels.batch.results import CENTRED, FAILED, NO_RESIDUAL_DF, NOT_CONVERGED, TOO_FEW_ROWS
from ..._warnings import warn
from ..collinearity import fitted_norms
from ..description import Description
from ..empirical_bayes.moderation import mean_responses
from ..statistics import Statistics
from ..validation.scores import Scores
from .alignment import check_alike, gather, numbers_in

_SAME = 1e-7  # two fits of the same rows agree on a summary of them to within this share
_NEAR_ONE = 1e-6  # an R² closer to 1 has too few digits left to give the response's spread
_DISCRETE = "binomial", "poisson", "negative_binomial"
_USE_SCORES = "Pass each candidate's scores as criterion=, from fit.score or mf.cross_validate."


class Judged(NamedTuple):
    """Arrays have a row for each candidate, and a column for each key."""

    name: str
    values: np.ndarray  # less is better; NaN where a candidate cannot be chosen
    status: np.ndarray


class _Mark(NamedTuple):
    """A number for each fit that depends on its rows, and not on its model. NaN says nothing."""

    values: np.ndarray
    size: np.ndarray  # that its rounding is a share of


def _check_likelihoods(candidates: Mapping[str, Statistics], criterion: str) -> None:
    kinds = set()
    for name, statistics in candidates.items():
        description = statistics.description
        if description.lacks(criterion):
            reason = description.unavailable(criterion)
            raise ValueError(f"{name!r} has no {criterion}: {reason} {_USE_SCORES}")
        if description.settings.get("method") == "REML":
            raise ValueError(
                f"{name!r} has a restricted likelihood, which cannot be compared between sets of "
                "terms. Fit it with reml=False."
            )
        # Regressions leave their scale out of the count of parameters, and others may not.
        spec = description.spec
        is_regression = not description.lacks("r2") or "family" in description.settings
        counting = "terms" if is_regression and not spec.has_random_effects else spec.name
        is_discrete = description.settings.get("family") in _DISCRETE
        kinds.add(("levels" if spec.has_levels else counting, is_discrete))
    if len(kinds) > 1:
        raise ValueError(
            f"These candidates' {criterion} cannot be compared: their likelihoods are of different "
            f"kinds, as a density and the chance of a count are. {_USE_SCORES}"
        )


def _marks_of_fits(statistics: Statistics) -> dict[str, _Mark]:
    description = statistics.description
    outputs = statistics.tables.outputs
    marks = {"rows": statistics.count}
    means = outputs.get("mean_response")
    own = next((name for name in ("response_checksum", "response_norm") if name in outputs), None)
    if own is None and description.spec.squares and not description.effects:
        fitted = fitted_norms(statistics.runner(), statistics.tables)
        marks["length"] = np.hypot(fitted, statistics.residual_norm)
        means = np.where(statistics.has(CENTRED), mean_responses(statistics), np.nan)
    elif own is not None and means is None:  # a GLM's checksum would change with its offset
        marks[f"{description.estimator} {own}"] = outputs[own]
    found = {name: _Mark(values, np.abs(values)) for name, values in marks.items()}
    if means is not None:
        found["mean"] = _Mark(means, np.abs(means) + np.nan_to_num(statistics.error_scale))
    return found


def _marks_of_scores(scores: Scores) -> dict[str, _Mark]:
    """The response's standard deviation."""
    unexplained = 1 - np.ravel(scores.r2)
    spread = np.ravel(scores.rmse) / np.sqrt(np.where(unexplained > _NEAR_ONE, unexplained, np.nan))
    spread[spread == 0] = np.nan
    return {"spread": _Mark(spread, spread)}


def _without_unlike_rows(
    judged: Judged, marks: list[dict[str, _Mark]], numbers: np.ndarray, advice: str
) -> Judged:
    """A key has no best if two of its candidates were judged on different rows or responses."""
    contested = np.zeros(judged.values.shape[1], bool)
    unlike = contested.copy()
    for a, b in itertools.combinations(range(len(marks)), 2):
        both = ~np.isnan(judged.values[[a, b]]).any(axis=0)
        contested |= both
        for name in marks[a].keys() & marks[b].keys():
            ours, theirs = ([gather(own, numbers[k]) for own in marks[k][name]] for k in (a, b))
            unlike |= both & (np.abs(ours[0] - theirs[0]) > _SAME * np.fmax(ours[1], theirs[1]))
    if not unlike.any():
        return judged
    reason = f"the candidates' {judged.name} is of different rows, responses or weights. {advice}"
    if np.array_equal(unlike, contested):
        raise ValueError(f"No fit can be chosen: {reason}")
    warn(f"{np.count_nonzero(unlike):,} of {len(unlike):,} keys have no best fit: {reason}")
    return judged._replace(values=np.where(unlike, np.nan, judged.values))


def _of_usable(name: str, values: Any, status: np.ndarray) -> Judged:
    return Judged(name, np.where(status & (FAILED | NOT_CONVERGED), np.nan, values), status)


def _statuses(records: Any, numbers: np.ndarray) -> np.ndarray:
    pairs = zip(records, numbers, strict=True)
    return np.array([gather(own.status, places, TOO_FEW_ROWS) for own, places in pairs], np.uint16)


@np.errstate(all="ignore")
def by_information(candidates: Mapping[str, Statistics], numbers: np.ndarray, name: str) -> Judged:
    """`numbers` has each candidate's fit for each key."""
    _check_likelihoods(candidates, name)
    fits = list(candidates.values())
    values = [gather(getattr(own, name), at) for own, at in zip(fits, numbers, strict=True)]
    advice = "A gap or a lag drops a row only from the models that use it; drop it from all."
    status = _statuses(fits, numbers)
    judged = _of_usable(name, np.where(status & NO_RESIDUAL_DF, np.nan, values), status)
    return _without_unlike_rows(judged, list(map(_marks_of_fits, fits)), numbers, advice)


def _read_scores(candidates: Mapping[str, Statistics], scores: Mapping) -> list[Scores]:
    if scores.keys() != candidates.keys():
        raise ValueError(
            f"criterion has scores for {list(scores)}, and the candidates are {list(candidates)}."
        )
    for name, statistics in candidates.items():
        if not isinstance(scores[name], Scores):
            raise TypeError(
                f"criterion[{name!r}] is a {type(scores[name]).__name__}; pass the Scores of "
                "fit.score or mf.cross_validate."
            )
        check_alike({repr(name): statistics.description, "its scores": scores[name]._description})
    return [scores[name] for name in candidates]


def _without_fewer_rows(judged: Judged, counts: np.ndarray, names: list[str]) -> Judged:
    """A candidate that could not predict some of a key's rows has failed there."""
    counts = np.where(np.isnan(judged.values), np.nan, counts)
    has_fewer = counts < np.fmax.reduce(counts, axis=0)
    for name, fewer, own in zip(names, has_fewer, counts, strict=True):
        if fewer.any() and np.array_equal(fewer, ~np.isnan(own)):
            raise ValueError(
                f"{name!r} was scored on fewer rows than another candidate, for every key. Score "
                "them all on the same rows."
            )
        if fewer.any():
            warn(
                f"{name!r} was scored on fewer rows than another candidate for "
                f"{np.count_nonzero(fewer):,} keys, and is not chosen for those."
            )
    return judged._replace(values=np.where(has_fewer, np.nan, judged.values))


@np.errstate(all="ignore")
def by_scores(
    runner: Runner,
    candidates: Mapping[str, Statistics],
    numbers: np.ndarray,
    whole: Description,
    given: Mapping,
) -> Judged:
    """By the deviance if all are of one kind, and otherwise by the root mean squared error."""
    scores = _read_scores(candidates, given)
    places = np.array([numbers_in(runner, own._description, whole) for own in scores])
    losses = {own._loss for own in scores}
    name = "deviance" if len(losses) == 1 and None not in losses else "rmse"

    def of_each(field: str) -> list:
        return [gather(getattr(own, field), at) for own, at in zip(scores, places, strict=True)]

    status = _statuses(candidates.values(), numbers) | _statuses(scores, places)
    judged = _of_usable(name, of_each(name), status)
    judged = _without_fewer_rows(judged, np.array(of_each("nobs")), list(candidates))
    marks = list(map(_marks_of_scores, scores))
    return _without_unlike_rows(judged, marks, places, "Score them all on the same rows.")
