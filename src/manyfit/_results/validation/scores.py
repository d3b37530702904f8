"""What `Fit.score` and `cross_validate` return."""

import dataclasses
from typing import Any

import numpy as np

from ..._kernels.batch.results import INVALID_DATA, TOO_FEW_ROWS
from ..._kernels.validation import scores as columns
from ..._status import status_name
from ..description import Description
from ..records import Keyed
from ..tables import build, status_column
from .kept_rows import KeptRows

_NUMBERS = "nobs", "rmse", "mae", "r2", "deviance", "coverage", "auc"


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Scores(Keyed):
    """How well each fit predicts some rows. Each score has the fits' shape.

    Means are weighted by the rows' weights. A score that a model does not define is NaN.

    Attributes
    ----------
    nobs
        The rows scored: those that have a response and a prediction. A row with a level that
        its fit never saw has no prediction.
    rmse, mae
        The root of the mean squared error, and the mean absolute error, on the scale of the
        formula's response. A response of more than two levels has neither.
    r2
        One less the squared errors over the squares about these rows' own mean. It can be negative.
    deviance
        The mean of the rows' deviances: a GLM's own; −2 log-likelihood for levels, choices and
        `mle`; twice the pinball loss for a quantile; −2 log partial likelihood for `cox`; and
        otherwise the squared error.
    coverage
        The share of rows inside their 95% prediction intervals, if the model has those.
    auc
        For a response of yes or no, the chance that a yes has a greater prediction than a no.
        For `cox`, the concordance.
    status
        The bits of `Status`. A fit with no row to score is `TOO_FEW_ROWS`.
    predictions
        What each row was scored by, in the shape of `Fit.predict`'s answer.

    Examples
    --------
    >>> scores = mf.ols([0, 1, 2, 3], [1, 3, 2, 5]).score([4, 5], [5, 8])
    >>> print(f"{scores.nobs} rows, rmse {scores.rmse:.2f}")
    2 rows, rmse 1.05
    """

    nobs: Any
    rmse: Any
    mae: Any
    r2: Any
    deviance: Any
    coverage: Any
    auc: Any
    status: Any
    predictions: Any
    _description: Description
    _loss: str | None  # the name of the deviance; None if no two models' can be compared
    _rows: KeptRows | None = None

    @classmethod
    def _of(
        cls,
        description: Description,
        table: np.ndarray,
        auc: np.ndarray,
        status: np.ndarray,
        **others: Any,
    ) -> "Scores":
        """From the kernel's table, which it takes over, and the `status` of the fits."""
        count = table[:, columns.SCORED]
        status = status.astype(np.uint16)
        status[np.isnan(count)] |= INVALID_DATA
        status[(count == 0) & (status & INVALID_DATA == 0)] |= TOO_FEW_ROWS
        failed = np.flatnonzero(status & (TOO_FEW_ROWS | INVALID_DATA))
        table[failed] = np.nan
        auc[failed] = np.nan
        count[failed] = 0
        flat = {
            "nobs": count.astype(np.int64),
            "rmse": table[:, columns.RMSE],
            "mae": table[:, columns.MAE],
            "r2": table[:, columns.R2],
            "deviance": table[:, columns.MEAN_DEVIANCE],
            "coverage": table[:, columns.COVERAGE],
            "auc": auc,
            "status": status,
        }
        for values in flat.values():
            values.flags.writeable = False
        shaped: dict = {
            name: values.reshape(description.shape)[()] for name, values in flat.items()
        }
        return cls(**shaped, _description=description, **others)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds none of the caller's rows."""
        return vars(self) | {"_rows": None}

    @property
    def shape(self) -> tuple[int, ...]:
        """As the fit's."""
        return self._description.shape

    def _columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_NUMBERS, "status")}

    def _shown(self) -> dict[str, Any]:
        shown = {k: v for k, v in self._columns().items() if not np.isnan(v).all()}
        codes, places = np.unique(self.status, return_inverse=True)
        return shown | {"status": np.array([*map(status_name, codes)], object)[places]}

    def tidy(self) -> Any:
        """The scores as a table, with the fits' keys.

        Returns
        -------
        frame
            With a row for each fit, in the input's frame library.

        Examples
        --------
        >>> scores = mf.ols([0, 1, 2, 3], [1, 3, 2, 5]).score([4, 5], [5, 8])
        >>> scores.tidy()[["nobs", "mae", "status"]].round(2)
           nobs   mae status
        0     2  0.95     OK
        """
        flat = {name: np.ravel(getattr(self, name)) for name in _NUMBERS}
        return build(self._description, flat | {"status": status_column(np.ravel(self.status))})
