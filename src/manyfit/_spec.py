"""What an estimator declares about itself. Shared code reads this, and names no estimator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

# What an estimator's own argument holds. Any other is an option, the same for all fits.
Role = Literal[
    "row",  # a number for each row
    "key",  # a label for each row
    "level",  # the same, numbered in the order of the labels, which are kept
    "combination",  # the same, of one key or of several together
    "regressors",  # further columns of X, which are terms too
    "columns",  # several numbers for each row, which are no terms
    "factors",  # keys whose levels have random effects
    "slopes",  # columns whose coefficients vary by those
    "equation",  # a second design, as columns or as a formula with its own response
    "order",  # each row's time
    "pairs",  # a matrix over the rows
    "fit",  # a number for all fits, or one for each
    "grid",  # the same, or a list from which each fit chooses
    "start",  # a number for each term, and perhaps for each fit
    "terms",  # an option that must suit the terms
]
# The roles whose argument may be a list of columns.
SEVERAL_COLUMNS: tuple[Role, ...] = (
    "combination",
    "regressors",
    "columns",
    "factors",
    "slopes",
    "equation",
)

# Statistics and methods that shared code derives, in the groups that usually go together.
ALWAYS = frozenset({"coef", "estimable", "status", "nobs", "rank", "df_resid"})
PREDICTS = frozenset({"predict", "residuals", "marginal_effects"})
ERRORS = frozenset({"stderr", "scale", "cov", "df_terms", "conf_int", "predict_interval"})
WALD = ERRORS | {"tstat", "pvalue", "log_pvalue", "test"}
F_TEST = frozenset({"fstat", "f_pvalue"})
SQUARES = frozenset({"rss", "sigma", "r2", "r2_adj"})
LIKELIHOOD = frozenset({"loglik", "aic", "bic", "compare"})
COLLINEARITY = frozenset({"vif", "condition_number"})
# These two are named as an error message needs them: "mf.glm does not define ...".
NEW_ROW = "a prediction interval for a new observation"
NEW_COUNT = "a prediction interval for this family"  # as NEW_ROW, but only if it is asked for
LINEAR_MODEL = PREDICTS | WALD | F_TEST | COLLINEARITY | {"anova"}
NORMAL_MODEL = LINEAR_MODEL | SQUARES | LIKELIHOOD | {"standardized_coef", "moderate", NEW_ROW}
RESAMPLING = frozenset({"bootstrap", "permutation_test", "manova"})  # they refit the rows


class Output(NamedTuple):
    """An array with a row per fit that a solver writes. If it is `public`, the fit's class
    declares it as a `Statistic`.

    A row of "any" shape is padded with NaN to the widest among the fits. A "ragged" one is a
    `Ragged`, in which each fit has its own number of rows.
    """

    name: str
    per: Literal["fit", "term", "regressor", "triangle", "any", "ragged"] | int = "fit"
    public: bool = False
    whole: bool = False  # it holds integers
    headline: bool = False  # the summary of many fits shows it
    absent: float | None = None  # what a fit from before it existed has, once joined to later ones

    def shape(self, terms: int, regressors: int) -> tuple[int, ...]:
        triangle = (regressors + 1) * (regressors + 2) // 2
        widths: dict = {"term": terms, "regressor": regressors, "triangle": triangle}
        return () if self.per == "fit" else (widths.get(self.per, self.per),)


ITERATIONS = Output("iterations", public=True, whole=True)
# The centre and scale of a fit whose terms are powers of x, but which was solved in powers of
# (x − centre)·scale. Shared code converts whatever it reports.
POWER_BASIS = Output("basis", per=2)
# How a term is tested where Wald's statistic would mislead. `Statistics.roots_at` reads them.
ROOT_AT_ZERO = Output("root_at_zero", per="term", absent=math.nan)
PROFILE_KNOTS = Output("profile_knots", per="any", absent=math.nan)
ERROR_FACTOR = Output("error_factor", per="term", absent=1.0)
# What a covariance adds, and what any solver may supply in place of the usual derivation.
_SHARED_OUTPUTS = (
    Output("clusters", public=True, headline=True),
    Output("periods", public=True, headline=True),
    Output("absorbed", public=True),
    Output("dropped", public=True, headline=True),
    Output("r2_within", public=True, headline=True),
    Output("df_prior", public=True, headline=True),
    Output("var_prior", public=True, headline=True),
    Output("unpooled", public=True, whole=True, headline=True),
    Output("effect_values", per="ragged"),  # a row for each level of the absorbed or random effects
    Output("null_terms", per="term"),  # the terms' part in what absorbed effects leave unidentified
    Output("meat", per="triangle"),  # M of a sandwich covariance scale²·TᵀMT
    Output("unknown", per="triangle"),  # the directions in which that covariance is undefined
    POWER_BASIS,
    Output("df_terms", per="term"),
    ROOT_AT_ZERO,
    PROFILE_KNOTS,
    ERROR_FACTOR,
    Output("df_joint", absent=math.nan),  # of a whole sandwich, for tests of several terms
    Output("one_way_meats", per="any", absent=math.nan),  # M under each of two clusterings
    Output("hotelling", absent=0.0),  # 1 if joint tests are Hotelling's
    Output("column_marks", per="regressor"),  # by which `compare` knows a column in another fit
    *map(Output, ("error_scale", "sigma", "r2", "loglik", "parameters", "effective_nobs")),
    *map(Output, ("df_resid", "df_test", "response_checksum", "response_norm")),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """What one estimator takes, writes and defines. Making one registers it in `SPECS`."""

    name: str  # of its public function
    title: str
    statistics: frozenset[str]  # all that it defines, beyond `ALWAYS` and its outputs
    outputs: tuple[Output, ...] = ()
    arguments: Mapping[str, Role] = dataclasses.field(default_factory=dict)
    without: tuple[str, ...] = ("cov",)  # the shared options that it does not take
    dated: tuple[str, ...] = ()  # its own arguments that may be dates, if the response is
    kernels: bool = False  # it can weigh rows by age or distance
    counts: bool = False  # it takes frequencies as weights; otherwise it is given the copies
    absorbs: bool = False  # it takes `absorb`
    # From a call's arguments: whether totals of its rows are enough, under classical errors.
    streams: Callable[[dict], bool] | None = None
    squares: bool = False  # its sums of squares give its F test
    labelled: bool = False  # its response may be text or categories
    joint: bool = False  # the last axis of responses makes one fit
    unit: str | None = None  # the argument whose keys join rows into one observation
    vector: bool = False  # X is one regressor, as (*batch, rows)
    default_term: int | None = None  # the place of the term that it tests, if not the first slope
    # Subclasses of `Fit`, `Statistics`, `Predictor`, `Comparison` and `Moderation`, if it has any.
    returns: type | None = None
    derives: type | None = None
    predictor: type | None = None
    comparison: type | None = None
    moderation: Callable | None = None  # it may instead be a function that picks one
    # For the bootstrap, if not least squares: from a runner, other rows, the fits' `Statistics` and
    # the number of the fit that each problem repeats, to `Tables`.
    refit: Callable | None = None
    own_sandwich: bool = False  # its errors are one already, and `refit` also takes a `Covariance`
    # From the settings: which responses are out of range, and what to say of one.
    response_range: Callable[[dict], tuple[Callable, str] | None] | None = None
    # From a formula with terms of its own, to a plain one and the arguments that those stand for.
    rewrites: Callable[[str], tuple[str, dict]] | None = None
    # From a call's arguments: those of the role "level" whose keys all its fits share, each with
    # the option that lists them. A lazy call fills that in, since a part sees only some.
    shares_keys: Callable[[dict], Mapping[str, str]] = lambda _: {}

    def __post_init__(self) -> None:
        SPECS[self.name] = self

    def __reduce__(self) -> tuple:
        """A pickle holds only its name."""
        return _named, (self.name,)

    def takes(self, option: str) -> bool:
        if option == "tests":
            return self.has_pvalues
        return option not in self.without and (self.absorbs or option != "absorb")

    @functools.cached_property
    def has_pvalues(self) -> bool:
        return "pvalue" in self.statistics or any("pvalue" in own.name for own in self.outputs)

    @functools.cached_property
    def has_random_effects(self) -> bool:
        return "factors" in self.arguments.values()

    @property
    def has_levels(self) -> bool:
        """Whether it predicts a probability for each level of its response, as in `Fit.levels`."""
        return self.labelled and hasattr(self.returns, "levels")

    def outcomes(self, settings: Mapping) -> Sequence[str]:
        """The names of a row's predictions, if it has several.

        A `labelled` estimator keeps them as its setting "levels", and a `joint` one as "outcomes".
        """
        if self.labelled:
            return settings.get("levels", ())
        return settings["outcomes"] if self.joint else ()

    def row_arguments(self) -> list[str]:
        """The names of its own arguments that go with the rows."""
        return self.with_role("row", "key", "level", "order", *SEVERAL_COLUMNS)

    def output(self, name: str) -> Output | None:
        outputs = self.outputs + _SHARED_OUTPUTS
        return next((output for output in outputs if output.name == name), None)

    def public_outputs(self) -> list[Output]:
        return [output for output in self.outputs + _SHARED_OUTPUTS if output.public]

    def with_role(self, *roles: Role) -> list[str]:
        return [name for name, role in self.arguments.items() if role in roles]


def _named(name: str) -> Spec:
    return SPECS[name]


SPECS: dict[str, Spec] = {}
# The engine's own estimator, which streams and auxiliary regressions use too.
LEAST_SQUARES = Spec(
    "ols",
    "Least squares",
    NORMAL_MODEL | RESAMPLING | {"diagnostics"},
    without=(),
    kernels=True,
    counts=True,
    absorbs=True,
    streams=lambda _: True,
    squares=True,
)
