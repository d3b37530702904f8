"""The fits of all subsets: which has which controls, and their average."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ..._inputs.containers.labels import Label, along, free_name
from ..._inputs.keys.groups import plain_keys, take
from ..._results.description import Description
from ..._results.estimates.estimate import Estimate, Limits, wald_fields
from ..._results.fit import Fit
from ..._results.statistics import Statistics, cached, derived


def subset_labels(controls: tuple[str, ...], axis: int) -> list[Label]:
    """Each subset's number, and whether it has each control. The subsets are the last axis."""
    labels = [Label(free_name("subset", controls), "setting", axis)]
    marks = np.zeros((len(controls), 1 << len(controls)), bool)
    for j in range(len(controls)):  # the subsets so far, once more with this control
        for earlier in marks[:j]:
            earlier[1 << j : 2 << j] = earlier[: 1 << j]
        marks[j, 1 << j : 2 << j] = True
    for control, has_it in zip(controls, marks, strict=True):
        labels.append(Label(control, "setting", along(has_it, axis, axis + 1)))
    return labels


def control_marks(description: Description) -> dict[str, np.ndarray]:
    """For each control, whether each fit has it."""
    _, *labels = (label for label in description.labels if label.role == "setting")
    return {label.name: np.broadcast_to(label.codes, description.shape) for label in labels}


def without_subsets(description: Description, task: str) -> Description:
    """That of the other axes, if the subsets and nothing else run along the last."""
    last = len(description.shape) - 1
    others = [label for label in description.labels if label.role != "setting"]
    number = next(label for label in description.labels if label.role == "setting")
    if last < 0 or set(number.axes()) - {last} or any(last in own.axes() for own in others):
        raise ValueError(
            f"{task} needs the subsets, and nothing else, along the last axis. Select some as in "
            "fit[..., chosen], with one index for all groups and responses."
        )
    labels = [
        own if np.ndim(own.codes) == 0 else dataclasses.replace(own, codes=own.codes[..., 0])  # type: ignore[index]
        for own in others
    ]
    return description.replace(
        shape=description.shape[:-1],
        response_axes=max(description.response_axes - 1, 0),
        labels=labels,
    )


class SubsetStatistics(Statistics):
    """The tables keep no dependence among the terms, only which terms are in one."""

    @cached
    def _misleading(self) -> None:
        """Re-based terms were made NaN while the controls' columns were still at hand."""

    @derived
    def cov(self) -> np.ndarray:
        known = self.estimable
        plain = Statistics(self.tables, self.description.replace(coding=None), self.threads)
        return np.where(known[:, :, None] & known[:, None], plain.cov, np.nan)


def _bic_weights(statistics: Statistics, usable: np.ndarray) -> np.ndarray:
    """In proportion to exp(−BIC / 2), along each row of this mask. Perfect fits take it all."""
    bic = np.where(usable, statistics.bic.reshape(usable.shape), np.inf)
    if (is_perfect := bic == -np.inf).any():
        penalty = (np.log(statistics.count) * statistics.parameters).reshape(usable.shape)
        bic = np.where(is_perfect, penalty, np.where(is_perfect.any(1, keepdims=True), np.inf, bic))
    weights = np.exp((bic.min(axis=1, keepdims=True) - bic) / 2)
    return weights / weights.sum(axis=1, keepdims=True)


def _hull(limits: Limits, largest: list[Statistics], level: float) -> np.ndarray:
    """These limits, widened to those of each term in its largest fits."""
    own = limits(level)
    other = np.stack([fits.bounds(level)[..., k] for k, fits in enumerate(largest)], axis=-1)
    return np.stack([np.minimum(own[0], other[0]), np.maximum(own[1], other[1])])


