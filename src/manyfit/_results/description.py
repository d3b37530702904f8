"""Everything about a fit that is not a number per fit: names, layout and method."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._inputs.cubes import CubeCoding
from .._inputs.keys import plain_keys, take
from .._inputs.labels import Label
from .._inputs.source import Coding
from .._kernels.families import FAMILIES, LINKS, Family
from .._status import UnavailableError

KERNEL_COV = "equal-variance sandwich"
_SQUARES = frozenset({"rss", "sigma", "r2", "r2_adj", "standardized_coef", "anova"})
_LIKELIHOOD = frozenset({"loglik", "aic", "bic", "compare"})
_F_TEST = frozenset({"fstat", "f_pvalue"})
_P_VALUES = frozenset({"tstat", "pvalue", "log_pvalue", "test", "anova"}) | _F_TEST
_ERRORS = frozenset({"stderr", "cov", "df_terms", "conf_int", "predict_interval"}) | _P_VALUES
_DESIGN = frozenset({"vif", "condition_number", "standardized_coef"})
_INFLUENCE = frozenset({"diagnostics"})
_NEW_ROW = frozenset({"a prediction interval for a new observation"})


class Estimator(NamedTuple):
    title: str
    lacks: frozenset[str] = frozenset()


ESTIMATORS = {
    "ols": Estimator("Least squares"),
    "gls": Estimator("Generalised least squares", _INFLUENCE),
    "glm": Estimator("Generalised linear model", _SQUARES - {"anova"} | _INFLUENCE | _NEW_ROW),
    "robust": Estimator(
        "Robust regression", _SQUARES - {"anova"} | _LIKELIHOOD | _INFLUENCE | _NEW_ROW
    ),
    "quantile": Estimator(
        "Quantile regression", _SQUARES - {"anova"} | _LIKELIHOOD | _INFLUENCE | _NEW_ROW
    ),
    "ridge": Estimator("Ridge regression", _ERRORS | _LIKELIHOOD | _DESIGN | _INFLUENCE),
    "bayes": Estimator(
        "Bayesian regression", _P_VALUES | _LIKELIHOOD | _DESIGN | _INFLUENCE | {"r2_adj"}
    ),
    "tls": Estimator(
        "Errors-in-variables regression",
        _SQUARES - {"sigma", "rss"} | _LIKELIHOOD | _DESIGN | _INFLUENCE | _NEW_ROW,
    ),
    "curve_fit": Estimator(
        "Nonlinear least squares", _F_TEST | _INFLUENCE | {"vif", "standardized_coef", "anova"}
    ),
    "fama_macbeth": Estimator(
        "Fama–MacBeth regression", _SQUARES - {"r2"} | _LIKELIHOOD | _DESIGN | _INFLUENCE | _NEW_ROW
    ),
}


class RowOrder(NamedTuple):
    """How the rows of a windowed fit follow each other. The fields are those of `Windows`."""

    rows: int
    order: np.ndarray | None
    edges: np.ndarray | None  # None for neighbourhoods, which have no past
    tied: np.ndarray | None


@dataclasses.dataclass(slots=True)
class Description:
    estimator: str
    shape: tuple[int, ...]
    response_axes: int
    labels: list[Label]
    terms: tuple[str, ...]
    intercept: bool
    coding: Coding
    response_name: str = "y"
    library: str | None = None
    cov: str = "classical"
    # The arguments that went with the rows, each with its column's name if it can be found by one.
    used: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as a GLM's family
    row_order: RowOrder | None = None
    # Of the input, to know its columns and rows again.
    memory: dict[str, Any] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "Description":
        return dataclasses.replace(self, **changes)

    @property
    def family(self) -> Family | None:
        if "family" not in self.settings:
            return None
        return Family(FAMILIES.index(self.settings["family"]), LINKS.index(self.settings["link"]))

    @property
    def cube(self) -> CubeCoding | None:
        reader = getattr(self.coding, "reader", self.coding)
        return reader if isinstance(reader, CubeCoding) else None

    def with_cube(self, **changes: Any) -> "Description":
        old: Any = self.coding
        cube = dataclasses.replace(getattr(old, "reader", old), **changes)
        return self.replace(
            coding=cube if old is self.cube else dataclasses.replace(old, reader=cube)
        )

    def cube_dims(self) -> list[Any]:
        """The name of each axis. That of groups or windows has none."""
        cube = self.cube
        assert cube is not None and cube.batch is not None
        keyed = len(self.shape) - len(cube.batch) - len(cube.responses)
        return [*cube.batch, *[None] * keyed, *cube.responses]

    def lacks(self, name: str) -> bool:
        if "kernel" in self.settings and name in _LIKELIHOOD | _INFLUENCE:
            return True
        return name in ESTIMATORS[self.estimator].lacks

    def require(self, name: str) -> None:
        if self.lacks(name):
            raise self.unavailable(name)

    def unavailable(self, name: str) -> UnavailableError:
        weighted = " with decay or distance weights" * ("kernel" in self.settings)
        return UnavailableError(f"mf.{self.estimator}{weighted} does not define {name}.")

    def varying(self, role: str) -> list[Label]:
        """The labels of this role that differ between the fits."""
        labels = [label for label in self.labels if label.role == role]
        return [label for label in labels if isinstance(label.codes, int) or label.codes.ndim]


def name_fit(description: Description, fit: int) -> str:
    place, parts = np.unravel_index(fit, description.shape), []
    for label in description.labels:
        code = (
            place[label.codes]
            if isinstance(label.codes, int)
            else np.broadcast_to(label.codes, description.shape)[place]
        )
        value = (
            code if label.values is None else plain_keys(take(label.values, np.array([code])))[0]
        )
        parts.append(
            f"{label.name}={str(value)!r}" if isinstance(value, str) else f"{label.name}={value}"
        )
    return " ".join(parts)
