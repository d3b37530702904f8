"""What differs from other likelihoods once a Cox model is fitted."""

from typing import Any, Literal

import numpy as np

from ..._checks import check_choice
from ..._results.fit import Fit, Statistic
from ..._results.inference.comparison import refusal
from ..._results.rows.matching import read_new_rows
from ..._results.statistics import Statistics, derived
from ..._status import UnavailableError
from ..._types import Design, PerRow, Values
from ..likelihoods.results import LikelihoodTest
from .curves import Survival, survival_curves
from .proportional import TRANSFORMS, Proportionality, check_proportionality
from .tables import BASELINE

_SAME = 1e-8  # fits of the same risk sets agree on the null likelihood to within this share


class HazardStatistics(Statistics):
    @derived
    def bic(self) -> np.ndarray:
        """It counts the events, and not the rows (Volinsky and Raftery 2000)."""
        return np.log(self.events) * self.parameters - 2 * self.loglik


class HazardTest(LikelihoodTest):
    def check_sizes(self, small: Statistics) -> None:
        """Also refuses other risk sets, which change the likelihood that has no terms."""
        super().check_sizes(small)
        big = self.big
        differs = np.abs(small.null_loglik - big.null_loglik) > _SAME * np.abs(big.null_loglik)
        if not differs.any():
            return
        first = small.description.used
        second = big.description.used
        advice = "Partial likelihoods compare only over the same risk sets"
        for name in "strata", "entry":
            if (name in first) != (name in second) or first.get(name) != second.get(name):
                raise refusal(f"their {name}= differ. {advice}, so give both the same")
        unnamed = [name for name in ("strata", "entry") if first.get(name, "") is None]
        if unnamed and (differs & (small.count == big.count)).any():
            raise refusal(
                f"their {'= or '.join(unnamed)}= differ, or else their times, events, offsets or "
                f"weights. {advice}"
            )


class CoxFit(Fit):
    """What `mf.cox` returns."""

    events = Statistic("The number of rows that end in an event.")
    concordance = Statistic("Harrell's C: how often the higher risk of a pair has its event first.")
    null_loglik = Statistic("The log partial likelihood with every coefficient at zero.")
    iterations = Statistic("The steps taken.")

    def survival(
        self,
        X: Design,
        times: Any,
        *,
        strata: PerRow | None = None,
        offset: PerRow | None = None,
        by: Values | None = None,
        ahead: int = 0,
    ) -> Survival:
        """The chance that new rows have had no event by these times.

        Parameters
        ----------
        X, offset, by, ahead
            As for `predict`. The rows need no time and no event.
        times : number, or list of them
            The same for every row.
        strata : keys, optional
            The rows' strata. By default the column that the fit named, if any.

        Returns
        -------
        Survival
            With `estimate`, `stderr`, `conf_int()` and `tidy()`. A curve steps down at the fitted
            events, as in R's survfit, and is level after its stratum's last. It is NaN for a row
            that the fit does not identify, and in a stratum that had no event. Under `cov`, its
            errors come from each row's or cluster's influence on the hazard and the coefficients.

        References
        ----------
        Tsiatis, A. A. (1981). A large sample study of Cox's regression model. The Annals of
        Statistics 9, 93-108.

        Lin, D. Y. (2000). On fitting Cox's proportional hazards models to survey data. Biometrika
        87, 37-47.

        Examples
        --------
        >>> fit = mf.cox([1, 1, 0, 1, 0, 0], [1, 2, 3, 4, 5, 6], event=[1, 1, 1, 1, 0, 1])
        >>> fit.survival([0, 1], times=[2, 4]).estimate.round(2)
        array([[0.88, 0.69],
               [0.51, 0.13]])
        """
        statistics = self._statistics
        if BASELINE.name not in statistics.tables.outputs:
            raise UnavailableError("This fit kept no baseline hazard. Refit it with baseline=True.")
        rows = read_new_rows(statistics, X, offset=offset, by=by, ahead=ahead)
        return survival_curves(rows, times, strata)

    def test_proportional(
        self,
        X: Design,
        y: Values | None = None,
        *,
        transform: Literal["km", "rank", "identity", "log"] = "km",
        event: PerRow | None = None,
        strata: PerRow | None = None,
        entry: PerRow | None = None,
        offset: PerRow | None = None,
        weights: PerRow | None = None,
        freq_weights: PerRow | None = None,
        by: Values | None = None,
    ) -> Proportionality:
        """Tests that each term's effect stays the same over time, as R's cox.zph does.

        Parameters
        ----------
        X, y, event, strata, entry, offset, weights, freq_weights, by
            The rows that were fitted. A frame is enough if the fit named its columns.
        transform : {"km", "rank", "identity", "log"}
            The scale of time along which an effect may drift: the share that have had their event
            by the Kaplan-Meier curve, the time's rank, the time itself, or its logarithm.

        Returns
        -------
        Proportionality
            With a `pvalue` for each term, and last for all together. The statistics are R's, and
            so are the p-values under `tests="textbook"`. A fit that is `SEPARATED` has NaN.

        References
        ----------
        Grambsch, P. M. and Therneau, T. M. (1994). Proportional hazards tests and diagnostics based
        on weighted residuals. Biometrika 81, 515-526.

        Examples
        --------
        >>> frame = {"x": [1, 1, 0, 1, 0, 0], "time": [1, 2, 3, 4, 5, 6], "died": [1] * 6}
        >>> mf.cox("time ~ x", frame, event="died").test_proportional(frame).pvalue.round(2)
        array([0.79, 0.79])
        """
        statistics = self._statistics
        description = statistics.description
        check_choice(transform, "transform", TRANSFORMS)
        if description.cov != "classical":
            raise ValueError(
                f"The test assumes classical errors, not {description.cov}. Refit without cov=."
            )
        if description.row_order is not None:
            raise ValueError("test_proportional takes no windows. Fit one window's rows alone.")
        if not description.terms:
            raise ValueError("The model has no terms whose effects could change.")
        given: dict[str, Any] = {"weights": weights, "offset": offset, "by": by}
        rows = read_new_rows(statistics, X, y, with_response=True, needs_weights=True, **given)
        own = {"event": event, "strata": strata, "entry": entry, "freq_weights": freq_weights}
        return check_proportionality(rows, transform, own)
