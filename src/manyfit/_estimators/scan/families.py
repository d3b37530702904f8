"""The models that a scan can fit to each pair: least squares, a GLM, or Cox's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import numpy as np

from ..._checks import check_choice, check_flag
from ..._engine.tables import Tables
from ..._inputs.options import Options
from ..._inputs.sample import Sample
from ..._kernels.batch.results import INVALID_DATA
from ..._spec import LEAST_SQUARES, Spec
from .. import cox, glm
from ..families.names import FamilyName, check_family, family_of
from ..ols import solve_least_squares

OWN_ROWS = "offset", "event", "strata", "entry"  # the arguments that only some models take


class Model(NamedTuple):
    spec: Spec
    settings: dict
    kinship: Any
    shares_event: bool = False  # all its responses have the same `event`

    def default_cov(self, has_interaction: bool) -> str:
        """A variance that is estimated may differ with e, and would pass for an interaction."""
        estimated = self.spec is LEAST_SQUARES
        if self.spec is glm.SPEC:
            estimated = self.settings["estimates_dispersion"] or family_of(self.settings).free
        return "HC3" if estimated and has_interaction else "classical"

    def options(self, keywords: dict) -> Options:
        shared = dict(keywords)
        own = {name: shared.pop(name) for name in OWN_ROWS}
        if shared["missing"] == "mean":  # which is for G
            shared["missing"] = "drop"
        if self.spec is cox.SPEC:
            del shared["intercept"], shared["absorb"]
        return Options.of(self.spec, shared, **own)

    def solver(self, terms: int) -> Callable[[Sample], Tables]:
        """It tests at least so many of the last terms."""
        if self.spec is LEAST_SQUARES:
            return solve_least_squares
        if self.spec is cox.SPEC:
            return functools.partial(_solve_cox, self.shares_event, last_only=terms == 1)
        method = glm.method_of(self.settings)
        return functools.partial(glm.solve, method=method, spec=glm.SPEC, last_only=terms == 1)


def _solve_cox(shares_event: bool, sample: Sample, last_only: bool) -> Tables:
    """A wrong code in the one column of events spoils every pair, so the call is refused."""
    tables = cox.solve(sample, last_only=last_only)
    if shares_event and tables.seen & INVALID_DATA:
        event = sample.data.named["event"].floats()
        is_wrong = (event != 0) & (event != 1) & ~np.isnan(event)
        if (is_wrong & ~sample.data.response.missing()).any():
            raise ValueError(
                f"event has the value {event[is_wrong][0]:g}; it must be 1 where a time ends in an "
                "event, and 0 if censored. For a status of 1 and 2, pass event=(status == 2)."
            )
    return tables


def _check_survival(link: Any, power: Any, firth: Any, keywords: dict) -> None:
    if keywords["event"] is None:
        raise TypeError("family='cox' needs event=: 1 where a time ends in one, and 0 if censored.")
    if link is not None or power is not None or check_flag(firth, "firth"):
        raise ValueError("family='cox' takes no link, power or firth.")
    if keywords["absorb"] is not None or not check_flag(keywords["intercept"], "intercept"):
        raise ValueError(
            "family='cox' takes no intercept= or absorb=. For a baseline hazard in each group, "
            "pass strata=."
        )


def choose_model(
    family: Any, link: Any, power: Any, firth: Any, kinship: Any, keywords: dict
) -> Model:
    check_choice(family, "family", (*get_args(FamilyName), "cox"))
    if family == "cox":
        _check_survival(link, power, firth, keywords)
        return Model(cox.SPEC, {"family": family}, kinship, np.ndim(keywords["event"]) < 2)
    for name in OWN_ROWS[1:]:
        if keywords[name] is not None:
            raise ValueError(f"{name}= is for survival times; pass family='cox' as well.")
    settings = check_family(family, link, None, power, firth)
    if family == "gaussian" and link in (None, "identity") and keywords["offset"] is None:
        return Model(LEAST_SQUARES, {}, kinship)
    return Model(glm.SPEC, settings, kinship)
