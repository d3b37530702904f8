"""The fits that are chosen among."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..fit import Fit
from .alignment import check_alike, numbers_in, with_all_keys


def check_candidates(fits: Any) -> None:
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError(
            "best takes a dict of named fits, such as {'flat': a, 'seasonal': b}, and got "
            f"{fits!r:.60}."
        )
    for name, fit in fits.items():
        if not isinstance(name, str):
            raise TypeError(f"A candidate's name is {name!r}; name each with text.")
        if not isinstance(fit, Fit):
            hint = " Call its compute() first." if hasattr(fit, "compute") else ""
            raise TypeError(f"The candidate {name!r} is a {type(fit).__name__}, not a Fit.{hint}")
        description = fit._statistics.description
        if description.lacks("predict"):
            raise ValueError(f"{name!r} is no candidate: {description.unavailable('predict')}")
        if description.varying("row"):
            raise ValueError(f"{name!r} has windows. Pass its latest() to choose for each series.")


class Candidates:
    """Matched by their keys."""

    def __init__(self, fits: Mapping[str, Fit]) -> None:
        self.fits = dict(fits)
        self.statistics = {name: fit._statistics for name, fit in fits.items()}
        self.runner = next(iter(self.statistics.values())).runner()
        parts = {repr(name): own.description for name, own in self.statistics.items()}
        check_alike(parts)
        self.description = with_all_keys(self.runner, [*parts.values()])
        # For each candidate and key, the number of its fit or -1.
        self.numbers = np.array(
            [numbers_in(self.runner, k, self.description) for k in parts.values()]
        )
        self.sizes = np.array([len(fit.terms) for fit in fits.values()])
