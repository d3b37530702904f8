"""Reads the model of a scan without its predictor, and says how each pair is fitted whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._inputs.containers.source import PlainCoding
from ..._inputs.containers.sparse import SparseColumns, is_sparse
from ..._inputs.formula.text.parts import is_one_sided
from ..._inputs.parsing import read_sample
from ..._inputs.repeated import RepeatedDesign
from ..._inputs.sample import Sample
from ..._results.finish import describe_sample
from ..._spec import LEAST_SQUARES
from .. import cox, glm
from .families import OWN_ROWS, Model
from .interaction import read_exposure, with_exposure
from .kinship import read_kinship, related_fits
from .pairs import WholeFits
from .responses import Responses, SparseResponses
from .results import TERMS

_LIKE_Y = "weights", "freq_weights", *OWN_ROWS  # these may have a column for each response


def _read_covariates(covariates: Any, rows: int) -> Any:
    if isinstance(covariates, tuple) and len(covariates) == 2 and is_one_sided(covariates[0]):
        return RepeatedDesign(*covariates)
    first = covariates[0] if isinstance(covariates, tuple) and covariates else covariates
    if isinstance(first, str):
        raise TypeError(
            "A formula has no response, and comes with its frame: ('~ age + sex', frame)."
        )
    return np.empty((rows, 0)) if covariates is None else covariates


def _check_rows(y: Any, rows: int) -> None:
    shape = np.shape(y)
    if shape[:1] != (rows,) or len(shape) > 2:
        raise ValueError(
            f"y has shape {shape}, and G has {rows} rows; y must be ({rows},) or ({rows}, k). "
            "Each predictor is a column of G."
        )


def _read_null_model(model: Model, X: Any, y: Any, keywords: dict) -> Sample:
    sample = read_sample(X, y, model.options(keywords), may_be_empty=True)
    if sample.shapes.batch:
        raise ValueError("covariates must be (rows, columns), the same for every test.")
    if model.spec is cox.SPEC:  # its baseline hazard takes the intercept's place
        return sample.replace(data=sample.data.replace(intercept=False))
    return sample


def _columns_of(value: Any, name: str, shape: tuple) -> Callable[[Any], Any]:
    """From the places of some sparse responses, to this argument for those."""
    if np.ndim(value) < 2 or np.shape(value)[1] == 1:
        return lambda _: value
    if np.shape(value) != shape:
        raise ValueError(f"{name} has shape {np.shape(value)}; it must be {shape[:1]} or {shape}.")
    if is_sparse(value):
        return SparseColumns(value, name).read
    table = value.iloc if hasattr(value, "iloc") else np.asanyarray(value)  # keeps pandas' index
    return lambda index: table[:, index]


def _read_responses(model: Model, rows: int, keywords: dict) -> tuple[Responses, Any]:
    """With any exposure, which is among their covariates."""
    keywords = dict(keywords)
    y = keywords.pop("y")
    X = _read_covariates(keywords.pop("covariates"), rows)
    interaction = keywords.pop("interaction")
    _check_rows(y, rows)
    exposure = None

    def read(values: Any, own: dict) -> Sample:
        nonlocal exposure
        sample = _read_null_model(model, X, values, keywords | own)
        if interaction is None:
            return sample
        exposure = exposure or read_exposure(sample, interaction)
        return with_exposure(sample, exposure)

    if not is_sparse(y) or y.ndim == 1:
        return Responses(read(y.toarray() if is_sparse(y) else y, {})), exposure
    cut = {name: _columns_of(keywords[name], name, y.shape) for name in _LIKE_Y}
    responses = SparseResponses(
        y, lambda values, index: read(values, {name: cut[name](index) for name in cut})
    )
    return responses, exposure


def read_model(model: Model, rows: int, keywords: dict) -> WholeFits:
    responses, exposure = _read_responses(model, rows, keywords)
    sample = responses.sample
    own_terms = TERMS[: 1 if exposure is None else 2]
    description = describe_sample(sample, **model.settings)
    added = ("e",) * (sample.data.width - len(sample.source.names))
    terms = *description.terms, *added, *own_terms
    description = description.replace(terms=terms, coding=PlainCoding("D"))
    settings = model.settings if model.spec is glm.SPEC else None
    solve = model.solver(len(own_terms))
    whole = WholeFits(responses, solve, description, settings, sorts=model.spec is cox.SPEC)
    if exposure is not None:
        whole = whole._replace(exposure=exposure.floats())
    if model.kinship is None:
        return whole
    is_plain = model.spec is LEAST_SQUARES and sample.options.cov == "classical"
    if not is_plain or sample.data.named or exposure is not None:
        raise ValueError(
            "kinship= is for a linear scan, without absorb, freq_weights, interaction or cov."
        )
    description.settings["kinship"] = "REML"
    return whole._replace(related=related_fits(responses, read_kinship(model.kinship, rows)))


def has_shortcut(model: Model, whole: WholeFits) -> bool:
    """Whether the covariates can be taken out once for all the predictors."""
    sample = whole.responses.sample
    cov = sample.options.cov
    if (
        model.spec is not LEAST_SQUARES
        or whole.related
        or sample.data.named
        or not sample.data.rows
    ):
        return False
    return cov == "classical" if whole.terms == 1 else isinstance(cov, str)
