"""What candidates are judged by, and where that can be compared between them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._kernels.batch.results import CENTRED, FAILED, NO_RESIDUAL_DF, NOT_CONVERGED, TOO_FEW_ROWS
from ..._warnings import warn
from ..collinearity import fitted_norms
from ..empirical_bayes.moderation import mean_responses
from ..statistics import Statistics
from .alignment import gather

_SAME = 1e-7  # two fits of the same rows agree on a summary of them to within this share
_DISCRETE = "binomial", "poisson", "negative_binomial"
_USE_SCORES = "Pass each candidate's scores as criterion=, from fit.score or mf.cross_validate."


class Judged(NamedTuple):
    """Arrays have a row for each candidate, and a column for each key."""

    name: str
    values: np.ndarray  # less is better; NaN where a candidate cannot be chosen
    status: np.ndarray
    defaults: np.ndarray | None = None  # by scores: the candidate of each key that has none, or -1


class Mark(NamedTuple):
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


def _marks_of_fits(statistics: Statistics) -> dict[str, Mark]:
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
    found = {name: Mark(values, np.abs(values)) for name, values in marks.items()}
    if means is not None:
        found["mean"] = Mark(means, np.abs(means) + np.nan_to_num(statistics.error_scale))
    return found


def find_unlike(
    judged: Judged, marks: list[dict[str, Mark]], numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The keys that have two candidates, and those where two were judged on different rows."""
    contested = np.zeros(judged.values.shape[1], bool)
    unlike = contested.copy()
    for a, b in itertools.combinations(range(len(marks)), 2):
        both = ~np.isnan(judged.values[[a, b]]).any(axis=0)
        contested |= both
        for name in marks[a].keys() & marks[b].keys():
            ours, theirs = ([gather(own, numbers[k]) for own in marks[k][name]] for k in (a, b))
            unlike |= both & (np.abs(ours[0] - theirs[0]) > _SAME * np.fmax(ours[1], theirs[1]))
    return contested, unlike


def of_usable(name: str, values: Any, status: np.ndarray) -> Judged:
    return Judged(name, np.where(status & (FAILED | NOT_CONVERGED), np.nan, values), status)


def statuses(records: Any, numbers: np.ndarray) -> np.ndarray:
    pairs = zip(records, numbers, strict=True)
    return np.array([gather(own.status, places, TOO_FEW_ROWS) for own, places in pairs], np.uint16)


@np.errstate(all="ignore")
def by_information(candidates: Mapping[str, Statistics], numbers: np.ndarray, name: str) -> Judged:
    """`numbers` has each candidate's fit for each key."""
    _check_likelihoods(candidates, name)
    fits = list(candidates.values())
    values = [gather(getattr(own, name), at) for own, at in zip(fits, numbers, strict=True)]
    status = statuses(fits, numbers)
    judged = of_usable(name, np.where(status & NO_RESIDUAL_DF, np.nan, values), status)
    contested, unlike = find_unlike(judged, list(map(_marks_of_fits, fits)), numbers)
    if not unlike.any():
        return judged
    reason = (
        f"the candidates' {name} is of different rows, responses or weights. A gap or a lag drops "
        "a row only from the models that use it; drop it from all."
    )
    if np.array_equal(unlike, contested):
        raise ValueError(f"No fit can be chosen: {reason}")
    warn(f"{np.count_nonzero(unlike):,} of {len(unlike):,} keys have no best fit: {reason}")
    return judged._replace(values=np.where(unlike, np.nan, judged.values))
