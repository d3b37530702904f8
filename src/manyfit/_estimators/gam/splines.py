"""Mixtures of cubic B-splines.

A P-spline with coefficients b has the penalty ‖Db‖², where D takes second differences. Writing b as
a straight line plus D⁺u makes that ‖u‖², so the columns B·D⁺ need only a ridge.
"""

import functools

import numpy as np

from ..._jit.decorators import entry
from ..._jit.views import Floats, Ints, Table


@functools.lru_cache(16)
def wiggles(size: int) -> np.ndarray:
    """Mixtures of this many B-splines, of which each has one second difference of 1."""
    return np.ascontiguousarray(np.linalg.pinv(np.diff(np.eye(size), 2, axis=0)))


@functools.lru_cache(16)
def modes(size: int) -> np.ndarray:
    """The rotation of the `wiggles` into the penalty's eigenvectors, with the smoothest first."""
    return np.linalg.svd(wiggles(size), full_matrices=False)[2].T


@functools.lru_cache(16)
def cycles(size: int) -> np.ndarray:
    """As `wiggles`, for splines around a circle, of which the first three come again at the end.

    That penalty's eigenvectors are waves. One of frequency ω has second differences of
    4·sin²(ω / 2) times itself. They come in pairs, with the slowest first.
    """
    waves = np.arange(1, size)
    frequencies = 2 * np.pi * ((waves + 1) // 2) / size
    angles = np.arange(size + 3)[:, None] * frequencies
    mixtures = np.where(waves % 2, np.cos(angles), np.sin(angles))
    return mixtures / np.linalg.norm(mixtures[:size], axis=0) / (4 * np.sin(frequencies / 2) ** 2)


@entry
def mix_splines(places: Floats, mixing: Table, slopes: bool, out: Table) -> int:
    """With equal steps between the knots. `out` has a row for each column of `mixing`. Beyond 0
    and 1 they go straight on. With `slopes`, their derivatives by the place.
    """
    steps = mixing.size - 3
    for i in range(places.size):
        place = places[i] * steps
        inside = min(place, float(steps)) if place > 0.0 else 0.0
        k = min(int(inside), steps - 1)
        t = inside - k
        beyond = place - inside
        # The four splines that are not zero here, each continued along its tangent.
        first = (1.0 - t) * (1.0 - t) * ((1.0 - t) / 6 - beyond / 2)
        last = t * t * (t / 6 + beyond / 2)
        second = 2 / 3 + t * t * (t / 2 - 1.0) + beyond * t * (1.5 * t - 2.0)
        third = 1.0 - first - second - last
        if slopes:
            first = -steps * (1.0 - t) * (1.0 - t) / 2
            second = steps * t * (1.5 * t - 2.0)
            last = steps * t * t / 2
            third = -first - second - last
        for j in range(out.size):
            left = first * mixing[k, j] + second * mixing[k + 1, j]
            out[j, i] = left + third * mixing[k + 2, j] + last * mixing[k + 3, j]
    return 0


@entry
def mix_uneven_splines(
    places: Floats, fits: Ints, knots: Table, mixing: Table, slopes: bool, out: Table
) -> int:
    """The same on each fit's own knots, which include three beyond either end. By the recurrence
    of Cox and de Boor, whose quadratics also give the slopes.
    """
    for i in range(places.size):
        t = knots[fits[i]]
        x = min(places[i], t[mixing.size]) if places[i] > t[3] else t[3]
        beyond = places[i] - x
        k = 3
        while k < mixing.size - 1 and x >= t[k + 1]:
            k += 1
        rising = (x - t[k]) / (t[k + 1] - t[k])
        left = (1.0 - rising) / (t[k + 1] - t[k - 1])
        right = rising / (t[k + 2] - t[k])
        # The three quadratics, each over the span of its knots.
        a = left * (t[k + 1] - x) / (t[k + 1] - t[k - 2])
        b = (left * (x - t[k - 1]) + right * (t[k + 2] - x)) / (t[k + 2] - t[k - 1])
        c = right * (x - t[k]) / (t[k + 3] - t[k])
        moved = x + 3.0 * beyond
        first = a * (t[k + 1] - moved)
        second = a * (moved - t[k - 2]) + b * (t[k + 2] - moved)
        third = b * (moved - t[k - 1]) + c * (t[k + 3] - moved)
        last = c * (moved - t[k])
        if slopes:
            first = -3.0 * a
            second = 3.0 * (a - b)
            third = 3.0 * (b - c)
            last = 3.0 * c
        for j in range(out.size):
            half = first * mixing[k - 3, j] + second * mixing[k - 2, j]
            out[j, i] = half + third * mixing[k - 1, j] + last * mixing[k, j]
    return 0
