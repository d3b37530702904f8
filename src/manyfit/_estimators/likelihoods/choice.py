"""Discrete choice: reads the call, and predicts. The models are in `choice_models.py`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_flag, check_max_iter
from ..._engine.data import Block, Data, as_ids
from ..._engine.panels.dense import fit_densely
from ..._engine.tables import Tables
from ..._engine.tracing.builder import check_parameters
from ..._inputs.keys.columns import match_keys
from ..._inputs.keys.groups import as_key_column, find_groups, plain_keys, take
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._inputs.sample import Sample
from ..._kernels.batch.results import TOO_FEW_ROWS
from ..._pipelines.dispatch import estimator
from ..._results.finish import in_part
from ..._results.fit import Fit, Statistic
from ..._results.rows.own_arguments import recall_combinations
from ..._results.rows.prediction import ScoredRows
from ..._results.trouble import blame
from ..._spec import ITERATIONS, Spec
from ..._status import UnavailableError
from ..._types import Design, PerRow, Values
from ..arguments import read_varying, with_some_regressor
from .calibration import PLAIN_ROOT
from .choice_fitting import ALIKE_CASES, fit_choices
from .choice_models import LEAST_SIMULATED, Choices, probabilities, runs
from .level_scores import LabelledPredictor
from .outcomes import as_yes_or_no, distinct_values, recoded, response_numbers
from .results import LikelihoodTest
from .shared import DEFINED, DRAWS, check_simulation, conclude, prepared, read_covariance

_MOST_FOR_PROBIT = 8
# In the memory: that T says what an aliased term depends on. In a file from 0.2 it does not.
_DEPENDENCES = "dependences"


class _ChoicePredictor(LabelledPredictor):
    keywords = "case", "alternative", "panel"

    def _ids(self) -> dict[str, np.ndarray]:
        """Each row's numbers, for the keys that the fit used."""
        rows = self.rows
        settings = self.statistics.description.settings
        ids = {}
        for name in self.keywords:
            if (found := recall_combinations(rows, name, rows.own.get(name))) is None:
                continue
            labels, block = found
            ids[name] = rows.as_given(as_ids(block))
            if name == "alternative" and settings["link"] == "probit":
                known = {text: k for k, text in enumerate(settings["alternatives"])}
                places = [known.get(str(key), np.nan) for key in plain_keys(labels.values)]
                ids[name] = recoded(ids[name], places)
        return ids

    @functools.cached_property
    def _row_keys(self) -> dict[str, np.ndarray]:
        rows = self.rows
        lines = np.arange(rows.data.count).reshape(rows.data.axes)
        keys = {"line": np.expand_dims(lines, len(rows.shapes.batch)), "fit": rows.fits()}
        return keys | self._ids()

    def _refuse_several(self, is_chosen: np.ndarray) -> None:
        keys = [key for name, key in self._row_keys.items() if name != "alternative"]
        is_chosen, *keys = np.broadcast_arrays(is_chosen, *keys)
        keys = [key[is_chosen] for key in keys]
        order = np.lexsort(keys)
        if len(runs(*(key[order] for key in keys))[1]) < len(order):
            raise UnavailableError(
                "A case has several successes, and the predictions are of one choice in each, so "
                "there are no scores. Compare such models by their aic."
            )

    @np.errstate(all="ignore")
    def predict(self) -> np.ndarray:
        description = self.statistics.description
        settings = description.settings
        keys = self._row_keys
        columns = np.broadcast_arrays(*keys.values(), *self.columns(intercept=False))
        self.check_room(len(columns))
        table = np.stack(columns, axis=-1).reshape(-1, len(columns))
        keys = dict(zip(keys, table.T, strict=False))
        x = table[:, len(keys) :]
        offered = len(settings.get("alternatives", ()))
        model = Choices(x.shape[1], tuple(settings["varying"]), offered, False, *settings["draws"])
        dependences = self.dependences() if description.memory.get(_DEPENDENCES) else ()
        runner = self.statistics.runner()
        chances = probabilities(runner, model, keys, x, self.each_coef(), dependences)
        return chances.reshape(columns[0].shape)

    @property
    def loss(self) -> str:
        return "choice deviance"

    def against(self, y: np.ndarray) -> ScoredRows:
        """Each option is a row, and only those that were chosen add to the deviance."""
        source = self.rows.source
        assert source is not None
        chosen = as_yes_or_no(Block(y), source.levels, source.response_name).values
        chances = self.predict()
        deviance = np.where(chosen == 0, 0, -2 * chosen * np.log(chances))
        if self.statistics.description.settings.get("counts"):  # which no chance is a forecast of
            return ScoredRows(0 * chosen + chances, chances, deviance, has_errors=False)
        self._refuse_several((chosen == 1) & ~np.isnan(chances))
        return ScoredRows(chosen, chances, np.where(chosen < 0, np.nan, deviance))


class _ChoiceTest(LikelihoodTest):
    free_settings = "varying", "draws", "counts"


