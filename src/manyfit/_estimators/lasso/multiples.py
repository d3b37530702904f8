"""Reads `penalty=`, the multiple of the penalty that each slope bears."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._inputs.containers.arrays import as_block
from ..._inputs.containers.frames import library_of
from ..._inputs.containers.shapes import broadcast
from ..._inputs.containers.source import INTERCEPT, read_block
from ..._inputs.spelling import find_name
from ..._results.finish import in_part
from ..._results.inference.restrictions import names_a_term, read_restrictions
from ..arguments import in_order_of_fits, in_order_of_terms
from ..cross_products import Start

_FREE_INTERCEPT = "The intercept is never penalised; leave it out of penalty, or give it 0."


def _is_named(penalty: Any) -> bool:
    """Whether it is a dict, or a Series with text for labels."""
    if library_of(penalty) == "pandas" and getattr(penalty, "ndim", 0) == 1:
        return any(isinstance(label, str) for label in getattr(penalty, "index", ()))
    return isinstance(penalty, Mapping)


def _terms_named(start: Start, label: Any, places: dict[str, int]) -> list[int]:
    """One term, or all those of a formula's factor or interaction."""
    description = start.description
    if label in places:
        return [places[label]]
    if isinstance(label, str):
        if (place := find_name(label, description.terms)) is not None:
            return [place]
        if names_a_term(description, label):
            return read_restrictions(description, label, 0)[0].argmax(axis=1).tolist()
    raise ValueError(
        f"penalty names {label!r}, and the terms are {', '.join(description.terms[:20])}."
    )


def _of_slopes(start: Start, of_terms: np.ndarray) -> np.ndarray:
    """Without the value of any intercept, which is first on the last axis."""
    first = int(start.description.intercept)
    if of_terms[..., :first].any():
        raise ValueError(_FREE_INTERCEPT)
    return of_terms[..., first:]


def _by_name(start: Start, penalty: Any) -> np.ndarray:
    terms = start.description.terms
    places = {name: k for k, name in enumerate(terms)}
    multiples = np.ones(len(terms))
    multiples[: start.description.intercept] = 0
    is_given = np.zeros(len(terms), bool)
    labels, values = zip(*penalty.items(), strict=True) if len(penalty) else ((), ())
    numbers = as_block(list(values), "penalty").floats()
    if numbers.ndim != 1:
        raise ValueError("By name, penalty has one number for each term.")
    for label, number in zip(labels, numbers, strict=True):
        named = _terms_named(start, label, places)
        if is_given[named].any():
            raise ValueError(f"penalty gives {label} twice; keep one.")
        is_given[named] = True
        multiples[named] = number
    return _of_slopes(start, multiples)


def _by_place(start: Start, penalty: Any) -> np.ndarray:
    """With the slopes on a last axis. A table's rows and columns are matched by any labels."""
    if start.sample is not None and np.ndim(penalty) > 1:
        penalty = in_order_of_fits(start.sample, penalty, "penalty")
    has_intercept = INTERCEPT in list(getattr(penalty, "columns", ()))
    names = start.description.terms if has_intercept else start.names
    values = read_block(in_order_of_terms(penalty, names, "penalty"), "penalty", "D").floats()
    return _of_slopes(start, values) if has_intercept else values


def read_multiples(start: Start, penalty: Any) -> np.ndarray:
    """One row for all fits, or one for each."""
    slopes = len(start.names)
    is_trial = in_part.get() and not slopes  # of a lazy call, whose factors have no levels yet
    if penalty is None or is_trial:
        return np.ones((1, slopes))
    if np.isscalar(penalty):
        raise TypeError(
            f"penalty is {penalty!r:.40}; pass a factor for each term, as in penalty={{'age': 0}}. "
            "The strength is alpha=, and the mix of L1 and L2 is l1_ratio=."
        )
    values = _by_name(start, penalty) if _is_named(penalty) else _by_place(start, penalty)
    if not (values >= 0).all():
        raise ValueError(f"penalty has {values[~(values >= 0)][0]}; each must be 0 or more.")
    if values.shape == (slopes,):
        return np.array(values[None], order="C")
    shape = (*start.description.shape, slopes)
    if (
        values.ndim != len(shape)
        or values.shape[-1] != slopes
        or broadcast(values.shape, shape) != shape
    ):
        raise ValueError(
            f"penalty has shape {values.shape}; pass one value for each of the {slopes} slopes "
            f"({', '.join(start.names[:20])}), or a row of them for each fit. An intercept "
            "is never penalised, and takes none."
        )
    return np.array(np.broadcast_to(values, shape).reshape(-1, slopes), order="C")