@np.errstate(all="ignore")
def average(statistics: Statistics) -> Estimate:
    description = without_subsets(statistics.description, "average")
    problems = math.prod(description.shape)
    subsets = statistics.description.shape[-1]
    if not subsets:
        raise ValueError("There is nothing to average: this selection has no subsets.")
    shape = problems, subsets
    terms = description.terms
    estimate = np.empty((problems, len(terms)))
    variance = np.empty((problems, len(terms)))
    largest = []
    for k in range(len(terms)):
        coef = statistics.coef[:, k].reshape(shape)
        stderr = statistics.stderr[:, k].reshape(shape)
        usable = (statistics.estimable[:, k] & ~np.isnan(statistics.bic)).reshape(shape)
        weights = _bic_weights(statistics, usable)
        counts = weights != 0
        estimate[:, k] = np.sum(weights * coef, axis=1, where=counts)
        spread = stderr**2 + (coef - estimate[:, k, None]) ** 2
        variance[:, k] = np.sum(weights * spread, axis=1, where=counts)
        ranks = np.where(usable, statistics.rank.reshape(shape), -1)
        largest.append(statistics.of_fits(subsets * np.arange(problems) + ranks.argmax(axis=1)))
    df = np.fmin.reduce([fits.df_test for fits in largest])
    fields = wald_fields(
        description, (*description.shape, len(terms)), estimate, np.sqrt(variance), df
    )
    if description.tests == "calibrated":
        pvalue = np.column_stack([fits.pvalue[:, k] for k, fits in enumerate(largest)])
        fields["pvalue"] = np.maximum(fields["pvalue"], pvalue.reshape(fields["pvalue"].shape))
        fields["_limits"] = functools.partial(_hull, fields["_limits"], largest)
    return Estimate(terms=terms, **fields)


class SpecificationsFit(Fit):
    """What `mf.specifications` returns: the formula's terms under each subset of the controls."""

    @property
    def controls(self) -> tuple[str, ...]:
        """As they were given."""
        return tuple(control_marks(self._statistics.description))

    @property
    def keys(self) -> Any:
        """A record for each fit: any group's key, and for each control whether the fit has it."""
        if "keys" not in self.__dict__:
            self.__dict__["keys"] = self._records()
        return self.__dict__["keys"]

    def _records(self) -> Any:
        description = self._statistics.description
        marks = control_marks(description)
        fields: dict[str, np.ndarray] = {}
        for label in description.labels:
            if label.role == "group":
                codes = label.code_array(self.shape)
                keys = plain_keys(take(label.values, codes.ravel()))
                fields[free_name(str(label.name), marks)] = keys.reshape(codes.shape)
        fields |= marks
        records = np.empty(self.shape, [(name, own.dtype) for name, own in fields.items()])
        for name, own in fields.items():
            records[name] = own
        records.flags.writeable = False
        return records[()]

    def average(self) -> Estimate:
        """The mean of each term over the subsets, weighed by BIC.

        Subset k has the weight wₖ ∝ exp(−BICₖ / 2). The estimate is b = Σ wₖ·bₖ, and its variance
        is Σ wₖ·(seₖ² + (bₖ − b)²), which adds the variance between the models to that within them.
        A fit that has no BIC, or cannot estimate the term, is left out.

        BIC gives little weight to a confounder of modest effect, so b is biased, and b ± t·stderr
        covers too seldom. So the interval is widened to hold that of the largest subset, and the
        p-value is the greater of the two. With `tests="textbook"` they are Wald's alone.

        Returns
        -------
        Estimate
            Without the axis of subsets. Its degrees of freedom are the largest subset's.

        References
        ----------
        Hoeting, Madigan, Raftery and Volinsky (1999). Bayesian model averaging: a tutorial.
        Statistical Science 14, 382–417.

        Examples
        --------
        >>> frame = {"y": [1, 3, 2, 5, 4, 7], "x": [0, 1, 2, 3, 4, 5], "z": [0, 1, 0, 1, 0, 2]}
        >>> mf.specifications("y ~ x", frame, controls=["z"]).average().estimate.round(2)
        array([0.97, 0.73])
        """
        return average(self._statistics)