def _one_choice(settings: Mapping[str, Any]) -> tuple[Callable, str]:
    """The causes of an invalid fit whose values are all finite."""
    if settings.get("counts"):
        return np.isfinite, "{} is negative, or a case has an alternative twice"
    if settings.get("link") == "logit" and not settings.get("varying"):
        return np.isfinite, "{} is not 0 or 1, or a case has an alternative twice"
    return np.isfinite, (
        "a case has several chosen rows, or an alternative twice, or {} is not 0 or 1; "
        "a probit or a mixed logit fits one choice in each case"
    )


class ChoiceFit(Fit):
    """What `mf.choice` returns."""

    iterations = Statistic("The steps taken.")


SPEC = Spec(
    "choice",
    "Discrete choice",
    (DEFINED - {"marginal_effects"}) | {"anova"},  # a change in one row moves its whole case
    (ITERATIONS, PLAIN_ROOT),
    {"case": "combination", "alternative": "level", "panel": "combination"},
    without=("intercept",),
    counts=True,
    labelled=True,
    unit="case",
    response_range=_one_choice,
    predictor=_ChoicePredictor,
    comparison=_ChoiceTest,
    shares_keys=lambda given: (
        {"alternative": "alternatives"} if given.get("link") == "probit" else {}
    ),
    returns=ChoiceFit,
)


def _is_yes_or_no(sample: Sample, levels: np.ndarray | None) -> bool:
    """A part of a lazy call may hold only small counts by chance, so its type alone decides."""
    response = sample.data.response
    if levels is not None or response.values.dtype == bool:
        return True
    return not in_part.get() and distinct_values(sample.runner, response).tolist() == [0, 1]


def _place_alternatives(sample: Sample, codes: Block, listed: Any) -> tuple[list[str], np.ndarray]:
    """A probit's alternatives, and each row's place among them."""
    runner = sample.runner
    occurring = distinct_values(runner, codes).astype(np.int64)
    offered = take(sample.levels["alternative"].values, occurring)
    places = np.arange(len(occurring))
    if listed is not None:
        if not isinstance(listed, list | tuple | np.ndarray):
            raise TypeError(f"alternatives is {listed!r:.60}; pass a list of them.")
        known = as_key_column(listed, "alternatives")
        if len(find_groups(runner, [known])) < len(known):
            raise ValueError("alternatives lists one of them twice.")
        places = match_keys(runner, [known], [offered], ["alternative"])
        if (places < 0).any():
            stranger = plain_keys(offered)[places.argmin()]
            raise ValueError(f"alternative has the value {stranger}, which alternatives lacks.")
        offered = known
    if not 2 <= len(offered) <= _MOST_FOR_PROBIT:
        raise ValueError(
            f"A probit takes from 2 to {_MOST_FOR_PROBIT} alternatives, and got {len(offered)}."
        )
    found = np.searchsorted(occurring, codes.floats())  # a null sorts past the end
    return list(map(str, plain_keys(offered))), np.append(places, np.nan)[found]


def _cholesky_terms(alternatives: list[str]) -> list[str]:
    """L's cells by rows, without the first, which is 1."""
    rivals = alternatives[1:]
    return [f"chol:{a}:{b}" for j, a in enumerate(rivals) for b in rivals[: j + 1]][1:]


def _exact_model(varying: tuple, offered: int) -> str | None:
    """Its name, if it needs no draws."""
    if offered:
        return "A probit of two or three alternatives" if offered < LEAST_SIMULATED else None
    return None if varying else "A logit without random="


def _read(
    X: Design, y: Values | None, options: Options, counts: bool
) -> tuple[Sample, Data, tuple]:
    """The sample; its data, with y and the keys as numbers; and the regressors' names."""
    y, labels = response_numbers(X, y, options)
    sample, names = with_some_regressor(read_sample(X, y, options))
    levels = sample.source.levels if labels is None else labels.levels
    check_parameters(len(names))
    if counts and _is_yes_or_no(sample, levels):
        raise ValueError(
            "counts=True is for how many independent choosers took each row, and "
            f"{sample.source.response_name} is yes or no. Leave it out: several successes in a "
            "case, as in a matched study, then get the exact conditional logit."
        )
    chosen = as_yes_or_no(sample.data.response, levels, sample.source.response_name)
    data = prepared(sample.replace(data=sample.data.replace(response=chosen)), *sample.levels)
    return sample, data.adding({name: as_ids(data.named[name]) for name in sample.levels}), names


def _refuse_response_as_case(sample: Sample, data: Data, tables: Tables) -> None:
    """In a case-control study, the column named "case" is usually the response."""
    case = sample.options.own["case"]
    is_same = isinstance(case, str) and case == sample.source.response_name
    if not is_same and not in_part.get() and tables.has(TOO_FEW_ROWS).all():
        y = data.response.floats()
        agrees = (data.named["case"].floats() == y) | np.isnan(y)
        is_same = agrees.all() and (y == 0).any() and (y == 1).any()
    if is_same:
        raise ValueError(
            "case= is the response itself, so no case has both a success and a failure. Pass the "
            "column that says which matched set, or which occasion of choice, each row belongs to."
        )


