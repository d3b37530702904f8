"""Scores taken again, on those of each key's rows that its candidates all predicted."""

from typing import NamedTuple

import numpy as np

from ..validation.kept_rows import RowLosses
from ..validation.scores import Scores

LEAST_SHARE = 0.5  # of the most rows that any candidate predicted: fewer would be a poor judge
_SAME = 1e-6  # a response may have been held in single precision


class AlignedRows(NamedTuple):
    """The first has a value for each row, and the others for each candidate and row."""

    keys: np.ndarray  # or the number of keys, for a row that has none
    weights: np.ndarray
    losses: np.ndarray


def _means(keys: np.ndarray, weights: np.ndarray, losses: np.ndarray, count: int) -> np.ndarray:
    totals = np.bincount(keys, np.where(weights > 0, weights * losses, 0), count + 1)
    return (totals / np.bincount(keys, weights, count + 1))[:count]


def _read(scores: Scores, places: np.ndarray, name: str) -> RowLosses | None:
    """By the keys' numbers. None if its rows are gone, or have been changed since."""
    if scores._rows is None:
        return None
    rows = scores._rows.losses(scores._description, name == "deviance")
    stated = np.ravel(scores.deviance if name == "deviance" else scores.rmse**2)
    means = _means(rows.fits % (len(stated) + 1), rows.weights, rows.losses, len(stated))
    rounding = _SAME**2 * np.nanmedian(np.append(stated, 0))  # of a perfect prediction
    if (np.abs(means - stated) > _SAME * np.abs(stated) + rounding).any():
        return None
    keys = np.full(len(stated) + 1, -1)
    keys[places[places >= 0]] = np.flatnonzero(places >= 0)
    return rows._replace(fits=keys[rows.fits])


def _agree(values: list[np.ndarray], is_scored: np.ndarray, tolerance: float) -> bool:
    """In each row, among the candidates that scored it."""
    known = np.where(is_scored, values, np.nan)
    low = np.fmin.reduce(known)
    return not (np.fmax.reduce(known) - low > tolerance * np.abs(low)).any()


def side_by_side(scores: list[Scores], places: np.ndarray, name: str) -> AlignedRows | None:
    """None unless all were scored on one table. `places` has each one's number for each key."""
    read = [_read(own, at, name) for own, at in zip(scores, places, strict=True)]
    parts = [own for own in read if own is not None]
    if len(parts) < len(scores) or len({len(own.fits) for own in parts}) > 1:
        return None
    keys, observed, losses, weights = map(list, zip(*parts, strict=True))
    is_scored = (np.array(weights) > 0) & (np.array(keys) >= 0)
    tolerances = (keys, 0), (observed, _SAME), (weights, _SAME)
    if not all(_agree(values, is_scored, tolerance) for values, tolerance in tolerances):
        return None
    of_rows = np.where(is_scored, keys, -1).max(axis=0) % (places.shape[1] + 1)
    return AlignedRows(of_rows, np.where(is_scored, weights, 0), np.array(losses))


def on_shared_rows(rows: AlignedRows, is_usable: np.ndarray) -> np.ndarray:
    """Each candidate's mean loss for each key.

    Candidates join from that of most rows down. One that would leave too few to share gets NaN.
    """
    count = is_usable.shape[1]

    def for_each_key(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(rows.keys[chosen], minlength=count + 1)

    is_usable = np.pad(is_usable, [(0, 0), (0, 1)])
    is_scored = (rows.weights > 0) & is_usable[:, rows.keys]
    counts = np.array([*map(for_each_key, is_scored)])
    fewest = np.maximum(LEAST_SHARE * counts.max(axis=0), 1)
    is_shared = np.ones(len(rows.keys), bool)
    has_joined = np.zeros(counts.shape, bool)
    for candidates in np.argsort(-counts, axis=0, kind="stable"):
        narrowed = is_shared & is_scored[candidates[rows.keys], np.arange(len(rows.keys))]
        joins = for_each_key(narrowed) >= fewest
        has_joined[candidates, np.arange(count + 1)] = joins
        is_shared = np.where(joins[rows.keys], narrowed, is_shared)
    pairs = zip(rows.weights * is_shared, rows.losses, strict=True)
    means = [_means(rows.keys, weights, losses, count) for weights, losses in pairs]
    return np.where(has_joined[:, :count], means, np.nan)
