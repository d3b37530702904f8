"""What a benchmark job is, and helpers for writing one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Baseline:
    """The fastest of `runs` is the one to beat, by a factor of `target`."""

    runs: dict[str, Callable[[], Any]]
    target: float | None = None
    scale: float = 1.0  # a slow loop runs on a sample, and its time is multiplied by this


@dataclasses.dataclass(frozen=True)
class Case:
    """A job with its data in memory."""

    ours: Callable[[], Any]
    baselines: list[Baseline]


JOBS: dict[str, Callable[[], Case]] = {}


def job(name, *arguments):
    """Add a function that builds a `Case` to the table."""

    def register(build):
        JOBS[name] = functools.partial(build, *arguments)
        return build

    return register


def beat(name, run, target=None, scale=1.0):
    return Baseline({name: run}, target, scale)


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def make_stack(count, rows, terms):
    X = noise(0, count, rows, terms - 1)
    return X, X @ np.linspace(1, 2, terms - 1) + noise(1, count, rows)


def with_ones(X):
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def loop(name, fit_one, count, sample, target=None):
    """`fit_one(i)` for a sample of the problems, scaled to all of them."""
    return beat(name, lambda: [fit_one(i) for i in range(sample)], target, count / sample)


def size_name(count, rows, terms):
    short = (
        f"{count // 10**6}M" if count >= 10**6 else f"{count // 1000}k" if count >= 1000 else count
    )
    return f"{short}x{rows}x{terms}"
