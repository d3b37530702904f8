"""What a scan's `Fit` defines, and how its pairs or its hits are labelled."""

import dataclasses
from typing import Any

import numpy as np

from ..._inputs.containers.labels import Label
from ..._kernels.batch.results import FAILED, RANK_SHIFT
from ..._results.combine import NUMBERED
from ..._results.description import TESTS, Description
from ..._results.fit import Fit, Statistic
from ..._results.statistics import cached, derived
from ..._spec import WALD, Output, Spec
from ..glm.results import OuterLimits
from .pairs import WholeFits

TERMS = "x", "x:e"
PREDICTOR = "predictor"
FWER = Output("pvalue_fwer", public=True)
# In a memory: the fingerprint of the G that `pvalue_fwer` allows for. It is None once scans of
# several are joined, since that p-value then allows for only a part of the tests.
PERMUTED_AMONG = "permuted_among"


class ScanFit(Fit):
    """What `mf.scan` returns."""

    pvalue_fwer = Statistic("With `draws`, the family-wise p-value among its response's pairs.")


class ScanStatistics(OuterLimits):
    def public_outputs(self) -> list[Output]:
        is_stale = self.description.memory.get(PERMUTED_AMONG, ()) is None
        return [own for own in super().public_outputs() if not (is_stale and own.name == FWER.name)]

    @cached
    def error_scale(self) -> np.ndarray:
        return self.tables.stderr[:, 0]

    @derived
    def sigma(self) -> np.ndarray:
        return self.residual_norm / np.sqrt(self.df_resid)

    @cached
    def df_resid(self) -> np.ndarray:
        def rows_less_rank(nobs: np.ndarray, flags: np.ndarray) -> np.ndarray:
            return np.where(flags & FAILED, np.nan, nobs - (flags >> RANK_SHIFT))

        return self.runner().rowwise(rows_less_rank, self.tables.nobs, self.tables.flags)


SPEC = Spec(
    "scan",
    "Scan",
    WALD - {"predict_interval", "scale"} | {"rss", "sigma"},
    (FWER, Output("outer_stretch", per="term", absent=1)),  # the second is only in old files
    without=("by", "window", "time_unit", "min_obs"),
    absorbs=True,
    default_term=-1,
    derives=ScanStatistics,
    returns=ScanFit,
)


def describe_pairs(whole: WholeFits, names: Any, count: int) -> Description:
    """Of `count` predictors by the responses."""
    like = whole.description
    has_squares = not {"family", "kinship"} & like.settings.keys()
    labels = [Label(PREDICTOR, "batch" if names is None else "group", 0, names)]
    labels += [dataclasses.replace(label, codes=1) for label in like.labels]
    return like.replace(
        estimator=SPEC.name,
        shape=(count, *whole.responses.shape),
        labels=labels,
        terms=TERMS[: whole.terms],
        intercept=False,
        used={},
        memory={},
        effects=(),
        undefined=() if has_squares else ("rss", "sigma"),
    )


def describe_listed(
    description: Description,
    predictors: np.ndarray,
    responses: np.ndarray,
    marks: list[list[int]],
    tests: int | None,
) -> Description:
    """Of these pairs alone, which may be the hits among so many `tests`.

    `marks` are the fingerprints of G and of y: an axis with no names keeps its own, so that numbers
    from different matrices are not confused.
    """
    labels = [
        Label(label.name, "group", 0, codes if label.values is None else label.values[codes])
        for label, codes in zip(description.labels, [predictors, responses], strict=False)
    ]
    numbered = {
        label.name: [mark]
        for label, mark in zip(description.labels, marks, strict=False)
        if label.values is None
    }
    memory = description.memory | {NUMBERED: numbered}
    if tests is not None:
        memory[TESTS] = tests
    return description.replace(
        shape=predictors.shape, response_axes=0, labels=labels, memory=memory
    )
