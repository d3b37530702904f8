"""A model with its parameters rearranged, for each step of a fit that shares some."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .. import features
from ..coding import CurveCoding
from ..models import Model
from ..starts import plan_recipes
from .coding import SharedCoding


class _Reordered(Model):
    """Its parameters are the base model's in this order."""

    def __init__(self, base: Model, order: tuple[int, ...], inputs: int, count: int) -> None:
        self.base = base
        self.order = order
        super().__init__(base.function, None, inputs, count)

    def traced(self, predictors: list, parameters: list) -> Any:
        return self.base.traced(predictors, [parameters[k] for k in np.argsort(self.order)])


class _Conditional(_Reordered):
    """Of the own parameters. The shared ones are further predictors, so each fit has its value."""

    def traced(self, predictors: list, parameters: list) -> Any:
        inputs = self.base.inputs
        return super().traced(predictors[:inputs], parameters + predictors[inputs:])

    @functools.lru_cache(16)  # noqa: B019
    def recipes(self, fixed: tuple[bool, ...]) -> np.ndarray:
        """The base model's, which ignore the further predictors' features."""
        base = self.base
        own = np.array(self.order[: self.count])
        drawn = np.isin(np.arange(base.count), own[self.nonlinear()])
        cycles = [cycle for cycle in base.cycles if drawn[cycle.parameter]]
        table = plan_recipes(base.evaluate, base.inputs, drawn, cycles)
        table = table.reshape(-1, base.count, table.shape[1])[:, own].reshape(-1, table.shape[1])
        known = table.shape[1] // 2 - 1
        further = features.PREDICTOR_FEATURES * (self.inputs - base.inputs)
        return np.insert(table, np.repeat([known, 2 * known], further), 0, axis=1)


class _WithOthers(_Reordered):
    """m·f(x) + Σ aⱼφⱼ, with m and the a as further predictors and φ for the shared parameters.

    A row with m = 0 is a linear observation of φ, which stands for the other curves.
    """

    def traced(self, predictors: list, parameters: list) -> Any:
        inputs = self.base.inputs
        marker, *weights = predictors[inputs:]
        value = marker * super().traced(predictors[:inputs], parameters)
        for weight, shared in zip(weights, parameters[self.count - len(weights) :], strict=True):
            value = value + weight * shared
        return value


@functools.lru_cache(16)
def _rearranged(base: Model, order: tuple[int, ...], own: int) -> tuple[Model, Model, Model]:
    inputs = base.inputs + base.count - own
    return (
        _Reordered(base, order, base.inputs, base.count),
        _Conditional(base, order, inputs, own),
        _WithOthers(base, order, inputs + 1, base.count),
    )


class Forms(NamedTuple):
    """The model of one curve, in each of those forms. The own parameters come first."""

    whole: CurveCoding
    conditional: CurveCoding
    with_others: CurveCoding

    @classmethod
    def of(cls, coding: SharedCoding) -> "Forms":
        models = _rearranged(coding.prepared(), tuple(coding.order.tolist()), len(coding.own))
        forms = [coding.of_one_curve() for _ in models]
        for form, model in zip(forms, models, strict=True):
            form.bounds = np.ascontiguousarray(coding.bounds[:, coding.order[: model.count]])
            form._model = model
        return cls(*forms)

    @property
    def own(self) -> int:
        """The number of a curve's own parameters."""
        return self.conditional.bounds.shape[1]

    @property
    def shared_bounds(self) -> np.ndarray:
        return self.whole.bounds[:, self.own :]
