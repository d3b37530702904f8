"""Nonlinear mixed effects: y = f(x, β + b) + ε, with normal effects b for each group."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from ..._checks import check_flag, check_max_iter
from ..._engine.data import Block, Data
from ..._engine.runner import call
from ..._engine.solving.iteration import capacity
from ..._engine.tables import Tables
from ..._engine.tracing.programs import assemble, slopes
from ..._engine.tracing.symbols import operate
from ..._inputs.further import single_columns
from ..._inputs.options import Keywords, Options
from ..._kernels.batch.problems import Problems, Work
from ..._kernels.interpreter.program import Program
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.rows.indices import Index, Summand
from ..._results.rows.prediction import Predictor
from ..._spec import LIKELIHOOD, PREDICTS, WALD, Spec
from ..._types import Design, PerRow, Values
from ..arguments import read_varying
from ..common import run
from ..curve_fit.reading import read_curve
from .comparison import VarianceRatio
from .curve_kernel import fit_mixed_curves
from .results import OUTPUTS, RandomEffectsFit, VarianceStatistics, effects_at
from .solving import fit_components, partition_marks, pattern_of

_POOLED_STEPS = 2000  # the most for the curve without effects, which is the start
_EFFORT = 2000  # roughly, in fits by least squares


class _CurvePredictor(Predictor):
    keywords = "effects", "groups"

    def predict(self) -> np.ndarray:
        rows = self.rows
        description = self.statistics.description
        coef = np.moveaxis(rows.per_row(self.statistics.tables.coef), -1, 0)
        parameters = dict(zip(description.terms, coef, strict=True))
        for name, effect, _ in effects_at(rows):
            parameters[name] = parameters[name] + rows.as_given(Block(effect))
        inputs = [*map(rows.as_given, single_columns(rows.data.regressors)), *parameters.values()]
        count = len(inputs) - len(parameters)
        return description.coding.prepared().evaluate(inputs[:count], inputs[count:])  # type: ignore[attr-defined]

    def indices(self) -> list[Index]:
        parameters = dict(zip(self.statistics.description.terms, self.parameters(), strict=True))
        for name, effect, _ in effects_at(self.rows):
            parameters[name].append(Summand(self.rows.as_given(Block(effect))))
        return [[x] for x in self.design()] + list(parameters.values())

    def mean(self, *indices: Any) -> list:
        return [self.statistics.description.coding.prepared().at(indices)[0]]  # type: ignore[attr-defined]


SPEC = Spec(
    "mixed_curve",
    "Nonlinear mixed model",
    PREDICTS | (WALD - {"predict_interval"}) | LIKELIHOOD | {"sigma"},
    OUTPUTS,
    {"groups": "factors", "p0": "start"},
    without=("intercept", "cov"),
    vector=True,
    derives=VarianceStatistics,
    predictor=_CurvePredictor,
    comparison=VarianceRatio,
    returns=RandomEffectsFit,
)


def _program(coding: Any, varying: list[int]) -> Program:
    """The curve's value, its slopes, and each varying parameter's second derivatives."""
    model = coding.prepared()
    model.require_traced("mixed_curve")
    value = model.value
    first = model.slopes
    parameters = model.parameters
    second = [bend for k in varying for bend in slopes(first, parameters[k])]
    shared = [coding.inputs + k for k in range(len(parameters)) if k not in varying]
    outputs = [value, *(operate("finite", slope) for slope in first + second)]
    return assemble(outputs, coding.inputs + len(parameters), shared)


@estimator(SPEC)
def mixed_curve(
    model: Callable,
    x: Design,
    y: Values,
    *,
    groups: PerRow,
    random: Sequence[str] | str | None = None,
    p0: Values | Mapping[str, float] | None = None,
    correlated: bool = True,
    max_iter: int = 300,
    **options: Unpack[Keywords],
) -> RandomEffectsFit:
    """A curve whose parameters vary between groups, by Laplace's approximate likelihood.

    Parameters
    ----------
    model, x, y, p0, **options
        As for `curve_fit`, which gives the start. The model must be a function of one row.
    groups : keys shaped like `weights`, or a column's name
        Each row's subject.
    random : names of parameters, optional
        Those that have a normal effect for each group; by default all.
    correlated : bool
        Whether the effects' covariances are estimated too.
    max_iter : int
        The most Newton steps from each start.

    Returns
    -------
    RandomEffectsFit
        As from `mixed`, with terms named after the model's parameters.

    References
    ----------
    Pinheiro and Bates (1995). Approximations to the log-likelihood function in the nonlinear
    mixed-effects model. Journal of Computational and Graphical Statistics 4, 12–35.

    Examples
    --------
    >>> def decay(t, height, rate):
    ...     return height * np.exp(-rate * t)
    >>> t, g = np.tile([0, 1, 2], 3), np.repeat([0, 1, 2], 3)
    >>> y = [8.1, 3.9, 2.1, 10.0, 5.1, 2.4, 11.9, 6.1, 3.0]
    >>> mf.mixed_curve(decay, t, y, groups=g, random="height").coef.round(1)
    array([10. ,  0.7])
    """
    check_flag(correlated, "correlated")
    if groups is None:
        raise TypeError("mixed_curve needs groups=, each row's subject.")
    pooled = read_curve(
        model, x, y, p0, None, None, Options.of(SPEC, options, groups=groups), _POOLED_STEPS
    )
    sample = pooled.sample
    varying = read_varying(pooled.names if random is None else random, pooled.names, 1)
    if len(sample.effects) > 1:
        raise ValueError("mixed_curve takes one factor as groups=.")
    blocks = tuple(0 if correlated else k for k in range(len(varying)))
    effect = sample.effects[0]._replace(
        slopes=tuple(pooled.names[k] for k in varying), blocks=blocks
    )
    pattern, names = pattern_of((effect,), (), False, check_max_iter(max_iter))
    pattern = pattern._replace(calibrated=sample.options.calibrated)
    method = pattern, _program(pooled.coding, varying), np.array(varying)

    def fit(data: Data, _: np.ndarray | None) -> Tables:
        def work_on(problems: Problems, work: Work, *outputs: Any) -> int:
            return call(fit_mixed_curves, problems, work, capacity(data, work), *method, *outputs)

        data = data.using(*names)
        tables = fit_components(
            sample.runner, data, pattern, pooled.fit(data.using()), work_on, _EFFORT
        )
        del tables.outputs["column_marks"]
        return tables

    memory = partition_marks(sample)
    sample = sample.replace(effects=(effect,))
    return finish(sample, run(sample, fit), pooled.names, memory=memory, method="Laplace")
