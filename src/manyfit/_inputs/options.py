"""The keywords that estimators share."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from .._checks import check_choice, check_flag, is_count
from .._options import HAC, Cov, Decay, Nearest, Window, as_window, check_cov
from .._spec import LEAST_SQUARES, Role, Spec
from .._types import PerRow, TimeUnit
from .containers.dates import check_time_unit
from .holdout import HOLDOUT, Holdout


class Keywords(TypedDict, total=False):
    """The keywords of `ols`, which the other estimators share."""

    intercept: bool
    weights: PerRow | None
    freq_weights: PerRow | None
    absorb: PerRow | Sequence[PerRow] | None
    missing: Literal["drop", "raise"]
    min_obs: int | None
    cov: Cov
    tests: Literal["calibrated", "textbook"]
    by: PerRow | Sequence[PerRow] | None
    window: int | Window | None
    dim: Hashable | None
    time_unit: TimeUnit
    threads: int | None
    progress: bool | None


@dataclasses.dataclass(slots=True)
class Options:
    intercept: bool = True
    weights: Any = None
    freq_weights: Any = None
    absorb: Any = None
    missing: str = "drop"
    min_obs: int | None = None
    cov: Any = "classical"
    tests: str = "calibrated"
    by: Any = None
    window: Any = None
    dim: Any = None
    time_unit: str = "D"
    threads: int | None = None
    progress: bool | None = None
    spec: Spec = LEAST_SQUARES
    own: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the spec's, if given
    on: Any = None  # the order of each fit's rows: the window's or the estimator's, never HAC's
    holdout: Holdout | None = None  # in a cross-validation

    @classmethod
    def of(cls, spec: Spec, keywords: Mapping[str, Any], **own: Any) -> "Options":
        """`own` are the estimator's arguments that go with the rows."""
        if "data" in keywords:
            raise TypeError(f"Pass the data by position, as in mf.{spec.name}('y ~ x', frame).")
        holdout = keywords.get(HOLDOUT)
        if holdout is not None:
            keywords = {name: value for name, value in keywords.items() if name != HOLDOUT}
        for name in keywords:
            if not spec.takes(name) or name not in Keywords.__annotations__:
                raise TypeError(
                    f"mf.{spec.name} takes no {name}=. Of the shared options it takes "
                    f"{', '.join(k for k in Keywords.__annotations__ if spec.takes(k))}."
                )
        own = own and {name: value for name, value in own.items() if value is not None}
        return cls(**keywords, spec=spec, own=own, holdout=holdout)

    @property
    def calibrated(self) -> bool:
        return self.tests == "calibrated"

    def given(self, *roles: Role) -> dict[str, Any]:
        own = self.own
        role_of = self.spec.arguments
        return {name: own[name] for name in own if role_of[name] in roles} if own else {}

    def __post_init__(self) -> None:
        check_flag(self.intercept, "intercept")
        check_choice(self.missing, "missing", ("drop", "raise"))
        if self.min_obs is not None and not is_count(self.min_obs, 0):
            raise ValueError(f"min_obs is {self.min_obs!r}; pass a number of rows, or None.")
        check_cov(self.cov)
        check_choice(self.tests, "tests", ("calibrated", "textbook"))
        check_time_unit(self.time_unit)
        self.window = as_window(self.window)
        if not self.spec.kernels and isinstance(self.window, Decay | Nearest):
            raise ValueError(
                "This estimator has no standard errors for weights that are not precisions, so it "
                "takes a Rolling or an Expanding window only."
            )
        if self.own or self.window is not None:
            for on in *self.given("order").values(), getattr(self.window, "on", None):
                self.on = self.on if on is None else on
        if isinstance(self.window, Nearest) and isinstance(self.cov, HAC):
            raise ValueError("HAC errors need rows in time order, which neighbours do not have.")