@estimator(SPEC)
def choice(
    X: Design,
    y: Values | None = None,
    *,
    case: PerRow,
    alternative: PerRow | None = None,
    alternatives: Sequence | None = None,
    random: Sequence[str] | str | None = None,
    panel: PerRow | None = None,
    link: Literal["logit", "probit"] = "logit",
    counts: bool = False,
    draws: int = DRAWS,
    seed: int = 0,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> ChoiceFit:
    """Conditional logit, mixed logit and multinomial probit, on a row for each option of a case.

    Parameters
    ----------
    X, y, **options
        As for `multinomial`. `y` says whether the row was chosen. Only differences within a case
        count, so there is no intercept; for a constant of each alternative add C(mode). A case
        takes the weight, frequency and cluster of its chosen row. In a plain logit it may have
        several, as a matched set does, and gets the exact conditional likelihood. It then takes
        their mean weight, and the rest from the first.
    case, alternative, panel : keys shaped like `weights`, or columns' names
        The occasion, the option and the chooser. Cases may offer different options, and their
        keys may start again for each chooser. As with `by`, a case or a chooser may be a list of
        keys. Only a probit needs `alternative`.
    alternatives : list, optional
        A probit's, in their order. By default all that occur, sorted.
    random : names of terms, optional
        Their coefficients are independent normals, drawn once for each chooser or case.
    link : {"logit", "probit"}
        A probit takes up to eight alternatives. Its errors less the first alternative's have the
        covariance LLᵀ, where L starts with 1. That needs cases whose regressors differ: with fewer
        distinct probabilities than parameters, as from constants alone, a fit is `TOO_FEW_ROWS`.
    counts : bool
        For a logit: `y` is how many chose the row, each independently of the others, as in
        market shares. A `y` of only 0 and 1 is refused, since several successes in a case are
        another model.
    draws, seed : int
        Of the quasi-random points, for a mixed logit or a probit of four or more.
    max_iter : int
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    ChoiceFit
        Its terms are X's, and then "sd:term" or the cells "chol:row:column". `nobs` counts the
        cases; one with no choice, or with nothing but successes, is dropped. `predict` gives each
        row's probability of being its case's one choice, and takes the keys again if a frame does
        not hold them. A case is NaN if its fit does not identify its differences, as when one
        option has a level that the fit's group lacks.

    References
    ----------
    McFadden, D. (1974). Conditional logit analysis of qualitative choice behavior. In P. Zarembka
    (ed.), Frontiers in Econometrics, 105–142. Academic Press.

    Gail, M. H., Lubin, J. H. and Rubinstein, L. V. (1981). Likelihood calculations for matched
    case-control studies and survival studies with tied death times. Biometrika 68, 703–707.

    Train, K. E. (2009). Discrete Choice Methods with Simulation, 2nd ed. Cambridge University
    Press.

    Examples
    --------
    >>> cost, chosen = [1, 2, 1, 2, 1, 2], [1, 0, 1, 0, 0, 1]
    >>> mf.choice(cost, chosen, case=[0, 0, 1, 1, 2, 2]).coef.round(3)
    array([-0.693])
    """
    check_choice(link, "link", ("logit", "probit"))
    check_flag(counts, "counts")
    if case is None:
        raise TypeError("choice needs case=, each row's occasion.")
    if link == "probit" and (alternative is None or random is not None or counts):
        raise ValueError("A probit needs alternative=, and takes no random= or counts=.")
    if link != "probit" and alternatives is not None:
        raise ValueError("alternatives= orders a probit's errors, and a logit has none to order.")
    settings = Options.of(SPEC, options, case=case, alternative=alternative, panel=panel)
    sample, data, names = _read(X, y, settings, counts)
    varying = tuple(read_varying(random, names))
    terms = [*names, *(f"sd:{names[k]}" for k in varying)]
    described: dict[str, Any] = {"link": link} | ({"counts": True} if counts else {})
    offered: list[str] = []
    if link == "probit":
        offered, places = _place_alternatives(sample, data.named["alternative"], alternatives)
        data = data.adding({"alternative": Block(places)})
        terms += _cholesky_terms(offered)
        described["alternatives"] = offered
    check_simulation(draws, seed, _exact_model(varying, len(offered)))
    described |= {"varying": list(varying), "draws": [int(draws), int(seed)]}
    model = Choices(len(names), varying, len(offered), bool(counts), int(draws), int(seed))
    inference = read_covariance(sample), sample.options.calibrated
    fit = functools.partial(fit_choices, model, *inference, check_max_iter(max_iter))
    tables = fit_densely(sample.runner, data, fit, 4)
    _refuse_response_as_case(sample, data, tables)
    blame(tables, tables.outputs.pop(ALIKE_CASES) > 0, "alike cases")
    described["memory"] = {_DEPENDENCES: True}
    return conclude(sample, tables, terms, names, **described)
