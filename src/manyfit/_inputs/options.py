"""The keywords that estimators share."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypedDict

from .._options import HAC, Decay, Nearest, as_window, check_cov, is_count
from .dates import check_time_unit


class Keywords(TypedDict, total=False):
    """The keywords of `ols`, which the other estimators share."""

    intercept: bool
    weights: Any
    missing: str
    min_obs: int | None
    cov: Any
    by: Any
    window: Any
    dim: Any
    time_unit: str
    threads: int | None
    progress: bool | None


@dataclasses.dataclass(slots=True)
class Options:
    intercept: bool = True
    weights: Any = None
    missing: str = "drop"
    min_obs: int | None = None
    cov: Any = "classical"
    by: Any = None
    window: Any = None
    dim: Any = None
    time_unit: str = "D"
    threads: int | None = None
    progress: bool | None = None
    offset: Any = None
    on: Any = None  # the order of each fit's rows: the window's or the estimator's, never HAC's
    numbered: bool = False  # each row's number in the input is an extra column
    kernels: bool = True  # the estimator can weigh rows by age or distance

    @classmethod
    def of(
        cls, estimator: str, keywords: Mapping[str, Any], without: tuple[str, ...] = (), **more: Any
    ) -> "Options":
        """`without` are the keywords that make no sense for this estimator."""
        known = [name for name in Keywords.__annotations__ if name not in without]
        for name in keywords:
            if name not in known:
                raise TypeError(
                    f"mf.{estimator} takes no {name}=. Of the shared options it takes "
                    f"{', '.join(known)}."
                )
        return cls(**keywords, **more)

    def __post_init__(self) -> None:
        if self.intercept not in (True, False):
            raise TypeError(f"intercept is {self.intercept!r}; pass True or False.")
        if self.missing not in ("drop", "raise"):
            raise ValueError(f"missing is {self.missing!r}; pass 'drop' or 'raise'.")
        if self.min_obs is not None and not is_count(self.min_obs, 0):
            raise ValueError(f"min_obs is {self.min_obs!r}; pass a number of rows, or None.")
        check_cov(self.cov)
        check_time_unit(self.time_unit)
        self.window = as_window(self.window)
        if not self.kernels and isinstance(self.window, Decay | Nearest):
            raise ValueError(
                "This estimator has no standard errors for weights that are not precisions, so it "
                "takes a Rolling or an Expanding window only."
            )
        if (on := getattr(self.window, "on", None)) is not None:
            self.on = on
        if isinstance(self.window, Nearest) and isinstance(self.cov, HAC):
            raise ValueError("HAC errors need rows in time order, which neighbours do not have.")
